"""Runs the manual's `sh` blocks, with tiny models and one epoch."""

import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from cibext.cli import main
from cibext.vqa._commands import demo

from ..backbones import chat
from .conftest import CONFIGS
from .files import answered, asked, regions, tsv_line, write

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_commands(page, capsys, shrink=lambda words: words):
    outputs = []
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        command, _, redirect = line.partition(" > ")
        words = shlex.split(command)[1:]
        status = main([*shrink(words), "--epochs", "1"] if words[0] in ("train", "sweep") else words)
        out, err = capsys.readouterr()
        assert status == 0, f"{line}\n{err}"
        outputs.append(out)
        if redirect:
            Path(redirect).write_text(out)
    return "".join(outputs)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_sample_files_and_what_the_manual_does_with_them(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_SCENES", {"train": 32, "test": 20})
    assert main(["demo", "--epochs", "1", "--output", "demo"]) == 0
    out, err = capsys.readouterr()
    assert "are in demo" in out and "step 2 of 2" in err and "\r" not in err

    Path("run.yaml").write_text(blocks("vqa.md", "yaml")[0])
    assert "80 questions of split test" in run_commands("vqa.md", capsys)
    assert run_commands("vqa-plots.md", capsys).count("wrote ") == len(list(Path().glob("*.png"))) == 5
    exec(blocks("vqa-data.md", "python")[0], {})
    assert 0 <= float(capsys.readouterr().out) < 50


@pytest.mark.slow
def test_the_sample_run_draws_no_warning(cli):
    said = cli("demo", "--epochs", 1, "--output", "demo")
    assert "step 188 of 188" in said and "warning" not in said


def test_the_walk_from_a_table_to_an_audit(capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # TrainingArguments may write it, for the whole process
    header, *rows = blocks("start.md", "csv")[0].splitlines(keepends=True)
    rows = [row.replace("color", "colour") for row in rows]  # a word that the tiny tokenizer can split
    Path("images").mkdir()
    for i in range(8):
        Image.new("RGB", (8, 8), (30 * i, 0, 0)).save(f"images/{i}.jpg")
    table = [row.replace("cat.jpg", f"{i}.jpg").replace("yes", ("yes", "no")[i % 2]) for i in range(8) for row in rows]
    Path("questions.csv").write_text(header + "".join(table))
    for part in chat.smolvlm():
        part.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")

    def shrink(words):
        short = ["--max-new-tokens", "2"]
        return [*words, *{"train": short, "sweep": [*short, "--seeds", "1"]}.get(words[0], ())]

    output = run_commands("start.md", capsys, shrink)
    assert "\nsplit-words " in output and "\ncib-default " in output
    assert "cib against plain" in output and "Use plain." in output and Path("audit.html").exists()
    output = run_commands("audit.md", capsys)
    assert "95% interval" in output and "test_shifted" in output
    exec(blocks("audit.md", "python")[0], {})
    assert "50.0% with a blank one" in capsys.readouterr().out


def test_the_commands_for_the_papers_tables(capsys):
    edited = f"{2:012}_{9:012}"
    sets = {
        **{name: [(10, 1, {}), (11, 2, {})] for name in ("train", "cp_train")},
        **{name: [(20, 2, {})] for name in ("val", "iv_original", "cp_test", "advqa_val")},
        **{name: [("r1-1", "photo", {})] for name in ("avqa_train", "avqa_val")},
        "test": [(30, 3, {})],
        "rep": [(20, 2, {}), *((200 + i, 2, {"rephrasing_of": 20}) for i in range(3))],
        "p2": [(21, 2, {"original_id": 20, "perturbation": "syn"})],
        "iv_edited": [(20, edited, {})],
    }
    for name, rows in sets.items():
        write(Path(f"{name}_q.json"), {"questions": [asked(id_, image, **more) for id_, image, more in rows]})
        answers = [answered(id_, image, "yes", **more if name == "p2" else {}) for id_, image, more in rows]
        write(Path(f"{name}_a.json"), {"annotations": answers})
    for image, part in enumerate(("train2014", "val2014", "test2015"), 1):
        Path(f"{part}_obj36.tsv").write_text(tsv_line(f"COCO_{part}_{image:012}", *regions(image), columns=10))
    features, boxes = regions(0)
    with h5py.File("iv_edited.h5", "w") as file:
        file.create_group(f"COCO_val2014_{edited}").update(features=features, boxes=boxes, img_hw=[640, 200])
    Path("avqa_npz").mkdir()
    np.savez("avqa_npz/photo.npz", features=features, norm_bb=boxes / 640)
    Path("glove.6B.300d.txt").write_text("what 1 2 3 4\n")
    for name, value in {"trainval_label2ans": ["", "yes"], "counterexamples": [20], "hard": [], **CONFIGS}.items():
        write(Path(f"{name}.json"), value)

    def shrink(words):
        if "--model" not in words:
            return [*words, "--config", "updn.json"]
        at = words.index("--model")
        return [*words[:at], *words[at + 2 :], "--backbone", "lxmert", "--config", "lxmert.json"]

    output = run_commands("vqa-tables.md", capsys, shrink)
    for row in "CS(4)", "merged by original", "counterexamples", "not both correct", "metric dvqa":
        assert row in output
