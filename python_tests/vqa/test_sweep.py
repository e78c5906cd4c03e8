"""`cibext sweep`: its candidates, its choice, resuming, and the one use of the test part."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import cibext
from cibext.cli import main
from cibext.vqa import open_features
from cibext.vqa._audit import choice
from cibext.vqa._commands import flags, sweep
from cibext.vqa._features.store import write_store
from cibext.vqa._training import answering, kinds

from .files import write


@pytest.fixture
def settings(monkeypatch):
    def candidates(line, generative=False):
        monkeypatch.setattr(kinds, "kind_of", lambda *_: "generative" if generative else "regions")
        return flags.parse(sweep.Sweep, ["--output", "out", *shlex.split(line)], "sweep").candidates()

    return candidates


def test_each_methods_options_go_to_its_own_candidates(settings):
    found = settings("--epochs 5 --tap final --no-vision-branch --typos 0.3")
    assert list(found) == ["plain", "blind", "prior-correction", "cib-default", "dvqa", "dvqa-answer-aware"]
    assert len({repr(own.recorded()) for own in found.values()}) == 5  # prior correction trains nothing
    plain, cib, aware = (found[name].recorded() for name in ("plain", "cib-default", "dvqa-answer-aware"))
    assert (plain["cib"], plain["dvqa"], plain["typos"], found["blind"].blind) == (None, None, 0.3, True)
    assert (cib["cib"], cib["dvqa"]) == ({"tap": "final"}, None)
    assert aware["dvqa"] == {"tau": 3, "vision_branch": False, "answer_aware": True}
    assert list(settings("--cib --beta 1e-3")) == ["plain", "blind", "cib-0.001"]
    assert list(settings("--betas 0 1e-3")) == ["plain", "blind", "cib-0", "cib-0.001"]
    assert settings("--tap final --candidate 'mine=--cib --tap unimodal'")["mine"].tap == "unimodal"
    found = settings("", generative=True)
    assert list(found) == ["plain", "blind", "split-words", "prior-correction", "cib-default", "dvqa"]
    assert (found["dvqa"].sample_weight, found["prior-correction"].prior_correction) == (None, 0.7)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_older_sweep_keeps_its_default_candidates(settings, tmp_path, version):
    write(tmp_path / "sweep.json", {"format": "cibext-sweep", "version": version})
    older = settings(f"--output {tmp_path}", generative=True)
    cib = "cib-0.0001 cib-0.01 cib-noise cib-visual-only" if version < 4 else "cib-default cib-0.01 cib-noise"
    names = f"plain blind augmentation {cib} dvqa dvqa-weight-1 dvqa-answer-aware dvqa-hinge"
    assert " ".join(older) == names + " split-words consistency prior-correction" * (version > 2)
    old = {"beta": 1e-4, "normalize": True, "detach_text": False, "queue": 0} if version < 4 else {}
    assert older["cib-noise"].cib_options() == old | {"noise_std": 0.1}
    assert older["cib-noise"].estimator_lr == (2e-3 if version < 4 else None)
    classifiers = settings(f"--output {tmp_path}")
    assert len(classifiers) == 13 and classifiers["prior-correction"].prior_correction == 1


def scores(clean, gain, spread=0.005, goal="perturbed"):
    """Three runs on 400 images, whose mean differs from plain's by so many points."""
    rng, base = np.random.default_rng(abs(int(100 * gain + clean))), np.linspace(0.2, 0.8, 400)

    def run(points, offset):
        noise = rng.normal(0, 0.05, 400)
        return base + points / 100 + offset + noise - noise.mean(), np.arange(400)

    return [{"clean": run(clean, 0), goal: run(gain, offset)} for offset in (-spread, 0, spread)]


def test_the_choice_is_the_largest_gain_that_is_real_and_cheap():
    runs = {"plain": scores(0, 0), "blind": scores(0, 30), "lucky": scores(0, 9, 0.1), "dear": scores(-2, 20)}
    result = choice.choose(runs, 1) | {"seeds": [0, 1, 2]}
    assert (result["choice"], result["too_costly"]) == ("plain", ["dear"])
    assert choice.text(result).startswith("Use plain.") and "may not need their images" in choice.text(result)
    assert choice.choose(runs, 2)["choice"] == "dear"
    result = choice.choose(runs | {"good": scores(0, 4), "better": scores(-1, 6)}, 1) | {"seeds": [0, 1, 2]}
    result["test"] = choice.against_plain({"plain": scores(0, 0), "better": scores(0, 1, 0.05)})
    assert choice.text(result).startswith("Use better. On validation it gains +6.0")
    assert "The test does not confirm" in choice.text(result)


def test_among_many_equal_candidates_none_wins_by_chance():
    rng = np.random.default_rng(0)

    def runs():
        return [dict.fromkeys(("clean", "shifted"), ((rng.random(200) < 0.7) * 1.0, np.arange(200))) for _ in range(3)]

    choices = [
        choice.choose({name: runs() for name in ("plain", "blind", *"abcdefgh")}, 1)["choice"] for _ in range(60)
    ]
    assert choices.count("plain") >= 57


@pytest.fixture
def words(toy, tmp_path):
    rows = json.loads(toy.questions.read_text())
    parts = ["train"] * 4 + ["val"] * 2 + ["val_shifted"] * 2 + ["test"] * 2 + ["test_shifted"] * 2
    table = write(tmp_path / "parts.json", [row | {"split": parts[row["id"] // 2]} for row in rows])
    return ["sweep", "--annotations", table, *toy.train_arguments(tmp_path / "sweep", "--batch-size", 4)[3:]]


def test_it_resumes_tests_once_and_prints_a_command_that_trains_the_same_weights(words, cli, tmp_path, monkeypatch):
    asked, answers = [], answering.Model.answers

    def spy(model, questions, journal):
        asked.append((model.source.name, *sorted({question.split for question in questions})))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answers(model, questions, journal)

    monkeypatch.setattr(answering.Model, "answers", spy)
    words += ["--seeds", 2, "--seed", 4, "--betas", 0.01, "--candidate", "free=--prior-correction 1"]
    with pytest.raises(KeyboardInterrupt):
        main(list(map(str, words)))
    first = tmp_path / "sweep" / "runs" / "plain-4" / "model.safetensors"
    written = first.stat().st_mtime_ns
    assert "\ntest " not in cli(*words, "--no-test") and first.stat().st_mtime_ns == written
    assert len(asked) == 9 and {row[1:] for row in asked} == {("val", "val_shifted")}
    assert len(list(first.parents[1].iterdir())) == 6

    said = cli(*words)
    assert said.startswith("Use plain.") and "\ntest " in said and "But no model clearly beats always giving" in said
    assert asked[9:] == [(f"{name}-{seed}", "test", "test_shifted") for name in ("plain", "blind") for seed in (4, 5)]
    result = json.loads(cli(*words, "--json").splitlines()[0])
    assert len(asked) == 13 and result["goal"] == "shifted" and result["command"] in said
    stored = json.loads((tmp_path / "sweep" / "sweep.json").read_text())
    assert (stored["version"], stored["cibext"]) == (5, cibext.__version__) and stored["result"]["test"] == result[
        "test"
    ]
    for more in ["--betas", 0.1], ["--max-cost", 5], ["--test-also", "free"], ["--no-test"]:
        assert "has used its test part" in cli(*words, *more, status=2)
    assert "lr was 0.01" in cli(*words, "--lr", 0.5, status=2)

    cli(*shlex.split(result["command"])[1:])
    assert (tmp_path / "sweep-choice" / "model.safetensors").read_bytes() == first.read_bytes()


def test_a_sweep_has_scores_notes_on_each_runs_answers(words, cli, monkeypatch):
    monkeypatch.setattr(answering.Model, "answers", lambda _, asked, journal: [f"{q.answers[0]}." for q in asked])
    said = cli(*words, "--seeds", 1, "--candidate", "same=", "--no-test")
    assert "plain-0-validation: spelling (case, punctuation, articles) costs points" in said


def test_it_asks_again_about_images_that_were_replaced(toy, words, cli, tmp_path):
    def shifted():
        return json.loads(cli(*words).splitlines()[0])["validation"]["plain"]["shifted"]["accuracy"]

    store = open_features(toy.folder / "features")
    for name, order in ("old", range(12)), ("new", [*range(6), 7, 6, *range(8, 12)]):
        write_store(tmp_path / name, ((f"{i}.png", store[k]) for i, k in enumerate(order)), source=name)
    words[words.index("--features") + 1] = (tmp_path / "old").rename(tmp_path / "store")
    words += ["--seeds", 1, "--candidate", "same=", "--epochs", 40, "--lr", 0.02, "--validate-steps", 999, "--json"]
    words += ["--log-steps", 999, "--no-test", "--probes", "feature_noise"]
    assert shifted() == 100
    shutil.copytree(tmp_path / "new", tmp_path / "store", dirs_exist_ok=True)
    assert shifted() == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--candidate", "../up=--cib"], "NAME=FLAGS"),
        (["--candidate", "plain=--cib"], "two candidates"),
        (["--candidate", "a=--cbi"], "candidate a: unrecognized"),
        (["--candidate", "a=--beta 1"], "candidate a: --beta would do nothing"),
        (["--candidate", "a=--split test"], "--split must be the same"),
        (["--betas", 1, "--hinge"], "no candidate has --dvqa"),
        (["--validation", "test"], "kept for the final test"),
        (["--split", "all"], "kept for the final test"),
        (["--seeds", 0], "from 1 to 100"),
        (["--test-also", "nope"], "no candidate nope"),
    ],
)
def test_mistakes_are_refused_before_any_training(words, cli, tmp_path, more, message):
    assert message in cli(*words, *more, status=2)
    assert not (tmp_path / "sweep").exists()


def test_a_folder_of_other_files_or_a_newer_sweep_is_left_alone(words, cli, tmp_path):
    (folder := tmp_path / "sweep").mkdir()
    write(folder / "notes.json", {})
    assert "holds other files" in cli(*words, status=2)
    for state, message in ([], "not written by"), ({"format": "cibext-sweep", "version": 6}, "upgrade cibext"):
        write(folder / "sweep.json", state)
        assert message in cli(*words, status=2)
    assert len(list(folder.iterdir())) == 2


def test_the_classifier_studies_candidates_are_valid(settings, monkeypatch):
    monkeypatch.syspath_prepend(examples := Path(__file__).parents[2] / "examples")
    for _, line, recipes in runpy.run_path(str(examples / "study.py"))["STUDIES"].values():
        line += "".join(f" '--candidate={key}={flags}'" for key, flags in recipes.items())
        assert list(settings(line)) == ["plain", "blind", *recipes]
