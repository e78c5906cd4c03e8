"""One view of region features, whatever holds them, and conversion into a store."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from cibext.vqa.containers import H5File, NpzFiles
from cibext.vqa.records import ImageIndex, image_key, some
from cibext.vqa.store import Regions, Store, write_store
from cibext.vqa.tsv import read_tsv


class _Source(Protocol):
    names: list[str]

    def read(self, position: int) -> Regions: ...


class Features:
    """Several stores, h5 files or npz folders as one. Asking for an image that two of them hold is an error."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._entries = [(source, row) for source in map(_open, paths) for row in range(len(source.names))]
        self._index = ImageIndex([source.names[row] for source, row in self._entries], some(paths))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, image_id: int | str) -> Regions:
        return self._read(self._index.locate([image_id])[0])

    def _read(self, position: int) -> Regions:
        source, row = self._entries[position]
        return source.read(row)


def open_features(*paths: str | os.PathLike[str]) -> Features:
    """Opens feature stores, h5 files or folders of npz files. Images are read on demand.

    Indexing by an image's id or file name gives `features`, float32 [n, dim], and `boxes`, float32 [n, 4], whose
    corners x1, y1, x2, y2 are fractions of the image.

    Example:
        >>> features, boxes = open_features("val2014.features")[262148]  # doctest: +SKIP
    """
    return Features([Path(path) for path in paths])


def _is_tsv(path: Path) -> bool:
    return not path.is_dir() and ".tsv" in path.name.lower()  # shards end in .tsv.0, .tsv.1


def _open(path: Path) -> _Source:
    path.stat()
    if (path / "index.json").exists():
        return Store(path)
    if path.is_dir() and (files := sorted(path.rglob("*.npz"))):
        return NpzFiles(files, path)
    if path.suffix.lower() == ".npz":
        return NpzFiles([path], path.parent)
    if path.suffix.lower() in (".h5", ".hdf5"):
        return H5File(path)
    if _is_tsv(path):
        raise ValueError(f"{path}: a TSV cannot be read on demand; run `cibext convert {path} --output STORE` once")
    raise ValueError(f"{path} is not a feature store, an h5 file or a folder of npz files (pictures go to --images)")


def convert(paths: Sequence[Path], output: Path, *, dtype: str = "float32", skip_damaged: bool = False) -> int:
    """Writes the images of TSV, npz and h5 sources to one store, and says which it left out."""
    from tqdm import tqdm

    def report(message: str) -> None:
        tqdm.write(f"left out: {message}", file=sys.stderr)

    def images_of(path: Path) -> Iterator[tuple[str, Regions]]:
        if _is_tsv(path):
            with tqdm(total=path.stat().st_size, unit="B", unit_scale=True, desc=path.name) as bar:
                yield from read_tsv(path, bar.update, report if skip_damaged else None)
            return
        source = _open(path)
        for position, name in enumerate(tqdm(source.names, unit="image", desc=path.name)):
            try:
                yield name, source.read(position)
            except ValueError as error:
                if not skip_damaged:
                    raise
                report(str(error))

    def images() -> Iterator[tuple[str, Regions]]:
        seen = set()
        for path in paths:
            for name, regions in images_of(path):
                if image_key(name) in seen:
                    report(f"{path}: image {name} again; its first features are kept")
                else:
                    seen.add(image_key(name))
                    yield name, regions

    for path in paths:
        path.stat()  # a mistyped last shard must not cost the hour that the others take
    return write_store(output, images(), source=some(path.name for path in paths), dtype=dtype)
