"""DeepSpeed under TRL with LoRA, on two CPU ranks. `make test-stacks` installs it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.dvqa import add_sample_loss

from ..backbones import chat
from ..backbones.test_trl import lora, sft
from ..conftest import ROOT
from ..released.test_released import assert_same_moves, resumed, unpack
from ..trainer.setups import Call, enable_checkpointing

AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")
OWN_ADAM = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
CONFIGS = {
    "none": None,  # DDP
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3}},
    "own optimiser": {"zero_optimization": {"stage": 1}, "optimizer": OWN_ADAM},
    "bf16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "loss scale": {"zero_optimization": {"stage": 2}},
    "own scheduler": {
        "zero_optimization": {"stage": 1},
        "optimizer": OWN_ADAM,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    },
}
pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")


def launch(folder, config, checkpoint="", check="", ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", __name__, folder, config, checkpoint, check]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=500)
    return torch.load(folder / "moved.pt", weights_only=True)


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ddp"), "none")


@pytest.mark.parametrize("config", list(CONFIGS)[1:-1])
def test_the_weights_move_as_under_ddp_and_resume(config, under_ddp, tmp_path):
    moved = launch(tmp_path / "whole", config)
    for part in ("cib.", "connector"):
        actual, expected = (
            torch.cat([x.flatten() for name, x in each.items() if part in name]) for each in (moved, under_ddp)
        )
        assert (actual - expected).norm() < (0.3 if config == "bf16" else 0.01) * expected.norm()
    assert_close(launch(tmp_path / "resumed", config, tmp_path / "whole" / "checkpoint-1"), moved)


def test_under_deepspeeds_own_scheduler_the_critic_keeps_its_own_rate(tmp_path):
    moved = launch(tmp_path, "own scheduler")
    critic = max(x.abs().max() for name, x in moved.items() if "cib." in name)
    assert critic.item() == pytest.approx(6e-3, rel=0.05)  # three steps of two batches


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_the_outcome_is_checked_inside_a_checkpointing_function(config, tmp_path):
    assert any(x.any() for name, x in launch(tmp_path, config, check="final").items() if "lora_" in name)
    assert launch(tmp_path / "frozen", config, check="embedding") == {}


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_d_vqa_under_reentrant_checkpoints_moves_the_weights_as_under_ddp_without_them(config, tmp_path):
    moved, expected = launch(tmp_path, config, check="reentrant"), launch(tmp_path, "none", check="none")
    actual, expected = (torch.cat([x.flatten() for x in each.values()]) for each in (moved, expected))
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_checkpoint_with_the_critic_in_its_shards_resumes(tmp_path):
    launch(unpack("03054e4", tmp_path), "released", ranks=1)


def whole(model):
    from deepspeed.utils import safe_get_full_fp32_param

    named = [*model.named_parameters(), *model.cib.named_parameters("cib")]
    found = {name: (safe_get_full_fp32_param(p), p) for name, p in named if p.requires_grad}
    return {name: (p if full is None else full).detach().float().clone() for name, (full, p) in found.items()}


def train(folder, config, checkpoint, check):
    """How far each weight moved. With `check`, a tap, only LoRA trains, inside checkpoints that hide it.

    If it is a kind of checkpointing instead, D-VQA runs too.
    """
    kind, check = (check, "") if check in ("none", "reentrant") else ("offloaded" if check else None, check)
    model, processor = chat.smolvlm()
    options = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": config == "bf16"}
    if config == "own scheduler":
        options["max_steps"] = 3  # its warm-up takes two
    if CONFIGS[config]:
        options["deepspeed"] = json.loads(json.dumps(AUTO | CONFIGS[config]))
    data = chat.dataset("messages").select([0, 1, 2, 3, 3, 2, 1, 0])
    adapter = lora()
    if check:
        adapter.modules_to_save = None
    if kind:
        options["gradient_checkpointing"] = False
    trainer = sft(model, processor, folder, data, adapter, **options)
    enable_checkpointing(trainer.model, kind or "none")
    handle = cibext.attach(trainer, beta=0.01, hidden_dim=16, tap=check or None)
    if kind and not check:
        add_sample_loss(trainer, tau=0, sample_weight=1e3)
    if config == "loss scale":  # DeepSpeed has no float16 on this CPU, so the scale is set by hand
        trainer.add_callback(
            Call(on_step_begin=lambda step: trainer.deepspeed.optimizer.override_loss_scale(64.0**step))
        )
    start = whole(trainer.model)
    if check == "embedding":
        with pytest.raises(RuntimeError, match="reaches no trainable"):
            trainer.train()
        return {}
    trainer.train(checkpoint or None)
    assert {p.dtype for p in handle.cib.parameters()} == {torch.float32}
    return {name: weight - start[name] for name, weight in whole(trainer.model).items()}


def main(folder, config, *options):
    moved = {}
    if config == "released":
        assert_same_moves(*resumed("deepspeed", Path(folder)))
    else:
        moved = train(folder, config, *options)
    if torch.distributed.get_rank() == 0:
        torch.save(moved, Path(folder) / "moved.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's destructor can deadlock with its own threads over the interpreter lock


if __name__ == "__main__":
    main(*sys.argv[1:])
