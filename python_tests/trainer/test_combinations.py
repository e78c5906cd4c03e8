"""Drawn combinations of what users combine, under TRL: CIB moves the weights as a plain loop does, or says why not."""

import random
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from torch.testing import assert_close

import cibext

from ..backbones import chat
from ..backbones.test_trainer import weights
from ..backbones.test_trl import sft
from .setups import enable_checkpointing

CHOICES = {
    "optimizer": ["adamw_torch", "adamw_torch_fused", "adamw_8bit", "paged_adamw_8bit", "sgd", "adafactor", "lora+"],
    "checkpointing": ["none", "non-reentrant", "reentrant", "offloaded"],
    "precision": ["float32", "autocast", "bfloat16", "loss scaling", "4-bit"],
    "adapter": ["none", "lora", "lora", "lora on attention", "lora on attention"],
    "tap": ["embedding", "final"],
    "accumulation": [1, 2],
    "resume": [False, True],
}
SEED = 2
STEPS, RATE, BETA, CLIP = 3, 1e-3, 0.1, 0.5


def draws(count):
    rng, found = random.Random(SEED), []
    while len(found) < count:
        draw = {name: rng.choice(values) for name, values in CHOICES.items()}
        if draw["optimizer"] == "adafactor" and draw["precision"] in ("bfloat16", "4-bit"):
            draw["resume"] = False  # torch rounds its state to the weights' dtype on loading, with or without CIB
        if draw["adapter"] != "none" or not (draw["precision"] == "4-bit" or draw["optimizer"] == "lora+"):
            found.append(draw)
    return found


DRAWS = draws(30)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, processor = chat.smolvlm()
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder, processor


def make_trainer(draw, saved, folder):
    precision, loading = draw["precision"], {}
    if precision == "4-bit":
        kept = ["connector", "lm_head", "vision_model"]
        quantised = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_type": "nf4"}
        loading["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True, llm_int8_skip_modules=[*kept, *(f"model.{name}" for name in kept)], **quantised
        )
    dtype = torch.bfloat16 if precision in ("bfloat16", "4-bit") else torch.float32
    model = hf.AutoModelForImageTextToText.from_pretrained(saved[0], dtype=dtype, **loading)
    torch.manual_seed(0)
    if draw["adapter"] != "none":
        connector = ["connector"] if draw["adapter"] == "lora" else None
        model = get_peft_model(
            model, LoraConfig(r=2, target_modules=r".*text_model.*\.[qv]_proj", modules_to_save=connector)
        )
    options = {"optim": draw["optimizer"].replace("lora+", "adamw_torch"), "learning_rate": RATE, "max_steps": STEPS}
    options |= {"per_device_train_batch_size": 4 // draw["accumulation"], "train_sampling_strategy": "sequential"}
    options |= {"gradient_accumulation_steps": draw["accumulation"], "gradient_checkpointing": False}
    options |= {"bf16": precision in ("autocast", "bfloat16", "4-bit"), "save_strategy": "steps", "save_steps": 2}
    # accelerate makes and unscales with a scaler only on a GPU, so this one has to do without clipping.
    trainer = sft(model, saved[1], folder, max_grad_norm=0.0 if precision == "loss scaling" else CLIP, **options)
    if precision == "4-bit":  # TRL has cast the adapter to bfloat16, which PEFT undoes on resuming, with or without CIB
        for name, weight in model.named_parameters():
            weight.data = weight.data.float() if "lora_" in name else weight.data
    if precision == "loss scaling":
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    if draw["optimizer"] == "lora+":
        trainer.optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=RATE, loraplus_lr_ratio=4)
    enable_checkpointing(model, draw["checkpointing"])
    return trainer


def attach(trainer, draw, beta, **options):
    torch.manual_seed(1)
    return cibext.attach(trainer.model, beta=beta, tap=draw["tap"], normalize=True, hidden_dim=8, **options)


def plain_loop(draw, saved, folder, beta, **options):
    """The Trainer only lends its optimiser, batches and task loss. No checkpointing, scaling or resuming."""
    trainer = make_trainer(draw | {"checkpointing": "none"}, saved, folder)
    model, optimizer = trainer.model.train(), trainer.create_optimizer()
    handle = attach(trainer, draw, beta, add_to_loss=False, **options)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    rows, size = list(chat.dataset("prompt")), 4 // draw["accumulation"]
    batches = [trainer.data_collator(rows[i : i + size]) for i in range(0, 4, size)]
    tokens = sum((batch["labels"] != -100).sum() for batch in batches)
    for _ in range(STEPS):
        for batch in batches:
            with torch.autocast("cpu") if trainer.args.bf16 else nullcontext():
                task = trainer.compute_loss(model, dict(batch), num_items_in_batch=tokens)
            (task + handle.output.loss / len(batches)).backward()
        if trainer.args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return weights(model) | {f"cib.{name}": weight for name, weight in weights(handle.cib).items()}


def under_trainer(draw, saved, folder, checkpoint=None):
    trainer = make_trainer(draw, saved, folder)
    handle = attach(trainer, draw, BETA)
    cibext.backbones.prepare_trainer(trainer)
    trainer.train(checkpoint)
    return weights(trainer.model) | {f"cib.{name}": weight for name, weight in weights(handle.cib).items()}


def test_the_draws_cover_every_choice_both_where_cib_works_and_where_it_cannot():
    working = [draw for draw in DRAWS if (draw["adapter"], draw["tap"]) != ("lora on attention", "embedding")]
    assert all({draw[name] for draw in working} == set(values) for name, values in CHOICES.items())
    assert {draw["checkpointing"] for draw in DRAWS if draw not in working} == set(CHOICES["checkpointing"])


@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: "-".join(map(str, draw.values())))
def test_cib_changes_the_weights_as_a_plain_loop_would_or_says_why_not(draw, saved, tmp_path):
    if (draw["adapter"], draw["tap"]) == ("lora on attention", "embedding"):
        with pytest.raises(RuntimeError, match="reaches no trainable backbone parameter"):
            under_trainer(draw, saved, tmp_path)
        return
    actual = under_trainer(draw, saved, tmp_path)
    expected, without = plain_loop(draw, saved, tmp_path, BETA), plain_loop(draw, saved, tmp_path, 0.0, estimator_lr=0)
    assert actual.keys() == expected.keys()
    for critic in (False, True):
        found, wanted, plain = (
            torch.cat([each[name].flatten().float() for name in expected if name.startswith("cib.") == critic])
            for each in (actual, expected, without)
        )
        assert (found - wanted).norm() < 0.01 * (wanted - plain).norm()
    if draw["resume"]:
        assert_close(under_trainer(draw, saved, tmp_path / "b", str(tmp_path / "checkpoint-2")), actual, rtol=0, atol=0)
