"""The size of the regulariser's gradient beside the task's, read off the backward pass that runs anyway."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _deferred_reads, _torch
from ..._adapters import Seen

_EVERY = 5  # forward passes
# At a ratio of 0.001, SmolVLM's upper_v at the embedding tap fell no further than with beta 0. At the final tap, where
# the task does not hold the tokens in place, it fell tenfold.
_NEGLIGIBLE, _NEGLIGIBLE_AT_FINAL = 2e-3, 2e-4
_PATIENCE, _FEWEST = 10, 3  # measurements under one beta: in a run that goes on, and in one that has ended

# For each site, the groups of rows that are judged together: their name, and a [B, S] mask or None for all rows.
Groups = dict[str, dict[str, Tensor | None]]


class GradientRatio:
    def __init__(self, owner: object) -> None:
        self._owner = owner  # of the measurements on their way to the host
        self.value: float | None = None  # the last measurement that has reached the host
        self.recent: deque[float] = deque(maxlen=1000)  # for a log to take
        self.wanted = False  # measure the next pass, whether or not it is its turn
        self._passes = 0
        self._beta: Any = None
        self._low: list[float] | None = []  # the measurements under that beta; None once the run has been judged

    def watch(self, seen: Seen, groups: Callable[[], Groups], beta: Any, tap: str) -> Seen:
        """What the regulariser should read instead of `seen`: on a measured pass, views of its own."""
        regular = self._passes % _EVERY == 0
        self._passes += 1
        if not (regular or self.wanted):
            return seen
        self.wanted, self._least = False, _NEGLIGIBLE_AT_FINAL if tap == "final" else _NEGLIGIBLE
        chosen = {name: rows for name, rows in groups().items() if seen[name].grad_fn is not None}
        if not any(chosen.values()):
            return seen
        measurement = _Measurement(
            self._owner, chosen, partial(self._record, beta if isinstance(beta, float) else None)
        )
        views = {name: seen[name].view_as(seen[name]) for name in chosen}
        for name, view in views.items():
            view.register_hook(partial(measurement.on_regulariser, name))
            seen[name].register_hook(partial(measurement.on_total, name))
        return {**seen, **views}

    def finish(self, fewest: int = _FEWEST) -> None:
        if self._low is not None and len(self._low) >= fewest:
            largest, self._low = max(self._low), None
            warnings.warn(
                f"CIB is negligible in this run: at beta={self._beta:g}, its gradient has been at most {largest:.2g} "
                "of the task's (cib/gradient_ratio). Raise beta tenfold or more.",
                stacklevel=2,
            )

    def _record(self, beta: float | None, sites: int, squares: Tensor) -> None:
        """Its rows are the groups, then all of each site. Its columns are the regulariser's and the task's."""
        rows = squares.numpy().tolist()
        whole = sum(task for _, task in rows[-sites:])
        if not (whole > 0 and math.isfinite(sum(map(sum, rows)))):
            return  # a batch without labels, or an overflow under a GradScaler, measures nothing
        self.value = ratio = math.sqrt(max(own / (task or whole) for own, task in rows[:-sites]))
        self.recent.append(ratio)
        if self._low is None or not (beta and ratio):  # `EffectCheck` speaks for a gradient of 0
            return
        earlier, self._beta = self._low if beta == self._beta else [], beta  # a schedule may yet raise beta
        self._low = [*earlier, ratio] if ratio < self._least else None
        self.finish(_PATIENCE)


class _Measurement:
    """One backward pass. It holds no tapped tensor, since their hooks hold it."""

    def __init__(self, owner: object, groups: Groups, done: Callable[[int, Tensor], None]) -> None:
        self._owner, self._waiting, self._done = owner, dict(groups), done
        self._regulariser: dict[str, Tensor | None] = {}
        self._squares: dict[str, Tensor] = {}
        self._whole: list[Tensor] = []

    def on_regulariser(self, name: str, grad: Tensor | None) -> None:
        self._regulariser[name] = grad

    @torch.no_grad()
    def on_total(self, name: str, total: Tensor | None) -> None:
        own = self._regulariser.pop(name, None)
        if name not in self._waiting or total is None or (own is None and self._waiting[name]):
            return
        own = torch.zeros_like(total) if own is None else own
        dtype = torch.promote_types(total.dtype, torch.float32)
        rows = torch.stack([torch.linalg.vector_norm(x, dim=-1, dtype=dtype) for x in (own, total - own)]).square()
        self._whole.append(rows.flatten(1).sum(1))
        for group, mask in self._waiting.pop(name).items():
            squares = self._whole[-1] if mask is None else (rows * mask.to(rows.device, torch.bool)).flatten(1).sum(1)
            self._squares[group] = squares + self._squares[group].to(squares) if group in self._squares else squares
        if not self._waiting and _torch.is_plain(rows):
            found = torch.stack([x.to(rows.device) for x in (*self._squares.values(), *self._whole)])
            _deferred_reads.on_host(self._owner, found, partial(self._done, len(self._whole)))
