"""CSV, its kin and xlsx, as people and programs save them."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from cibext.vqa._data.cells import listed
from cibext.vqa._messages import SettingError, located, some

Rows = Iterator[tuple[str, dict[str, object]]]
_TITLE_ROWS = 20  # the header is among the first so many
_BARE_ROW = re.compile(r"(?:synpic\d+(?=[,;\t])|[^\s|]*\d[^\s|]* *(?=\|))(.)")  # VQA-Med: an image, then the delimiter


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_table(text: str, path: Path, known: Collection[str], bare: Mapping[int, Sequence[str]]) -> Rows:
    lines = io.StringIO(text).readlines()
    limit = csv.field_size_limit(2**31 - 1)
    try:
        start, delimiter, header = _header(lines, path, known, bare)
        records = list(_records(lines, start, delimiter, len(header), path))
    finally:
        csv.field_size_limit(limit)
    return _named(records, header, known, path, "line", f" (text that holds {delimiter!r} needs quotes)")


def read_workbook(path: Path, known: Collection[str], most_bytes: int) -> Rows:
    """The one sheet that has a header with known names. A formula counts as the value that was saved with it."""
    import openpyxl

    # A damaged file makes openpyxl raise errors of XML, of zipfile and of its own.
    with path.open("rb") as file, located(f"{path} is not a readable workbook", Exception):
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > most_bytes:
            raise ValueError(f"it unpacks to more than {most_bytes >> 30} GiB")
        tables = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # which some programs write wrong
            rows = enumerate((["" if cell is None else str(cell) for cell in row] for row in sheet.values), 1)
            top = list(islice(rows, _TITLE_ROWS))
            counts = [len(set(map(field_name, cells)).intersection(known)) for _, cells in top]
            if any(counts):
                (_, header), *below = top[counts.index(max(counts)) :]
                records = [(number, cells + [""] * (len(header) - len(cells))) for number, cells in chain(below, rows)]
                tables[sheet.title] = records, list(map(field_name, header))
    if len(tables) > 1:
        raise ValueError(f"{path} has a table on each of the sheets {some(tables)}; save the one to read by itself")
    if not tables:
        raise SettingError(
            f"{path}: no sheet has a header row with known column names",
            question_column="name your own columns with {} and the like",
        )
    return _named(*tables.popitem()[1], known, path, "row")


def _named(
    records: Iterable[tuple[int, list[str]]],
    header: Sequence[str],
    known: Collection[str],
    path: Path,
    unit: str,
    hint: str = "",
) -> Rows:
    if twice := [name for name, times in Counter(header).items() if name and times > 1]:
        raise ValueError(f"{path}: two columns are named {min(twice)!r}")
    named = max(i for i, name in enumerate(header) if name) + 1
    for number, cells in records:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or all(field_name(cell[:200]) == name for cell, name in zip(cells, header, strict=False)):
            continue  # an empty row, or the header again in files that were joined
        with located(f"{path}, {unit} {number}"):
            if len(cells) < named or any(cells[named:]):
                raise ValueError(f"{len(cells)} cells under {named} column names{hint}")
            row = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
            lists = {name: listed(row[name]) for name in row if name.endswith("answers") and name in known}
        yield f"{unit} {number}", row | lists


def _header(
    lines: list[str], path: Path, known: Collection[str], bare: Mapping[int, Sequence[str]]
) -> tuple[int, str, Sequence[str]]:
    """The number of lines before the first row, the delimiter and the column names."""
    readings = [
        (number, delimiter, [field_name(cell[:200]) for cell in cells])
        for number, line in enumerate(lines[:_TITLE_ROWS], 1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    # The line with the most known names: a title above it may hold one too.
    number, delimiter, header = max(
        readings, key=lambda reading: (len(set(reading[2]).intersection(known)), sum(map(bool, reading[2])) > 1)
    )
    count, first = len(set(header).intersection(known)), next(line for line in lines if line.strip())
    if count < 2 and (row := _BARE_ROW.match(first[:300])):
        width = len(next(csv.reader([first.rstrip().rstrip(row[1])], delimiter=row[1])))
        if width in bare:
            return 0, row[1], bare[width]
    if not count or sum(map(bool, header)) < 2:
        raise SettingError(
            f"{path}: found no header row with known column names; it begins {some([first.strip()[:80]])}",
            "add one, such as image,question,answer",
            question_column="name your own columns with {} and the like",
        )
    return number, delimiter, header


def _records(lines: list[str], start: int, delimiter: str, width: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    def whole_rows(some_lines: list[str]) -> bool:
        return all(line.count(delimiter) == width - 1 for line in some_lines if line.strip())

    if delimiter in "\t|" and whole_rows(lines[start:]):
        # Such files are often written without quoting, and then a quote mark is just text.
        for number, line in enumerate(lines[start:], start + 1):
            yield number, [_unquoted(cell.strip()) for cell in line.split(delimiter)]
        return
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    end, doubtful, quotes = start, [], False
    try:
        for cells in reader:
            begin, end = end, start + reader.line_num
            if end - begin > 1 and whole_rows(lines[begin:end]):
                doubtful.append(f"line {begin + 1}: a quote mark joins the lines up to {end} into one row")
            else:
                quotes = quotes or any(delimiter in cell or "\n" in cell for cell in cells)
            yield begin + 1, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {end + 1}: not valid CSV ({error}); look for an unmatched quote") from None
    if doubtful and not quotes:  # nothing shows that whatever wrote this file puts text in quotes
        advice = "write a quote mark that is text as two, in a quoted cell, or save the table as JSON Lines or xlsx"
        raise ValueError(f"{path}, {doubtful[0]}, though each looks like a row; {advice}")


def _unquoted(cell: str) -> str:
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if quoted else cell
