"""`examples/study_vlm.py`: its published tables, and a run from end to end on a tiny model."""

import importlib
import json

import pytest
from PIL import Image

from ..backbones import chat
from ..conftest import ROOT

ASKED = {"plane": "what plane is this picture?", "organ": "what organ?", "modality": "what is the modality?"}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_the_manual_shows_the_committed_results(example):
    result = json.loads((ROOT / "benchmarks/results/study-smolvlm.json").read_text(encoding="utf-8"))
    page = (ROOT / "docs/evidence.md").read_text(encoding="utf-8")
    for table in example("study_vlm").tables(result):
        assert table in page


@pytest.mark.slow
def test_the_study_runs_and_keeps_the_new_wordings_out_of_training(example, tmp_path, monkeypatch, capsys):
    study, data = example("study_vlm"), example("_study_data")
    monkeypatch.chdir(tmp_path)
    for part in chat.smolvlm():
        part.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    (tmp_path / "images").mkdir()
    rows = []
    for i in range(40):
        Image.new("RGB", (8, 8), (6 * i, 0, 0)).save(f"images/{i}.jpg")
        asked = [*ASKED.items(), *((kind, texts[i % 3]) for kind, texts in data.WORDINGS.items())]
        rows += [{"image": f"{i}.jpg", "question": q, "answer": "ab"[i % 2], "question_type": t} for t, q in asked]
    data.write(tmp_path / "questions.csv", rows)
    monkeypatch.setattr(data, "SIZES", dict.fromkeys(data.SIZES, 4) | {"train": 16})
    flags = "--data . --output out --seeds 1 --image-size 64 --max-new-tokens 1 --precision fp32"
    study.main(flags.split())

    assert {row["question"] for row in data.read(tmp_path / "out/parts.csv")} == set(ASKED.values())
    result = json.loads((tmp_path / "out/results.json").read_text())
    assert list(result["validation"]) == ["plain", "blind", *study.CANDIDATES, *study.CORRECTIONS]
    tested = "plain", "blind", result["choice"], *study.TESTED
    assert list(result["test"]) == [name for name in result["validation"] if name in tested]
    assert [result["wordings"]["cib"][part]["questions"] for part in ("seen", "new")] == [4, 12]
    assert "CS(4)" in capsys.readouterr().out
