"""The mean text tokens of the last samples, as further negatives for the critic."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _deferred_reads, _torch
from ._base import Estimator

_REMEMBERED = 4  # calls that a backward pass can recompute
_MOST_LEVERAGE = 0.5  # the variance of the line's prediction, in units of a row's, above which no line is fitted
_FORGOTTEN = (
    "Activation checkpointing ran CIBLoss again on tokens that none of its last "
    f"{_REMEMBERED} calls had, so the queue cannot give that call's negatives. Call the loss outside the checkpoint."
)


class Queue(Estimator):
    """Every shape is fixed, and nothing waits for the device.

    An encoder in training drifts, and a critic can score well by telling today's rows from older ones. So a straight
    line is fitted through the rows over time, and each is moved along it to today.
    """

    rows: Tensor  # [size, dim], the oldest first
    calls: Tensor  # [size]: the call that brought each row, from 1; 0 for an empty place
    given: Tensor
    keys: Tensor
    turns: Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(size, dim))
        self.register_buffer("calls", torch.zeros(size, dtype=torch.int64))
        # What the last calls gave, by which rows they had, and in which order they are to be found again.
        self.register_buffer("given", torch.zeros(_REMEMBERED, size, dim + 1), persistent=False)
        self.register_buffer("keys", torch.zeros(_REMEMBERED, dim), persistent=False)
        self.register_buffer("turns", torch.zeros(_REMEMBERED, 2, dtype=torch.int64), persistent=False)

    def reset_parameters(self) -> None:
        for name, buffer in self.named_buffers():
            if name != "format_version":
                buffer.zero_()

    def forward(self, rows: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The negatives for these rows and their mask. The real ones among the rows then join the queue."""
        state = self.rows, self.calls, self.given, self.keys, self.turns
        if torch.compiler.is_compiling():  # as one op, which sees at run time whether it is being recomputed
            found = torch.ops.cibext.queue_exchange(rows.detach().to(self.rows.dtype), real, *state)
        elif _torch.in_transform():  # torch.func takes pure functions
            found = _as_of_today(self.rows, self.calls)
        else:
            found = _exchange(rows.detach().to(self.rows.dtype), real, *state)
        return found[:, :-1], found[:, -1] != 0


def _as_of_today(rows: Tensor, calls: Tensor) -> Tensor:
    """[size, dim + 1]: the rows without their drift, and 1 for each real one."""
    real = (calls > 0).to(rows.dtype)
    count, ages = real.sum().clamp(min=1), (calls.max() + 1 - calls) * real
    centre = ages.sum() / count
    offsets = (ages - centre) * real
    spread = offsets.square().sum()
    fits = centre.square() < (_MOST_LEVERAGE - 1 / count) * spread
    slope = (torch.where(fits, offsets / spread, 0)[:, None] * rows).sum(0)
    return torch.cat([rows - ages[:, None] * slope, real[:, None]], 1)


def _exchange(
    new: Tensor, real: Tensor, rows: Tensor, calls: Tensor, given: Tensor, keys: Tensor, turns: Tensor
) -> Tensor:
    real = real & new.isfinite().all(1)  # one overflowed batch must not spoil those after it
    new = new.where(real[:, None], 0)
    key = new.sum(0)
    made, replays = turns.unbind(1)
    if _torch.in_backward():
        distances = (keys - key).abs().sum(1).where(made > 0, torch.inf)
        _deferred_reads.require(distances.min() <= 1e-4 * key.abs().sum(), _FORGOTTEN)
        # Of calls with equal rows, backward meets the latest first.
        order = (replays * _REMEMBERED + (made.max() - made)).where(distances == distances.min(), 2**62)
        place = order.argmin(0, keepdim=True)
        replays.index_add_(0, place, torch.ones_like(place))
        return given.index_select(0, place)[0]

    found, place = _as_of_today(rows, calls), made.argmin(0, keepdim=True)
    given.index_copy_(0, place, found[None])
    keys.index_copy_(0, place, key[None])
    turns.index_copy_(0, place, torch.stack([made.max() + 1, made.new_zeros(())])[None])
    joined = torch.cat([calls, real * (calls.max() + 1)])
    newest = joined.argsort(stable=True)[-len(calls) :]
    rows.copy_(torch.cat([rows, new]).index_select(0, newest))
    calls.copy_(joined[newest])
    return found


_library = torch.library.Library("cibext", "FRAGMENT")
_library.define(
    "queue_exchange(Tensor new, Tensor real, Tensor(a!) rows, Tensor(b!) calls, Tensor(c!) given, Tensor(d!) keys, "
    "Tensor(e!) turns) -> Tensor"
)
_library.impl("queue_exchange", _exchange, "CompositeExplicitAutograd")
torch.library.register_fake("cibext::queue_exchange", lambda *args: torch.empty_like(args[4][0]), lib=_library)
