"""A prepared Trainer on two ranks, under DDP, FSDP2 and tensor parallelism."""

import os
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers import Idefics3ForConditionalGeneration
from transformers.distributed import DistributedConfig

import cibext
from cibext.dvqa import add_sample_loss

from ..backbones import chat
from ..backbones.test_trainer import trainer_for
from ..backbones.test_trl import sft
from ..ranks import on_two_ranks
from ..released import subjects
from ..released.test_released import assert_same_moves, resumed, unpack
from .setups import enable_checkpointing, prepared, with_lora

STACKS = {"ddp": {}, "fsdp": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}}


def run(folder, checkpoint=None, seed=0, size=2, connector=True, checkpointing="none", attach=None, tau=0, **options):
    model, batch = with_lora(connector)
    enable_checkpointing(model, checkpointing)
    torch.manual_seed(seed)
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    options |= {"per_device_train_batch_size": size, "train_sampling_strategy": "sequential"}
    trainer, handle = prepared(model, batch, folder, {"beta": 0.01} | (attach or {}), **options)
    if tau:
        add_sample_loss(trainer, tau=tau, sample_weight=1e3)
    start = subjects.trained_weights(trainer, handle)
    trainer.train(checkpoint)
    return start, subjects.trained_weights(trainer, handle)


def enter(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # accelerate asks, and the group exists already


def worker(folder, rank):
    enter(rank)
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
            late = {"tau": 1, "ddp_find_unused_parameters": False, **options}  # three passes from the second step on
            found[f"{stack} with D-VQA"] = run(folder / "late", checkpointing="reentrant", **late)
            assert_close(found[f"{stack} with D-VQA"], run(folder / "late", **late))
    with subjects.as_gpus():
        for name in ("fsdp whole", "fsdp whole file", "fsdp lora"):
            assert_same_moves(*resumed(name, folder / "released"))
        with pytest.warns(UserWarning, match="holds no critic"):  # that release did not save it here
            resumed("fsdp lora shards", folder / "released")
        with pytest.raises(RuntimeError, match="reaches no trainable"):
            run(folder / "hidden", attach={"tap": "embedding"}, **hidden)
    return found


def sample_loss_added(folder, rank=None):
    """What D-VQA adds to a step's loss, in one process or with the weights split over two."""
    options = {}
    if rank is not None:
        enter(rank)
        options["distributed_config"] = DistributedConfig(tp_size=2)
    with nullcontext() if rank is None else subjects.as_gpus():
        model = Idefics3ForConditionalGeneration.from_pretrained(folder / "model", **options)
        trainer = sft(model, chat.smolvlm()[1], folder, optim="adamw_torch", train_sampling_strategy="sequential")
        add_sample_loss(trainer, tau=0)
        trainer.train()
    return trainer.state.log_history[0]["loss"], trainer.state.log_history[0]["dvqa/sample"]


def test_tensor_parallelism_changes_no_weight_of_a_term(tmp_path):
    model, processor = chat.smolvlm()
    sft(model, processor, tmp_path, max_steps=30, optim="adamw_torch", learning_rate=3e-2).train()  # likely answers
    model.save_pretrained(tmp_path / "model")
    alone = sample_loss_added(tmp_path)
    assert alone[1] > 0.02 * alone[0]
    assert on_two_ranks(partial(sample_loss_added, tmp_path), tmp_path) == [pytest.approx(alone, rel=1e-3)] * 2


@pytest.mark.parametrize("size", ["get_cp_size", "get_sp_size"])
@pytest.mark.parametrize("add", [cibext.attach, add_sample_loss])
def test_slices_of_a_sequence_are_refused(add, size, tmp_path):
    trainer = trainer_for(*with_lora(), tmp_path)
    setattr(trainer, size, lambda: 2)
    with pytest.raises(ValueError, match="only a slice of every sample"):
        add(trainer, **{"tau": 0} if add is add_sample_loss else {})
    assert not hasattr(trainer.model, "cib")


def test_two_ranks_equal_one_process_and_resume(tmp_path):
    unpack("03054e4", tmp_path / "released")
    ranks = on_two_ranks(partial(worker, tmp_path), tmp_path)
    start, expected = run(tmp_path / "alone", size=4)
    for stack in STACKS:
        assert_close(ranks[0][stack][1], ranks[1][stack][1], rtol=0, atol=0)  # from critics that began apart
        assert_same_moves(*({name: end[name] - start[name] for name in end} for end in (ranks[0][stack][1], expected)))
