"""Region features of one image, and the versioned folder that holds them for many.

Version 1: `regions.bin` is, image after image, the boxes (float32 [n, 4]) and then the features ([n, dim], in the
store's dtype), little-endian. `index.json` has `format`, `version`, `dim`, `dtype`, `source`, `images` (names) and
`counts` (n for each).
"""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cibext._formats import refuse_newer
from cibext.vqa.rows import read_json

VERSION = 1
_FORMAT = "cibext-features"
_DTYPES = {"float32": "<f4", "float16": "<f2"}


class Regions(NamedTuple):
    features: np.ndarray  # float32 [n, dim]
    boxes: np.ndarray  # float32 [n, 4]: x1, y1, x2, y2 as fractions of the image


def checked_regions(features: np.ndarray, boxes: np.ndarray, size: tuple[float, float] = (1, 1)) -> Regions:
    """Scales pixel boxes by `size` (width, height) and refuses what cannot be an image's regions."""
    if (
        features.ndim != 2
        or not features.size
        or boxes.ndim != 2
        or boxes.shape[0] != len(features)
        or boxes.shape[1] < 4
    ):
        raise ValueError(f"features {features.shape} and boxes {boxes.shape} are not [n, dim] and [n, 4]")
    if not min(size) > 0:
        raise ValueError(f"the image size is {size[0]} x {size[1]}")
    features = features.astype(np.float32)
    boxes = (boxes[:, :4] / np.array([*size, *size], np.float32)).astype(np.float32)
    if not np.isfinite(features).all():
        raise ValueError("the features hold NaN or infinity")
    if not (boxes.min() >= -0.02 and boxes.max() <= 1.02):  # detectors overshoot by a pixel or two
        raise ValueError(f"a box lies outside the {size[0]:g} x {size[1]:g} image; are width and height swapped?")
    return Regions(features, boxes)


def write_store(folder: Path, images: Iterable[tuple[str, Regions]], *, source: str, dtype: str = "float32") -> int:
    """Streams `images` into a new store, which appears under its name only once whole. Returns their number."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists already; choose another name or remove it")
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial-", dir=folder.parent))
    try:
        names, counts, dim = [], [], None
        (partial := scratch / "store").mkdir()  # mkdtemp's own folder is unreadable to colleagues
        with (partial / "regions.bin").open("wb") as file:
            for name, (features, boxes) in images:
                dim = dim or features.shape[1]
                if features.shape[1] != dim:
                    raise ValueError(f"image {name} has {features.shape[1]} features a region, earlier ones {dim}")
                if np.abs(features).max() > np.finfo(dtype).max:
                    raise ValueError(f"image {name} has features too large for {dtype}")
                file.write(boxes.astype("<f4").tobytes() + features.astype(_DTYPES[dtype]).tobytes())
                names.append(name)
                counts.append(len(features))
        if not names:
            raise ValueError(f"{source} holds no images")
        index = {"format": _FORMAT, "version": VERSION, "dim": dim, "dtype": dtype, "source": source}
        (partial / "index.json").write_text(json.dumps(index | {"images": names, "counts": counts}), encoding="utf-8")
        partial.replace(folder)
    finally:
        shutil.rmtree(scratch)
    return len(names)


class Store:
    """Reads one image at a time with a plain read, so memory stays flat and worker processes share nothing."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if not isinstance(index, dict) or index.get("format") != _FORMAT:
            raise ValueError(f"{folder} is not a cibext feature store")
        try:
            refuse_newer(folder, index["version"], VERSION)
            self.names: list[str] = index["images"]
            self._dim, self._dtype = index["dim"], np.dtype(_DTYPES[index["dtype"]])
            self._row_bytes = 16 + self._dim * self._dtype.itemsize
            self._starts = np.cumsum([0, *index["counts"]], dtype=np.int64)
            expected = int(self._starts[len(self.names)]) * self._row_bytes
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{folder / 'index.json'} is damaged ({error!r})") from None
        self._path = folder / "regions.bin"
        if (size := self._path.stat().st_size) != expected:
            raise ValueError(f"{self._path} has {size:,} bytes where its index expects {expected:,}; copy it again")

    def read(self, position: int) -> Regions:
        start, count = int(self._starts[position]), int(self._starts[position + 1] - self._starts[position])
        with self._path.open("rb") as file:
            file.seek(start * self._row_bytes)
            data = file.read(count * self._row_bytes)
        boxes = np.frombuffer(data, "<f4", 4 * count).reshape(count, 4)
        features = np.frombuffer(data, self._dtype, offset=16 * count).reshape(count, self._dim)
        return Regions(features.astype(np.float32), boxes.astype(np.float32))
