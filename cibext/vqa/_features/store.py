"""The versioned folder that holds the region features of many images.

Version 1: `regions.bin` is, image after image, the boxes (float32 [n, 4]) and then the features ([n, dim], in the
store's dtype), little-endian. `index.json` has `format`, `version`, `dim`, `dtype`, `source`, `images` (names) and
`counts` (n for each). Grid features also have `origin`; the earliest stores name theirs in `source` alone.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cibext.vqa._features.regions import Origin, Regions
from cibext.vqa._files import whole
from cibext.vqa._formats import Format

FILES = ("index.json", "regions.bin")
_FORMAT = Format("features", 1, "index.json")
_DTYPES = {"float32": "<f4", "float16": "<f2"}


def write_store(
    folder: Path,
    images: Iterable[tuple[str, Regions]],
    *,
    source: str,
    dtype: str = "float32",
    origin: Origin | None = None,
) -> int:
    """Streams `images` into a new store, which appears under its name only once whole. Returns their number."""
    with whole(folder) as partial:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} exists already; choose another name or remove it")
        names, counts, dim = [], [], None
        partial.mkdir()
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
        index = _FORMAT.head() | {"dim": dim, "dtype": dtype, "source": source}
        index |= {"origin": origin._asdict()} if origin else {}
        (partial / "index.json").write_text(json.dumps(index | {"images": names, "counts": counts}), encoding="utf-8")
    return len(names)


class Store:
    """Reads one image at a time with a plain read, so memory stays flat and worker processes share nothing."""

    def __init__(self, folder: Path) -> None:
        index = _FORMAT.read(folder)
        try:
            self.names: list[str] = index["images"]
            self.origin = Origin(**index["origin"]) if "origin" in index else None
            if not self.origin and (grid := re.fullmatch(r"(.+), (\d+) x \2", index.get("source", ""))):
                self.origin = Origin(int(grid[2]), grid[1])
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
