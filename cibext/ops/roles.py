"""The kernel that tells image, question and answer apart in a decoder's token ids. See csrc/common/roles.h."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from cibext.ops import _native, _trial
from cibext.ops._native import is_native

_LISTS = ("visual_ids", "other_ids", "to_answer", "to_question")


@functools.lru_cache(64)
def _on_device(ids: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor([each for part in ids for each in part], dtype=torch.int64, device=device)


def token_roles(tensors: dict[str, Any], ids: tuple[tuple[int, ...], ...], closing: int, shifted: bool) -> list[Tensor]:
    """The masks of the image and of the question, and each sample's findings. `ids` has the lists of `_LISTS`.

    A device without trusted kernels borrows the CPU's, and waits for it.
    """
    like = tensors["ids"]
    on_own_device = is_native(like) and _trial.trusted("the tokens' roles", like.device, None, _TRIAL)
    device = like.device if on_own_device else torch.device("cpu")
    given = {name: x if x is None else x.to(device).reshape(-1) for name, x in tensors.items()}
    samples = len(like) if given["cu_seqlens"] is None else len(given["cu_seqlens"]) - 1
    masks = torch.empty(2, *like.shape, dtype=torch.bool, device=device)
    found = {"visual": masks[0], "question": masks[1], "findings": masks.new_empty(samples, dtype=torch.int8)}
    options = dict(zip(_LISTS, map(len, ids), strict=True)) | {"closing": closing, "shifted": shifted}
    with nullcontext() if on_own_device else _native.planning(_native.REAL_CPU):
        _native.run("token_roles", device, **given, **found, **options, known=_on_device(ids, device))
    return [x.to(like.device) for x in found.values()]


def _find_once(ids: Tensor, labels: Tensor, boundaries: Tensor) -> list[Tensor]:
    given = {"ids": ids, "attention_mask": ids != 0, "labels": labels, "question_mask": None}
    calls = (given | {"cu_seqlens": packed} for packed in (None, boundaries))
    return [x for tensors in calls for x in token_roles(tensors, ((1,), (2,), (3, 4), (5, 6)), 1, False)]


def _drawn(generator: torch.Generator) -> list[Tensor]:
    """One row has labels on its last tokens, and the other on all."""
    ids = torch.randint(9, (2, 1100), generator=generator)
    ids[0, 1000:] = 8
    return [ids, ids.where(torch.arange(2200).view(2, -1) > 1000, -100), torch.tensor([0, 70, 70, 1100, 2100])]


_TRIAL = _trial.against_cpu(_find_once, _drawn)
