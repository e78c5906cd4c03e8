"""Cutting each row into four runs: the text before the image, the image, the rest of the prompt, and the answer."""

import torch
from torch import Tensor

BEFORE, IMAGE, AFTER, ANSWER, PADDING = range(5)
_MARKER = 3  # the most tokens between two stretches of placeholders that can be a tile's name or a line break

Faults = dict[str, Tensor]  # what is wrong with a row -> [B], true where it is


def cut(ids: Tensor, real: Tensor, visual: Tensor, supervised: Tensor, one_image: bool) -> tuple[Tensor, Faults]:
    """The run [B, S] that each position belongs to. `one_image` says that no row can have several."""
    position = torch.arange(ids.shape[1], device=ids.device)
    first = visual.byte().argmax(dim=1, keepdim=True)
    last = (visual * position).amax(dim=1, keepdim=True)
    inside = (position > first) & (position < last)
    longest_gap = ((position - (visual * position).cummax(1).values) * inside).amax(dim=1)

    # Idefics3 writes <wrap>, a tile's name and its placeholders once per tile, and ends the image with another <wrap>.
    gaps = count_runs(visual) - 1
    wrap = ids == ids.gather(1, (last + 1).clamp(max=ids.shape[1] - 1))
    opening = position.where(wrap & real & (position < first), -1).amax(dim=1, keepdim=True)
    tiled = (opening[:, 0] >= 0) & ((wrap & inside).sum(dim=1) == gaps)
    # The first tile's name differs between a tiled and a whole image, so among tiled ones it moves with the image.
    first = opening.where((opening >= 0) & (tiled & (gaps > 0)).any(), first)

    answer = supervised.cumsum(dim=1) > 0
    runs = ((position >= first).long() + (position > last)).masked_fill(answer, ANSWER).masked_fill(~real, PADDING)
    advice = "Set the labels of everything but the answer to -100"
    return runs, {
        "has no image placeholder": ~visual.any(dim=1),
        "has several images with text between them": ~(tiled | (longest_gap <= _MARKER) | one_image),
        f"has labels before its image ends. {advice}": (answer & (position <= last)).any(dim=1),
        f"has labels on its question. {advice}": ~((runs == BEFORE) | (runs == AFTER)).any(dim=1),
        f"has several answers, or labels on its prompt. {advice}": count_runs(supervised) > 1,
    }


def count_runs(mask: Tensor) -> Tensor:
    return mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(dim=1)


def sources(runs: Tensor, image: Tensor, question: Tensor) -> tuple[Tensor, Tensor]:
    """For new rows made of those rows' runs: each position's index in the flattened batch, and whether it is real.

    Both are [B, 4S], with the padding on the right.
    """
    givers = (question, image, question, torch.arange(len(runs), device=runs.device))
    wanted = torch.cat([runs[rows] == run for run, rows in enumerate(givers)], dim=1)
    places = torch.arange(runs.numel(), device=runs.device).view_as(runs)
    order = (~wanted).byte().argsort(dim=1, stable=True)
    return torch.cat([places[rows] for rows in givers], dim=1).gather(1, order), wanted.gather(1, order)
