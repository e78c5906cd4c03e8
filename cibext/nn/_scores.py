"""The kinds of critic, and how the scores of each reach a bound."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, ops
from .._layers import widen
from .._panels import by_panels
from ._base import whole
from ._mine import AveragedMine

KINDS = ("concat", "dot", "bilinear")


class Scores(NamedTuple):
    """A critic's scores S of N rows against M ≥ N columns. Most kinds never exist as a matrix."""

    bound: Callable[[str, Tensor | None, float | None, str], Tensor]  # of its name, a mask, a cap and a reduction
    matched: Callable[[], Tensor]  # S_ii, [N]
    columns: int


def _given(scores: Tensor) -> Scores:
    def bound(name: str, mask: Tensor | None, cap: float | None, reduction: str) -> Tensor:
        return ops.score_bound(scores, name, mask, score_cap=cap, reduction=reduction)

    return Scores(bound, lambda: widen(scores.diagonal()), scores.shape[1])


def lower_bound(
    scores: Scores, name: str, mask: Tensor | None, cap: float | None, average: AveragedMine | None, reduction: str
) -> Tensor:
    """`mask` is boolean, [M]."""
    value = scores.bound(name, mask, cap, reduction)
    if average is None or not average.training or scores.columns < 2:
        return value
    matched = scores.matched()
    return average(value, matched if cap is None else cap * torch.tanh(matched / cap), mask)


def read_out(a: Tensor, b: Tensor, readout: Any) -> Scores:
    """The scores readout(relu(a_i + b_j)). The kernels apply a plain linear layer themselves; any other is called."""
    if not _torch.is_plain_linear(readout):
        return of_pairs(lambda rows: readout((rows[:, None] + b).relu()), a, b.numel())
    weight, bias = whole(readout.weight).view(-1), readout.bias

    def matched() -> Tensor:
        scores = ((widen(a) + widen(b[: a.shape[0]])).relu() * weight).sum(-1)
        return scores if bias is None else scores + bias

    return Scores(lambda name, *options: ops.concat_bound(name, a, b, weight, bias, *options), matched, b.shape[0])


def of_pairs(score: Callable[[Tensor], Tensor], rows: Tensor, elements_a_row: int) -> Scores:
    """`score` gives [R, M, 1] for R of the rows."""
    return _given(by_panels(lambda panel: score(panel).squeeze(-1), rows, elements_a_row))


class Dot(nn.Module):
    """S_ij = f(x_i) · g(y_j) / √width, where f and g are two-layer networks."""

    def __init__(self, x_dim: int, y_dim: int, width: int) -> None:
        super().__init__()
        self.f, self.g = (
            nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, width)) for dim in (x_dim, y_dim)
        )

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        a = self.f(x)
        return a * a.shape[1] ** -0.5, self.g(y)


class Bilinear(nn.Module):
    """S_ij = (x_i, 1)ᵀ W (y_j, 1) / √y_dim. The ones let NWJ and JSD learn the offset that they need."""

    def __init__(self, x_dim: int, y_dim: int) -> None:
        super().__init__()
        self.map = nn.Linear(x_dim, y_dim + 1)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.map(x) * y.shape[1] ** -0.5, nn.functional.pad(y, (0, 1), value=1)


def scorer_for(critic: Any, x_dim: int, y_dim: int, width: int) -> nn.Module | None:
    """The module of a `critic=` option. None for "concat", whose layers its owner holds."""
    if isinstance(critic, nn.Module):
        return critic
    if not isinstance(critic, str) or critic not in KINDS:
        error = ValueError if isinstance(critic, str) else TypeError
        raise error(f"critic must be one of {', '.join(map(repr, KINDS))} or a torch.nn.Module, got {critic!r}")
    return None if critic == "concat" else Dot(x_dim, y_dim, width) if critic == "dot" else Bilinear(x_dim, y_dim)


def scored_by(scorer: nn.Module, x: Tensor, y: Tensor) -> Scores:
    weight = next(scorer.parameters(), None)
    x, y = (widen(rows) if weight is None else rows.to(weight.dtype) for rows in (x, y))
    found = scorer(x, y)
    if isinstance(scorer, (Dot, Bilinear)):
        a, b = found
        return Scores(partial(ops.dot_bound, a, b), lambda: (widen(a) * widen(b[: a.shape[0]])).sum(-1), b.shape[0])
    if not isinstance(found, Tensor) or found.shape != (x.shape[0], y.shape[0]):
        got = list(found.shape) if isinstance(found, Tensor) else type(found).__name__
        raise ValueError(
            f"The critic {type(scorer).__name__} must return the scores of all pairs, [{x.shape[0]}, {y.shape[0]}] for "
            f"rows {list(x.shape)} and {list(y.shape)}, not {got}."
        )
    return _given(found)
