"""The mean text tokens of the last samples, as further negatives for the critic."""

import torch
from torch import Tensor

from .. import ops
from .._stateful import Stateful
from ._base import Estimator


class Queue(Stateful, Estimator):
    """Every shape is fixed, and nothing waits for the device. `cibext/ops/queue.py` has the method."""

    rows: Tensor  # [size, dim], the oldest first
    calls: Tensor  # [size]: the call that brought each row, from 1; 0 for an empty place
    drift: Tensor  # [dim]: how much a row differs from those of the call after it
    STATE_VERSION = 2  # the first had no drift

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(size, dim))
        self.register_buffer("calls", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("drift", torch.zeros(dim))

    def reset_parameters(self) -> None:
        for buffer in (self.rows, self.calls, self.drift):
            buffer.zero_()

    def complete_state(self, state: dict[str, Tensor], prefix: str) -> None:
        if f"{prefix}rows" in state:
            state.setdefault(f"{prefix}drift", state[f"{prefix}rows"].new_zeros(self.drift.shape))

    def forward(self, rows: Tensor, real: Tensor) -> list[Tensor]:
        """The negatives for these rows, and the mask of both. The real ones among the rows then join the queue."""
        inputs = rows.detach().to(self.rows.dtype), real
        return self.once("_exchange", inputs, lambda: [self.rows, real.new_empty(len(real) + len(self.rows))])

    def _exchange(self, rows: Tensor, real: Tensor) -> list[Tensor]:
        return ops.exchange(rows, real, self.rows, self.calls, self.drift)
