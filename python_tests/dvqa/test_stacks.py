"""DVQA inside DDP, Trainer, torch.compile, activation checkpointing and LoRA."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from cibext.dvqa import DVQA
from python_tests.backbones.families import attach, gradients
from python_tests.backbones.test_stacks import enable_checkpointing
from python_tests.ranks import on_two_ranks

from .test_algorithm import build


def rank_gradients(module, dvqa, rank, epoch, batch, targets):
    """Rank 1 holds a single row, so only rank 0 has negatives."""
    rows = slice(3, 4) if rank else slice(0, 3)
    torch.manual_seed(epoch)
    dvqa.set_epoch(epoch)
    return gradients(dvqa, module(**{key: value[rows] for key, value in batch.items()}, labels=targets[rows]).loss)


def run_rank(rank):
    for family in ("updn", "lxmert", "blip", "llava"):
        model, batch, targets = build(family)
        attach(model, beta=0.1)
        dvqa = DVQA(model, tau=2)
        wrapped = torch.nn.parallel.DistributedDataParallel(dvqa, find_unused_parameters=family != "updn")
        twin = DVQA(build(family)[0], tau=2)
        attach(twin.model, beta=0.1)
        for epoch in range(4):
            for module in (dvqa, twin):  # a single row reads UpDn's running statistics, which differ between ranks
                for layer in module.modules():
                    if isinstance(layer, torch.nn.BatchNorm1d):
                        layer.momentum = 0
            twin.load_state_dict(dvqa.state_dict())
            first, second = (rank_gradients(twin, twin, r, epoch, batch, targets) for r in (0, 1))
            expected = {name: (first[name] + second[name]) / 2 for name in first}
            torch.testing.assert_close(rank_gradients(wrapped, dvqa, rank, epoch, batch, targets), expected)
    with pytest.raises(ValueError, match="DDP around DVQA"):
        DVQA(torch.nn.parallel.DistributedDataParallel(build()[0]), tau=0)


def test_two_ranks_average_their_gradients_across_tau(tmp_path):
    on_two_ranks(run_rank, tmp_path)


def trainer_for(folder, *, tau=1, cib=True, **changes):
    model, batch, targets = build("lxmert")
    if cib:
        attach(model, beta=0.1)
    dvqa = DVQA(model, tau=tau)
    batch |= {"labels": targets, "image_ids": torch.arange(4)}
    rows = [{key: value[row % 4] for key, value in batch.items()} for row in range(8)]
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    settings |= {"save_steps": 1, "remove_unused_columns": False, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(folder, **settings | changes)
    return Trainer(dvqa, arguments, train_dataset=rows, callbacks=[dvqa.trainer_callback()])


def test_trainer_switches_at_tau_logs_terms_and_resumes_to_the_same_weights(tmp_path):
    whole = trainer_for(tmp_path / "whole")
    whole.train()
    logs = [entry for entry in whole.state.log_history if "loss" in entry]
    assert [entry["dvqa/sample"] > 0 for entry in logs] == [False, False, True, True]
    for entry in logs:
        parts = sum(entry[f"dvqa/{name}"] for name in ("vqa", "question", "vision", "debiased", "contrastive", "cib"))
        assert entry["loss"] == pytest.approx(parts + 3 * entry["dvqa/sample"], rel=1e-4)
    assert whole.predict(whole.train_dataset).predictions.shape == (8, 5)
    for step in (1, 2, 3):  # before, at and after tau
        resumed = trainer_for(tmp_path / "resumed", save_strategy="no")
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{step}"))
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_trainer_averages_over_accumulation_steps(tmp_path):
    settings = {"tau": 9, "cib": False, "max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "save_strategy": "no"}
    one = trainer_for(tmp_path, per_device_train_batch_size=8, **settings)
    four = trainer_for(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings)
    one.train()
    four.train()
    torch.testing.assert_close(one.model.state_dict(), four.model.state_dict())
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        trainer_for(tmp_path, remove_unused_columns=True).train()


@pytest.mark.parametrize("family", ["updn", "visualbert"])
def test_compiled_equals_eager_across_tau(family):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=1)
    compiled = torch.compile(dvqa, backend="eager")
    for epoch in (0, 1, 2):
        eager = rank_gradients(dvqa, dvqa, 0, epoch, batch, targets)
        torch.testing.assert_close(rank_gradients(compiled, dvqa, 0, epoch, batch, targets), eager)
    torch.compiler.reset()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["vilt", "blip", "idefics3"])
def test_activation_checkpointing_changes_no_gradient(family, reentrant):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=0)
    expected = rank_gradients(dvqa, dvqa, 0, 0, batch, targets)
    enable_checkpointing(model, reentrant)
    torch.testing.assert_close(rank_gradients(dvqa, dvqa, 0, 0, batch, targets), expected)


def test_lora_and_the_branches_train_together():
    peft = pytest.importorskip("peft")
    model, batch, targets = build("vilt")
    dvqa = DVQA(
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["value"], modules_to_save=["classifier"])), tau=0
    )
    trained = set(gradients(dvqa, dvqa(**batch, labels=targets).loss))
    assert trained == {name for name, parameter in dvqa.named_parameters() if parameter.requires_grad}
    assert all(any(part in name for name in trained) for part in ("lora_", "classifier", "branches."))
