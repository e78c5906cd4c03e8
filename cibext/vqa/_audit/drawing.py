"""What the plots share: labels, colours, panels and legends."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.figure import Figure, FigureBase

from cibext.vqa._messages import printable

GREY = "0.8"
COLORS = 30  # after which `palette` repeats


def literal(text: str, width: int = 40, lines: int = 3) -> str:
    """Users' text as a label: never read as mathematics, nor hidden from a legend by a leading underscore."""
    wrapped = textwrap.wrap(printable(" ".join(text.split())), width) or ["(empty)"]
    return ("\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)).replace("$", r"\$")


def grid(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """A figure and its `count` panels, each of `size` inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def legend(figure: FigureBase, handles: Mapping[str, Artist], columns: int, **style: Any) -> None:
    labels = [literal(name, 24, 2) for name in handles]
    style = {"frameon": False, "fontsize": "small"} | style
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=columns, **style)


def palette(count: int) -> list[Any]:
    strong = [i for i in range(0, 20, 2) if i != 14]  # 14 and 15 are grey, which stands for the rest
    colors = [colormaps["tab20"](i + light) for light in (0, 1) for i in strong]
    colors += [colormaps["tab20b"](i) for i in (0, 4, 8, 12, 16, 2, 6, 10, 14, 18, 7, 19)]
    return [colors[i % COLORS] for i in range(count)]
