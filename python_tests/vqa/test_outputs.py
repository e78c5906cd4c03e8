"""Outputs are whole, in their name's format, never over an input; and users' text stays text."""

import csv
import json
import os
import re
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from xml.dom import minidom

import pytest

import cibext.vqa
from cibext.vqa import Question, read_predictions
from cibext.vqa._data.predictions import write_predictions
from cibext.vqa._features import sources
from cibext.vqa._files import LOCK, PARTIAL, locked, scratch_folder, whole

from .files import regions, tsv_line, write


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["p.json", "p.JSONL", "p.csv", "p.tsv", "p.parquet", "p"])
def test_results_are_in_their_names_format_and_read_back_unchanged(name):
    answers = ["", '=HYPERLINK("x")', "-3", "@a", "'=b", "-x", 'a,\t"b"\nc', "é"]
    questions = [Question(question_id=i or "007", image_id="a.jpg", text="+1?", numbered=True) for i in range(8)]
    write_predictions(Path(name), questions, answers, questions)
    found = [(p.question_id, p.image_id, p.text, p.answer) for p in read_predictions(name)]
    assert found == [(q.question_id, "a.jpg", "+1?", answer) for q, answer in zip(questions, answers, strict=True)]
    starts = {"p.JSONL": b'{"', "p.csv": b"question_id,", "p.tsv": b"question_id\t", "p.parquet": b"PAR1"}
    assert Path(name).read_bytes().startswith(starts.get(name, b"[{"))
    if name == "p.csv":
        cells = [cell for row in csv.reader(Path(name).read_text(encoding="utf-8").splitlines()) for cell in row]
        assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == ["-3"]


def test_a_table_reordered_after_predicting_is_caught(toy, trained, cli):
    rows = ["9.png,Color?,red", "9.png,Is it all red?,yes", "10.png,Color?,lime"]
    table, score = Path("q.csv"), ["score", "--annotations", "q.csv", "--predictions", "p.json"]
    table.write_text("\n".join(["image,question,answer", *rows]))
    cli(
        "predict",
        "--annotations",
        table,
        "--features",
        toy.folder / "features",
        "--model",
        trained,
        "--output",
        "p.json",
    )
    assert cli(*score).endswith("accuracy  100.00\n")
    for order in (1, 0, 2), (2, 1, 0):
        table.write_text("\n".join(["image,question,answer", *(rows[i] for i in order)]))
        assert "reordered" in cli(*score, status=2)
    write(Path("p.json"), [{"question_id": i, "answer": "red"} for i in range(3)])
    assert "3 predictions are matched by row number alone" in cli(*score)


def test_nothing_is_written_over_an_input_or_a_run(toy, trained, cli):
    shutil.copytree(toy.folder, "toy"), shutil.copytree(trained, "run"), shutil.copytree(trained, "other")
    (
        Path("linked").mkdir(),
        Path("linked/part").symlink_to("../toy/images"),
        Path("link.json").symlink_to("run/log.json"),
    )
    os.link("toy/questions.json", "hard.json")
    before = snapshot()
    data = ["--annotations", "toy/questions.json", "--features", "toy/features", "--images", "linked", "--model", "run"]
    for output in (
        "run/run.json",
        "other/config.json",
        "link.json",
        "hard.json",
        "toy/features/index.json",
        "run",
        "p.xlsx",
    ):
        assert output in cli("predict", *data, "--output", output, status=2)
    assert "two outputs" in cli("predict", *data, "--output", "p.json", "--bias-weights", "./p.json", status=2)
    assert "one of the inputs" in cli("plot", "attention", *data, "--output", "toy/images/0.png", status=2)
    assert "holds other files" in cli(*toy.train_arguments("toy"), status=2)
    assert snapshot() == before
    for output in "run.json", "run.json", "log.json", "run/answers.json":
        assert cli("predict", *data, "--output", output).startswith(f"6 answers in {output}\n")
        assert len(json.loads(Path(output).read_text())) == 6


def test_a_run_deletes_only_its_own_checkpoints(toy, cli):
    cli(*toy.train_arguments("run", "--epochs", 1))
    for name in "checkpoint-best/model.safetensors", "checkpoint-7/notes.txt", "checkpoint-3/model.safetensors":
        Path("run", name).parent.mkdir(), Path("run", name).touch()
    Path("run/checkpoint-list.txt").touch(), Path(f"run/log.json{PARTIAL}").mkdir()
    cli(*toy.train_arguments("run", "--epochs", 1))
    left = {path.name for path in Path("run").iterdir() if path.suffix not in (".json", ".safetensors")}
    assert left == {"checkpoint-best", "checkpoint-7", "checkpoint-list.txt"}


def test_a_folder_in_use_is_refused(toy, cli):
    with locked(Path("run"), Path("run")), whole(Path("store")) as partial:
        assert "run is in use" in cli(*toy.train_arguments("run"), status=2)
        assert "store is in use" in cli("convert", toy.folder / "features", "--output", "store", status=2)
        partial.touch()
    assert os.listdir() == ["store"]


def test_a_killed_command_leaves_nothing_for_long(monkeypatch, tmp_path, cli):
    Path("f.tsv").write_text(tsv_line(1, *regions(0)))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(sources, "read_tsv", lambda *_: signal.raise_signal(signal.SIGTERM))
        cli("convert", "f.tsv", "--output", "store")
    assert os.listdir() == ["f.tsv"]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for folder in Path(f"store{PARTIAL}"), Path(f"x{PARTIAL}-scratch"):  # as SIGKILL leaves them
        (folder / "new" / "store").mkdir(parents=True), (folder / LOCK).touch()
    Path("store.partial-my_notes/store").mkdir(parents=True)
    cli("convert", "f.tsv", "--output", "store")
    with scratch_folder() as first, scratch_folder():
        assert first.exists()
    assert sorted(os.listdir()) == ["f.tsv", "store", "store.partial-my_notes"]


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_one_line_and_keeps_what_was_there(toy, trained, cli):
    commands = [["predict", *toy.data, "--output", "p.json"], ["plot", "losses", "--output", "l.svg"]]
    for command in commands:
        cli(*command, "--model", trained)
    before = snapshot()
    for command in commands:
        with files_up_to(100):
            assert f"cibext: error: cannot write {command[-1]}: no space" in cli(*command, "--model", trained, status=2)
    assert snapshot() == before
    weights = (trained / "model.safetensors").stat().st_size
    for size in weights // 2, weights + 5000:  # met by safetensors, and by torch.save
        with files_up_to(size):
            said = cli(*toy.train_arguments("run", "--epochs", 1), status=2)
        assert said.splitlines()[-1].startswith("cibext: error: cannot write run; is the disk full?")
        assert not list(Path("run").glob("checkpoint-*"))
    cli(*toy.train_arguments("run", "--epochs", 1))


def test_control_characters_reach_neither_the_terminal_nor_an_svg(cli):
    odd = "\x1b[31m\x08\x9b\u202e\uffff<&--"
    row = {
        "id": odd,
        "image": odd,
        "question": odd,
        "answer": odd,
        "split": odd,
        "answer_type": odd,
        "question_type": odd,
    }
    data = ["--annotations", write(Path("a\x1b.json"), [row, row | {"id": 2, "split": f"x{odd}"}])]
    said = cli("score", *data, "--predictions", write(Path("p.json"), [row]), "--question-types")
    said += cli("score", *data, "--predictions", write(Path("p.json"), []), status=2)
    said += cli("score", *data, "--predictions", "absent\x1b.json", status=2)
    said += cli("plot", "answers", *data, "--split", "all", "--output", "a\x1b.svg")
    assert said.replace("\n", "").isprintable() and r"\x1b[31m" in said
    minidom.parse("a\x1b.svg")


def test_only_the_commands_know_of_flags():
    for path in Path(cibext.vqa.__file__).parent.rglob("*.py"):
        if path.parent.name != "_commands":
            assert not re.search(r"argparse|--[a-z]", path.read_text(encoding="utf-8")), path
