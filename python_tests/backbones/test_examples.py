"""The fine-tuning examples, end to end on tiny models and a few drawn images, and the manual's code."""

import json
import re
import runpy
import shutil
import sys

import pytest
import torch
import transformers as hf
from PIL import Image

from ..conftest import ROOT
from . import chat
from . import families as f

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "is", "it", "red", "yes", "no", "4"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "images").mkdir()
    rows = []
    for i, (colour, answer) in enumerate([("red", "Yes"), ("blue", "no "), ("green", 4)] * 2):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "images" / f"{i}.jpg")
        kind = "freeform" if i < 3 else "test_para"
        rows.append({"image_name": f"{i}.jpg", "question": "is it red", "answer": answer, "phrase_type": kind})
    (tmp_path / "VQA_RAD_Dataset_Public.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    return tmp_path


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_blip_example(data, example):
    f.build("blip")[0].save_pretrained(data / "model")
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    hf.BlipProcessor(hf.BlipImageProcessorPil(), tokenizer).save_pretrained(data / "model")
    options = ["--steps", 10, "--image-size", 16, "--lr", 1e-2, "--output", data / "out"]
    out = example("finetune_blip", "--data", data, "--model", data / "model", *options)
    first, last = map(float, re.findall(r"probe task loss (\S+)", out))
    assert last < first / 2
    assert re.search(r"(?s)upper_v .* lower_vl .* the regulariser", out)
    assert (data / "out" / "model.safetensors").is_file()


def test_smolvlm_example(data, example):
    pytest.importorskip("trl")
    for part in chat.smolvlm():
        part.save_pretrained(data / "model")
    options = ["--data", data, "--model", data / "model", "--image-size", 128, "--lr", 1e-2, "--output", data / "out"]
    assert "cib/lower_vl" in example("finetune_smolvlm", *options, "--steps", 5, "--probe-every", 5)
    history = json.loads((data / "out" / "checkpoint-5" / "trainer_state.json").read_text())["log_history"]
    first, last = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert last < first
    assert (data / "out" / "cib_state.pt").is_file()

    med = data / "med"
    shutil.copytree(data / "images", med / "images")
    rows = ["0.jpg,is it red,yes#4,train", "1.jpg,is it red,no,train", "2.jpg,is it red,no,val", "9.jpg,it,no,test"]
    (med / "questions.csv").write_text("\r\n".join(["Image,Question,Answer,Split", *rows, ""]), encoding="utf-8-sig")
    frugal = ["--optim", "paged_adamw_8bit", "--checkpointing"]
    out = example("finetune_smolvlm", *options, "--data", med, "--output", med / "out", "--steps", 2, *frugal)
    assert re.search(r"of which the regulariser \d", out)

    script = runpy.run_path(str(ROOT / "examples" / "finetune_smolvlm.py"))
    assert [[q.answer for q in part] for part in script["read_vqa_med"](med)] == [["yes", "no"], ["no"]]


def test_a_wrong_data_folder_is_named(data, example):
    (data / "images" / "2.jpg").unlink()
    with pytest.raises(SystemExit, match=r"2\.jpg, which is missing"):
        example("finetune_blip", "--data", data)
    (data / "VQA_RAD_Dataset_Public.json").write_text("[{")
    with pytest.raises(SystemExit, match="is not VQA-RAD's list"):
        example("finetune_blip", "--data", data)
    with pytest.raises(SystemExit, match="must hold"):
        example("finetune_blip", "--data", data / "images")


def snippets(page):
    """The page's Python blocks, by the heading above them."""
    sections = re.split(r"^##? (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.M)[1:]
    blocks = (re.findall(r"```python\n(.*?)```", text, re.S) for text in sections[1::2])
    return {heading: "\n".join(code) for heading, code in zip(sections[::2], blocks, strict=True) if code}


@pytest.mark.parametrize(
    ("heading", "code"), [*snippets("backbones.md").items(), *snippets("training.md").items()], ids=lambda x: x[:12]
)
def test_the_manuals_code_runs(heading, code, tmp_path, monkeypatch):
    import cibext

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cibext._adapters._registry, "_ADAPTERS", dict(cibext._adapters._registry._ADAPTERS))
    model, batch = f.build("idefics3" if heading == "LoRA" else "lxmert")
    names = {"torch": torch, "cibext": cibext, "model": model, "batch": batch, "batches": [batch]}
    dataset = [{key: value[i] for key, value in batch.items()} for i in range(4)]
    args = hf.TrainingArguments("run", max_steps=1, save_strategy="no", use_cpu=True)
    names["trainer"] = hf.Trainer(model, args, train_dataset=dataset)
    exec(code, names)
    assert any(cibext.backbones.find_handle(value) for value in names.values() if isinstance(value, torch.nn.Module))
