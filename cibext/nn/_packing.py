"""Packed rows: several samples in one row, told apart by their boundaries."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks


def end_to_end(*tensors: Tensor | None) -> tuple[Any, ...]:
    """Each [B, S, ...] tensor as [1, B·S, ...]."""
    return tuple(None if x is None else x.flatten(0, 1).unsqueeze(0) for x in tensors)


def unpack(cu_seqlens: Tensor, tokens: Sequence[Any], masks: Sequence[Tensor | None]) -> tuple[list[Any], list[Tensor]]:
    """[B, S, d] tokens and [B, S] boolean masks, with one padded row for each sample that is not empty.

    The longest sample sets the shapes, so this waits for the device.
    """
    _checks.cu_seqlens(cu_seqlens, tokens[0])
    boundaries, positions = cu_seqlens.tolist(), tokens[0].shape[0] * tokens[0].shape[1]
    lengths = [end - begin for begin, end in pairwise(boundaries)]
    if boundaries[0] != 0 or min(lengths) < 0 or boundaries[-1] > positions:
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end within the {positions} positions of the tokens"
        )
    kept = [sample for sample, length in enumerate(lengths) if length] or [0]
    index = cu_seqlens[kept, None] + torch.arange(max(lengths), device=cu_seqlens.device)
    own = index < cu_seqlens[1:][kept, None]
    index = index * own
    return (
        [None if x is None else F.embedding(index, x.flatten(0, 1)) for x in tokens],
        [own if mask is None else own & mask.flatten()[index] for mask in masks],
    )
