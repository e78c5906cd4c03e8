"""Choosing each row's partner in a batch, on the device and without a host synchronisation."""

import torch
from torch import Tensor

from .. import _checks


def negative_indices(keys: Tensor, *, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """For each row, draw another row that has a different key, uniformly and independently.

    It returns `index` and `valid`, both `[B]`. Wherever `valid[i]` is True, `keys[index[i]] != keys[i]`. If row i has
    no such partner, `valid[i]` is False and `index[i]` is i.

    Args:
        keys: Integers, `[B]`, such as image ids, question hashes or `arange(B)`.
        generator: The random generator, which may be on any device.

    Examples:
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
    return partners_among((images[:, None] != images) & (questions[:, None] != questions), generator)


def partners_among(allowed: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """As `negative_indices`, where row i may have the partner j if `allowed[i, j]`."""
    count = allowed.sum(dim=1)
    index = (allowed.cumsum(dim=1) <= _draw_below(count, generator)[:, None]).sum(dim=1)
    return index.where(count > 0, torch.arange(len(allowed), device=allowed.device)), count > 0


def _draw_below(limits: Tensor, generator: torch.Generator | None) -> Tensor:
    device = limits.device if generator is None else generator.device
    draws = torch.randint(2**62, limits.shape, generator=generator, device=device)
    return draws.to(limits.device, non_blocking=device.type == "cpu") % limits.clamp(min=1)
