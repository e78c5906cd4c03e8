"""Validation and augmentation, on the answer classifiers."""

import json

import numpy as np
import pytest
import transformers as hf
from PIL import Image

from cibext.vqa import Question, read_questions
from cibext.vqa._audit.splits import hold_out
from cibext.vqa._config import Settings
from cibext.vqa._data import corruptions
from cibext.vqa._training import trainer, validation
from cibext.vqa._training.augment import Augmenter

from .files import write
from .test_generative import Stopped, stop_at


def scripted(monkeypatch, scores):
    """Validation gives these scores in turn."""
    remaining = iter(scores)
    monkeypatch.setattr(validation, "mean_accuracy", lambda rows: next(remaining))


def weights(run):
    return (run / "model.safetensors").read_bytes()


@pytest.mark.parametrize("backbone", ["lxmert", "vilt"])
def test_the_score_is_that_of_predict_and_training_goes_on_as_without_it(toy, tmp_path, cli, backbone):
    plain = toy.train(tmp_path / "plain", "--epochs", 4, backbone=backbone)
    log = toy.train(tmp_path / "run", "--epochs", 4, "--validation", "Test", backbone=backbone)
    assert [entry["loss"] for entry in log] == [entry["loss"] for entry in plain]
    scores = {entry["epoch"]: entry["validation"] for entry in log if "validation" in entry}
    assert list(scores) == [1, 2, 3, 4]
    toy.predict(tmp_path / "run")
    said = cli(
        "score", "--annotations", toy.questions, "--predictions", tmp_path / "run" / "predictions.json", "--json"
    )
    assert json.loads(said.splitlines()[0])["accuracy"] == max(scores.values())
    cli("plot", "losses", "--model", tmp_path / "run", "--output", tmp_path / "curves.svg")
    assert "validation" in (tmp_path / "curves.svg").read_text()


def test_a_run_stops_early_and_ends_with_its_best_weights_also_after_a_kill(toy, tmp_path, monkeypatch, cli):
    constant = ["--schedule", "constant", "--save-steps", 2]
    toy.train(tmp_path / "two epochs", *constant, backbone="updn")
    options = [*constant, "--epochs", 9, "--validation", "test", "--patience", 2]
    scripted(monkeypatch, [10.0, 30.0, 20.0, 20.0, 30.0])  # the third twice, since the kill comes before its checkpoint
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, trainer.RunTrainer, "compute_loss", 10)
        toy.train(tmp_path / "run", *options, backbone="updn")
    said = cli(*toy.train_arguments(tmp_path / "run", *options, backbone="updn"))
    assert "trained for 12 steps" in said and "kept step 6, with 30.00%" in said and "validation 20.00%" in said
    assert weights(tmp_path / "run") == weights(tmp_path / "two epochs")
    assert not (tmp_path / "run" / "best.safetensors").exists()


def test_a_checkpoint_answers_as_the_run_would_have(toy, tmp_path, monkeypatch, cli):
    options = ["--schedule", "constant", "--save-steps", 6, "--cib", "--dvqa", "--tau", 1]
    toy.train(tmp_path / "short", *options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, trainer.RunTrainer, "compute_loss", 7)
        toy.train(tmp_path / "long", *options, "--epochs", 5)
    cli("predict", *toy.data, "--model", tmp_path / "long" / "checkpoint-6", "--output", tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text()) == toy.predict(tmp_path / "short")


def test_a_transformers_classifier_answers_from_its_labels(toy, tmp_path, cli):
    toy.train(run := tmp_path / "run", backbone="vilt")
    answers = json.loads((run / "run.json").read_text())["answers"]
    hf.ViltForQuestionAnswering.from_pretrained(run, id2label=dict(enumerate(answers))).save_pretrained(
        tmp_path / "hub"
    )
    hf.AutoTokenizer.from_pretrained(run).save_pretrained(tmp_path / "hub")
    cli("predict", *toy.data, "--model", tmp_path / "hub", "--output", tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text()) == toy.predict(run)


@pytest.mark.parametrize(("scores", "warns"), [([50.0, 40.0], True), ([40.0, 50.0], False)])
def test_a_fall_after_tau_warns(toy, tmp_path, monkeypatch, cli, scores, warns):
    scripted(monkeypatch, scores)
    said = cli(*toy.train_arguments(tmp_path, "--dvqa", "--tau", 1, "--validation", "test"))
    assert ("fell from 50.00 to 40.00 after D-VQA" in said, "fell" in said) == (warns, warns)


def test_a_share_is_held_out_by_image_and_a_file_that_shares_images_warns(toy, tmp_path, cli):
    questions = read_questions(toy.questions)
    kept, held = hold_out(questions, 0.25)
    assert (len(kept), len(held)) == (18, 6) and not {q.image_id for q in kept} & {q.image_id for q in held}
    assert set(hold_out(questions[::-1], 0.25)[1]) == set(held)
    said = cli(*toy.train_arguments(tmp_path / "share", "--validation", 0.25))
    assert "14 questions" in said and "on 4 validation questions" in said and "also occur" not in said

    rows = [{"image": name, "question": "Color?", "answer": "red"} for name in ("0.png", "9.png")]
    file = write(tmp_path / "val.json", rows)
    assert "1 validation images also occur in training (0.png)" in cli(
        *toy.train_arguments(tmp_path / "file", "--validation", file)
    )
    write(file, [rows[0], rows[1] | {"answer": "blue"}])
    assert "validation questions differ" in cli(*toy.train_arguments(tmp_path / "file", "--validation", file), status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--validation", "dev"], "no split (there are test, train)"),
        (["--validation", "1.5"], "no share between 0 and 1"),
        (["--validation", "train"], "leaves no question"),
        (["--patience", 2], "without --validation"),
        (["--lora"], "--lora would do nothing for an answer classifier"),
    ],
)
def test_flags_that_do_not_fit_are_named(toy, tmp_path, cli, options, message):
    assert message in cli(*toy.train_arguments(tmp_path / "run", *options), status=2)


def test_edited_copies_and_rephrasings_are_held_out_with_their_scene():
    plain = [Question(question_id=i, image_id=i, group=str(i // 2)) for i in range(40)]
    edits = [Question(question_id=i, image_id=f"{i:012}_{9:012}", perturbation="edit") for i in range(40)]
    kept, held = ({q.question_id // 2 for q in side} for side in hold_out(plain + edits, 0.25))
    assert (len(kept), len(held)) == (15, 5)
    alone = [Question(question_id=i, image_id=i) for i in range(40)]
    assert hold_out(alone, 0.25) == hold_out(alone, 0.25, by_name=True)


@pytest.mark.parametrize("start", ["", "<image>\n"])
def test_augmentation_leaves_the_options_whole(start):
    line, options = "Which animal stands beside the fence?", "\nA. black horse\n\nB.  white sheep"
    for rates in {"typos": 0.9}, {"drop_words": 0.5}:
        changed = Augmenter(Settings(**rates)).text(start + line + options, 0)
        assert changed.startswith(start) and changed.endswith(options) and line not in changed


def test_corruptions_have_their_rates_and_scales():
    rng, words = np.random.default_rng(0), ["what", "colour", "is", "42", "Sky?"] * 400
    assert len(corruptions.drop_words(" ".join(words), 0.2, rng).split()) == pytest.approx(1600, abs=60)
    assert corruptions.drop_words("why not", 1.0, rng) == "why not"
    typed = corruptions.add_typos(" ".join(words), 0.5, rng).split()
    changed = [old for old, new in zip(words, typed, strict=True) if old != new]
    assert set(changed) == {"what", "colour", "Sky?"} and len(changed) == pytest.approx(600, abs=60)
    grey = Image.new("RGB", (64, 64), (128, 128, 128))
    assert np.asarray(corruptions.noisy_image(grey, 0.1, rng)).std() == pytest.approx(25.5, rel=0.05)
    features = 7 * rng.standard_normal((64, 64), np.float32)
    assert (corruptions.noisy_features(features, 0.5, rng) - features).std() == pytest.approx(3.5, rel=0.05)


@pytest.mark.parametrize(
    ("flag", "backbone"),
    [("--drop-words", "lxmert"), ("--typos", "updn"), ("--image-noise", "lxmert"), ("--image-noise", "vilt")],
)
def test_augmentation_differs_by_epoch_and_is_repeated_on_resuming(toy, tmp_path, monkeypatch, flag, backbone):
    batches, original = [], trainer.RunTrainer.compute_loss

    def watched(self, model, inputs, **kwargs):
        order = (inputs["image_ids"] * 99 + inputs["labels"].argmax(1)).argsort()
        batches.append({key: value[order].tolist() for key, value in inputs.items() if "ids" in key or value.dim() > 2})
        return original(self, model, inputs, **kwargs)

    monkeypatch.setattr(trainer.RunTrainer, "compute_loss", watched)
    options = [flag, 0.5, "--batch-size", 18, "--save-steps", 1]
    toy.train(tmp_path / "whole", *options, backbone=backbone)
    assert batches[0] != batches[1] and batches[0]["image_ids"] == batches[1]["image_ids"]
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, trainer.RunTrainer, "compute_loss", 2)
        toy.train(tmp_path / "run", *options, backbone=backbone)
    toy.train(tmp_path / "run", *options, backbone=backbone)
    assert batches[2:] == batches[:2]
