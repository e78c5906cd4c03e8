"""Keeping values the same in every process of the default group. With one process, nothing is exchanged."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if has_group() else 1


def is_first() -> bool:
    return count() == 1 or dist.get_rank() == 0


def in_any(flag: Tensor) -> bool:
    """Whether `flag` holds in any process. It waits for the device."""
    return bool(average([flag.float()])[0])


def average_in_place(tensor: Tensor) -> None:
    if count() > 1:
        dist.all_reduce(tensor.div_(count()))


def average(tensors: list[Tensor]) -> list[Tensor]:
    if count() == 1:
        return tensors
    average_in_place(flat := torch.cat([x.flatten() for x in tensors]))
    return [part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True)]


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(tensor.detach(), 0)
