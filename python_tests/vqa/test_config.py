"""Settings: their flags, YAML files and help."""

import inspect
import json
import shlex
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

import cibext
from cibext.cli import main
from cibext.nn import CHOICES
from cibext.nn._scores import KINDS
from cibext.vqa._commands import COMMANDS, flags
from cibext.vqa._commands.train import Train
from cibext.vqa._config import Cib, Dvqa, Settings, names
from cibext.vqa._families import CLASSIFIERS


def parse(line):
    return flags.parse(Train, shlex.split(line), "train")


def test_every_released_flag_is_still_there_with_its_choices():
    _, *paragraphs = Path(__file__).with_name("released_flags.txt").read_text().split("\n\n")
    assert len(paragraphs) == len(COMMANDS)
    for command, words in (paragraph.split(":") for paragraph in paragraphs):
        actions = flags.parser_of(COMMANDS[command], command)._option_string_actions
        for name, _, choices in (word.partition("=") for word in words.split()):
            assert set(filter(None, choices.split(","))) <= set(actions[name].choices or ())


@pytest.mark.parametrize(
    ("kind", "line", "expected"),
    [
        ("regions", "", (10, 2e-5, 1000, 5.0, 20, 64, False)),
        ("generative", "", (3, 2e-4, 0.05, 1.0, 256, 16, True)),
        ("generative", "--no-lora --epochs 10", (10, 2e-5, 0.05, 1.0, 256, 16, False)),
    ],
)
def test_the_defaults_of_each_kind_of_model(kind, line, expected):
    recorded = parse(f"--output run {line}").for_model(kind).recorded()
    keys = "epochs", "lr", "warmup_steps", "max_grad_norm", "max_tokens", "batch_size", "lora"
    assert tuple(recorded[key] for key in keys) == expected


def test_the_fields_are_the_losses_own_options_with_their_defaults_and_choices():
    loss, dvqa = (inspect.signature(f).parameters for f in (cibext.CIBLoss, cibext.dvqa.DVQA))
    derived = {"visual_dim", "text_dim", "visual_input_dim", "text_input_dim"}
    assert set(names(Cib)) == set(loss) - derived | {"cib", "tap", "noise_std"}
    derived = {"model", "generator", "adapter", "known_answers"}
    assert set(names(Dvqa)) == set(dvqa) - derived | {"dvqa", "answer_aware", "type_candidates"}
    chosen_for_the_model = {"beta", "queue"}
    for name, parameter in {**loss, **dvqa}.items():
        if name in set(names(Cib, Dvqa)) - chosen_for_the_model and parameter.default not in (None, parameter.empty):
            assert getattr(Settings(), name) == parameter.default, name
    types = {item.name: item.type for item in fields(Settings)}
    actions = flags.parser_of(Train, "train")._option_string_actions
    for name, choices in (CHOICES | {"critic": KINDS}).items():
        assert types[name] is bool or tuple(actions[flags.flag(name)].choices) == choices
    assert get_args(get_args(types["backbone"])[0]) == tuple(CLASSIFIERS)


def test_flags_are_read_as_they_always_were_and_written_back():
    line = "--no-lora --cib --no-normalize --logvar-range -2 3 --noise-std 0 1 --lr 0 --id-column '' --output null"
    found = parse(
        f"{line} '--prompt=-{{question}} $x' --images a --images b --backbone UpDn --benchmark VQA_RAD --lr=.5"
    )
    assert (found.images, found.backbone, found.benchmark) == ([Path("a"), Path("b")], "updn", "vqa-rad")
    assert (found.prompt, found.lr, found.columns(), found.output) == ("-{question} $x", 0.5, {"id": ""}, Path("null"))
    assert parse(shlex.join(flags.words(found.chosen(Train)))).chosen(Train) == found.chosen(Train)


def test_a_yaml_file_describes_a_run_and_flags_override_it(tmp_path):
    lines = ["\ufeffoutput: run", "Batch-Size: 8", "lr: 2e-4", "warmup_steps: 0", "images: [a, 2019]", "split: 2019"]
    lines += ["annotations: q.csv", "", "cib: yes", "no-lora: true", "validation: 0.1", "noise-std: 0", "patience:"]
    lines += ['prompt: "Q: {question}"', "--dvqa: true"]
    (file := tmp_path / "run.yaml").write_text("\r\n".join(lines), encoding="utf-8")
    same = "--output run --batch-size 8 --lr 2e-4 --warmup-steps 0 --split 2019 --annotations q.csv --cib --no-lora"
    same += " --validation 0.1 --noise-std 0 --prompt 'Q: {question}'"
    assert parse(f"--settings {file}").chosen(Train) == parse(f"{same} --images a 2019 --dvqa").chosen(Train)
    assert parse(f"--images c --no-dvqa --settings {file} --lr 1") == parse(f"{same} --images c --lr 1")


def test_yaml_values_mean_what_they_would_as_flags_and_later_files_override(tmp_path):
    (first := tmp_path / "a.yaml").write_text("output: 1.10\nseed: 010\nsplit: no\nimages: [~/a, 12:30]\nepochs: 1")
    (second := tmp_path / "b.yaml").write_text("epochs: 2\ncib: 'true'\nid-column: ''\npatience: ~")
    same = f"--output 1.10 --seed 10 --split no --images {Path.home()}/a 12:30 --epochs 2 --cib --id-column ''"
    assert parse(f"--settings {first} --settings {second}").chosen(Train) == parse(same).chosen(Train)


def test_a_later_file_puts_a_setting_back_to_its_default(tmp_path):
    (first := tmp_path / "a.yaml").write_text("output: run\nvalidation: val\nimages: [a]\ncib: on\nepochs: 1\nlr: 1")
    (second := tmp_path / "b.yaml").write_text("validation: null\nimages: []\ncib: ~\nepochs:")
    assert parse(f"--settings {first} {second}").chosen(Train) == {"output": Path("run"), "lr": 1}
    assert parse(f"--settings {second} {first}").chosen(Train) == parse(f"--settings {first}").chosen(Train)


def test_every_kind_of_value_is_the_same_in_a_file_and_as_a_flag(tmp_path):
    lines = ["output: 'null'", "logvar-range: [-2, 3]", "backbone: UpDn", "upper: L1out", "prompt: '[1, 2]'"]
    lines += ["report-to: [1, 'true']", "halve-after: [1, 2]", "split: '{a: 1}'", "features: 'null'"]
    (file := tmp_path / "a.yaml").write_text("\n".join(lines))
    same = "--output null --logvar-range -2 3 --backbone updn --upper l1out --prompt '[1, 2]' --report-to 1 true"
    assert parse(f"--settings {file}") == parse(f"{same} --halve-after 1 2 --split '{{a: 1}}' --features null")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "there is no setting epoch"),
        ("lr: 1\nLR: 2", "LR is set twice"),
        ("epochs: 1.5", "must be a whole number of at least 1, not 1.5"),
        ("lr: .nan", "not .nan"),
        ("tap: middle", "middle"),
        ("cib: perhaps", "cib: expected true or false, not perhaps"),
        ("prompt: {question}", "in quotes"),
        ("logvar-range: [1]", "expected 2 values"),
        ("lr: [1, 2]", "expected 1 value"),
        pytest.param("images: " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        pytest.param("prompt: " + "x" * 100_000, "at most 100,000 bytes", id="large"),
        ("- lr", "expected lines such as"),
        ("lr: [", "line 1"),
        ("model: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_named(tmp_path, cli, text, message):
    (tmp_path / "run.yaml").write_text(text)
    said = cli("train", "--settings", tmp_path / "run.yaml", "--output", tmp_path / "run", status=2)
    assert "run.yaml: " in said and message in said and said.count("\n") == 1


@pytest.mark.parametrize(
    ("kind", "line", "idle"),
    [
        ("regions", "--cib --min-std 1 --logvar-range 0 1 --hidden-dim 4", {"min_std", "logvar_range"}),
        ("regions", "--cib --terms compression --hidden-dim 4 --estimator-lr 1", {"hidden_dim", "estimator_lr"}),
        ("regions", "--cib --terms no_lower --density learned --hidden-dim 4 --score-cap 1", {"score_cap"}),
        ("regions", "--estimator-lr 1 --answers a --min-answer-count 2", {"estimator_lr", "min_answer_count"}),
        ("regions", "--dvqa --no-image-negatives --no-question-negatives --hinge --temperature 2", {"hinge"}),
        ("regions", "--features f --images i --halve-after 10", {"images", "halve_after"}),
        ("pixels", "--features f --images i --grid 2 --no-keep-last", {"features", "grid"}),
    ],
)
def test_a_setting_without_effect_draws_a_warning(kind, line, idle):
    with pytest.warns(UserWarning) as caught:
        parse(f"--output run {line}").for_model(kind).check()
    assert {str(each.message).partition(" would do nothing ")[0] for each in caught} == idle


def test_a_run_from_yaml_is_the_run_from_flags(toy, trained, tmp_path, cli):
    words = toy.train_arguments(trained, "--epochs", 60, "--batch-size", 18, "--lr", 0.02)
    values = flags.parse(Train, words[1:], "train").chosen(Train)
    (tmp_path / "run.yaml").write_text(json.dumps(values, default=str))
    assert "already trained" in cli("train", "--settings", tmp_path / "run.yaml")


def test_an_error_is_one_line_or_on_request_a_traceback(cli, monkeypatch):
    assert cli("train", status=2) == "cibext: error: train needs --output\n"
    assert "argument --epochs: must be a whole number of at least 1, not 0" in cli("demo", "--epochs", 0, status=2)
    monkeypatch.setenv("CIBEXT_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["score", "--annotations", "absent.csv", "--predictions", "absent.json"])


def test_every_command_has_its_help(capsys):
    for command in "", "plot", *COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--help"])
    said = capsys.readouterr().out
    assert said.count("usage: cibext") == len(COMMANDS) + 2 and "\nD-VQA debiasing:\n  --dvqa" in said


@pytest.mark.parametrize("error", [ModuleNotFoundError("No module named 'a.b'", name="a.b"), ImportError("needs\n a")])
def test_any_missing_package_is_one_line(cli, monkeypatch, error):
    def run(self):
        raise ModuleNotFoundError("Could not import module 'SomeModel'") from error

    monkeypatch.setattr(Train, "run", run)
    said = cli("train", "--output", "run", status=2)
    assert said.count("\n") == 1 and "needs a" in said
