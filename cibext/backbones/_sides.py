"""Which rows of a tapped tensor are the image's, and which the question's."""

import torch
from torch import Tensor

from ._adapter import Adapter, Batch, Seen

SIDES = ("visual", "text")


def side_masks(adapter: Adapter, seen: Seen, batch: Batch) -> tuple[Tensor, Tensor]:
    """Two `[B, S]` masks over the site `"sequence"`, found by letting the adapter split the rows' numbers."""
    sequence = seen["sequence"]
    numbers = torch.arange(sequence.shape[0] * sequence.shape[1], device=sequence.device).view(*sequence.shape[:2], 1)
    tokens = adapter.tokens({**seen, "sequence": numbers}, batch)

    def rows(picked: Tensor, mask: Tensor | None) -> Tensor:
        real = torch.ones_like(picked) if mask is None else (mask != 0).to(picked)
        return (torch.zeros_like(numbers).flatten().scatter_add(0, picked.flatten(), real.flatten()) > 0).view(
            sequence.shape[:2]
        )

    return rows(tokens.t_v, tokens.mask_v), rows(tokens.t_l, tokens.mask_l)
