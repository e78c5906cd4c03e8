"""JSON, JSON Lines and CSV files as rows with lower-case field names."""

import csv
import gc
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

MAX_BYTES = 4 << 30  # ten times VQA v2's training annotations; a feature file given by mistake is larger

Row = dict[str, Any]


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


def read_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Yields ("line 3" or "record 3", row). A CSV header is the first row with one of `columns`."""
    text = _text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        yield from _csv_rows(text, path, columns)
        return
    for place, row in _json_rows(text, path):
        if not isinstance(row, dict):
            raise ValueError(f"{path}, {place}: expected an object with named fields, found {row!r:.40}")
        yield place, {_field(name): value for name, value in row.items()}


@lru_cache(maxsize=1024)
def _field(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 30} GiB, too large for questions or answers")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); unpack it or save it as UTF-8") from None
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    return text


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON is nested too deeply") from None


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"line {number}", _parse(line, path, number)
        return
    rows = _parse(text, path)
    if isinstance(rows, dict):
        wrapper = {_field(name): value for name, value in rows.items()}
        rows = wrapper.get("annotations", wrapper.get("questions"))
    if not isinstance(rows, list):
        raise ValueError(f'{path}: expected a list of records, or an object with an "annotations" or "questions" list')
    for number, row in enumerate(rows, 1):
        yield f"record {number}", row


def _csv_rows(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[str, Row]]:
    lines = io.StringIO(text).readlines()
    try:
        start, delimiter, header = _csv_header(lines, path, columns)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        end = start
        for cells in reader:
            place, end = f"line {end + 1}", start + reader.line_num
            if not any(cell.strip() for cell in cells) or [_field(cell) for cell in cells] == header:
                continue
            named = max(i for i, name in enumerate(header) if name) + 1
            if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                raise ValueError(
                    f"{path}, {place}: {len(cells)} cells under {named} column names "
                    f"(text that holds {delimiter!r} needs quotes)"
                )
            yield place, {name: cell.strip() or None for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ValueError(f"{path}: not valid CSV ({error}); look for an unmatched quote") from None


def _csv_header(lines: list[str], path: Path, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The number of lines up to and including the header, the delimiter and the column names."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            header = [_field(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if sum(map(bool, header)) > 1 and any(name in columns for name in header):
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise ValueError(f"{path}, line {number}: two columns are named {min(twice)!r}")
                return number, delimiter, header
    raise ValueError(f"{path}: found no header row with a column named {' or '.join(columns)}")
