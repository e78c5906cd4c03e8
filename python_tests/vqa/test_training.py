import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import cibext
from cibext.cli import main
from cibext.dvqa import DVQA
from cibext.vqa import read_questions
from cibext.vqa._config import Loading
from cibext.vqa._families import CLASSIFIERS, Padded
from cibext.vqa._training import driver, trainer
from cibext.vqa._training.classifier import job as classifier
from cibext.vqa._training.classifier.predict import Predictor

from .conftest import CONFIGS, ONE_LAYER
from .files import asked, write

BOTH = ("--cib", "--beta", 0.01, "--hidden-dim", 8, "--dvqa", "--tau", 1)


def weights(run):
    return load_file(run / "model.safetensors")


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(weights(first), weights(second), **tolerance or {"rtol": 0, "atol": 0})


@pytest.mark.parametrize("backbone", CLASSIFIERS)
def test_every_backbone_trains_and_answers_the_same_at_any_batch_size(toy, tmp_path, backbone):
    log = toy.train(tmp_path, *BOTH, backbone=backbone)
    assert [entry["sample"] > 0 for entry in log] == [False] * 3 + [True] * 3
    for entry in log:
        parts = sum(entry[name] for name in ("vqa", "question", "vision", "debiased", "contrastive", "cib/loss"))
        assert entry["loss"] == pytest.approx(parts + 3 * entry["sample"], rel=1e-5)
        terms = entry["cib/upper_v"] + entry["cib/upper_l"] - entry["cib/lower_vl"] + entry["cib/skl"]
        assert not {"cib", "upper_v", "upper_l", "lower_vl", "skl"} & set(entry)
        assert entry["cib/loss"] == pytest.approx(0.01 * terms, rel=1e-4)
        assert entry["cib/gradient_ratio"] > 0

    results = toy.predict(tmp_path, "--bias-weights", tmp_path / "bias.json")
    assert [list(row) for row in results] == [["question_id", "answer"]] * 6
    bias = json.loads((tmp_path / "bias.json").read_text())
    assert (list(bias["question"]), list(bias["vision"])) == (["color", "is"], ["9.png", "10.png", "11.png"])

    joint = []
    for batch_size in 1, 6:  # padding of words, regions and pixels must not matter
        loading = Loading(features=[toy.folder / "features"], images=[toy.folder / "images"], batch_size=batch_size)
        predictor = Predictor(tmp_path, read_questions(toy.questions, split="test"), loading, tmp_path)
        joint.append(predictor.joint_features())
        if backbone != "vilt":
            attention = predictor.attention()
            assert [sum(row[:count]) for row, count in zip(attention, [3, 3, 4, 4, 5, 5], strict=True)] == (
                pytest.approx([1] * 6)
            )
    torch.testing.assert_close(*joint, rtol=1e-4, atol=1e-5)


def test_box_encodings_of_the_original_models():
    features, boxes = torch.tensor([[[2.0], [4.0], [0.0]]]), torch.tensor([0.1, 0.2, 0.5, 0.7]).expand(1, 3, 4)
    batch = Padded(torch.tensor([[5]]), torch.tensor([[1]]), features, boxes, torch.tensor([[1, 1, 0]]))
    uniter, vilbert, vlbert = (CLASSIFIERS[name].inputs(batch) for name in ("uniter", "vilbert", "vlbert"))
    assert uniter["img_pos_feat"][0, 0].tolist() == pytest.approx([0.1, 0.2, 0.5, 0.7, 0.4, 0.5, 0.2])
    assert (vilbert["input_imgs"][0, 0].item(), vilbert["image_loc"][0, 0].tolist()) == (3, [0, 0, 1, 1, 1])
    assert vlbert["boxes"][0, [0, 3]].tolist() == [[0, 0, 1, 1, 3], [-2] * 5]


def test_a_trained_run_is_right_and_loads_without_cibext(toy, trained):
    assert [row["answer"] for row in toy.predict(trained)] == ["red", "yes", "lime", "no", "blue", "no"]
    model, report = transformers.LxmertForQuestionAnswering.from_pretrained(trained, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), weights(trained))


def test_a_run_can_start_from_another(toy, trained, tmp_path):
    toy.train(tmp_path, "--model", trained, "--lr", 0, "--epochs", 1)
    assert_same_weights(tmp_path, trained)


@pytest.mark.parametrize("backbone", CLASSIFIERS)
def test_a_finished_run_keeps_its_head_row_by_answer(toy, tmp_path, backbone):
    def scores(run):
        loading = Loading(features=[toy.folder / "features"], images=[toy.folder / "images"])
        p = Predictor(run, read_questions(toy.questions, split="test"), loading, tmp_path)
        rows = torch.tensor(p._each(lambda batch: p._adapter.run(p._model, batch).scores))
        return dict(zip(p._answers, rows.T, strict=True))

    answers = write(tmp_path / "answers.json", ["new", "Blue", "yes", "red", "no"])  # as many as before
    toy.train(tmp_path / "first", "--epochs", 1, backbone=backbone)
    # A step in training mode moves UpDn's batch statistics even at a rate of 0, so both take the same one.
    again = ["--model", tmp_path / "first", "--lr", 0, "--epochs", 1, "--batch-size", 18]
    toy.train(tmp_path / "same", *again, backbone=backbone)
    toy.train(tmp_path / "other", *again, "--answers", answers, backbone=backbone)
    first = {key: value for key, value in weights(tmp_path / "first").items() if not key.startswith("normal.")}
    torch.testing.assert_close({key: weights(tmp_path / "same")[key] for key in first}, first, rtol=0, atol=0)
    before, after = scores(tmp_path / "same"), scores(tmp_path / "other")
    for answer in "Blue", "yes", "red", "no":
        torch.testing.assert_close(after[answer], before[answer.lower()])


def test_edited_images_are_predicted_with_their_image_id(toy, trained, tmp_path):
    questions = write(tmp_path / "q.json", {"questions": [asked(1, 9, "Color?"), asked(1, 10, "Color?")]})
    flags = ["--questions", questions, "--features", toy.folder / "features", "--output", tmp_path / "p.json"]
    assert main(["predict", "--model", str(trained), *map(str, flags)]) == 0
    assert json.loads((tmp_path / "p.json").read_text()) == [
        {"question_id": 1, "answer": "red", "image_id": 9},
        {"question_id": 1, "answer": "lime", "image_id": 10},
    ]


class Stopped(BaseException):
    pass


@pytest.fixture(scope="module")
def uninterrupted(toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    toy.train(run, *BOTH, "--lower", "mine", "--epochs", 3)
    return run


@pytest.mark.parametrize(
    ("owner", "method", "call", "resumes_from"),
    [
        (trainer.RunTrainer, "compute_loss", 1, None),  # before any checkpoint
        (trainer.RunTrainer, "compute_loss", 6, 4),  # inside an epoch, after tau
        (trainer.RunTrainer, "_save_rng_state", 4, 6),  # inside a checkpoint; the one before ends an epoch
        (trainer._Checkpoints, "on_save", 2, 2),  # a checkpoint written but not yet marked
        (classifier, "write_weights", 2, 9),  # inside the final files
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights(
    toy, uninterrupted, tmp_path, monkeypatch, capsys, owner, method, call, resumes_from
):
    options, original, calls = (*BOTH, "--lower", "mine", "--epochs", 3, "--save-steps", 2), getattr(owner, method), []

    def stop(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise Stopped
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, stop)
    with pytest.raises(Stopped):
        toy.train(tmp_path, *options)
    monkeypatch.undo()
    log = toy.train(tmp_path, *options)
    messages = capsys.readouterr().err
    assert f"resuming from checkpoint-{resumes_from}\n" in messages if resumes_from else "resuming" not in messages
    assert_same_weights(tmp_path, uninterrupted)
    assert log == json.loads((uninterrupted / "log.json").read_text())
    assert not list(tmp_path.glob("checkpoint-*"))


def test_two_processes_killed_in_a_checkpoint_resume_to_one_processs_weights(toy, tmp_path):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = write(tmp_path / "config.json", CONFIGS["lxmert"] | quiet)
    # Under tiny gradients, such as a key bias's, Adam would turn rounding noise into full steps: so compare losses.
    options = ["--config", config, "--cib", "--beta", 0.01, "--gather", "--batch-size", 6, "--save-steps", 2]
    script = tmp_path / "killed.py"
    script.write_text(
        "import os, signal, sys, pathlib\n"
        "from cibext.cli import main\n"
        "from cibext.vqa._training.trainer import RunTrainer\n"
        "save = RunTrainer._save_rng_state\n"
        "def die(self, folder):\n"
        "    if folder.endswith('-4'):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    save(self, folder)\n"
        "RunTrainer._save_rng_state = die\n"
        "main(sys.argv[1:])\n"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = toy.train_arguments(tmp_path / "two", *options)
    environment = os.environ | {"PYTHONPATH": str(Path(cibext.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    killed, resumed = (
        subprocess.run([*torchrun, *program, *arguments], capture_output=True, text=True, env=environment, timeout=300)
        for program in ([script], ["-m", "cibext"])
    )
    assert signal.SIGKILL.name in killed.stderr
    assert resumed.returncode == 0 and "resuming from checkpoint-2" in resumed.stderr, resumed.stderr
    one, two = toy.train(tmp_path / "one", *options), json.loads((tmp_path / "two" / "log.json").read_text())
    for term in "loss", "cib/lower_vl", "grad_norm":
        assert [entry[term] for entry in two] == pytest.approx([entry[term] for entry in one], rel=1e-3, abs=1e-5)


def test_accumulation_and_bfloat16_leave_the_first_step_unchanged(toy, tmp_path):
    quiet = write(
        tmp_path / "c.json", CONFIGS["lxmert"] | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    )
    options = ["--config", quiet, "--cib", "--beta", 0.1, "--terms", "no_lower", "--batch-size", 18, "--epochs", 1]
    whole, parts, half = (
        toy.train(tmp_path / str(i), *options, *more)[0]
        for i, more in enumerate([(), ("--accumulate", 3), ("--precision", "bf16")])
    )
    for term in "loss", "grad_norm":
        assert parts[term] == pytest.approx(whole[term], rel=1e-5)
        assert half[term] == pytest.approx(whole[term], rel=0.02) and half[term] != whole[term]


def test_every_answer_head_starts_at_the_prior(toy, tmp_path):
    answers = write(tmp_path / "answers.json", ["red", "lime", "blue", "yes", "no", *map(str, range(200))])
    first = toy.train(tmp_path / "run", "--cib", "--dvqa", "--answers", answers, "--epochs", 1)[0]
    for term in "vqa", "question", "vision", "debiased":
        assert first[term] < 40, term  # at probability 1/2, it would be 205 log 2 = 142
    toy.train(tmp_path / "updn", "--answers", answers, "--epochs", 1, "--lr", 0, backbone="updn")
    (bias,) = (value for value in weights(tmp_path / "updn").values() if value.shape == (205,))
    torch.testing.assert_close(bias, (torch.tensor([3.5] * 4 + [6.5] + [0.5] * 200) / 19).logit())


def test_the_options_against_false_negatives_get_the_datas_answers(toy, tmp_path, monkeypatch):
    seen, forward = [], DVQA.forward
    monkeypatch.setattr(DVQA, "forward", lambda self, **batch: seen.append((self, batch)) or forward(self, **batch))
    options = ["--dvqa", "--tau", 0, "--answer-aware", "--type-candidates", "--hinge", "--cib", "--noise-std", 0.1]
    options += ["--queue", 4, "--critic", "dot"]
    toy.train(tmp_path, *options, "--epochs", 1, "--batch-size", 18)
    answers = json.loads((tmp_path / "run.json").read_text())["answers"]
    ((dvqa, batch),) = seen
    own = batch["labels"].argmax(1)
    for answer, candidates in zip(own, batch["candidates"], strict=True):
        kind = {"yes", "no"} if answers[answer] in ("yes", "no") else {"red", "lime", "blue"}
        assert {answers[i] for i in candidates.nonzero()} == kind
    known = dvqa._sample.known_answers
    assert known.has("question", batch["question_ids"], own).equal(batch["candidates"][:, own].T)
    red = known.has("image", batch["image_ids"], torch.tensor([answers.index("red")]))[0]
    assert len(set(batch["image_ids"][red].tolist())) == 3
    assert toy.predict(tmp_path, "--bias-weights", tmp_path / "weights.json")


def test_the_rate_can_be_halved_after_given_epochs(toy, tmp_path):
    flags = ["--epochs", 3, "--batch-size", 9, "--warmup-steps", 0, "--schedule", "constant", "--halve-after", 1, 2]
    assert [entry["learning_rate"] for entry in toy.train(tmp_path, *flags)] == [0.01] * 2 + [0.005] * 2 + [0.0025] * 2


def test_options_reach_the_losses(toy, tmp_path):
    cib = ["--cib", "--tap", "final", "--density", "learned", "--logvar-range", -2, 2, "--terms", "compression"]
    entry = toy.train(tmp_path, *cib, "--dvqa", "--no-vision-branch", "--no-image-negatives", "--epochs", 1)[0]
    assert entry["cib/skl"] == 0 and entry["cib/upper_v"] != 0
    assert {"question", "negative_question"} <= set(entry) and not {"vision", "negative_image"} & set(entry)


@pytest.mark.parametrize(("flags", "queue"), [([], 64), (["--queue", 0], 0), (["--batch-size", 18], 0)])
def test_a_classifier_keeps_the_papers_loss_and_gets_a_queue_for_small_batches(toy, tmp_path, flags, queue):
    toy.train(tmp_path, "--cib", "--epochs", 1, "--estimator-lr", 0.03, *flags)
    used = json.loads((tmp_path / "run.json").read_text())["cib"]
    paper = {"tap": "embedding", "beta": 1e-4, "normalize": False, "detach_text": False}
    assert used | paper | {"queue": queue, "estimator_lr": 0.03} == used


def test_the_defaults_are_the_papers(monkeypatch, toy):
    seen = []
    monkeypatch.setattr(driver, "train", lambda questions, held_out, output, settings: seen.append(settings.recorded()))
    main(["train", "--annotations", str(toy.questions), "--output", "unused", "--backbone", "lxmert", "--dvqa"])
    paper = {"lr": 2e-5, "warmup_steps": 1000, "schedule": "linear", "batch_size": 64, "epochs": 10, "max_tokens": 20}
    assert seen[0] | paper | {"dvqa": {"tau": 6}, "cib": None} == seen[0]


@pytest.mark.parametrize("backbone", ["lxmert", "visualbert", "uniter", "vilbert"])
def test_a_text_encoder_starts_the_text_side(toy, trained, tmp_path, monkeypatch, caplog, backbone):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    saved = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=11, **ONE_LAYER))
    saved.save_pretrained(tmp_path / "bert")
    bert = saved.bert
    toy.train(tmp_path / "run", "--model", tmp_path / "bert", "--tokenizer", trained, "--lr", 0, backbone=backbone)
    prefix, state = CLASSIFIERS[backbone].text_encoder, weights(tmp_path / "run")
    assert "REPORT" not in caplog.text
    for key, value in bert.state_dict().items():
        assert key.startswith("pooler") or torch.equal(state[f"{prefix}.{key}"], value), key


def test_a_new_head_is_not_reported_but_other_random_weights_are(toy, trained, tmp_path, monkeypatch, caplog, cli):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    config = transformers.LxmertConfig(vocab_size=11, visual_feat_dim=6, **CONFIGS["lxmert"])
    transformers.LxmertModel(config).save_pretrained(tmp_path / "base")
    options = ["--model", tmp_path / "base", "--tokenizer", trained, "--epochs", 1]
    assert "weights" not in cli(*toy.train_arguments(tmp_path / "a", *options))
    deeper = write(tmp_path / "c.json", {"l_layers": 2})
    words = toy.train_arguments(tmp_path / "b", *options, "--config", deeper)
    assert "no weights for lxmert.encoder.layer.1." in cli(*words, status=2)
    cli(*words, "--allow-random-weights")
    assert "REPORT" not in caplog.text


def test_train_says_what_it_leaves_out_and_where_the_model_is(toy, tmp_path, cli):
    splits = ["train", "Train ", "", "trian", "test", "test"]
    rows = [asked(i, i, answers=[split] * 10, split=split) for i, split in enumerate(splits)]
    words = toy.train_arguments(tmp_path / "run", "--warmup-steps", 9)
    words[words.index("--annotations") + 1] = write(tmp_path / "q.json", rows)
    said = cli(*words)
    assert "2 of split train. Left out: 2 of split test, 1 with no split, 1 of split trian" in said
    assert "warm-up of 9 steps outlasts the run's 2" in said and f"the model is in {tmp_path / 'run'}\n" in said
    assert json.loads((tmp_path / "run" / "run.json").read_text())["answers"] == ["train"]


def test_the_test_split_is_trained_on_only_by_name(toy, tmp_path, cli):
    words = toy.train_arguments(tmp_path / "run")
    words[words.index("--annotations") + 1] = write(tmp_path / "q.json", [asked(0, 0, answer="a", split="test")])
    assert "give --split test" in cli(*words, status=2) and not (tmp_path / "run").exists()
    assert "1 questions" in cli(*words, "--split", "test")


def test_the_default_warm_up_fits_a_short_run_and_an_older_run_keeps_its_own(toy, tmp_path, cli, monkeypatch):
    def peak(run):
        words = toy.train_arguments(tmp_path / run)
        del words[(at := words.index("--warmup-steps")) : at + 2]
        cli(*words)
        return max(entry["learning_rate"] for entry in json.loads((tmp_path / run / "log.json").read_text()))

    assert peak("new") == pytest.approx(1e-2)
    toy.train(tmp_path / "old", "--warmup-steps", 1000)
    write(file := tmp_path / "old" / "run.json", json.loads(file.read_text()) | {"version": 4})
    assert peak("old") == pytest.approx(5e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pairing matched --queue 8", "queue holds mean tokens"),
        ("--terms alignment --upper l1out", "has no effect"),
        ("--noise-std 1 2 3", "one standard deviation, or two"),
        ("--tap unimodal", "has no tap 'unimodal'"),
    ],
)
def test_options_of_cib_that_conflict_are_refused_before_features_are_made(toy, tmp_path, cli, flags, message):
    words = toy.train_arguments(tmp_path / "run", "--cib", *flags.split(), "--network", "absent", backbone="uniter")
    del words[(at := words.index("--features")) : at + 2]
    assert message in cli(*words, status=2)


def test_a_config_key_that_the_model_lacks_is_refused(toy, tmp_path, cli):
    config = write(tmp_path / "c.json", CONFIGS["lxmert"] | {"x_layer": 1})
    assert "has no setting x_layer" in cli(*toy.train_arguments(tmp_path / "run", "--config", config), status=2)


def test_a_fault_in_a_loaders_worker_is_told_as_any_other(toy, trained, tmp_path, cli, monkeypatch):
    def damaged(self, samples):
        raise ValueError("image 3 is damaged")

    monkeypatch.setattr(classifier.Batcher, "__call__", damaged)
    predict = "predict", *toy.data, "--model", trained, "--output", tmp_path / "p.json"
    for words in toy.train_arguments(tmp_path / "run"), predict:
        assert cli(*words, "--workers", 1, status=2).endswith("\ncibext: error: image 3 is damaged\n")


def test_original_checkpoints_and_word_vectors(toy, tmp_path):
    toy.train(tmp_path / "first", backbone="uniter")
    torch.save(weights(tmp_path / "first"), tmp_path / "uniter.pt")
    toy.train(
        tmp_path / "second", "--model", tmp_path / "uniter.pt", "--tokenizer", "words", "--lr", 0, backbone="uniter"
    )
    assert_same_weights(tmp_path / "first", tmp_path / "second")

    (tmp_path / "glove.txt").write_text("other 0 0 0 0\nred 1 2 3 -4\r\n")
    toy.train(tmp_path / "updn", "--word-vectors", tmp_path / "glove.txt", "--lr", 0, backbone="updn")
    assert [1, 2, 3, -4] in weights(tmp_path / "updn")["w_emb.emb.weight"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--beta", 1], "--beta would do nothing without --cib"),
        (["--no-vision-branch"], "--no-vision-branch would do nothing without --dvqa"),
        (["--accumulate", 3], "not a multiple"),
        (["--split", "val"], "(there are test, train, all)\n"),
        (["--min-answer-count", 99], "no answer occurs 99 times; lower --min-answer-count"),
        (["--model", "./absent"], "no such file or folder"),
        (["--max-tokens", 40], "from 3 to 32"),
        (["--lr", 1e30, "--max-grad-norm", 0], "weights became NaN or infinite"),
    ],
)
def test_mistakes_get_one_clear_line(toy, tmp_path, capsys, options, message):
    assert main(toy.train_arguments(tmp_path, *options)) == 2
    assert message in capsys.readouterr().err


def test_a_change_to_a_default_of_updn_is_another_run(toy, tmp_path, cli):
    def train(config, status):
        options = "--epochs", 1, "--config", write(tmp_path / "config.json", config)
        return cli(*toy.train_arguments(tmp_path / "run", *options, backbone="updn"), status=status)

    train({"hidden_dim": 16}, 0)
    assert "word_dim differs" in train({"hidden_dim": 16, "word_dim": 4}, 2)
    assert "hidden_dim differs" in train({}, 2)


def test_a_warm_up_below_1_is_a_share_of_the_run(toy, tmp_path):
    rates = [entry["learning_rate"] for entry in toy.train(tmp_path, "--warmup-steps", 0.5)]
    assert rates == pytest.approx([1e-2 * part / 3 for part in (0, 1, 2, 3, 2, 1)])
