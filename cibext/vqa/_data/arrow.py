"""Parquet and Arrow files, and the folders and hub names under which Hugging Face's `datasets` keeps them."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from cibext.vqa._data.records import Embedded, grouped
from cibext.vqa._data.tables import field_name
from cibext.vqa._identity import digest
from cibext.vqa._messages import located

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
_IN_FOLDERS = (*SUFFIXES, ".csv", ".tsv", ".json", ".jsonl")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*\.parquet")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")  # owner/name, or owner/name:subset


def files_of(path: Path) -> list[tuple[Path, str | None]]:
    """The files of a data set, each with the split that its place or name gives."""
    is_file = path.parent.exists() or path.suffix.lower() in (*_IN_FOLDERS, ".xlsx")
    hub = None if is_file else _HUB_NAME.fullmatch(path.as_posix())
    if not (hub or path.is_dir()):
        return [(path, shard[1] if (shard := _SHARD.fullmatch(path.name)) else None)]
    import datasets

    parts: dict[Any, Iterable[str]]
    if hub or (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        with located(f"{path} is no data set that loads from disk or from the hub", OSError, RuntimeError):
            saved = datasets.load_dataset(*hub.groups()) if hub else datasets.load_from_disk(str(path))
        splits = saved if isinstance(saved, dict) else {None: saved}
        parts = {
            split: [file["filename"] for file in (_with_images(part) if hub else part).cache_files]
            for split, part in splits.items()
        }
    else:
        parts = datasets.load_dataset_builder(str(path.resolve())).config.data_files or {}
    found = [(Path(file), split and str(split)) for split, files in parts.items() for file in files]
    if not (found := [(file, split) for file, split in found if file.suffix.lower() in _IN_FOLDERS]):
        raise ValueError(f"{path} is a folder, and holds no table of a data set")
    return found


def _with_images(part: Any) -> Any:
    """A hub's image folder holds paths into the download, or into its archives. The copy with the bytes is cached."""
    from datasets.table import embed_table_storage

    if part.info.builder_name != "imagefolder":
        return part
    return part.with_format("arrow").map(embed_table_storage, batched=True, batch_size=64)


def read_arrow(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows in which an image is an `Embedded`, a class label is its name, and columns not `known` are None."""
    number, features = 0, None
    for batch in _batches(path):
        features = features or _features(batch.schema)
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            cells = column.to_pylist(maps_as_pydicts="strict") if field_name(name) in known else [None] * len(batch)
            feature = features.get(name)
            columns[name] = [_decoded(cell, feature, (path, name, number + i)) for i, cell in enumerate(cells)]
        for row in zip(*columns.values(), strict=True):
            number += 1
            yield f"row {number}", dict(zip(columns, row, strict=True))


def _features(schema: Any) -> dict[str, Any]:
    """How `datasets` encoded each column, if it wrote the file."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    import datasets

    return datasets.Features.from_arrow_schema(schema)


def image_bytes(images: Iterable[Embedded]) -> Iterator[tuple[Embedded, bytes]]:
    """Each image with its content, in one pass over each file."""
    for (path, column), wanted in grouped(((p.file, p.column), p) for p in images).items():
        rows = {image.row: image for image in wanted}
        for row, cell in enumerate(cell for batch in _batches(path) for cell in batch[column]):
            if row in rows:
                value = cell.as_py()
                value = value[0] if isinstance(value, list) else value
                yield rows[row], value["bytes"] if isinstance(value, dict) else value


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet

    fault = f"{path} is not a whole Parquet or Arrow file"
    with pa.memory_map(str(path)) as file, located(fault, pa.ArrowException, OSError):
        if (magic := file.read_at(6, 0)).startswith(b"PAR1"):
            yield from pyarrow.parquet.ParquetFile(file).iter_batches(256)
        elif magic == b"ARROW1":
            yield from pa.ipc.open_file(file).read_all().to_batches(256)
        else:
            yield from pa.ipc.open_stream(file)


def _decoded(cell: Any, feature: Any, place: tuple[Path, str, int]) -> Any:
    if isinstance(cell, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_decoded(item, inner, place) for item in cell]
    if isinstance(cell, bytes):
        return Embedded(digest([cell]), None, *place)
    if isinstance(cell, dict) and "bytes" in cell:
        name = cell.get("path")
        if not cell["bytes"]:
            return name
        return Embedded(digest([cell["bytes"]]), PureWindowsPath(name).name if name else None, *place)
    if isinstance(cell, dict) and isinstance(feature, dict):
        return {name: _decoded(item, feature.get(name), place) for name, item in cell.items()}
    if cell is not None and hasattr(feature, "int2str"):  # a class label, which is -1 in a test set
        return feature.int2str(cell) if 0 <= cell < feature.num_classes else None
    return feature.decode_example(cell) if cell is not None and hasattr(feature, "decode_example") else cell
