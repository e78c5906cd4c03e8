"""The critic of the CIB loss, with negatives from other processes and from earlier batches."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _torch
from .._bounds import BOUNDS
from .._layers import masked_mean
from .._processes import has_group
from ..ops._dense import linear
from ._mine import AveragedMine as AveragedMine  # pickles name it here
from ._pairing import fold
from ._queue import Queue
from ._scores import lower_bound, read_out, scored_by, scorer_for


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


def _filled(rows: Tensor, real: Tensor) -> Tensor:
    """With a copy of a real row in each empty place. A user's critic may divide by a row's norm."""
    if not len(rows):
        return rows
    some = rows.detach().index_select(0, real.long().argmax(0, keepdim=True))
    return rows.where(real[:, None], some.where(real.any(), 1))


class _Projection(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


_EMBEDDINGS: dict[str, type] = {"embed_v": _Projection, "embed_l": _Projection}
_SCORING: dict[str, type] = {"hidden_v": _Projection, "hidden_l": _Projection, "readout": nn.Linear}
_ALL_LAYERS = _EMBEDDINGS | _SCORING


class Critic(nn.Module):
    """A lower bound on the mutual information between paired rows. Masked rows must be finite."""

    def __init__(
        self,
        dim_v: int,
        dim_l: int,
        hidden_dim: int,
        *,
        lower: str,
        score_cap: float | None,
        embed: bool,
        gather: bool,
        kind: str | nn.Module = "concat",
        queue: int = 0,
        widest: int | None = None,
        all_pairs: bool = False,
    ) -> None:
        super().__init__()
        self.lower, self.score_cap, self.gather, self.all_pairs = lower, score_cap, gather, all_pairs
        self.widest = widest if widest is not None and widest < max(dim_v, dim_l) else None
        dim_v, dim_l = min(dim_v, widest or dim_v), min(dim_l, widest or dim_l)
        self.scorer = scorer_for(kind, dim_v, dim_l, hidden_dim)
        if self.scorer is None:
            self._add_layers(dim_v, dim_l, hidden_dim, embed)
        self.average = AveragedMine() if lower == "mine" else None
        self.queue = Queue(queue, dim_l) if queue else None

    def _add_layers(self, dim_v: int, dim_l: int, hidden_dim: int, embed: bool) -> None:
        self.embed_v = _Projection(dim_v, dim_v) if embed else None
        self.embed_l = _Projection(dim_l, dim_l) if embed else None
        # The two halves of a first layer on the joined pair, which has one bias.
        self.hidden_v = _Projection(dim_v, hidden_dim)
        self.hidden_l = _Projection(dim_l, hidden_dim, bias=False)
        self.readout = nn.Linear(hidden_dim, 1)

    def fusable_parameters(self, dtype: torch.dtype, device: torch.device) -> list[Any] | None:
        """The weight and bias of each layer, as `ops.default_loss` takes them.

        None if `forward` would do anything but fold and queue rows of this dtype, and apply those layers and the bound:
        a hook, a wrapper or a parametrisation is in place, the bound has state or gathers, or the critic is another.
        """
        layers = _torch.children(self)
        if "average" in layers or "scorer" in layers or self.gather or not _torch.is_untouched(self, Critic):
            return None
        if _torch.has_global_hooks() or BOUNDS[self.lower].fused is None:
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
        if (weight := next(self.parameters(), None)) is not None:
            _checks.same_device("t_v", rows_v, "the CIBLoss module", weight)
        if self.widest is not None:
            rows_v, rows_l = (fold(rows, None, min(self.widest, rows.shape[1]))[0] for rows in (rows_v, rows_l))
        # Not in eval mode: ranks often evaluate different numbers of batches, and would wait for each other for ever.
        gathers = self.gather and self.training and has_group()
        early = self.scorer is not None or self.queue is not None  # else the narrower hidden rows are exchanged
        if gathers and early:
            rows_v, rows_l, mask = gather_rows(rows_v, rows_l, mask)
        if self.queue is not None and self.training:
            older, mask = self.queue(rows_l, mask)
            rows_l = torch.cat([rows_l, older.to(rows_l.dtype)])
        if self.scorer is not None:
            scores = scored_by(self.scorer, _filled(rows_v, mask[: len(rows_v)]), _filled(rows_l, mask))
        else:
            assert weight is not None
            rows_v, rows_l = rows_v.to(weight.dtype), rows_l.to(weight.dtype)
            if self.embed_v is not None and self.embed_l is not None:
                rows_v, rows_l = self.embed_v(rows_v), self.embed_l(rows_l)
            a, b = self.hidden_v(rows_v), self.hidden_l(rows_l)
            if gathers and not early:
                a, b, mask = gather_rows(a, b, mask)
            scores = read_out(a, b, self.readout)
        value = lower_bound(scores, self.lower, mask, self.score_cap, self.average, "mean")
        if not self.all_pairs:
            return value
        true = scores.matched().where(mask, 0)  # NWJ, with the true pairs as one in n of its negatives
        return value + (masked_mean(true - (true - 1).exp(), mask) - value) / mask.sum().clamp(min=1)
