"""Roles in a model whose `forward` turns each placeholder id into all its image's rows, as the original LLaVA does."""

import torch
from torch import Tensor

from ._roles import Roles


def expanded(roles: Roles, real_ids: Tensor | None, real_rows: Tensor, longest: int | None) -> Roles:
    """From the roles of the ids, those of the decoder's rows. Either may have its padding anywhere.

    A sample's images share its extra rows equally. If they cannot, or if it was cut at `longest` rows, nothing says
    where its text lies, and it is left out.
    """
    lengths = torch.ones_like(roles.visual, dtype=torch.int64) if real_ids is None else (real_ids != 0).long()
    ranks, images = real_rows.cumsum(1), roles.visual.sum(1, keepdim=True)
    extra = ranks[:, -1:] - lengths.sum(1, keepdim=True)
    ends = (lengths + roles.visual * (extra // images.clamp(min=1))).cumsum(1)
    is_known = (ends[:, -1:] == ranks[:, -1:]) & (extra >= 0) & ((ranks[:, -1:] != (longest or -1)) | (images == 0))
    sources = torch.searchsorted(ends, ranks).clamp(max=ends.shape[1] - 1)
    return Roles(*[mask.gather(1, sources) & real_rows & is_known for mask in roles])
