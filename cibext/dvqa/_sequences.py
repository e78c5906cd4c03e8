"""Re-pairing the rows of a decoder VLM's batch, where image, question and answer share one token sequence.

Each row is cut into four runs: the text before the image, the image's placeholders, the rest of the prompt, and the
answer. A new row takes the first and third from one row, the second (with its pixels) from another, and keeps its
answer. A layout that cannot be cut in this way is refused, because the models check only the total of placeholders.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._losses import IGNORED_LABEL
from ._pairs import fingerprint

_BEFORE, _IMAGE, _AFTER, _ANSWER, _PADDING = range(5)
_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids", "question_mask")
_IMAGE_KEYS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes")


class SequenceBatch:
    """A batch with one image, one question and one answer per row. Checking that costs a few host synchronisations."""

    def __init__(self, batch: Mapping[str, Any], placeholders: tuple[int, ...]) -> None:
        for key, value in batch.items():
            if isinstance(value, Tensor) and value.dim() and key not in _TOKEN_KEYS + _IMAGE_KEYS:
                raise _refusal(f"it is unknown whether '{key}' goes with the image or the text. Leave it out")
        for key in ("input_ids", "labels", "pixel_values"):
            if not isinstance(batch.get(key), Tensor):
                raise _refusal(f"the batch has no '{key}' tensor")
        ids = batch["input_ids"]
        self._batch = {key: value for key, value in batch.items() if value is not None}
        self._batch.setdefault("attention_mask", torch.ones_like(ids))
        for key in _TOKEN_KEYS:
            if key in self._batch and self._batch[key].shape != ids.shape:
                raise _refusal(f"'{key}' is {list(self._batch[key].shape)}, but input_ids is {list(ids.shape)}")

        # Qwen packs the patches of all images along axis 0, and lists the images in image_grid_thw.
        grid = self._batch.get("image_grid_thw")
        self._patches = None if grid is None else grid.prod(dim=1)
        images = len(batch["pixel_values"] if grid is None else grid)
        if images != len(ids):
            raise _refusal(f"the batch has {images} images for {len(ids)} rows, and each row needs exactly one")
        self._runs = _cut(ids, self._batch["attention_mask"] != 0, batch["labels"] != IGNORED_LABEL, placeholders)
        self._filler = min(set(range(len(placeholders) + 1)) - set(placeholders))  # masked, so any text token will do

    def image_hashes(self) -> Tensor:
        pixels = self._batch["pixel_values"]
        if self._patches is None:
            return fingerprint(pixels)
        rows, real = self._patch_rows(self._patches)
        return fingerprint(fingerprint(pixels)[rows], real)

    def question_hashes(self) -> Tensor:
        return fingerprint(self._batch["input_ids"], (self._runs == _BEFORE) | (self._runs == _AFTER))

    def recombine(self, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        """Row i gets the image of row `image[i]` and the question of row `question[i]`. Padding goes on the right."""
        own = torch.arange(len(self._runs), device=self._runs.device)
        asker = own if question is None else question
        sources = (asker, own if image is None else image, asker, own)  # the row that gives each run
        wanted = torch.cat([self._runs[rows] == run for run, rows in enumerate(sources)], dim=1)  # [B, 4S]
        order = (~wanted).byte().argsort(dim=1, stable=True)[:, : int(wanted.sum(dim=1).max())]
        real = wanted.gather(1, order)

        mixed = dict(self._batch)
        fillers = {"input_ids": self._filler, "labels": IGNORED_LABEL}
        for key in mixed.keys() & _TOKEN_KEYS:
            joined = torch.cat([mixed[key][rows] for rows in sources], dim=1)
            mixed[key] = joined.gather(1, order).masked_fill(~real, fillers.get(key, 0))
        if image is not None:
            for key in mixed.keys() & _IMAGE_KEYS:
                picks = image
                if key == "pixel_values" and self._patches is not None:
                    rows, present = self._patch_rows(self._patches)
                    picks = rows[image][present[image]]
                mixed[key] = mixed[key][picks]
        return mixed

    def _patch_rows(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's rows in the packed pixels, [B, most patches], and which of those entries are real."""
        if int(counts.sum()) != len(self._batch["pixel_values"]):
            raise _refusal("image_grid_thw does not add up to the rows of pixel_values")
        steps = torch.arange(int(counts.max()), device=counts.device)
        real = steps < counts[:, None]
        return ((counts.cumsum(dim=0) - counts)[:, None] + steps) * real, real


def _cut(ids: Tensor, real: Tensor, supervised: Tensor, placeholders: tuple[int, ...]) -> Tensor:
    """The run [B, S] that each position belongs to."""
    visual = torch.isin(ids, ids.new_tensor(placeholders)) & real
    supervised = supervised & real
    _require(visual.any(dim=1), "has no image placeholder")
    position = torch.arange(ids.shape[1], device=ids.device)
    first = visual.byte().argmax(dim=1, keepdim=True)
    last = (visual * position).amax(dim=1, keepdim=True)

    # Idefics3 writes <wrap>, a tile's name and its placeholders once per tile, and ends the image with another <wrap>.
    gaps = _count_runs(visual) - 1
    wrap = ids == ids.gather(1, (last + 1).clamp(max=ids.shape[1] - 1))
    opening = position.where(wrap & real & (position < first), -1).amax(dim=1, keepdim=True)
    tiled = (opening[:, 0] >= 0) & ((wrap & (position > first) & (position < last)).sum(dim=1) == gaps)
    _require((gaps == 0) | tiled, "has several images with text between them")
    # The first tile's name differs between a tiled and a whole image, so among tiled ones it moves with the image.
    first = opening.where((opening >= 0) & (gaps > 0).any(), first)

    answer = supervised.cumsum(dim=1) > 0
    runs = ((position >= first).long() + (position > last)).masked_fill(answer, _ANSWER).masked_fill(~real, _PADDING)
    advice = "Set the labels of everything but the answer to -100"
    _require(~(answer & (position <= last)).any(dim=1), f"has labels before its image ends. {advice}")
    _require(((runs == _BEFORE) | (runs == _AFTER)).any(dim=1), f"has labels on its question. {advice}")
    _require(_count_runs(supervised) <= 1, f"has several answers, or labels on its prompt. {advice}")
    return runs


def _count_runs(mask: Tensor) -> Tensor:
    return mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(dim=1)


def _require(holds: Tensor, fault: str) -> None:
    if not holds.all():
        raise _refusal(f"row {int(holds.byte().argmin())} {fault}")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"Cannot build negatives for this decoder VLM: {reason}.")
