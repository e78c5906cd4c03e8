"""Telling equal images and questions by their content, on the device and without waiting for it."""

import torch
from torch import Tensor

# Doubles are read in halves: a sign in bit 63 would survive a product as a single bit.
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def fingerprint(values: Tensor, real: Tensor | None = None) -> Tensor:
    """A 64-bit hash [B] of each row of `values` [B, ...]. Equal rows hash alike; a collision only costs a partner.

    With `real` [B, N], only the real entries along axis 1 count, wherever the padding lies and whatever it holds.
    """
    if real is None:
        values, real = values.reshape(len(values), 1, -1), values.new_ones(len(values), 1, dtype=torch.bool)
    return (_placed(values.reshape(*real.shape, -1), real.cumsum(dim=1)) * real).sum(dim=1)


def fingerprint_runs(values: Tensor, counts: Tensor) -> Tensor:
    """As `fingerprint`, where row i owns the next `counts[i]` entries of `values` [N, ...]."""
    ends, places = counts.cumsum(0), torch.arange(len(values), device=values.device)
    owner = torch.searchsorted(ends, places, right=True).clamp(max=len(counts) - 1)
    each, starts = fingerprint(values), ends - counts
    total = torch.zeros_like(ends).index_add(0, owner, _placed(each[:, None], places + 1 - starts[owner]))
    return total.where(counts != 1, each[starts.clamp(max=len(each) - 1)])  # as in a batch where every row has one


def combine(first: Tensor, second: Tensor) -> Tensor:
    """A hash of each pair of integers. The two broadcast."""
    return _scramble(_scramble(first.long()) + second.long())


def _placed(entries: Tensor, place: Tensor) -> Tensor:
    bits = entries.detach().contiguous().view(_INTEGER_OF_SIZE[entries.element_size()])
    sums = (bits * (_scramble(torch.arange(bits.shape[-1], device=bits.device)) | 1)).sum(dim=-1)
    return _scramble(sums + _scramble(-1 - place))


def _scramble(x: Tensor) -> Tensor:
    """Spread int64 values over all 64 bits; products wrap around."""
    for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        x = (x + 1) * multiplier
        x = x ^ (x >> 32)
    return x
