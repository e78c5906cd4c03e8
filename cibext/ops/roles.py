"""The kernel that tells image, question and answer apart in a decoder's token ids. See csrc/common/roles.h."""

import functools
from typing import Any

import torch
from torch import Tensor

from cibext.ops._native import is_native, run

_LISTS = ("visual_ids", "other_ids", "to_answer", "to_question")


@functools.lru_cache(64)
def _on_device(ids: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor([each for part in ids for each in part], dtype=torch.int64, device=device)


def token_roles(tensors: dict[str, Any], ids: tuple[tuple[int, ...], ...], closing: int, shifted: bool) -> list[Tensor]:
    """The masks of the image and of the question, and each sample's findings. `ids` has the lists of `_LISTS`.

    A device without kernels borrows the CPU's, and waits for it.
    """
    like = tensors["ids"]
    device = like.device if is_native(like) else torch.device("cpu")
    given = {name: x if x is None else x.to(device).reshape(-1) for name, x in tensors.items()}
    samples = len(like) if given["cu_seqlens"] is None else len(given["cu_seqlens"]) - 1
    masks = torch.empty(2, *like.shape, dtype=torch.bool, device=device)
    found = {"visual": masks[0], "question": masks[1], "findings": masks.new_empty(samples, dtype=torch.int8)}
    options = dict(zip(_LISTS, map(len, ids), strict=True)) | {"closing": closing, "shifted": shifted}
    run("token_roles", device, **given, **found, **options, known=_on_device(ids, device))
    return [x.to(like.device) for x in found.values()]
