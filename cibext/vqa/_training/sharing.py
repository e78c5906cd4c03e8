"""Work under torchrun: each process takes a share of the samples, and waits for the others as long as they need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.utils.data import DataLoader, get_worker_info

from cibext.vqa._config import Loading
from cibext.vqa._families import Inputs
from cibext.vqa._messages import is_main, progress


def processes() -> PartialState:
    state = PartialState(cpu=not torch.accelerator.is_available())
    wait()
    return state


@cache
def _patient_group(world: Any) -> Any:
    """NCCL ends a job that waits for minutes, and extracting features or predicting may take hours."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def wait() -> None:
    if dist.is_initialized():
        dist.barrier(_patient_group(dist.group.WORLD))


@contextmanager
def main_first() -> Iterator[None]:
    """The other processes find what the main one has made."""
    if not is_main():
        wait()
    yield
    if is_main():
        wait()
    wait()


def collated(collate: Callable, samples: Sequence[int]) -> Inputs | ValueError:
    """A fault in the input is returned for `raised`: a loader's worker would put its traceback in the message."""
    try:
        return collate(samples)
    except (ValueError, OSError) as error:
        if get_worker_info() is None:
            raise
        return ValueError(str(error))


def raised(batch: Inputs | ValueError) -> Inputs:
    if isinstance(batch, ValueError):
        raise batch
    return batch


@torch.no_grad()
def each(samples: Sequence[int], collate: Callable, compute: Callable[[Inputs, Any], Any], loading: Loading) -> list:
    """`compute(batch, its samples)` gives a list or a tensor with a row for each. Every process gets all rows."""
    state, size = processes(), loading.batch_size
    start, end = (len(samples) * rank // state.num_processes for rank in (state.process_index, state.process_index + 1))
    parts = [list(samples[i : min(i + size, end)]) for i in range(start, end, size)]
    loader: DataLoader = DataLoader(parts, None, collate_fn=partial(collated, collate), num_workers=loading.workers)  # type: ignore[arg-type]
    rows: list[Any] = []
    for batch, own in zip(progress(loader, "answering", unit="batch"), parts, strict=True):
        found = compute({key: value.to(state.device) for key, value in raised(batch).items()}, own)
        rows += found if isinstance(found, list) else found.tolist()
    shares = [rows] * state.num_processes
    if dist.is_initialized():
        dist.all_gather_object(shares, rows, _patient_group(dist.group.WORLD))
    return list(chain(*shares))
