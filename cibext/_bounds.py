"""The one table of lower bounds. Each is a formula in two numbers a row, for the ops and their references alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rows(NamedTuple):
    """Of an [N, M] matrix of capped scores S. A row that does not count holds zeros."""

    matched: Tensor  # [N]: S_ii
    others: Tensor  # [N]: over the real columns j ≠ i, logsumexp S_ij, or the sum of softplus(S_ij)
    real: Tensor  # [N]: whether the row counts
    negatives: Tensor  # of each row, at least 1


class Bound(NamedTuple):
    share: Callable[[Rows], Tensor]  # each row's, whose mean over the real rows is the bound
    softplus: bool = False  # which `Rows.others` it takes
    fused: int | None = None  # its number in the Bound enum of csrc/common/kernels.h, if the kernels have it


def _mine(rows: Rows) -> Tensor:
    others = torch.where(rows.real | ~rows.real.any(), rows.others, -math.inf)
    return rows.matched - others.logsumexp(0) + (rows.real.sum().clamp(min=1) * rows.negatives).log()


BOUNDS = {
    "nwj": Bound(lambda rows: rows.matched - (rows.others - 1 - rows.negatives.log()).exp(), fused=0),
    "infonce": Bound(lambda rows: F.logsigmoid(rows.matched - rows.others) + rows.negatives.log1p(), fused=1),
    "mine": Bound(_mine, fused=2),
    "jsd": Bound(lambda rows: math.log(4) + F.logsigmoid(rows.matched) - rows.others / rows.negatives, True, fused=3),
}


def from_rows(matched: Tensor, others: Tensor, mask: Tensor | None, columns: int, name: str, reduction: str) -> Tensor:
    """The bound, or each row's share of it. `mask` is over the columns, whose first are the rows."""
    real = matched.new_ones(columns, dtype=torch.bool) if mask is None else mask != 0
    negatives = real.sum() - 1
    real = real[: matched.shape[0]] & (negatives > 0)
    rows = Rows(matched.where(real, 0), others.where(real, 0), real, negatives.clamp(min=1).to(matched.dtype))
    shares = BOUNDS[name].share(rows).where(real, 0)
    return shares if reduction == "rows" else shares.sum() / real.sum().clamp(min=1)


def over_columns(mask: Tensor | None, columns: int) -> Tensor | None:
    """A mask of the rows alone leaves every further column real."""
    return mask if mask is None or mask.shape[0] == columns else F.pad(mask != 0, (0, columns - mask.shape[0]), value=1)
