"""Images or features as a probe shows them. Each entry is one image under one `Change`, made when it is read."""

import io
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from cibext.vqa._data import corruptions
from cibext.vqa._data.names import ImageIndex
from cibext.vqa._data.records import BLANK, Change, Question
from cibext.vqa._features.image_files import ImageFiles
from cibext.vqa._features.regions import Regions, origin_of
from cibext.vqa._features.sources import Features
from cibext.vqa._identity import digest

_SIDE = 224  # of the grey image. Others are shrunk to twice this before noise or JPEG, which would average away
_BLANK_REGIONS = 10


def _small(image: Image.Image) -> Image.Image:
    scale = min(1, 2 * _SIDE / min(image.size))
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)


def _jpeg(image: Image.Image, _: np.random.Generator) -> Image.Image:
    _small(image).save(file := io.BytesIO(), "JPEG", quality=15)
    return Image.open(file).convert("RGB")


CORRUPTIONS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "image_noise": lambda image, rng: corruptions.noisy_image(_small(image), 0.08, rng),
    "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(min(image.size) / 150)),
    "jpeg": _jpeg,
    "low_contrast": lambda image, _: ImageEnhance.Contrast(image).enhance(0.4),
}
FEATURE_NOISE = "feature_noise"


def with_changes(
    source: Features | ImageFiles, questions: Sequence[Question]
) -> tuple[Features | ImageFiles, Sequence[Question]]:
    """A source that holds what each question's `_change` asks for, and the questions under that source's names."""
    if not any(question._change for question in questions):
        return source, questions
    positions = source._index.of(questions)
    views = [(positions[0] if q._change == BLANK else p, q._change) for p, q in zip(positions, questions, strict=True)]
    numbers = {view: number for number, view in enumerate(dict.fromkeys(views))}
    changed = (_ImageFiles if isinstance(source, ImageFiles) else _Features)(source, list(numbers))
    pairs = zip(questions, views, strict=True)
    return changed, [replace(q, image_id=str(numbers[view]), _embedded=None, _change=None) for q, view in pairs]


class _Views:
    def __init__(self, source: Features | ImageFiles, views: Sequence[tuple[int, Change | None]]) -> None:
        self._source, self._views = source, views
        self._index = ImageIndex([str(number) for number in range(len(views))], source._index.where)
        self._origins = source._origins if isinstance(source, Features) else []

    def _digest(self, position: int) -> str:
        image, change = self._views[position]
        return digest([b"" if change == BLANK else self._source._digest(image).encode(), repr(change).encode()])

    def _rng(self, image: int, change: Change) -> np.random.Generator:
        """An image gets the same noise whatever else is audited."""
        return np.random.default_rng([change.seed, zlib.crc32(self._source._digest(image).encode())])


class _ImageFiles(_Views, ImageFiles):
    _source: ImageFiles

    def read(self, position: int) -> Image.Image:
        at, change = self._views[position]
        if change == BLANK:
            return Image.new("RGB", (_SIDE, _SIDE), "grey")
        image = self._source.read(at)
        return image if change is None else CORRUPTIONS[change.name](image.convert("RGB"), self._rng(at, change))


class _Features(_Views, Features):
    _source: Features

    def _read(self, position: int) -> Regions:
        image, change = self._views[position]
        features, boxes = regions = self._source._read(image)
        if change == BLANK:
            if origin_of(boxes).grid is None:  # a detector's boxes, and their number, tell of the image
                boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (_BLANK_REGIONS, 1))
            return Regions(np.zeros((len(boxes), features.shape[1]), np.float32), boxes)
        if change is None:
            return regions
        return Regions(corruptions.noisy_features(features, 1.0, self._rng(image, change)), boxes)
