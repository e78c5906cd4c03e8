"""One view of region features, whatever holds them, and conversion into a store."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from cibext.vqa._data.names import ImageIndex, identity
from cibext.vqa._features.containers import H5File, NpzFiles
from cibext.vqa._features.regions import Origin, Regions
from cibext.vqa._features.store import Store, write_store
from cibext.vqa._features.tsv import read_tsv
from cibext.vqa._files import walk
from cibext.vqa._identity import digest
from cibext.vqa._messages import SettingError, progress, say, some


class Features:
    """Several stores, h5 files or npz folders as one. Asking for an image that two of them hold is an error."""

    def __init__(self, paths: Sequence[Path], *, all_boxes: bool = False) -> None:
        sources = [_open(path, all_boxes) for path in paths]
        self._entries = [(source, row) for source in sources for row in range(len(source.names))]
        self._index = ImageIndex([source.names[row] for source, row in self._entries], some(paths))
        self._origins = [source.origin for source in sources]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, image_id: int | str) -> Regions:
        return self._read(self._index.locate([image_id])[0])

    def _read(self, position: int) -> Regions:
        source, row = self._entries[position]
        return source.read(row)

    def _digest(self, position: int) -> str:
        return digest(array.tobytes() for array in self._read(position))


def open_features(*paths: str | os.PathLike[str]) -> Features:
    """Opens region features for reading one image at a time.

    Args:
        *paths: Feature stores, h5 files or folders of npz files.

    Returns:
        An object to index by an image's id or file name. It gives `(features, boxes)` for the image's `n` regions, as
            float32 arrays of shape `[n, dim]` and `[n, 4]`. A box is `x1, y1, x2, y2`, in fractions of the image's
            size.

    Example:
        >>> features, boxes = open_features("val2014.features")[262148]  # doctest: +SKIP
    """
    return Features([Path(path) for path in paths])


def one_origin(origins: Sequence[Origin | None], where: str) -> Origin | None:
    """The origin that sources name, if any does. Those of different grids or networks do not go together."""
    named = [origin for origin in origins if origin]
    if other := next((origin for origin in named if not origin.fits(named[0])), None):
        raise ValueError(f"{where} mix features of {named[0]} and of {other}")
    return named[0] if named else None


def _is_tsv(path: Path) -> bool:
    return not path.is_dir() and ".tsv" in path.name.lower()  # shards end in .tsv.0, .tsv.1


def _open(path: Path, all_boxes: bool = False) -> Store | NpzFiles | H5File:
    path.stat()
    if (path / "index.json").exists():
        return Store(path)
    if path.is_dir() and (files := walk(path, [".npz"])):
        return NpzFiles(files, path, all_boxes=all_boxes)
    if path.suffix.lower() == ".npz":
        return NpzFiles([path], path.parent, all_boxes=all_boxes)
    if path.suffix.lower() in (".h5", ".hdf5"):
        return H5File(path)
    if _is_tsv(path):
        raise ValueError(f"{path}: a TSV cannot be read on demand; make a store of it once, with `cibext convert`")
    raise ValueError(f"{path} is not a feature store, an h5 file or a folder of npz files")


def convert(paths: Sequence[Path], output: Path, *, dtype: str = "float32", skip_damaged: bool = False) -> int:
    """Writes the images of TSV, npz and h5 sources to one store, and says which it left out."""
    for path in paths:
        path.stat()  # a mistyped last shard must not cost the hour that the others take
    sources = {path: _open(path) for path in paths if not _is_tsv(path)}
    origin = one_origin([source.origin for source in sources.values()], some(paths))

    def entries() -> Iterator[tuple[Path, str, Callable[[], Regions]]]:
        for path in paths:
            if path in sources:
                for position, name in enumerate(progress(sources[path].names, path.name, unit="image")):
                    yield path, name, partial(sources[path].read, position)
            else:
                yield from ((path, *entry) for entry in read_tsv(path))

    def images() -> Iterator[tuple[str, Regions]]:
        seen = set()
        for path, name, read in entries():
            if identity(name) in seen:
                say(f"left out: {path}: image {name} again; its first features are kept")
                continue
            try:
                yield name, read()
                seen.add(identity(name))
            except ValueError as error:
                if not skip_damaged:
                    raise SettingError(str(error), "{skip_damaged} leaves such images out") from None
                say(f"left out: {error}")

    return write_store(output, images(), source=some(path.name for path in paths), dtype=dtype, origin=origin)
