"""Runs a function on two gloo ranks."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def _rank(rank, worker, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(minutes=3), world_size=2, rank=rank)
    torch.save(worker(rank), folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's destructor can deadlock with its own threads over the interpreter lock


def on_two_ranks(worker, folder):
    """What `worker(rank)` returned on each."""
    torch.multiprocessing.spawn(_rank, (worker, folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]
