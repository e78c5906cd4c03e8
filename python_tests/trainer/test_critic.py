"""Under a Trainer the regulariser owns its critic, and the model's side is that of a run without CIB."""

import copy
import pickle
from functools import partial

import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer

import cibext
from cibext.backbones import find_handle, prepare_trainer

from ..backbones import chat
from ..backbones.families import build
from ..backbones.test_trainer import trainer_for, weights
from ..waits import counting_waits
from .setups import Call, prepared, snapshot, with_lora


def first_move(handle, start):
    """Adam's first step moves a weight by its rate."""
    moves = torch.cat([(value - start[name]).flatten() for name, value in weights(handle.cib).items()])
    return moves[moves != 0].abs().median().item()


@pytest.mark.parametrize("make", [partial(build, "idefics3"), with_lora], ids=["whole", "lora"])
def test_at_beta_0_the_models_files_are_a_plain_runs_bit_for_bit(make, tmp_path):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_grad_norm": 0.1, "weight_decay": 0.1}
    plain = trainer_for(*make(), tmp_path / "plain", **options)
    trainer, handle = prepared(*make(), tmp_path / "cib", {"beta": 0}, **options)
    for each in (plain, trainer):
        each.train()
        each.save_model()
    assert trainer.model.cib is handle.cib
    for folder in ("", "checkpoint-2"):
        ours, theirs = ({path.name: path for path in (tmp_path / run / folder).iterdir()} for run in ("cib", "plain"))
        assert ours.keys() == theirs.keys() | {"cib_state.pt"}  # a server would read another safetensors file
        for name in theirs:
            if name.endswith(".safetensors"):
                assert_close(load_file(ours[name]), load_file(theirs[name]), rtol=0, atol=0)
    for name in ("optimizer.pt", "scheduler.pt"):
        assert repr(torch.load(ours[name], weights_only=True)) == repr(torch.load(theirs[name], weights_only=True))


def test_a_checkpoint_with_other_options_or_a_damaged_file_is_named(tmp_path):
    prepared(*with_lora(), tmp_path, save_strategy="steps", save_steps=1)[0].train()
    with pytest.raises(ValueError, match="does not fit"):
        prepared(*with_lora(), tmp_path, {"hidden_dim": 4})[0].train(True)
    (tmp_path / "checkpoint-1" / "cib_state.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="damaged"):
        prepared(*with_lora(), tmp_path)[0].train(True)


def test_load_state_reads_whatever_saved_the_model_last(tmp_path):
    trainer, handle = prepared(*build("idefics3"), tmp_path)
    other = cibext.attach(build("idefics3")[0], hidden_dim=8)
    for save in (trainer.model.save_pretrained, trainer.save_model, handle.save_state, trainer.save_model):
        trainer.train()
        save(str(tmp_path))
        other.load_state(tmp_path)
        assert_close(snapshot(other.cib), snapshot(handle.cib), rtol=0, atol=0)


@pytest.mark.parametrize("make", [partial(build, "idefics3"), with_lora], ids=["whole", "lora"])
@pytest.mark.parametrize("attached_to", ["trainer", "model"])
def test_a_run_resumes_exactly_and_with_the_options_that_it_had(make, attached_to, tmp_path):
    def run(folder, checkpoint=None, **options):
        model, batch = make()
        trainer = trainer_for(model, batch, folder, max_steps=4, save_strategy="steps", save_steps=2)
        handle = cibext.attach(trainer if attached_to == "trainer" else model, **options)
        trainer.train(checkpoint)
        return repr(handle), model.state_dict()

    options, state = run(tmp_path, beta=0.02, tap="final", lower="infonce", queue=8, estimator_lr=2e-3)
    again = run(tmp_path / "again", str(tmp_path / "checkpoint-2"))
    assert again[0] == options
    assert_close(again[1], state, rtol=0, atol=0)


def own_optimizer(kind, model):
    if kind == "lora+":
        return create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=4)
    if kind == "all in one group":
        return torch.optim.AdamW(model.named_parameters(), lr=1e-3)
    if kind == "sgd":
        return torch.optim.SGD(cibext.param_groups(model, lr=0.1, estimator_lr=100))
    return torch.optim.AdamW(cibext.param_groups(model, lr=1e-3, estimator_lr=2e-3))


@pytest.mark.parametrize("when", ["given", "in create_optimizer"])
@pytest.mark.parametrize(
    ("kind", "rate"), [("lora+", 1e-3), ("all in one group", 1e-3), ("param_groups", 2e-3), ("sgd", 1e-3)]
)
def test_under_an_optimiser_of_the_users_the_critic_takes_one_step_of_its_own(kind, rate, when, tmp_path):
    class Own(Trainer):
        def create_optimizer(self):
            self.optimizer = own_optimizer(kind, self.model)

    model, batch = with_lora()
    handle = cibext.attach(model, beta=0.01)
    make = partial(Trainer, optimizers=(own_optimizer(kind, model), None)) if when == "given" else Own
    prepare_trainer(trainer := trainer_for(model, batch, tmp_path, make))
    start = weights(handle.cib)
    trainer.train()
    assert first_move(handle, start) == pytest.approx(rate, rel=1e-3)
    assert {p for group in trainer.optimizer.param_groups for p in group["params"]} <= set(model.parameters())
    trainer.train()  # and the settings last
    assert first_move(handle, start) == pytest.approx(2 * rate, rel=0.2)


@pytest.mark.parametrize("change", ["attach again", "and prepare again", "assign"])
def test_the_critic_that_the_model_has_when_training_starts_is_the_one_that_trains(change, tmp_path):
    trainer, handle = prepared(*with_lora(), tmp_path)
    trainer.train()
    old = handle.cib, weights(handle.cib)
    if change == "assign":
        trainer.model.cib = cibext.CIBLoss(16, normalize=True)
    else:
        handle.remove()
        handle = cibext.attach(trainer.model, normalize=True)
    if change == "and prepare again":
        prepare_trainer(trainer)
    start = weights(handle.cib)
    trainer.train()
    assert first_move(handle, start) == pytest.approx(1e-3, rel=1e-3)
    assert_close(weights(old[0]), old[1], rtol=0, atol=0)
    assert not any("cib" in name for name, _ in trainer.model.named_parameters())


def test_a_layer_that_is_unfrozen_after_prepare_trainer_trains(tmp_path):
    trainer, _ = prepared(*with_lora(), tmp_path)
    head = trainer.model.get_output_embeddings().requires_grad_()
    start = head.weight.detach().clone()
    trainer.train()
    assert not torch.equal(head.weight, start)


def test_the_critic_keeps_its_own_rate_under_a_warm_up_and_stays_in_float32(tmp_path):
    model, batch = with_lora()
    handle = cibext.attach(model, beta=0.01)
    batch["pixel_values"] = batch["pixel_values"].bfloat16()
    prepare_trainer(trainer := trainer_for(model.bfloat16(), batch, tmp_path, warmup_steps=1000))
    start = weights(handle.cib)
    trainer.train()
    assert {p.dtype for p in handle.cib.parameters()} == {torch.float32}
    assert first_move(handle, start) == pytest.approx(1e-3, rel=1e-3)


def test_a_plain_checkpoint_resumes_with_cib_and_the_other_way_round(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "constant"}
    whole = trainer_for(*with_lora(), tmp_path / "whole", max_steps=3, **options)
    whole.train()
    trainer, _ = prepared(*with_lora(), tmp_path, {"beta": 0}, max_steps=2, **options)
    with pytest.warns(UserWarning, match="checkpoint-1 holds no critic"):
        trainer.train(str(tmp_path / "whole" / "checkpoint-1"))
    (plain := trainer_for(*with_lora(), tmp_path, max_steps=3, **options)).train(True)
    assert_close(weights(plain.model), weights(whole.model), rtol=0, atol=0)
    with pytest.raises(ValueError, match="Resume with the trainable weights"):
        prepared(*with_lora(connector=False), tmp_path, {"tap": "final"})[0].train(str(tmp_path / "whole/checkpoint-1"))


@pytest.mark.filterwarnings("error:CIB")
def test_at_one_sample_a_step_a_queue_trains_the_critic_and_resumes_exactly(tmp_path):
    def run(folder, checkpoint=None):
        options = {"max_steps": 4, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2}
        trainer, handle = prepared(*with_lora(), folder, {"queue": 64}, gradient_checkpointing=True, **options)
        trainer.train(checkpoint)
        return snapshot(handle.cib), weights(trainer.model), handle.output.lower_vl

    whole = run(tmp_path)
    assert whole[0]["critic.queue.calls"][-5:].tolist() == [0, 1, 2, 3, 4] and whole[2] != 0
    assert_close(run(tmp_path / "again", str(tmp_path / "checkpoint-2")), whole, rtol=0, atol=0)


def test_the_best_model_comes_back_with_its_critic(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "label_names": ["labels"]}
    trainer, handle = prepared(*with_lora(), tmp_path, max_steps=3, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    best = torch.load(tmp_path / "checkpoint-1" / "cib_state.pt", weights_only=True)
    assert_close(weights(handle.cib), {name: best["weights"][name] for name in weights(handle.cib)}, rtol=0, atol=0)


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_plain_loop_goes_on_after_the_trainer(clone, tmp_path, without_clipping):
    model, batch = build("lxmert")
    prepared(model, batch, tmp_path)[0].train()
    model = clone(model)
    handle, optimizer = find_handle(model), torch.optim.AdamW(cibext.param_groups(model, lr=1e-3))
    start = weights(model.cib)
    with torch.no_grad():
        model.eval()(**batch)
    assert not handle.cib.training
    model.train()(**batch).loss.backward()
    optimizer.step()
    assert handle.cib.training
    assert first_move(handle, start) == pytest.approx(1e-3, rel=0.1)


@pytest.mark.parametrize("copied", ["before attach", "after attach"])
def test_dpo_syncs_its_reference_model(copied, tmp_path):
    trl = pytest.importorskip("trl")
    model, processor = chat.smolvlm()
    if copied == "after attach":
        cibext.attach(model, normalize=True)
    data = chat.dataset("prompt").rename_column("completion", "chosen")
    data = data.add_column("rejected", list(data["chosen"])[::-1])
    options = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "max_length": None}
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 3, "ref_model_mixup_alpha": 1.0, "max_steps": 3}
    args = trl.DPOConfig(str(tmp_path), per_device_train_batch_size=1, disable_tqdm=True, **options)
    trainer = trl.DPOTrainer(model, copy.deepcopy(model), args, train_dataset=data, processing_class=processor)
    if copied == "before attach":
        cibext.attach(model, normalize=True)
    prepare_trainer(trainer)
    trainer.train()
    assert find_handle(model).cib.queue  # a batch is one prompt, once for each answer
    assert_close(list(trainer.ref_model.parameters()), list(model.parameters()))


def test_no_steady_step_waits_for_the_device(tmp_path):
    def waits(trainer):
        counts = []
        with counting_waits() as counter:
            trainer.add_callback(Call(on_step_end=lambda step: counts.append(counter.count)))
            trainer.train()
        return counts[-1] - counts[1]

    options = {
        "max_steps": 12,
        "logging_steps": 100,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 2,
    }
    assert waits(prepared(*with_lora(), tmp_path, **options)[0]) == waits(
        trainer_for(*with_lora(), tmp_path, **options)
    )
