"""The manual's lines inside the real ms-swift. `make test-swift` installs it."""

import json
import re
import sys

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from ..backbones import chat
from ..backbones import families as f
from ..conftest import ROOT

pytest.importorskip("swift.pipelines.train.sft")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:cibext")

(LINES,) = re.findall(r"## ms-swift\n.*?```py\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
TERMS = ["cib/upper_v", "cib/upper_l", "cib/skl"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the manual's script on a tiny LLaVA, with these flags. Returns the first log entry and the saved adapter."""
    tokenizer = chat.tokenizer(["<s>", "</s>", "<image>"])
    images = hf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = f.build("llava")[0].config
    config.image_token_id, config.text_config.vocab_size = tokenizer.convert_tokens_to_ids("<image>"), len(tokenizer)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    hf.LlavaProcessor(images, tokenizer, **options).save_pretrained(tmp_path / "model")
    with (tmp_path / "rows.jsonl").open("w") as rows:
        for i, (question, answer) in enumerate(chat.PAIRS):
            Image.fromarray(torch.randint(256, (30, 40, 3), dtype=torch.uint8).numpy()).save(tmp_path / f"{i}.png")
            turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns, "images": [f"{i}.png"]}), file=rows)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    settings = {"model": "model", "model_type": "llava1_5_hf", "template": "llava1_5_hf", "dataset": "rows.jsonl"}
    settings |= {"use_hf": True, "check_model": False, "use_cpu": True, "torch_dtype": "float32", "add_version": False}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 1, "logging_steps": 1}
    settings |= {"report_to": "none", "learning_rate": 0.01, "dataloader_num_workers": 0, "freeze_aligner": False}
    settings |= {"lora_dropout": 0}

    def run(name, **changes):
        flags = [
            word for key, x in (settings | {"output_dir": name} | changes).items() for word in (f"--{key}", str(x))
        ]
        monkeypatch.setattr(sys, "argv", ["train_cib.py", *flags])
        exec(LINES, {"__name__": "__main__"})
        last = max((tmp_path / name).glob("checkpoint-*"))
        first = json.loads((last / "trainer_state.json").read_text())["log_history"][0]
        return first, load_file(last / "adapter_model.safetensors")

    return run


@pytest.mark.parametrize("batch", [1, 4])  # it cuts the labels down in one way for each
def test_trimmed_labels_give_the_terms_of_whole_ones(train, batch):
    trimmed, whole = (
        train(str(flag), use_logits_to_keep=flag, per_device_train_batch_size=batch)[0] for flag in (True, False)
    )
    assert all(trimmed[term] == pytest.approx(whole[term]) and whole[term] > 0 for term in TERMS)


def test_it_trains_the_critic_saves_a_plain_adapter_and_resumes(train, tmp_path):
    schedule = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    first, adapter = train("whole", **schedule)
    assert first["cib/gradient_ratio"] > 0 and not any("cib" in name for name in adapter)
    state = torch.load(tmp_path / "whole" / "checkpoint-4" / "cib_state.pt", weights_only=True)
    assert state["weights"]["fitter.critic_step"] == 4
    assert_close(train("resumed", resume_from_checkpoint="whole/checkpoint-2", **schedule)[1], adapter, rtol=0, atol=0)


def test_a_frozen_connector_moves_the_tap(train):
    assert train("frozen", freeze_aligner=True)[0]["cib/gradient_ratio"] > 0
