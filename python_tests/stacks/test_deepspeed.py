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

from ..backbones import chat
from ..backbones.test_trl import lora, sft
from ..conftest import ROOT

AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")
OWN_ADAM = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
CONFIGS = {
    "none": None,  # DDP
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3}},
    "own optimiser": {"zero_optimization": {"stage": 1}, "optimizer": OWN_ADAM},
    "bf16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "own scheduler": {
        "zero_optimization": {"stage": 1},
        "optimizer": OWN_ADAM,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    },
}
pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")


def launch(folder, config, checkpoint=""):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", __name__, folder, config, checkpoint]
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


def test_deepspeeds_own_scheduler_flattens_the_rates_and_draws_a_warning(tmp_path, capfd):
    moved = launch(tmp_path, "own scheduler")
    assert "DeepSpeed's own scheduler" in capfd.readouterr().err
    farthest = max(x.abs().max() for name, x in moved.items() if "cib." in name)
    assert 5e-4 < farthest < 3e-3  # ten times the rate gives 1e-2


def whole(model):
    from deepspeed.utils import safe_get_full_fp32_param

    found = {name: (safe_get_full_fp32_param(p), p) for name, p in model.named_parameters() if p.requires_grad}
    return {name: (p if full is None else full).detach().float().clone() for name, (full, p) in found.items()}


def main(folder, config, checkpoint):
    model, processor = chat.smolvlm()
    options = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": config == "bf16"}
    if config == "own scheduler":
        options["max_steps"] = 3  # its warm-up takes two
    if CONFIGS[config]:
        options["deepspeed"] = json.loads(json.dumps(AUTO | CONFIGS[config]))
    data = chat.dataset("messages").select([0, 1, 2, 3, 3, 2, 1, 0])
    trainer = sft(model, processor, folder, data, lora(), **options)
    cibext.attach(trainer.model, beta=0.01, normalize=True, hidden_dim=16)
    cibext.backbones.prepare_trainer(trainer)
    start = whole(trainer.model)
    trainer.train(checkpoint or None)
    moved = {name: weight - start[name] for name, weight in whole(trainer.model).items()}
    if trainer.is_world_process_zero():
        torch.save(moved, Path(folder) / "moved.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's destructor can deadlock with its own threads over the interpreter lock


if __name__ == "__main__":
    main(*sys.argv[1:])
