"""Grid features, for images that have no region features."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, ImageProcessingMixin

from cibext.vqa._config import GRID, NETWORK, Grid
from cibext.vqa._features.image_files import ImageFiles, pixels
from cibext.vqa._features.pretrained import load_quietly
from cibext.vqa._features.regions import Origin, Regions, checked_regions, grid_boxes
from cibext.vqa._features.store import write_store
from cibext.vqa._identity import digest
from cibext.vqa._messages import progress, say

_SIDE = 224
_BATCH = 16


class GridNetwork:
    """A `grid` x `grid` pooling of the last feature map of a transformers image model."""

    def __init__(self, chosen: Grid) -> None:
        network, grid = chosen.network or NETWORK, chosen.grid or GRID
        # The model's own processor crops, which would put the cells' boxes in the wrong place.
        settings = ImageProcessingMixin.get_image_processor_dict(network)[0]
        self._mean, self._std = (
            torch.tensor(settings.get(name, [0.5] * 3)).view(3, 1, 1) for name in ("image_mean", "image_std")
        )
        with torch.random.fork_rng(devices=[]):  # weights that may be random must be the same in every command
            torch.default_generator.manual_seed(0)
            model, absent = load_quietly(AutoModel, network, chosen)
        if model.main_input_name != "pixel_values":
            raise ValueError(f"{network} is not an image model")
        self._model, self._grid = model.eval().float(), grid
        weights = (value for key, value in model.state_dict().items() if key not in absent)
        # Without names or order, which change between versions of transformers.
        parts = sorted(digest([value.numpy().tobytes()]) for value in (self._mean, self._std, *weights))
        self.origin = Origin(grid, network, digest(part.encode() for part in parts))

    def extract(self, images: ImageFiles, positions: Sequence[int], output: Path) -> int:
        """Stores the features of the images at `positions`."""
        say(f"extracting grid features of {len(positions):,} images")
        source = f"{self.origin.network}, {self._grid} x {self._grid}"
        return write_store(output, self._regions(images, positions), source=source, origin=self.origin)

    @torch.no_grad()
    def _regions(self, images: ImageFiles, positions: Sequence[int]) -> Iterator[tuple[str, Regions]]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, boxes = self._model.to(device), grid_boxes(self._grid)
        for start in progress(range(0, len(positions), _BATCH), "grid features", unit="batch"):
            batch = positions[start : start + _BATCH]
            values = np.stack([pixels(images.read(position), (_SIDE, _SIDE)) for position in batch])
            inputs = (torch.from_numpy(values).permute(0, 3, 1, 2) / 255 - self._mean) / self._std
            maps = model(pixel_values=inputs.to(device)).last_hidden_state
            if maps.ndim == 3:  # [B, class tokens + patches, dim]
                side = int(maps.shape[1] ** 0.5)
                maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
            cells = torch.nn.functional.adaptive_avg_pool2d(maps, self._grid).flatten(2).transpose(1, 2)
            for position, features in zip(batch, cells.cpu().numpy(), strict=True):
                yield images._index.names[position], checked_regions(features, boxes)
