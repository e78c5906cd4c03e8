"""The critic of the CIB loss, MINE's moving average, and negatives from other processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _torch, ops
from ..ops._dense import linear
from ._base import masked_mean, whole, widen

BOUNDS: dict[str, Callable[..., Tensor]] = {"nwj": ops.nwj, "infonce": ops.infonce, "mine": ops.mine, "jsd": ops.jsd}


class AveragedMine(nn.Module):
    """`mine`, with the batch mean of exp S in its gradient's denominator replaced by a moving average.

    Belghazi et al. (2018), section 3.2. The value is unchanged. In eval mode so are the gradient and the average.
    """

    RATE = 0.01
    STALE = 20.0  # nats
    log_mean: Tensor
    batches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("log_mean", torch.zeros((), dtype=torch.float32))
        self.register_buffer("batches", torch.tensor(0))

    def reset_parameters(self) -> None:
        self.log_mean.zero_()
        self.batches.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AveragedMine:
        exact = self.log_mean
        super()._apply(fn, recurse)
        if self.log_mean.element_size() < 4:  # half precision would round most updates away
            self.log_mean = exact.to(self.log_mean.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A critic trained without an average, such as the CLUB authors' MINE, starts a new one.
        if not any(key.startswith(prefix) for key in state_dict):
            state_dict.update({prefix + name: torch.zeros_like(buffer) for name, buffer in self.named_buffers()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(
        self, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, *, score_cap: float | None
    ) -> Tensor:
        value = ops.mine(a, b, weight, bias, mask, score_cap=score_cap)
        if not self.training or a.shape[0] < 2:
            return value
        scores = ((widen(a) + widen(b)).relu() * weight).sum(-1) + bias
        if score_cap is not None:
            scores = score_cap * torch.tanh(scores / score_cap)
        log_off = masked_mean(scores, mask) - value  # log of the mean of exp S over false pairs
        return value + self._update(log_off.detach(), mask) * (log_off - log_off.detach())

    def _update(self, log_off: Tensor, mask: Tensor | None) -> Tensor:
        """Take in one batch and return 1 − (its mean) / (the average), or 0 for a batch that does not count."""
        counts = log_off.isfinite()  # one overflowed batch must not spoil the rest of the run
        if mask is not None:
            counts = counts & (mask.sum() > 1)
        rate = (self.batches + 1).to(log_off.dtype).reciprocal().clamp(min=self.RATE)  # a plain mean at first
        # Start afresh from an average that would take thousands of steps to catch up, or that was never initialised,
        # as happens to buffers that `from_pretrained` does not find.
        previous = torch.where((self.log_mean - log_off).abs() < self.STALE, self.log_mean, log_off)
        log_mean = torch.logaddexp(previous + torch.log1p(-rate), log_off + rate.log())
        self.log_mean.copy_(torch.where(counts, log_mean, self.log_mean))
        self.batches.add_(counts)
        return torch.where(counts, -torch.expm1(log_off - log_mean), 0)


def gather_rows(a: Tensor, b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join the rows of all ranks, in rank order.

    Every rank then computes the same bound, so none needs another's gradient and backward has no communication.
    Only this rank's rows carry a gradient, scaled by the world size to undo DDP's averaging.
    """
    world, rank = dist.get_world_size(), dist.get_rank()
    own = torch.cat([a, b, mask.unsqueeze(1).to(a.dtype)], dim=1)
    fixed = own.detach()

    size = torch.full((1,), own.shape[0], device=own.device)
    gathered_sizes = [torch.empty_like(size) for _ in range(world)]
    dist.all_gather(gathered_sizes, size)
    sizes = torch.cat(gathered_sizes).tolist()

    padded = F.pad(fixed, (0, 0, 0, max(1, *sizes) - own.shape[0]))
    parts = [torch.empty_like(padded) for _ in range(world)]
    dist.all_gather(parts, padded)
    parts = [part[:rows] for part, rows in zip(parts, sizes, strict=True)]
    parts[rank] = fixed + world * (own - fixed)
    a, b, real = torch.cat(parts).split([a.shape[1], b.shape[1], 1], dim=1)
    return a, b, real.squeeze(1) != 0


class _Projection(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


_EMBEDDINGS: dict[str, type] = {"embed_v": _Projection, "embed_l": _Projection}
_SCORING: dict[str, type] = {"hidden_v": _Projection, "hidden_l": _Projection, "readout": nn.Linear}
_ALL_LAYERS = _EMBEDDINGS | _SCORING


class Critic(nn.Module):
    """A lower bound on the mutual information between paired rows. Masked rows must be finite."""

    def __init__(
        self, dim_v: int, dim_l: int, hidden_dim: int, *, lower: str, score_cap: float | None, embed: bool, gather: bool
    ) -> None:
        super().__init__()
        self.score_cap = score_cap
        self.gather = gather
        self.embed_v = _Projection(dim_v, dim_v) if embed else None
        self.embed_l = _Projection(dim_l, dim_l) if embed else None
        # The two halves of a first layer on the joined pair, which has one bias.
        self.hidden_v = _Projection(dim_v, hidden_dim)
        self.hidden_l = _Projection(dim_l, hidden_dim, bias=False)
        self.readout = nn.Linear(hidden_dim, 1)
        self.lower = lower
        self.average = AveragedMine() if lower == "mine" else None

    def fusable_parameters(self, dtype: torch.dtype, device: torch.device) -> list[Tensor | None] | None:
        """The weight and bias of each layer, as `ops.default_loss` takes them.

        None if `forward` would do anything but apply those layers and the bound to rows of this dtype: a hook, a
        wrapper or a parametrisation is in place, or the bound has state or gathers.
        """
        layers = _torch.children(self)
        if "average" in layers or self.gather or _torch.has_global_hooks():
            return None
        embeds = "embed_v" in layers and "embed_l" in layers
        found: list[Any] = [] if embeds else [None, None] * len(_EMBEDDINGS)
        for name, kind in (_ALL_LAYERS if embeds else _SCORING).items():
            own = _torch.parameters(layers[name])
            in_place = type(own.get("weight")) is nn.Parameter and "bias" in own  # pruning and FSDP1 move them
            if not (in_place and _torch.is_untouched(layers[name], kind)):
                return None
            found += own["weight"], own["bias"]
        readout = own["weight"]
        return found if readout.dtype is dtype and readout.device == device else None

    def forward(self, rows_v: Tensor, rows_l: Tensor, mask: Tensor) -> Tensor:
        readout, embed_v, embed_l = self.readout, self.embed_v, self.embed_l
        weight = whole(readout.weight)
        _checks.same_device("t_v", rows_v, "the CIBLoss module", weight)
        if rows_v.dtype != weight.dtype or rows_l.dtype != weight.dtype:
            rows_v, rows_l = rows_v.to(weight.dtype), rows_l.to(weight.dtype)
        if embed_v is not None and embed_l is not None:
            rows_v, rows_l = embed_v(rows_v), embed_l(rows_l)
        a, b = self.hidden_v(rows_v), self.hidden_l(rows_l)
        # Not in eval mode: ranks often evaluate different numbers of batches, and would wait for each other for ever.
        if self.gather and self.training and dist.is_available() and dist.is_initialized():
            a, b, mask = gather_rows(a, b, mask)
        bound = BOUNDS[self.lower] if self.average is None else self.average
        return bound(a, b, weight.view(-1), readout.bias, mask, score_cap=self.score_cap)
