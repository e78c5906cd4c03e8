"""transformers' Trainer and subclasses of it: the update, optimiser settings, logs and resuming."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

import cibext
from cibext.backbones import prepare_trainer

from .families import IMAGE_TOKEN, assert_same, attach, build, gradients
from .test_stacks import lora


def trainer_for(model, batch, folder, make=Trainer, **options):
    rows = [{key: value[i] for key, value in batch.items()} for i in range(4)]
    defaults = {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "learning_rate": 1e-3, "max_grad_norm": 0.0}
    args = TrainingArguments(str(folder), **defaults | options)
    return make(model=model, args=args, train_dataset=rows, eval_dataset=rows)


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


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
@pytest.mark.parametrize("family", ["lxmert", "blip", "uniter", "llava"])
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
    attach(model, beta=1.0)
    assert_close(model(**batch, num_items_in_batch=torch.tensor(20)).loss, model(**batch).loss * 8 / 20)


@pytest.mark.parametrize("family", ["lxmert", "idefics3"])
def test_resuming_reaches_the_same_weights(family, tmp_path):
    def run(seed, folder, checkpoint=None):
        model, batch = build(family)
        if family == "idefics3":
            model = lora(model, modules_to_save=["connector"])
        torch.manual_seed(seed)  # a critic that was not restored would show
        handle = cibext.attach(model, beta=1e-2, lower="mine")
        trainer = trainer_for(model, batch, tmp_path / folder, max_steps=3, save_strategy="steps", save_steps=2)
        prepare_trainer(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model.state_dict(), handle.cib.state_dict()

    expected = run(1, "whole")
    assert_close(run(2, "resumed", str(tmp_path / "whole" / "checkpoint-2")), expected, rtol=0, atol=0)


def cib_update(folder, accumulation=4, family="llava", make=Trainer, attach=None, **options):
    """What one SGD step owes to CIB, where answers differ in length."""

    def update(beta):
        model, batch = build(family)
        if family == "llava":
            batch["labels"][0, -1] = -100
        before = weights(model)
        handle = cibext.attach(model, beta=beta, terms="no_lower", **attach or {})
        sizes = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
        trainer = trainer_for(model, batch, folder, make, optim="sgd", learning_rate=1.0, **sizes, **options)
        trainer.handle = handle
        prepare_trainer(trainer)
        trainer.train()
        trainer.evaluate()
        return {name: before[name] - value for name, value in weights(model).items()}

    task, whole = update(0.0), update(1.0)
    return {name: whole[name] - task[name] for name in task}


def cib_gradient(family="llava"):
    model, batch = build(family)
    if family == "llava":
        batch["labels"][0, -1] = -100
    handle = cibext.attach(model, beta=1.0, terms="no_lower")
    model(**batch)
    grads = gradients(model, handle.output.loss)
    return {name: grads.get(name, torch.zeros_like(p)) for name, p in model.named_parameters()}


def token_loss(outputs, labels, num_items_in_batch=None):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return losses / (num_items_in_batch or 1)


def subclass(extra=lambda self: 0, forward=lambda model, inputs: model(**inputs)):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = forward(model, inputs)
            loss = token_loss(outputs, labels, num_items_in_batch) + extra(self)
            return (loss, outputs) if return_outputs else loss

    return Own


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss / self.args.gradient_accumulation_steps
        loss.backward()
        return loss.detach()


WAYS = {
    "no accumulation": {"accumulation": 1},
    "plain": {},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "compute_loss_func": {"make": partial(Trainer, compute_loss_func=token_loss)},
    "a subclass that knows nothing of CIB": {"make": subclass()},
    "a subclass that calls the model twice": {"make": subclass(forward=lambda m, x: [m(**x), m(**x)][0])},
    "a subclass that adds it as well": {"make": subclass(lambda self: self.handle.scaled_loss())},
    "add_to_loss=False": {"make": subclass(lambda self: self.handle.scaled_loss()), "attach": {"add_to_loss": False}},
    "its own training_step": {"make": OwnStep},
    "compiled": {"torch_compile_backend": "aot_eager", "family": "lxmert", "accumulation": 2},
    "a classifier": {"family": "lxmert"},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_step_gains_the_regularisers_gradient_on_the_whole_batch(way, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # TrainingArguments may write it, for the whole process
    assert_same(cib_update(tmp_path, **WAYS[way]), cib_gradient(WAYS[way].get("family", "llava")), rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attach": {"add_to_loss": False}}, "did not reach the loss"),
        ({"attach": {"add_to_loss": False}, "make": OwnStep}, "did not reach the loss"),
        ({"make": subclass(forward=lambda model, inputs: model.forward(**inputs))}, "did not run"),
    ],
)
def test_a_first_step_without_the_regulariser_raises(options, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        cib_update(tmp_path, **options)


def test_adding_the_unscaled_term_under_accumulation_warns(tmp_path):
    own = subclass(lambda self: self.handle.output.loss)
    with pytest.warns(UserWarning, match=r"each of 4 accumulated.*scaled_loss"):
        cib_update(tmp_path, make=own, attach={"add_to_loss": False})


def test_only_what_was_applied_is_logged(tmp_path):
    model, batch = build("llava")
    handle = cibext.attach(model, add_to_loss=False)
    own = subclass(lambda self: handle.scaled_loss() if self.state.global_step != 1 else 0)
    trainer = trainer_for(model, batch, tmp_path, own, max_steps=3)
    prepare_trainer(trainer)
    trainer.train()
    counts = [sum(key.startswith("cib/") for key in entry) for entry in trainer.state.log_history[:3]]
    assert counts == [7, 0, 7]
    assert trainer.state.log_history[2]["cib/gradient_ratio"] == pytest.approx(handle.gradient_ratio)
    with pytest.raises(RuntimeError, match="given to attach"):
        handle.scaled_loss()
    handle.remove()
    with pytest.raises(ValueError, match="no CIB attached"):
        prepare_trainer(trainer)


def test_a_question_mask_column_is_kept_or_missed_aloud(tmp_path):
    model, batch = build("llava")
    handle = cibext.attach(model)
    batch["question_mask"] = (batch["labels"] == -100) & (batch["input_ids"] != 1)
    model(**batch)
    expected = handle.output.upper_l
    trainer = trainer_for(model, batch, tmp_path, subclass(forward=lambda m, x: m(**x | {"question_mask": None})))
    prepare_trainer(trainer)
    trainer.train()
    assert_close(handle.output.upper_l, expected)

    def forgetful(rows):
        return {key: value for key, value in default_data_collator(rows).items() if key != "question_mask"}

    trainer = trainer_for(model, batch, tmp_path, partial(Trainer, data_collator=forgetful))
    prepare_trainer(trainer)
    with pytest.raises(ValueError, match="the collator drops it"):
        trainer.train()


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("lacks", ["labels", "image", "question", "everything"])
def test_no_degenerate_batch_turns_the_weights_to_nan(lacks, prepared, tmp_path):
    model, batch = build("llava")
    if lacks in ("labels", "everything"):
        batch["labels"][:] = -100
    if lacks in ("image", "everything"):
        del batch["pixel_values"]
        batch["input_ids"][batch["input_ids"] == IMAGE_TOKEN] = 7
    if lacks in ("question", "everything"):
        batch["question_mask"] = torch.zeros_like(batch["input_ids"])
    cibext.attach(model, normalize=True, noise_std=0.1)
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "remove_unused_columns": False, "max_grad_norm": 1.0}
    trainer = trainer_for(model, batch, tmp_path, **options)
    if prepared:
        prepare_trainer(trainer)
    trainer.train()
    assert all(p.isfinite().all() for p in model.parameters())
    assert all(math.isfinite(value) for key, value in trainer.state.log_history[0].items() if "cib" in key)
