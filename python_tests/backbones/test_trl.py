"""TRL's own SFTTrainer, which builds its loss outside the model, from a fused head."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch.testing import assert_close

import cibext
from cibext.backbones import prepare_trainer

from ..waits import Ops
from . import chat
from .families import assert_same, gradients
from .test_trainer import token_loss, weights

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def sft(model, processor, folder, data=None, peft_config=None, compute_loss_func=None, **options):
    defaults = {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": [], "max_grad_norm": 0.0}
    args = trl.SFTConfig(str(folder), **defaults | {"optim": "sgd", "learning_rate": 1.0} | options)
    given = {"processing_class": processor, "peft_config": peft_config, "compute_loss_func": compute_loss_func}
    return trl.SFTTrainer(model, args, train_dataset=data or chat.dataset("prompt"), **given)


def lora(targets=r".*text_model.*\.[qv]_proj"):
    return LoraConfig(r=2, target_modules=targets, modules_to_save=["connector"])


def on_the_whole_batch(folder):
    """The regulariser's terms and gradient where the labels cover the answers only."""
    model, processor = chat.smolvlm()
    batch = sft(model, processor, folder).data_collator(list(chat.dataset("prompt")))
    handle = cibext.attach(model, beta=1.0, terms="no_lower", normalize=True)
    model.train()(**batch)
    grads = gradients(model, handle.output.loss)
    return handle.output, {name: grads.get(name, torch.zeros_like(p)) for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("layout", "accumulation", "options"),
    [
        ("prompt", 1, {}),
        ("prompt", 4, {}),
        ("messages", 2, {}),
        ("prompt", 2, {"label_smoothing_factor": 0.1, "loss_type": "nll"}),
        ("prompt", 2, {"compute_loss_func": token_loss, "loss_type": "nll"}),
        ("messages", 2, {"loss_type": "dft"}),
    ],
)
def test_a_step_gains_the_regularisers_gradient_on_the_whole_batch(layout, accumulation, options, tmp_path):
    def update(beta):
        model, processor = chat.smolvlm()
        before = weights(model)
        sizes = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
        trainer = sft(model, processor, tmp_path, chat.dataset(layout), **sizes, **options)
        cibext.attach(model, beta=beta, terms="no_lower", normalize=True)
        prepare_trainer(trainer)
        trainer.train()
        return {name: before[name] - value for name, value in weights(model).items()}, trainer.state.log_history[0]

    (task, plain_log), (whole, log) = update(0.0), update(1.0)
    terms, expected = on_the_whole_batch(tmp_path)
    assert_same({name: whole[name] - task[name] for name in task}, expected, rtol=1e-3)
    assert [log[f"cib/{name}"] for name in terms._fields] == pytest.approx([x.item() for x in terms], rel=1e-4)
    assert log["loss"] - plain_log["loss"] == pytest.approx(terms.loss.item(), rel=1e-4)
    assert log["cib/task_loss"] == pytest.approx(plain_log["loss"], rel=1e-5)
    assert log["cib/gradient_ratio"] > 0


@pytest.mark.parametrize(("layout", "batch"), [("prompt", 1), ("messages", 4)])
def test_cib_adds_few_ops_to_a_steady_step_even_one_that_is_logged(layout, batch, tmp_path):
    def last_step(with_cib):
        trainer = sft(
            *chat.smolvlm(), tmp_path, chat.dataset(layout), lora(), max_steps=4, per_device_train_batch_size=batch
        )
        handle, step, counts = with_cib and cibext.attach(trainer, beta=1e-3), trainer.training_step, []

        def counted(*args, **kwargs):
            with Ops() as ops:
                loss = step(*args, **kwargs)
            counts.append(len(ops.names))
            return loss

        trainer.training_step = counted
        trainer.train()
        assert not with_cib or (
            handle.cib.fitter.critic_step >= 3 and "cib/gradient_ratio" in trainer.state.log_history[3]
        )
        return counts[-1]

    assert 0 < last_step(True) - last_step(False) <= 26


def test_under_a_trainer_that_attach_never_saw_the_first_step_says_what_is_missing(tmp_path):
    model, processor = chat.smolvlm()
    handle = cibext.attach(model, beta=1.0, normalize=True)
    if hasattr(trl.trainer.utils, "add_fused_lm_head"):
        with pytest.warns(UserWarning, match=r"attach\(trainer\)"):
            sft(model, processor, tmp_path).train()
    else:  # earlier TRL trains on the model's own loss, so nothing is missing
        plain, both = (sft(each, processor, tmp_path).train().training_loss for each in (chat.smolvlm()[0], model))
        assert both - plain == pytest.approx(handle.output.loss.item(), rel=1e-4)


@pytest.mark.parametrize("targets", [r".*text_model.*\.[qv]_proj", "all-linear"])
def test_peft_config_works_with_attach_before_or_after_and_resumes(targets, tmp_path):
    def run(folder, attach_first, checkpoint=None):
        model, processor = chat.smolvlm()
        if attach_first:
            handle = cibext.attach(model, beta=0.1, normalize=True)
        options = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps"}
        trainer = sft(model, processor, tmp_path / folder, peft_config=lora(targets), save_steps=1, **options)
        if not attach_first:
            handle = cibext.attach(trainer.model, beta=0.1, normalize=True)
        prepare_trainer(trainer)
        torch.manual_seed(3)
        for name, weight in sorted([*trainer.model.named_parameters(), *handle.cib.named_parameters("cib")]):
            if "lora_A" in name or name.startswith("cib."):
                torch.nn.init.normal_(weight, std=0.2 if checkpoint else 0.1)  # what is not restored will show
        start = weights(handle.cib)
        trainer.train(checkpoint)
        assert all(not torch.equal(weight, start[name]) for name, weight in weights(handle.cib).items())
        return weights(trainer.model), weights(handle.cib)

    expected = run("after", False)
    assert_close(run("before", True), expected, rtol=0, atol=0)
    assert_close(run("resumed", True, str(tmp_path / "before" / "checkpoint-1")), expected, rtol=0, atol=0)
    saved = tmp_path / "before" / "checkpoint-2"
    assert not any("cib" in key for key in load_file(saved / "adapter_model.safetensors"))
    assert "cib" not in (saved / "adapter_config.json").read_text()


@pytest.mark.parametrize("layout", ["prompt", "messages"])
def test_trls_packed_and_padding_free_batches_give_the_padded_terms(layout, tmp_path):
    def upper_l(**options):  # TRL packs text only
        model, processor = chat.smolvlm()
        trainer = sft(model, processor, tmp_path, chat.dataset(layout, images=False), **options)
        cibext.attach(model)
        prepare_trainer(trainer)
        trainer.train()
        return trainer.state.log_history[0]["cib/upper_l"]

    padded = upper_l()
    assert padded > 0
    assert upper_l(padding_free=True, max_length=None) == pytest.approx(padded)
    assert upper_l(packing=True, max_length=50) == pytest.approx(padded)
