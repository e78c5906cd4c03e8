"""A prepared Trainer on two ranks, under DDP and FSDP2. One launch runs every check."""

import os
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from ..ranks import on_two_ranks
from ..released import subjects
from ..released.test_released import assert_same_moves, resumed, unpack
from .setups import enable_checkpointing, prepared, with_lora

STACKS = {"ddp": {}, "fsdp": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}}


def run(folder, checkpoint=None, seed=0, size=2, connector=True, checkpointing="none", attach=None, **options):
    model, batch = with_lora(connector)
    enable_checkpointing(model, checkpointing)
    torch.manual_seed(seed)
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    options |= {"per_device_train_batch_size": size, "train_sampling_strategy": "sequential"}
    trainer, handle = prepared(model, batch, folder, {"beta": 0.01} | (attach or {}), **options)
    start = subjects.trained_weights(trainer, handle)
    trainer.train(checkpoint)
    return start, subjects.trained_weights(trainer, handle)


def worker(folder, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # accelerate asks, and the group exists already
    warnings.filterwarnings("error", ".*(CIB|critic)", UserWarning)
    found = {}
    for stack, options in STACKS.items():
        with subjects.as_gpus() if stack == "fsdp" else nullcontext():
            found[stack] = run(folder / stack, seed=rank, attach={"gather": True}, **options)
            own = {"attach": {"lower": "mine"}, **options}  # each rank has its own negatives and moving average
            whole = run(folder / "whole" / stack, seed=rank, **own)[1]
            again = run(folder / "again", str(folder / "whole" / stack / "checkpoint-2"), seed=5 + rank, **own)[1]
            assert_close(again, whole, rtol=0, atol=0)
            hidden = {"connector": False, "checkpointing": "offloaded", "ddp_find_unused_parameters": False, **options}
            run(folder / "hidden", **hidden)
    with subjects.as_gpus():
        for name in ("fsdp whole", "fsdp whole file", "fsdp lora"):
            assert_same_moves(*resumed(name, folder / "released"))
        with pytest.warns(UserWarning, match="holds no critic"):  # that release did not save it here
            resumed("fsdp lora shards", folder / "released")
        with pytest.raises(RuntimeError, match="reaches no trainable"):
            run(folder / "hidden", attach={"tap": "embedding"}, **hidden)
    return found


def test_two_ranks_equal_one_process_and_resume(tmp_path):
    unpack("03054e4", tmp_path / "released")
    ranks = on_two_ranks(partial(worker, tmp_path), tmp_path)
    start, expected = run(tmp_path / "alone", size=4)
    for stack in STACKS:
        assert_close(ranks[0][stack][1], ranks[1][stack][1], rtol=0, atol=0)  # from critics that began apart
        assert_same_moves(*({name: end[name] - start[name] for name in end} for end in (ranks[0][stack][1], expected)))
