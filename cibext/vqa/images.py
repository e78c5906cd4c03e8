"""Pictures in a folder, and grid features for those that have no region features."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from cibext.backbones.families import CLASSIFIERS
from cibext.vqa.features import Features
from cibext.vqa.records import IMAGE_SUFFIXES, ImageIndex, Question, some
from cibext.vqa.store import Regions, checked_regions, write_store

_SIDE = 224
_BATCH = 16


class ImageFolder:
    """The pictures under one or more folders, at any depth."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.paths, names = [], []
        for folder in folders:
            if not folder.is_dir():
                raise ValueError(f"{folder} is not a folder of pictures")
            for path in sorted(folder.glob("**/*")):
                if path.suffix.lower()[1:] in IMAGE_SUFFIXES and not path.name.startswith("."):
                    self.paths.append(path)
                    names.append(path.relative_to(folder if len(folders) == 1 else folder.parent).as_posix())
        if not names:
            raise ValueError(f"{some(folders)} holds no pictures ({', '.join(IMAGE_SUFFIXES)})")
        self._index = ImageIndex(names, some(folders))

    def read(self, position: int) -> Image.Image:
        try:
            with Image.open(self.paths[position]) as file:
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith(("I", "F")):  # convert() would clip 16-bit scans to white
                    values = np.asarray(image, np.float32)
                    image = Image.fromarray(((values - values.min()) * 255 / (np.ptp(values) or 1)).astype(np.uint8))
                return image.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"{self.paths[position]} is not a readable picture: {error}") from None


def extract_grid(
    images: ImageFolder, output: Path, *, network: str, grid: int, positions: Sequence[int] | None = None
) -> int:
    """Stores a `grid` x `grid` pooling of the last feature map of a transformers image model, for each picture."""
    wanted = range(len(images.paths)) if positions is None else sorted(set(positions))
    return write_store(output, _grid_regions(images, wanted, network, grid), source=f"{network}, {grid} x {grid}")


@torch.no_grad()
def _grid_regions(images: ImageFolder, wanted: Sequence[int], network: str, grid: int) -> Iterator[tuple[str, Regions]]:
    from transformers import AutoModel, ImageProcessingMixin

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(network).eval().to(device, torch.float32)
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{network} is not an image model")
    # The model's own processor crops, which would put the cells' boxes in the wrong place.
    settings = ImageProcessingMixin.get_image_processor_dict(network)[0]
    mean, std = (torch.tensor(settings.get(name, [0.5] * 3)).view(3, 1, 1) for name in ("image_mean", "image_std"))
    boxes = np.array([(x, y, x + 1, y + 1) for y in range(grid) for x in range(grid)], np.float32)
    with tqdm(total=len(wanted), unit="image", desc="grid features") as bar:
        for start in range(0, len(wanted), _BATCH):
            batch = wanted[start : start + _BATCH]
            resized = (images.read(p).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC) for p in batch)
            pixels = np.stack([np.asarray(image) for image in resized])
            inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - mean) / std
            maps = model(pixel_values=inputs.to(device)).last_hidden_state
            if maps.ndim == 3:  # [B, class tokens + patches, dim]
                side = int(maps.shape[1] ** 0.5)
                maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
            cells = torch.nn.functional.adaptive_avg_pool2d(maps, grid).flatten(2).transpose(1, 2).cpu().numpy()
            for position, features in zip(batch, cells, strict=True):
                yield images._index.names[position], checked_regions(features, boxes, (grid, grid))
            bar.update(len(batch))


def open_images(
    args: Namespace, questions: Sequence[Question], backbone: str, extractor: tuple[str, int] | None, cache: Path
) -> Any:
    """What a backbone reads: the pictures of `args.images` for ViLT, otherwise `args.features`.

    Without features, `extractor` (a network and a grid size) makes them from the pictures, once, under `cache`.
    """
    if CLASSIFIERS[backbone].feature_field is None:
        if not args.images:
            raise ValueError(f"{backbone} reads pixels: give --images")
        return ImageFolder(args.images)
    if args.features:
        return Features(args.features)
    if extractor is None:
        raise ValueError("this model was trained on stored features: give --features")
    if not args.images:
        raise ValueError("give --features, or --images to extract grid features from pictures")
    images = ImageFolder(args.images)
    positions = sorted(set(images._index.locate([question.image_id for question in questions])))
    files = [(images._index.names[position], images.paths[position].stat().st_size) for position in positions]
    store = cache / f"grid-features-{hashlib.sha256(repr((extractor, files)).encode()).hexdigest()[:12]}"
    if not store.exists():
        extract_grid(images, store, network=extractor[0], grid=extractor[1], positions=positions)
    return Features([store])
