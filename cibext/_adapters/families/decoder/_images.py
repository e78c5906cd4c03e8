"""Which entries of a batch's image inputs belong to which row.

Processors stack them by image, tile, crop or patch, and no field says which. Each input is matched to the first way of
counting that adds up to its length.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...._hashing import fingerprint, fingerprint_runs
from ._runs import count_runs


class ImageInputs:
    """`counts[key]` is `[B]`, the entries that each row owns along the input's axis; an input without is by row."""

    def __init__(self, inputs: Mapping[str, Tensor], visual: Tensor) -> None:
        self.inputs, self._rows = inputs, len(visual)
        floats = [key for key in inputs if inputs[key].is_floating_point()]
        self.pixel_key = next((key for key in inputs if "pixel_values" in key), floats[0] if floats else None)
        # MiniCPM lays all patches side by side in one image.
        strip = "target_sizes" in inputs and self.pixel_key is not None and len(inputs[self.pixel_key]) == 1
        self._axes = {key: -1 if strip and key == self.pixel_key else 0 for key in inputs}
        self.counts: dict[str, Tensor] = {}
        for key in sorted(inputs, key=self._axes.__getitem__, reverse=True):
            if self._axes[key] != 0 or self.length(key) != self._rows:
                self.counts[key] = self._count(key, visual)

    def length(self, key: str) -> int:
        return self.inputs[key].shape[self._axes[key]]

    @property
    def one_per_row(self) -> bool:
        """Whether an input that lists images has as many entries as there are rows."""
        listing = ("image_grid_thw", "image_sizes", "image_num_crops")
        return any(key in self.inputs and key not in self.counts and self.inputs[key].dim() <= 2 for key in listing)

    def hashes(self) -> Tensor:
        assert self.pixel_key is not None
        pixels, counts = self.inputs[self.pixel_key], self.counts.get(self.pixel_key)
        if counts is None:
            return fingerprint(pixels)
        return fingerprint_runs(pixels.movedim(self._axes[self.pixel_key], 0), counts)

    def select(self, key: str, rows: Tensor, total: int | None) -> Tensor:
        """The input for a batch of those rows' images. `total` is `counts[key][rows].sum()`, if it has counts."""
        value = self.inputs[key]
        if total is None:
            return value[rows.to(value.device)]
        counts = self.counts[key]
        taken = counts[rows]
        jumps = (counts.cumsum(0) - counts)[rows] - (taken.cumsum(0) - taken)
        picks = torch.arange(total, device=rows.device) + jumps.repeat_interleave(taken, output_size=total)
        return value.index_select(self._axes[key], picks.to(value.device))

    def _count(self, key: str, visual: Tensor) -> Tensor:
        length, placeholders = self.length(key), visual.sum(1)
        ways = [
            self._per_row(name)
            for name in ("image_grid_thw", "image_num_crops")
            if name in self.inputs and name not in (key, *self.counts)
        ]
        if self._axes[key] != 0:
            patches = self._per_row("target_sizes")
            ways.append(patches * length // patches.sum().clamp(min=1))
        ways += [count_runs(visual), placeholders * length // placeholders.sum().clamp(min=1)]
        counts = ways.pop()
        for way in reversed(ways):
            counts = way.where(way.sum() == length, counts)
        return counts

    def _per_row(self, key: str) -> Tensor:
        """The product of each entry's sizes, added up over a row's entries."""
        sizes = self.inputs[key].reshape(len(self.inputs[key]), -1).long().prod(1)
        if key not in self.counts:
            return sizes
        sums = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        return sums[torch.nn.functional.pad(self.counts[key].cumsum(0), (1, 0)).clamp(max=len(sizes))].diff()
