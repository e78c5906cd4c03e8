"""The stock Trainer: optimiser settings, logs, accumulation and resuming."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

import cibext
from cibext.backbones import prepare_trainer

from .families import assert_same, build
from .test_stacks import lora


def trainer_for(model, batch, folder, **options):
    rows = [{key: value[i] for key, value in batch.items()} for i in range(4)]
    defaults = {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "learning_rate": 1e-3, "max_grad_norm": 0.0}
    args = TrainingArguments(str(folder), **defaults | options)
    return Trainer(model=model, args=args, train_dataset=rows, eval_dataset=rows)


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def test_the_critic_moves_as_under_param_groups(tmp_path):
    (model, batch), (twin, _) = build("visualbert"), build("visualbert")
    handle = cibext.attach(model)
    cibext.attach(twin)
    start = weights(handle.cib)
    trainer = trainer_for(model, batch, tmp_path, weight_decay=0.1)
    prepare_trainer(trainer)
    prepare_trainer(trainer)
    trainer.train()
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0.0, 0.0]

    optimizer = torch.optim.AdamW(cibext.param_groups(twin, lr=1e-3), weight_decay=0.1)
    twin(**batch).loss.backward()
    optimizer.step()
    moved, expected = (
        torch.cat([(p - start[name]).flatten() for name, p in weights(each.cib).items()]) for each in (model, twin)
    )
    assert (moved - expected).norm() < 1e-3 * expected.norm()
    # One Adam step moves a weight by its rate, unless epsilon swallows the gradient.
    assert moved[moved != 0].abs().median().item() == pytest.approx(1e-2, rel=1e-3)


def test_the_terms_reach_the_history_and_every_callback_but_not_the_predictions(tmp_path):
    model, batch = build("vilt")
    handle = cibext.attach(model)
    terms, reported = [], []
    handle.cib.register_forward_hook(lambda module, args, out: terms.append(out))

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    trainer = trainer_for(
        model, batch, tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    trainer.add_callback(Reporter())
    prepare_trainer(trainer)
    trainer.train()
    for step in range(2):
        for name in cibext.CIBOutput._fields:
            mean = sum(getattr(out, name).item() for out in terms[2 * step : 2 * step + 2]) / 2
            assert (
                trainer.state.log_history[step][f"cib/{name}"] == reported[step][f"cib/{name}"] == pytest.approx(mean)
            )
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (4, 5)


# LXMERT and BLIP take **kwargs and ignore the token count, LLaVA and Idefics3 divide by it, and UNITER takes none.
@pytest.mark.parametrize("family", ["lxmert", "blip", "uniter", "llava", "paligemma"])
def test_accumulation_changes_neither_the_task_gradient_nor_the_regularisers(family, tmp_path):
    def update(beta, accumulation):
        model, batch = build(family)
        cibext.attach(model, beta=beta, terms="no_lower")  # the other terms are means over samples
        before = weights(model)
        options = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
        trainer_for(model, batch, tmp_path, optim="sgd", learning_rate=1.0, **options).train()
        return {name: value - before[name] for name, value in weights(model).items()}

    task, whole = update(0.0, 1), update(1.0, 1)
    assert_same(update(0.0, 4), task)
    assert_same(update(1.0, 4), whole)
    assert max((whole[name] - task[name]).abs().max() for name in task) > 0.1 * max(
        x.abs().max() for x in task.values()
    )


def test_the_regulariser_gets_the_same_share_of_a_step_as_the_task_loss():
    model, batch = build("llava")
    cibext.attach(model, beta=1.0)
    assert_close(model(**batch, num_items_in_batch=torch.tensor(20)).loss, model(**batch).loss * 8 / 20)


@pytest.mark.parametrize("family", ["lxmert", "idefics3"])
def test_resuming_reaches_the_same_weights(family, tmp_path):
    def run(seed, folder, checkpoint=None):
        model, batch = build(family)
        if family == "idefics3":
            model = lora(model, modules_to_save=["connector"])
        torch.manual_seed(seed)  # a critic that was not restored would show
        cibext.attach(model, lower="mine")
        trainer = trainer_for(model, batch, tmp_path / folder, max_steps=3, save_strategy="steps", save_steps=2)
        prepare_trainer(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model.state_dict()

    expected = run(1, "whole")
    assert_close(run(2, "resumed", str(tmp_path / "whole" / "checkpoint-2")), expected, rtol=0, atol=0)
    if family == "idefics3":
        state = torch.load(tmp_path / "whole" / "checkpoint-2" / "optimizer.pt", weights_only=True)
        assert "format_version" in state["cibext.cib"]
        assert b"cib." not in (tmp_path / "whole" / "checkpoint-2" / "adapter_model.safetensors").read_bytes()


def test_set_ups_that_would_drop_the_regulariser_are_refused(tmp_path):
    model, batch = build("llava")
    with pytest.raises(ValueError, match="no CIB attached"):
        prepare_trainer(trainer_for(model, batch, tmp_path))
    cibext.attach(model)
    with pytest.raises(ValueError, match="label smoothing"):
        prepare_trainer(trainer_for(model, batch, tmp_path, label_smoothing_factor=0.1))
