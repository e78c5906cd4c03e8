"""Which positions of a batch belong to one sample, found without waiting for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import _deferred_reads
from ..._adapter import Batch

_MOST_SAMPLES = 512  # that position_ids may mark: the count must be fixed before the device has answered


class Samples:
    """A sample is a row, unless `cu_seq_lens_q` or `position_ids` say that rows are packed.

    Attributes:
        real: `[B, S]`, false on padding.
        boundaries: `CIBLoss`'s `cu_seqlens`, or None if each row is one sample.
    """

    def __init__(self, batch: Batch, supervised: Tensor) -> None:
        ids, mask = batch["input_ids"], token_mask(batch)
        self.boundaries: Tensor | None = batch.get("cu_seq_lens_q")
        self.real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        if self.boundaries is None and batch.get("position_ids") is not None:
            self.boundaries = _boundaries(batch["position_ids"].to(ids.device), mask, ids)
        if self.boundaries is None:
            if mask is not None and mask.dtype != torch.bool:
                message = "Packed sequences need position_ids that restart with each sample, but attention_mask"
                _deferred_reads.require((mask <= 1).all(), f"{message} numbers the samples and there are none.")
            return

        self.boundaries = self.boundaries.to(ids.device, torch.int64)
        places = torch.arange(ids.numel(), device=ids.device)
        sample = torch.searchsorted(self.boundaries, places, right=True).clamp(1, len(self.boundaries) - 1)
        self._begin, self._end = self.boundaries[sample - 1], self.boundaries[sample]
        self.real = self.real & (places < self._end).view_as(ids)
        # Collators may leave a packed row's padding unmasked: it is a "sample" of one repeated token, with no label.
        varied = ids != ids.flatten()[self._begin.clamp(max=ids.numel() - 1)].view_as(ids)
        self.real = self.real & (self.total(varied | supervised) > 0)

    def running(self, x: Tensor) -> Tensor:
        """How often `x` holds from the start of each position's sample up to that position, `[B, S]`."""
        if self.boundaries is None:
            return x.cumsum(1)
        sums = pad(x.flatten().cumsum(0), (1, 0))
        return (sums[1:] - sums[self._begin]).view_as(x)

    def total(self, x: Tensor) -> Tensor:
        """How often `x` holds in each position's sample, `[B, S]` or `[B, 1]`."""
        if self.boundaries is None:
            return x.sum(1, keepdim=True)
        sums = pad(x.flatten().cumsum(0), (1, 0))
        return (sums[self._end] - sums[self._begin]).view_as(x)


def token_mask(batch: Batch) -> Tensor | None:
    """The batch's `attention_mask` as `[B, S]`, nonzero on real tokens."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is None or (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return mask
    has_boundaries = batch.get("position_ids") is not None or batch.get("cu_seq_lens_q") is not None
    if not (isinstance(mask, Tensor) and mask.shape == (len(ids), 1, ids.shape[1], ids.shape[1]) and has_boundaries):
        raise ValueError(
            "attention_mask must be a [B, S] tensor like input_ids, with 1 on real tokens. Beside position_ids that "
            "restart with each sample, it may be [B, 1, S, S]."
        )
    edges = torch.stack([mask[:, 0].diagonal(dim1=1, dim2=2), mask[:, 0, :, -1], mask[:, 0, -1]])
    sees_itself, sees_last, seen_by_last = edges == 0 if mask.is_floating_point() else edges != 0  # floats are added
    return sees_itself & (seen_by_last | ~sees_last)  # transformers lets left padding see everything


def _boundaries(positions: Tensor, mask: Tensor | None, ids: Tensor) -> Tensor:
    # Multimodal positions have several axes. Within an image some of them fall; at a new sample, all do.
    starts = (positions.diff(dim=-1) < 0).view(-1, *positions.shape[-2:-1], ids.shape[1] - 1).all(0)
    starts = starts.expand(len(ids), -1)
    if mask is not None:
        starts = starts | (mask[:, 1:] != mask[:, :-1]) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    count = pad(starts, (1, 0), value=True).flatten().cumsum(0)
    most = max(2 * len(ids), min(_MOST_SAMPLES, ids.numel() // 2))
    message = f"position_ids mark more than {most} samples in this batch. Pass their boundaries as cu_seq_lens_q."
    _deferred_reads.require(count[-1] <= most, message)
    return torch.searchsorted(count, torch.arange(1, most + 2, device=ids.device))
