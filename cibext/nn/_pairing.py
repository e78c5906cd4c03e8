"""Bringing the two modalities together: a common width, and nearest-token pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._layers import widen
from ._base import zero_padding


def _fold_sum(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For each j < width, the sum of features j, j + width, j + 2·width, ... and how many they are."""
    whole, rest = divmod(rows.shape[-1], width)
    if rest:
        rows = F.pad(rows, (0, width - rest))
    total = widen(rows).unflatten(-1, (-1, width)).sum(-2)
    return total, (torch.arange(width, device=rows.device) < rest).to(total.dtype) + whole


def fold(mu: Tensor, logvar: Tensor | None, width: int) -> tuple[Tensor, Tensor | None]:
    """Pass a diagonal Gaussian through a fixed orthonormal map to `width` features.

    Output j is the sum of features j, j + width, ... over the root of their count. No feature is used twice, so the
    result is again exactly diagonal. The map has no state to store or share, and needs no matrix product.
    """
    if mu.shape[-1] == width:
        return mu, logvar
    total, count = _fold_sum(mu, width)
    if logvar is not None:
        logvar = torch.log(_fold_sum(logvar.exp(), width)[0] / count)
    return total * count.rsqrt(), logvar


def _take(tokens: Tensor, index: Tensor) -> Tensor:
    """The indexed tokens of each sample, as one list of rows."""
    offsets = torch.arange(tokens.shape[0], device=tokens.device).unsqueeze(1) * tokens.shape[1]
    # gather's backward pass adds with atomics on a GPU, and indexing's does on a CPU.
    return F.embedding((index + offsets).flatten(), tokens.flatten(0, 1))


def match(t_v: Tensor, t_l: Tensor, mask_v: Tensor | None, mask_l: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Pair each token with the sample's nearest by cosine in the other modality.

    Returns the pairs' visual rows and text rows, both `[B·(K + L), d]`, and the mask of real pairs. Padded tokens
    keep their place as masked pairs, so no shape depends on the masks' contents.
    """
    t_v, t_l = widen(zero_padding(t_v, mask_v)), widen(zero_padding(t_l, mask_l))
    if t_v.numel() == 0 or t_l.numel() == 0:
        return t_v.flatten(0, 1)[:0], t_l.flatten(0, 1)[:0], t_v.new_zeros(0, dtype=torch.bool)
    if mask_v is None:
        mask_v = t_v.new_ones(t_v.shape[:2], dtype=torch.bool)
    if mask_l is None:
        mask_l = t_l.new_ones(t_l.shape[:2], dtype=torch.bool)
    dtype = torch.promote_types(t_v.dtype, t_l.dtype)
    cosine = F.normalize(t_v.detach().to(dtype), dim=-1) @ F.normalize(t_l.detach().to(dtype), dim=-1).mT  # [B, K, L]
    cosine = torch.where(mask_v.unsqueeze(2) & mask_l.unsqueeze(1), cosine, -torch.inf)
    every_v, every_l = (torch.arange(t.shape[1], device=t.device).expand(t.shape[:2]) for t in (t_v, t_l))
    index_v, index_l = torch.cat([every_v, cosine.argmax(1)], dim=1), torch.cat([cosine.argmax(2), every_l], dim=1)
    real = torch.cat([mask_v & mask_l.any(1, keepdim=True), mask_l & mask_v.any(1, keepdim=True)], dim=1)
    return _take(t_v, index_v), _take(t_l, index_l), real.flatten()


def split_gaussian(rows: Tensor, min_std: float) -> tuple[Tensor, Tensor]:
    """Read the first half of each row as a mean and the second as a standard deviation."""
    mean, raw = rows.chunk(2, dim=-1)
    return mean, F.softplus(raw) + min_std
