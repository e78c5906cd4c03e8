"""The size of the regulariser's gradient beside the task's, read off the backward pass that runs anyway."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _later
from ._adapter import Seen

_EVERY = 5  # forward passes
_HIGH = 0.1
_PATIENCE = 5  # measurements: the first batches' ratio can be far above the running one

# For each site, the groups of rows that are judged together: their name, and a [B, S] mask or None for all rows.
Groups = dict[str, dict[str, Tensor | None]]


class GradientRatio:
    def __init__(self) -> None:
        self.value: Tensor | None = None  # the last measurement; NaN until the task has had a gradient
        self.wanted = False  # measure the next pass, whether or not it is its turn
        self._passes = 0
        self._streak: Any = 0
        self._warned = False

    def watch(self, seen: Seen, groups: Callable[[], Groups]) -> Seen:
        """What the regulariser should read instead of `seen`: on a measured pass, views of its own."""
        regular = self._passes % _EVERY == 0
        self._passes += 1
        if not (regular or self.wanted):
            return seen
        self.wanted = False
        chosen = {name: rows for name, rows in groups().items() if rows and seen[name].grad_fn is not None}
        measurement = _Measurement(chosen, partial(self._record, regular=regular))
        views = {name: seen[name].view_as(seen[name]) for name in chosen}
        for name, view in views.items():
            view.register_hook(partial(measurement.on_regulariser, name))
            seen[name].register_hook(partial(measurement.on_total, name))
        return {**seen, **views}

    def _record(self, ratio: Tensor, regular: bool) -> None:
        # A batch without labels, or an overflow under a GradScaler, measures nothing.
        valid = ratio.isfinite()
        self.value = ratio.where(valid, torch.nan if self.value is None else self.value.to(ratio.device))
        if regular and not self._warned:
            self._streak = torch.where(valid, (ratio > _HIGH) * (self._streak + 1), self._streak)
            _later.unless(self._streak < _PATIENCE, self._warn)

    def _warn(self) -> None:
        if not self._warned and self.value is not None:
            self._warned = True
            warnings.warn(
                f"CIB's gradient at the tap has stayed above {_HIGH} of the task's, and is now {float(self.value):.3g} "
                "times it (handle.gradient_ratio). That tends to cost accuracy: lower beta, or use normalize=True.",
                stacklevel=2,
            )


class _Measurement:
    """One backward pass. It holds no tapped tensor, since their hooks hold it."""

    def __init__(self, groups: Groups, done: Callable[[Tensor], None]) -> None:
        self._waiting, self._done = dict(groups), done
        self._regulariser: dict[str, Tensor | None] = {}
        self._squares: dict[str, Tensor] = {}

    def on_regulariser(self, name: str, grad: Tensor | None) -> None:
        if name in self._waiting:
            self._regulariser[name] = grad

    @torch.no_grad()
    def on_total(self, name: str, total: Tensor | None) -> None:
        own = self._regulariser.pop(name, None)
        if own is None or total is None:
            return
        dtype = torch.promote_types(total.dtype, torch.float32)
        rows = torch.stack([torch.linalg.vector_norm(x, dim=-1, dtype=dtype) for x in (own, total - own)]).square()
        for group, mask in self._waiting.pop(name).items():
            squares = (rows if mask is None else rows * mask.to(rows.device)).flatten(1).sum(1)
            self._squares[group] = squares + self._squares.get(group, squares.new_zeros(())).to(squares.device)
        if not self._waiting:
            own, task = torch.stack([x.to(rows.device) for x in self._squares.values()]).unbind(1)
            ratios = torch.where(task > 0, own / task, -1)  # −1 for a side that this batch lacks
            self._done(ratios.max().sqrt())
