"""Any file of records as rows with lower-case field names. Text is told from JSON by its content."""

import gc
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from cibext.vqa._data import arrow, tables
from cibext.vqa._data.layouts import Row
from cibext.vqa._data.tables import field_name
from cibext.vqa._messages import located, some

MAX_BYTES = 2 << 30  # five times VQA v2's training annotations; a feature file given by mistake is larger
_WRAPPERS = ("annotations", "questions", "data", "results", "predictions")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of small acyclic records make the garbage collector take longer than the parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_json(path: Path) -> Any:
    return _parse(_text(path), path)


def read_rows(path: Path, known: Collection[str], bare: Mapping[int, Sequence[str]]) -> Iterator[tuple[str, Row]]:
    """Yields ("FILE, line 3", row). `known` are the fields that matter; `bare` has those of a table without header."""
    for file, split in arrow.files_of(path):
        for place, row in _rows(file, frozenset(known), bare):
            if split and row.get("split") is None:
                row["split"] = split
            if file != path and file.stem == "metadata" and isinstance(row.get("file_name"), str):  # an image folder
                row["file_name"] = os.path.relpath(file.parent.resolve() / row["file_name"], path.resolve())
            yield place, row


def _rows(path: Path, known: frozenset[str], bare: Mapping[int, Sequence[str]]) -> Iterator[tuple[str, Row]]:
    records: Iterator[tuple[str, Any]]
    if path.suffix.lower() in arrow.SUFFIXES:
        records = arrow.read_arrow(path, known)
    elif path.suffix.lower() == ".xlsx":
        records = tables.read_workbook(path, known, MAX_BYTES)
    elif _JSON_START.match(text := _text(path)) or "json" in path.suffix.lower():
        records = _json_records(text, path, known)
    else:
        records = tables.read_table(text, path, known, bare)
    for place, record in records:
        with located(place := f"{path}, {place}"):
            if not isinstance(record, dict):
                raise ValueError(f"expected an object with named fields, found {record!r:.40}")
            names = _names(tuple(record), known)
        # Only NaN, pandas' empty cell, differs from itself.
        yield place, {name: v if v == v else None for name, v in zip(names, record.values(), strict=True)}


@lru_cache(maxsize=256)
def _names(fields: tuple[str, ...], known: frozenset[str]) -> list[str]:
    names = list(map(field_name, fields))
    if twice := [name for name in known.intersection(names) if names.count(name) > 1]:
        raise ValueError(f"two fields are named {min(twice)!r}")
    return names


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 30} GiB, too large for questions or answers")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); unpack it, or save it as xlsx, or as CSV or JSON in UTF-8"
        ) from None
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    return text


def _parse(text: str, path: Path, first_line: int = 1, decode: Callable[[str], Any] = json.loads) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON is nested too deeply") from None


def _json_records(text: str, path: Path, known: frozenset[str]) -> Iterator[tuple[str, Any]]:
    start = len(text) - len(text.lstrip())
    value, end = _parse(text, path, decode=partial(json.JSONDecoder().raw_decode, idx=start))
    if text[end:].strip():
        for number, line in enumerate(text.split("\n"), 1):  # JSON Lines
            if line.strip():
                yield f"line {number}", _parse(line, path, number)
        return
    records = _unwrap(value, text, path, known) if isinstance(value, dict) else value
    if not isinstance(records, list):
        found = f"fields {some(value, 8)}" if isinstance(value, dict) else f"{value!r:.40}"
        raise ValueError(f'{path}: expected a list of records, or an object with one under "data"; found {found}')
    for number, record in enumerate(records, 1):
        yield f"record {number}", record


def _unwrap(value: Row, text: str, path: Path, known: frozenset[str]) -> list[Any] | None:
    """The records of a file that is one JSON object."""
    fields = {field_name(name): item for name, item in value.items()}
    lists = [fields[name] for name in _WRAPPERS if isinstance(fields.get(name), list)]
    if lists and not any(isinstance(fields.get(name), str) for name in ("question", "answer")):
        if all(isinstance(fields.get(name), list) for name in _WRAPPERS[:2]):
            return _joined(*lists[:2])
        return lists[0]
    kinds = set(map(type, value.values()))
    if not known.isdisjoint(fields):
        if kinds == {dict}:  # pandas' default: each column by row label
            labels = dict.fromkeys(label for column in value.values() for label in column)
            return [{name: column.get(label) for name, column in value.items()} for label in labels]
        if kinds == {list} and len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        return [value]
    if list in kinds:
        return None
    if json.loads(text, object_pairs_hook=len) != len(value):  # keyed by question id, as GQA is
        raise ValueError(f"{path}: a question id occurs twice")
    return [
        item | ({} if "question_id" in map(field_name, item) else {"question_id": id_})
        if isinstance(item, dict)
        else {"question_id": id_, "answer": item}
        for id_, item in value.items()
    ]


def _joined(annotations: list[Any], questions: list[Any]) -> list[Any]:
    """VQA v2's two lists in one file. Whatever finds no partner stays a record of its own."""
    if not all(isinstance(row, dict) and "question_id" in row for row in (*annotations, *questions)):
        return annotations
    waiting = {str((row["question_id"], row.get("image_id"))): row for row in questions}
    rows = [waiting.pop(str((row["question_id"], row.get("image_id"))), {}) | row for row in annotations]
    return [*rows, *waiting.values()]
