"""Choosing each row's partner in a batch, on the device and without a host synchronisation."""

import torch
from torch import Tensor

from .. import _checks

# Doubles are read in halves: a sign in bit 63 would survive a product as a single bit.
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def negative_indices(keys: Tensor, *, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Draw for each row a partner with a different key, uniformly and independently.

    `keys` is a [B] integer tensor: image ids, question hashes or `arange(B)`. Returns `index` and `valid`, both [B],
    with keys[index[i]] != keys[i] wherever valid[i]. Where no such row exists, valid[i] is False and index[i] is i.
    `generator` may be on any device.

    >>> negative_indices(torch.tensor([7, 9]))
    (tensor([1, 0]), tensor([True, True]))
    """
    _checks.integers("keys", keys)
    keys = keys.long().contiguous()
    ordered, order = keys.sort(stable=True)
    first = torch.searchsorted(ordered, keys)
    equal = torch.searchsorted(ordered, keys, right=True) - first
    others = len(keys) - equal
    valid = others > 0
    draw = _draw_below(others, generator)
    place = draw + equal * (valid & (draw >= first))  # step over the row's own run of equal keys
    return order[place].where(valid, torch.arange(len(keys), device=keys.device)), valid


def partners_differing_in_both(
    images: Tensor, questions: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """As `negative_indices`, for a partner that differs in two keys at once."""
    allowed = (images[:, None] != images) & (questions[:, None] != questions)
    count = allowed.sum(dim=1)
    index = (allowed.cumsum(dim=1) <= _draw_below(count, generator)[:, None]).sum(dim=1)
    return index.where(count > 0, torch.arange(len(images), device=images.device)), count > 0


def fingerprint(values: Tensor, real: Tensor | None = None) -> Tensor:
    """A 64-bit hash [B] of each row of `values` [B, ...]. Equal rows hash alike; a collision only costs a partner.

    With `real` [B, N], only the real entries along axis 1 count, wherever the padding lies and whatever it holds.
    """
    if real is None:
        values, real = values.reshape(len(values), 1, -1), values.new_ones(len(values), 1, dtype=torch.bool)
    bits = values.detach().reshape(*real.shape, -1).contiguous().view(_INTEGER_OF_SIZE[values.element_size()])
    entries = (bits * (_scramble(torch.arange(bits.shape[2], device=bits.device)) | 1)).sum(dim=2)
    return (_scramble(entries + _scramble(-1 - real.cumsum(dim=1))) * real).sum(dim=1)


def _draw_below(limits: Tensor, generator: torch.Generator | None) -> Tensor:
    device = limits.device if generator is None else generator.device
    draws = torch.randint(2**62, limits.shape, generator=generator, device=device)
    return draws.to(limits.device, non_blocking=device.type == "cpu") % limits.clamp(min=1)


def _scramble(x: Tensor) -> Tensor:
    """Spread int64 values over all 64 bits; products wrap around."""
    for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        x = (x + 1) * multiplier
        x = x ^ (x >> 32)
    return x
