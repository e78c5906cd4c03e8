"""`noise_std`: the model goes on with a draw from the Gaussian around each tapped token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._adapters import SECOND_OR_ONLY, SIDES, Adapter, Batch, Seen, Site, side_masks


def noise_by_site(noise_std: Any, sites: Mapping[str, Site]) -> dict[str, tuple[float, float]]:
    """The sites that get noise, with the standard deviations of the visual and the text side."""
    pair = noise_std if isinstance(noise_std, (tuple, list)) else (noise_std, noise_std)
    if len(pair) != 2:
        raise ValueError(f"noise_std must be a number or a pair (visual, text), got {noise_std!r}")
    visual, text = (_checks.number("noise_std", std, allow_zero=True) for std in pair)
    if not (visual or text):
        return {}
    if "sequence" in sites:
        return {"sequence": (visual, text)}
    if not all(side in sites for side in SIDES):
        raise ValueError('noise_std needs a tap whose sites are named "visual" and "text", or "sequence".')
    if sites["text"].call == SECOND_OR_ONLY:
        raise ValueError("noise_std needs to know each side's call of a shared module: pass Site(name, call=...).")
    return {side: (visual, text) for side, std in zip(SIDES, (visual, text), strict=True) if std}


def add_noise(adapter: Adapter, name: str, stds: tuple[float, float], seen: Seen, batch: Batch) -> Tensor:
    """The tensor at the site `name`, with noise. In a sequence, rows of neither side, such as the answer, get none."""
    tokens = seen[name]
    if name in SIDES:
        return tokens.add(torch.randn_like(tokens), alpha=stds[SIDES.index(name)])
    visual, text = side_masks(adapter, seen, batch)
    return tokens.addcmul(torch.randn_like(tokens), (visual * stds[0] + text * stds[1]).to(tokens.dtype)[..., None])
