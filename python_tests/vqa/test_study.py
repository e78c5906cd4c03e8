"""The studies of docs/evidence.md: their published tables, and runs from end to end on a tiny model."""

import importlib
import itertools
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from PIL import Image

import cibext

from ..backbones import chat
from ..backbones.families import build
from ..conftest import ROOT

ASKED = {"plane": "what plane is this picture?", "organ": "what organ?", "modality": "what is the modality?"}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.mark.parametrize(("script", "file"), [("study_vlm", "study-smolvlm"), ("study_cib", "study-cib")])
def test_the_manual_shows_the_committed_results(example, script, file):
    result = json.loads((ROOT / f"benchmarks/results/{file}.json").read_text(encoding="utf-8"))
    page = (ROOT / "docs/evidence.md").read_text(encoding="utf-8")
    for table in example(script).tables(result):
        assert table in page


def test_the_default_beta_is_the_one_that_validation_chose(example):
    result = json.loads((ROOT / "benchmarks/results/study-cib.json").read_text(encoding="utf-8"))
    beta = cibext.attach(build("idefics3")[0]).cib.beta
    assert beta == example("study_cib").default_beta(result["real"])
    by_default = [own for key in ("attention", "planted") for name, own in result[key].items() if name == "CIB"]
    assert [log["beta"] for own in by_default for log in own["logs"]] == pytest.approx([beta] * 6)


@pytest.fixture
def med(example, tmp_path, monkeypatch):
    """A folder like VQA-Med's, with tiny models under the studies' names."""
    data = example("_study_data")
    monkeypatch.chdir(tmp_path)
    for part, size in itertools.product(chat.smolvlm(), ("256M", "500M")):
        part.save_pretrained(f"HuggingFaceTB/SmolVLM-{size}-Instruct")
    (tmp_path / "images").mkdir()
    rows = []
    for i in range(40):
        Image.new("RGB", (8, 8), (6 * i, 0, 0)).save(f"images/{i}.jpg")
        asked = [*ASKED.items(), *((kind, texts[i % 3]) for kind, texts in data.WORDINGS.items())]
        rows += [{"image": f"{i}.jpg", "question": q, "answer": "ab"[i % 2], "question_type": t} for t, q in asked]
    data.write(tmp_path / "questions.csv", rows)
    return tmp_path


def test_the_parts_share_no_image_and_the_planted_ones_are_among_them(example, med, monkeypatch):
    planted = example("_planted")
    monkeypatch.setattr(planted, "IMAGES", {"train": 10, "validation": 10, "test": 20})
    monkeypatch.setattr(planted, "FEWER_IMAGES", {"validation": 3, "test": 5})
    real, fewer = (
        {k: {row["image"] for row in v} for k, v in planted.make_parts(med, x).items()} for x in (False, True)
    )
    assert len(set.union(*real.values())) == 40 and all(fewer[part] <= real[part] for part in real)
    assert fewer["agreeing"] == fewer["validation"] and [len(fewer[part]) for part in real] == [10, 3, 5]


def test_a_planted_marker_tells_the_answer_only_in_training(example, med):
    planted = example("_planted")
    rows = [row for row in example("_study_data").read(med / "questions.csv") if row["question"] == ASKED["plane"]]
    shares = {}
    for part, agreement in planted.AGREEMENT.items():
        colours = [
            planted.plant(planted.load(med, row["image"]), [row], rows, agreement).getpixel((0, 0)) for row in rows
        ]
        shares[part] = (
            sum((c == (255, 0, 0)) == (row["answer"] == "a") for c, row in zip(colours, rows, strict=True)) / 40
        )
    assert shares["train"] >= 0.85 and 0.3 <= shares["test"] == shares["validation"] <= 0.7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:CIB")
def test_the_study_of_cib_resumes_and_tests_only_what_validation_chose(example, med, monkeypatch, capsys):
    study = example("study_cib")
    monkeypatch.setattr(example("_planted"), "IMAGES", {"train": 3, "validation": 3, "test": 3})
    monkeypatch.setattr(example("_planted"), "FEWER_IMAGES", {"validation": 2, "test": 2})
    monkeypatch.setattr(study, "SEEDS", (0, 1))
    here = SimpleNamespace(map=lambda job, runs, _: list(map(job, runs)))
    monkeypatch.setattr(study.multiprocessing.get_context("spawn"), "Pool", lambda *_: nullcontext(here))
    study.main(["--data", ".", "--output", "out", "--no-test"])
    assert not list(med.glob("out/*test*"))

    for run in "planted-noise_1", "real-CIB_at_beta_0.0005":  # these win, and the largest beta loses
        rescore(med / f"out/{run}-0.validation", 10)
    rescore(med / "out/real-CIB_at_beta_0.001-0.validation", -10)
    (med / "out/attention-CIB-1.train").unlink()
    capsys.readouterr()
    study.main(["--data", ".", "--output", "out"])
    said = capsys.readouterr().out
    assert said.count("trained") == 1 and "on validation" not in said and "chooses 0.0005" in said
    results = json.loads((med / "out/results.json").read_text())
    assert [name for name, own in results["real"].items() if "test" not in own] == ["CIB at beta 0.0003"]
    assert "test" in results["planted"]["noise, 1"] and "test" not in results["planted"]["noise, 0.3"]
    assert list(results["planted"]["CIB"]["test"]["against"]) == ["plain", "noise, 1"]


def rescore(path, score):
    found = json.loads(path.read_text())
    path.write_text(json.dumps(found | {"scores": [score] * len(found["scores"])}))


@pytest.mark.slow
def test_the_study_runs_and_keeps_the_new_wordings_out_of_training(example, med, tmp_path, monkeypatch, capsys):
    study, data = example("study_vlm"), example("_study_data")
    monkeypatch.setattr(data, "SIZES", dict.fromkeys(data.SIZES, 4) | {"train": 16})
    flags = "--data . --output out --seeds 1 --image-size 64 --max-new-tokens 1 --precision fp32"
    study.main(flags.split())

    assert {row["question"] for row in data.read(tmp_path / "out/parts.csv")} == set(ASKED.values())
    result = json.loads((tmp_path / "out/results.json").read_text())
    assert list(result["validation"]) == ["plain", "blind", *study.CANDIDATES, *study.CORRECTIONS]
    tested = "plain", "blind", result["choice"], *study.TESTED
    assert list(result["test"]) == [name for name in result["validation"] if name in tested]
    assert [result["wordings"]["dvqa"][part]["questions"] for part in ("seen", "new")] == [4, 12]
    assert "CS(4)" in capsys.readouterr().out
