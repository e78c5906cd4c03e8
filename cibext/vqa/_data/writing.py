"""Rows written whole, in the format that the file's name says."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cibext.vqa._files import whole

TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
# Names that promise something else. Any other name gets JSON.
_OTHER = re.compile(
    r"\.(xlsx?|ods|xml|html?|ya?ml|md|pdf|svg|png|jpe?g|gz|zip|tar|bz2|xz|zst|pkl|pickle|pth?|bin|safetensors|np[yz]"
    r"|h5|hdf5|arrow|feather|db|sqlite)"
)
FORMULA = re.compile(r"'*(?:[=@]|[+-](?![\d.]*$))")  # what a spreadsheet would run, after any marks put before it


def check_format(path: Path, *, json_only: bool = False) -> None:
    suffix = path.suffix.lower()
    if _OTHER.fullmatch(suffix) or (json_only and suffix in (*TABLES, *_LINES, *PARQUET)):
        formats = ".json" if json_only else ".json, .jsonl, .csv, .tsv or .parquet"
        raise ValueError(f"{path}: this output cannot be written as {suffix}; end its name in {formats}")


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with whole(path) as partial:
        dump_rows(partial, rows)


def dump_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """All rows have the same fields."""
    if (suffix := path.suffix.lower()) in TABLES:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=TABLES[suffix]).writerows([rows[0], *(map(_cell, row.values()) for row in rows)])
    elif suffix in PARQUET:
        import pyarrow.parquet

        table = {name: [row[name] for row in rows] for name in rows[0]}
        for name, items in table.items():
            if {int, str} <= set(map(type, items)):
                table[name] = [item if item is None else str(item) for item in items]
        pyarrow.parquet.write_table(pyarrow.table(table), path)
    else:
        text = "".join(json.dumps(row) + "\n" for row in rows) if suffix in _LINES else json.dumps(rows)
        path.write_text(text, encoding="utf-8")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if FORMULA.match(str(value).lstrip()) else value
