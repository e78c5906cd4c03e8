"""Which positions of a batch belong to one sample, found without waiting for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import _deferred_reads
from ..._adapter import Batch

_MOST_SAMPLES = 512  # that position_ids may mark: the count must be fixed before the device has answered


def boundaries(owner: object, batch: Batch) -> Tensor | None:
    """`CIBLoss`'s `cu_seqlens`, or None unless `cu_seq_lens_q` or `position_ids` say that rows may be packed."""
    ids, given, positions = batch["input_ids"], batch.get("cu_seq_lens_q"), batch.get("position_ids")
    if given is not None:
        return given.to(ids.device)
    return None if positions is None else _from_positions(owner, positions.to(ids.device), token_mask(batch), ids)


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


def _from_positions(owner: object, positions: Tensor, mask: Tensor | None, ids: Tensor) -> Tensor:
    # Multimodal positions have several axes. Within an image some of them fall; at a new sample, all do.
    starts = (positions.diff(dim=-1) < 0).view(-1, *positions.shape[-2:-1], ids.shape[1] - 1).all(0)
    starts = starts.expand(len(ids), -1)
    if mask is not None:
        starts = starts | (mask[:, 1:] != mask[:, :-1]) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    count = pad(starts, (1, 0), value=True).flatten().cumsum(0)
    most = max(2 * len(ids), min(_MOST_SAMPLES, ids.numel() // 2))
    message = f"position_ids mark more than {most} samples in this batch. Pass their boundaries as cu_seq_lens_q."
    _deferred_reads.require(owner, count[-1] <= most, message)
    return torch.searchsorted(count, torch.arange(1, most + 2, device=ids.device))
