"""MINE's moving average."""

import torch
from torch import Tensor

from .. import _torch
from .._layers import masked_mean
from .._stateful import Stateful


class AveragedMine(Stateful, _torch.AuxiliaryModule):
    """`mine`, with the batch mean of exp S in its gradient's denominator replaced by a moving average.

    Belghazi et al. (2018), section 3.2. The value is unchanged. In eval mode so are the gradient and the average.
    """

    RATE = 0.01
    STALE = 5.0  # nats
    log_mean: Tensor
    batches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("log_mean", torch.zeros((), dtype=torch.float32))
        self.register_buffer("batches", torch.tensor(0))

    def reset_parameters(self) -> None:
        self.log_mean.zero_()
        self.batches.zero_()

    def complete_state(self, state: dict[str, Tensor], prefix: str) -> None:
        # A critic trained without an average, such as the CLUB authors' MINE, starts a new one.
        if not any(key.startswith(prefix) for key in state):
            state.update({prefix + name: torch.zeros_like(buffer) for name, buffer in self.named_buffers()})

    def forward(self, value: Tensor, matched: Tensor, mask: Tensor | None, bare: bool = False) -> Tensor:
        """`value` is the bound or its rows' shares, `matched` the true pairs' capped scores, and `mask` is [M].

        With `bare`, as in a benchmark's baseline, the update is plain PyTorch that a recomputation would repeat.
        """
        real = None if mask is None else mask[: matched.shape[0]]
        bound = masked_mean(value, real) if value.dim() else value
        log_off = masked_mean(matched, real) - bound  # log of the mean of exp S over false pairs
        counts = log_off.isfinite() & (matched.shape[0] > 0)  # one overflowed batch must not spoil the rest of the run
        if mask is not None and real is not None:
            counts = counts & (mask.sum() > 1) & real.any()
        inputs = log_off.detach(), counts
        (factor,) = self._update(*inputs) if bare else self.once("_update", inputs, lambda: [log_off])
        correction = factor * (log_off - log_off.detach())
        return value + (correction * real if value.dim() and real is not None else correction)

    def _update(self, log_off: Tensor, counts: Tensor) -> list[Tensor]:
        """Take in one batch and return 1 − (its mean) / (the average), or 0 for a batch that does not count."""
        # Start afresh from an average that would take hundreds of steps to catch up: after an outlying batch, or if it
        # was never initialised, as happens to buffers that `from_pretrained` does not find.
        is_near = (self.log_mean - log_off).abs() < self.STALE
        batches, previous = self.batches * is_near + 1, torch.where(is_near, self.log_mean, log_off)
        rate = batches.to(log_off.dtype).reciprocal().clamp(min=self.RATE)  # a plain mean at first
        log_mean = torch.logaddexp(previous + torch.log1p(-rate), log_off + rate.log())
        if not _torch.in_transform():  # torch.func takes pure functions
            self.log_mean.copy_(torch.where(counts, log_mean, self.log_mean))
            self.batches.copy_(torch.where(counts, batches, self.batches))
        return [torch.where(counts, -torch.expm1(log_off - log_mean), 0)]
