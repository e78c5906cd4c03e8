"""`add_sample_loss` under TRL's SFTTrainer and the stock Trainer."""

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close

import cibext
from cibext.dvqa import DVQA, add_sample_loss
from python_tests.backbones import chat
from python_tests.backbones.families import assert_same, attach, build, gradients
from python_tests.backbones.test_trainer import trainer_for, weights
from python_tests.backbones.test_trl import lora, sft

# A random model gives an answer so little likelihood that only a huge weight shows.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:known_answers", "ignore:With sample_weight")
# In batches of two, taken in order, each row has one partner: no draw matters.
PAIRS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}


def update(make_trainer, weight, cib=None, **options):
    trainer = make_trainer()
    before = weights(trainer.model)
    if cib == "first":
        attach(trainer.model, normalize=True)
        cibext.backbones.prepare_trainer(trainer)
    add_sample_loss(trainer, tau=0, sample_weight=weight, **options)
    if cib == "last":
        attach(trainer.model, normalize=True)
        cibext.backbones.prepare_trainer(trainer)
    trainer.train()
    after = weights(trainer.model)
    return {name: value - after[name] for name, value in before.items()}, trainer.state.log_history[0]


def assert_the_step_gains_the_mean(make_trainer, model, batches, **options):
    sample = sum(DVQA(model, tau=0)(**batch).terms["sample"] for batch in batches) / 2
    weight = 1 / sample.item()
    (task, _), (whole, log) = (update(make_trainer, each, **options) for each in (0.0, weight))
    grads = gradients(model, weight * sample)
    expected = {name: grads.get(name, torch.zeros_like(p)) for name, p in model.named_parameters()}
    assert_same({name: whole[name] - task[name] for name in task}, expected, rtol=1e-3)
    assert log["dvqa/sample"] == pytest.approx(sample.item(), rel=1e-3, abs=0)
    return task


@pytest.mark.parametrize(
    ("layout", "cib", "options"),
    [
        ("prompt", None, {}),
        ("messages", "first", {}),
        ("prompt", "last", {"label_smoothing_factor": 0.1, "loss_type": "nll"}),
    ],
)
def test_under_trl_a_step_gains_the_mean_over_its_batches(layout, cib, options, tmp_path):
    def make():
        return sft(*chat.smolvlm(), tmp_path, chat.dataset(layout), **PAIRS, **options)

    rows = list(chat.dataset("prompt"))
    batches = [sft(*chat.smolvlm(), tmp_path).data_collator(part) for part in (rows[:2], rows[2:])]
    assert_the_step_gains_the_mean(make, chat.smolvlm()[0], batches, cib=cib)


def test_blips_task_loss_and_sample_loss_are_both_means_under_accumulation(tmp_path):
    model, batch = build("blip")
    batches = [{key: value[rows] for key, value in batch.items()} for rows in (slice(2), slice(2, 4))]
    task = assert_the_step_gains_the_mean(
        lambda: trainer_for(*build("blip"), tmp_path, optim="sgd", learning_rate=1.0, **PAIRS), model, batches
    )
    expected = gradients(model, model(**batch).loss)
    assert_same({name: task[name] for name in expected}, expected, rtol=1e-3)


def test_with_lora_it_starts_at_tau_saves_as_usual_and_resumes(tmp_path):
    def run(folder, checkpoint=None):
        options = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-2, "save_strategy": "steps"}
        trainer = sft(*chat.smolvlm(), tmp_path / folder, peft_config=lora(), save_steps=1, **options)
        add_sample_loss(trainer, tau=1, answer_aware=True, sample_weight=1e12)
        trainer.train(checkpoint)
        trainer.evaluate(chat.dataset("prompt"))
        return trainer

    whole = run("whole")
    assert [entry["dvqa/sample"] > 0 for entry in whole.state.log_history[:3]] == [False, True, True]
    assert_close(
        weights(run("resumed", str(tmp_path / "whole" / "checkpoint-2")).model), weights(whole.model), rtol=0, atol=0
    )
    loaded = PeftModel.from_pretrained(chat.smolvlm()[0], tmp_path / "whole" / "checkpoint-3", is_trainable=True)
    assert_close(weights(loaded), weights(whole.model))


def test_answer_aware_spares_rows_that_share_an_answer(tmp_path):
    def make():
        answer = chat.dataset("prompt")[0]["completion"]  # `map` pickles all that its function refers to
        same = chat.dataset("prompt").map(lambda row: {"completion": answer})
        return sft(*chat.smolvlm(), tmp_path, same)

    assert update(make, 1.0, answer_aware=True)[1]["dvqa/sample"] == 0 < update(make, 1.0)[1]["dvqa/sample"]


def test_set_ups_without_a_sample_loss_are_refused(tmp_path):
    model, processor = chat.smolvlm()
    with pytest.raises(AttributeError, match="add_sample_loss"):
        sft(DVQA(model, tau=0), processor, tmp_path)
    with pytest.raises(ValueError, match="at least 2"):
        add_sample_loss(sft(model, processor, tmp_path, per_device_train_batch_size=1), tau=0)
    with pytest.raises(ValueError, match="for generative models"):
        add_sample_loss(trainer_for(*build("lxmert"), tmp_path), tau=0)
    add_sample_loss(trainer := sft(model, processor, tmp_path), tau=0)
    with pytest.raises(RuntimeError, match="already"):
        add_sample_loss(trainer, tau=0)
