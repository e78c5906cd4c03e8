"""Writes COMMIT.zip: files of an earlier release, and what that release made of them.

Run `python make.py COMMIT` from another folder than this checkout's root, with a build of that commit first on
PYTHONPATH. It needs bitsandbytes and DeepSpeed.
"""

import copy
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import subjects
import torch


def write_pickles(folder):
    for name, (module, batch) in subjects.modules().items():
        torch.save(module, folder / f"{name}.pickle")
        torch.save({"batch": batch, "values": subjects.values(module, batch)}, folder / f"{name}.pt")
    torch.save(subjects.adapters(), folder / "adapters.pickle")


def write_loops(folder):
    """After three steps: the state dicts, each way of saving to a folder, and the terms of the next two steps."""
    for name in subjects.LOOPS:
        model, handle, optimizer, step = subjects.loop_for(name)
        step(), step()
        handle.save_state(folder / name / "both")
        step()
        states = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        handle.save_state(folder / name / "save_state")
        model.save_pretrained(folder / name / "both")
        torch.save(states | {"terms": [step(), step()]}, folder / name / "states.pt")
    model, batch = subjects.prepared(folder.parent / "unused")
    torch.save(model, folder / "prepared.pickle")
    torch.save({"batch": batch, "values": subjects.values(model, batch)}, folder / "prepared.pt")


def write_run(name, folder):
    if "fsdp" in name or name == "deepspeed":
        os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", (folder.parent / name).as_uri(), rank=0, world_size=1)
    with subjects.as_gpus() if "fsdp" in name else nullcontext():
        os.chdir(folder)  # some files record the folder's name
        trainer, handle = subjects.trainer_for(name, **subjects.RUNS[name])
        start = subjects.trained_weights(trainer, handle)
        trainer.train()
        torch.save({"start": start, "end": subjects.trained_weights(trainer, handle)}, folder / name / "weights.pt")
    shutil.rmtree(folder / name / "checkpoint-4")
    for pattern in ("training_args.bin", "README.md", "rng_state*", "*.py"):  # not needed, or of the machine
        for path in (folder / name).rglob(pattern):
            path.unlink()
    os._exit(0)


if __name__ == "__main__":
    commit = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "files")).mkdir()
        write_pickles(folder)
        for name in subjects.RUNS_OF[commit]:
            (child := torch.multiprocessing.get_context("fork").Process(target=write_run, args=(name, folder))).start()
            child.join()
            assert child.exitcode == 0, name
        if commit == "2b3906f":
            write_loops(folder)
        shutil.make_archive(str(Path(__file__).resolve().with_name(commit)), "zip", folder)
