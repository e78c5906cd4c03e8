"""Bottom-up-attention features in Anderson's 6-column and LXMERT's 10-column TSV, one line at a time."""

import base64
import binascii
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from cibext.vqa._features.regions import Regions, checked_regions
from cibext.vqa._messages import SettingError

MAX_LINE_BYTES = 64 << 20  # 100 regions of 2,048 features take 1.1 MB


def read_tsv(
    path: Path, advance: Callable[[int], object], on_damage: Callable[[str], None] | None = None
) -> Iterator[tuple[str, Regions]]:
    """`advance` receives the bytes consumed. A damaged line raises, or goes to `on_damage` and is skipped."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            if len(line) == MAX_LINE_BYTES:
                raise ValueError(
                    f"{path}, line {number}: longer than {MAX_LINE_BYTES >> 20} MiB; is this a feature TSV?"
                )
            advance(len(line))
            cells = [cell.strip(b' "') for cell in line.strip().split(b"\t")]
            name = cells[0].decode("utf-8-sig", errors="replace")
            if not any(cells) or name.lower() in ("image_id", "img_id"):
                continue
            try:
                regions = _regions(cells)
            except ValueError as error:
                message = f"{path}, line {number} (image {name[:60]!r}): {error}"
                if on_damage is None:
                    raise SettingError(message, "{skip_damaged} leaves such lines out") from None
                on_damage(message)
            else:
                yield name, regions


def _regions(cells: list[bytes]) -> Regions:
    if len(cells) not in (6, 10):
        raise ValueError(f"{len(cells)} tab-separated columns, where Anderson's layout has 6 and LXMERT's 10")
    width, height = cells[1:3] if len(cells) == 6 else cells[2:0:-1]
    if not all(cell.isdigit() for cell in (width, height, cells[-3])):
        raise ValueError("the width, height and number of boxes must be whole numbers")
    count = int(cells[-3])
    boxes, features = _floats(cells[-2], "boxes"), _floats(cells[-1], "features")
    if not count or boxes.size != 4 * count or features.size % count:
        raise ValueError(f"{boxes.size} box values and {features.size} features do not make {count} regions")
    return checked_regions(features.reshape(count, -1), boxes.reshape(count, 4), (int(width), int(height)))


def _floats(cell: bytes, name: str) -> np.ndarray:
    if cell.startswith(b"b'"):  # Anderson's script writes the repr of its bytes under Python 3
        cell = cell[2:].removesuffix(b"'")
    try:
        return np.frombuffer(base64.b64decode(cell, validate=True), "<f4")
    except (binascii.Error, ValueError):
        raise ValueError(f"the {name} are not base64 of float32 values; is the file cut short?") from None
