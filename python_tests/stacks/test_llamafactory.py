"""The manual's lines inside the real LLaMA-Factory. `make test-llamafactory` installs it."""

import json
import re
import sys

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import cibext

from ..backbones import chat
from ..backbones import families as f
from ..conftest import ROOT

workflow = pytest.importorskip("llamafactory.train.sft.workflow")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:cibext")

(LINES,) = re.findall(r"## LLaMA-Factory\n.*?```py\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
PROJECTORS = {"llava": "multi_modal_projector", "qwen2_vl": "merger"}
both = pytest.mark.parametrize("train", PROJECTORS, indirect=True)
TERMS = ["cib/upper_v", "cib/upper_l", "cib/skl"]


def llava():
    tokenizer = chat.tokenizer(["<s>", "</s>", "<image>"])
    images = hf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = f.build("llava")[0].config
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    return config, hf.LlavaProcessor(images, tokenizer, **options)


def qwen2_vl():
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = chat.tokenizer(["<|im_start|>", *marks, "<|im_end|>", "<|endoftext|>"])
    images = hf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 64, "longest_edge": 192})
    config = f.build("qwen2")[0].config
    ids = tokenizer.convert_tokens_to_ids(marks)
    config.vision_start_token_id, config.vision_end_token_id, config.image_token_id, config.video_token_id = ids
    return config, hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor())


@pytest.fixture
def train(request, tmp_path, monkeypatch):
    """Runs the manual's script on a config with these changes. Returns the first log entry and the saved adapter."""
    config, processor = globals()[request.param]()
    config.text_config.vocab_size = len(processor.tokenizer)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    rows = []
    for i, (question, answer) in enumerate(chat.PAIRS):
        Image.fromarray(torch.randint(256, (30, 40, 3), dtype=torch.uint8).numpy()).save(tmp_path / f"{i}.png")
        rows.append({"question": f"<image>{question}", "answer": answer, "images": [f"{i}.png"]})
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    columns = {"prompt": "question", "response": "answer", "images": "images"}
    described = {"rows": {"file_name": "rows.json", "columns": columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(described))
    monkeypatch.chdir(tmp_path)
    settings = {"model_name_or_path": "model", "template": request.param, "dataset": "rows", "dataset_dir": "."}
    settings |= {"stage": "sft", "do_train": True, "finetuning_type": "lora", "cache_dir": "cache", "use_cpu": True}
    settings |= {"additional_target": PROJECTORS[request.param], "per_device_train_batch_size": 4, "max_steps": 1}
    settings |= {"logging_steps": 1, "report_to": "none", "learning_rate": 0.01, "disable_shuffling": True}

    def run(name, attach=None, **changes):
        (tmp_path / "config.yaml").write_text(json.dumps(settings | {"output_dir": name} | changes))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["train_cib.py", "config.yaml"])
            patch.setattr(workflow, "CustomSeq2SeqTrainer", workflow.CustomSeq2SeqTrainer)  # to be put back
            real = cibext.attach
            patch.setattr(cibext, "attach", lambda model, **options: real(model, **options | (attach or {})))
            exec(LINES, {"__name__": "__main__"})
        first = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"][0]
        return first, load_file(tmp_path / name / "adapter_model.safetensors")

    return run


@both
def test_it_trains_the_critic_saves_a_plain_adapter_and_resumes(train, tmp_path):
    schedule = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    first, adapter = train("whole", **schedule)
    assert all(first[term] > 0 for term in TERMS)
    assert not any("cib" in name for name in adapter)
    assert torch.load(tmp_path / "whole" / "cib_state.pt", weights_only=True)["weights"]["fitter.critic_step"] == 4
    assert_close(train("resumed", resume_from_checkpoint="whole/checkpoint-2", **schedule)[1], adapter, rtol=0, atol=0)


@both
def test_cib_moves_the_projector_by_the_same_at_any_accumulation(train):
    def share(batches):
        sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
        sgd |= {"per_device_train_batch_size": 4 // batches, "gradient_accumulation_steps": batches}
        options = {"terms": "no_lower", "queue": 0}  # the other terms are means over samples
        task, whole = (train(f"{batches}-{beta}", options | {"beta": beta}, **sgd)[1] for beta in (0.0, 1.0))
        return {name: whole[name] - task[name] for name in task}

    f.assert_same(share(2), share(1), rtol=1e-3)


@pytest.mark.parametrize(
    ("train", "packing"),
    [("llava", "packing"), ("llava", "neat_packing"), ("qwen2_vl", "neat_packing")],
    indirect=["train"],
)
def test_packed_rows_give_the_padded_terms(train, packing):
    padded, packed = train("padded")[0], train("packed", cutoff_len=1024, **{packing: True})[0]
    assert [packed[term] for term in TERMS] == pytest.approx([padded[term] for term in TERMS], rel=1e-4)


@both
def test_a_frozen_projector_moves_the_tap(train):
    assert train("frozen", additional_target=None)[0]["cib/gradient_ratio"] > 0
