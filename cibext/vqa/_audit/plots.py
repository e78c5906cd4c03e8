"""The papers' plots. Each function draws from plain values and returns a matplotlib figure."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import NullLocator
from PIL.Image import Image

from cibext.vqa._audit.drawing import GREY, grid, legend, literal, palette
from cibext.vqa._data.records import grouped
from cibext.vqa._legacy import RENAMED_TERMS

_NOT_TERMS = ("step", "epoch", "learning_rate", "grad_norm")
_DASHES = ("-", (0, (3, 2)), (0, (1, 1.5)), (0, (5, 2, 1, 2)))
_MARKERS = "os^D"
_RANKS = {"largest": "magenta", "second largest": "limegreen"}


class Attended(NamedTuple):
    image: Image
    question: str
    answer: str
    boxes: np.ndarray  # [K, 4], fractions of the image
    weights: Sequence[float]  # [K]
    truth: Sequence[str] = ()  # the true answers, where the data has them


def _line_styles(count: int) -> list[dict[str, Any]]:
    """Each line is thinner than those under it, and has other dashes and a smaller mark, so that equal curves show."""
    widths = np.linspace(min(1 + 0.75 * count, 4), 1.2, count)
    return [
        {"color": color, "linewidth": width, "linestyle": _DASHES[i % 4]}
        | {"marker": _MARKERS[i % 4], "markersize": 2.5 * width, "markerfacecolor": "none"}
        for i, (color, width) in enumerate(zip(palette(count), widths, strict=True))
    ]


def loss_curves(logs: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """A panel for each term and a line for each run."""
    logs = {
        name: [{RENAMED_TERMS.get(k, k): x for k, x in entry.items()} for entry in log] for name, log in logs.items()
    }
    terms = list(dict.fromkeys(key for log in logs.values() for entry in log for key in entry if key not in _NOT_TERMS))
    figure, panels = grid(len(terms), 4, (2.6, 2.2))
    styles = dict(zip(logs, _line_styles(len(logs)), strict=True))
    handles: dict[str, Line2D] = {}
    for term, panel in zip(terms, panels, strict=True):
        for name, log in logs.items():
            if points := [(entry["epoch"], entry[term]) for entry in log if term in entry]:
                style = styles[name] | ({"marker": ""} if len(points) > 12 else {})
                handles.setdefault(name, *panel.plot(*zip(*points, strict=True), **style))
        panel.set(title=literal(term), xlabel="epoch")
    if len(logs) > 1:
        legend(figure, handles, min(len(terms), 4), handlelength=4)
    return figure


def score_against_beta(points: Sequence[tuple[float | None, float]], label: str) -> Figure:
    """Runs with one beta give a mean and a standard deviation. A beta of None or 0 is the baseline."""
    scores = grouped((beta or 0, value) for beta, value in points)
    baseline, betas = scores.pop(0, []), sorted(scores)
    if not betas:
        raise ValueError("none of the runs was trained with CIB and a positive beta")
    spreads = [statistics.stdev(scores[beta]) if len(scores[beta]) > 1 else math.nan for beta in betas]
    means = [statistics.mean(scores[beta]) for beta in betas]
    figure, (panel,) = grid(1, 1, (5.5, 3.6))
    panel.set(xscale="log", xlabel="β", ylabel=literal(label), xmargin=0.12)
    panel.xaxis.set_minor_locator(NullLocator())
    handles = {}
    if baseline:
        mean = statistics.mean(baseline)
        handles["without CIB"] = panel.axhline(mean, color="0.4", linestyle="--")
        if len(baseline) > 1:
            spread = statistics.stdev(baseline)
            panel.axhspan(mean - spread, mean + spread, color="0.92", zorder=0)
            # The baseline has no beta, so its bar stands in the margin.
            panel.errorbar(0.04, mean, spread, color="0.4", capsize=3, transform=panel.get_yaxis_transform())
    bars = spreads if np.isfinite(spreads).any() else None
    handles["with CIB"] = panel.errorbar(betas, means, bars, color="C0", marker="o", capsize=3)
    legend(figure, handles, 2, title="mean ± standard deviation" if bars or len(baseline) > 1 else None)
    return figure


def attended_regions(rows: Mapping[str, Sequence[Attended]], meaning: str, *, least: float = 0) -> Figure:
    """A row for each run and a column for each question, with the two regions of most weight and their weights.

    `meaning` says what a weight is. A region is not marked if it has no weight, or under `least` times the largest.
    """
    columns = len(next(iter(rows.values())))
    figure, panels = grid(columns * len(rows), columns, (2.5, 3.4))
    for i, (name, item) in enumerate((name, item) for name, items in rows.items() for item in items):
        panel, weights = panels[i], np.array(item.weights[: len(item.boxes)])
        panel.imshow(item.image.convert("RGB"), extent=(0, 1, 1, 0), aspect=item.image.height / item.image.width)
        top = [k for k in np.argsort(-weights, kind="stable")[:2] if weights[k] > least * weights.max()]
        for rank, (region, color) in reversed(list(enumerate(zip(top, _RANKS.values(), strict=False)))):
            _mark(panel, item.boxes[region], weights[region], color, above=rank == 0)
        caption = [
            f"predicted: {item.answer or '(empty)'}",
            *([f"true: {' | '.join(item.truth)}"] if item.truth else []),
        ]
        panel.set_title(literal(item.question, 30), fontsize="medium")
        panel.set(xticks=[], yticks=[], xlabel="\n".join(literal(line, 30, 2) for line in caption))
        if i % columns == 0 and len(rows) > 1:
            panel.set_ylabel(literal(name, 24))
    handles = {rank: Patch(fill=False, edgecolor=color, linewidth=2) for rank, color in _RANKS.items()}
    legend(figure, handles, 2, title=literal(f"weight: {meaning}", 34 * columns), title_fontsize="small")
    return figure


def _mark(panel: Any, box: np.ndarray, weight: float, color: str, *, above: bool) -> None:
    """The weight goes beside the box's top or bottom edge, and inside the box where the image ends there."""
    x1, y1, x2, y2 = box
    panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linewidth=2.5 if above else 2))
    upwards = y1 > 0.1 if above else y2 > 0.9
    x, side = (x1, "left") if x1 < 0.8 else (x2, "right")
    panel.annotate(
        f"{weight:.2f}" if weight >= 0.01 else f"{weight:.0e}",
        (x, y1 if above else y2),
        (0, 2 if upwards else -2),
        textcoords="offset points",
        ha=side,
        va="bottom" if upwards else "top",
        fontsize="small",
        bbox={"facecolor": "white", "edgecolor": color, "pad": 1.5},
    )


def answer_distributions(types: Mapping[str, Mapping[str, Sequence[str]]], shown: int = 6) -> Figure:
    """A panel for each question type, and in it a stacked bar of the answers of each source."""
    sources = max(map(len, types.values()))
    figure, panels = grid(len(types), 2, (5.2, 1.3 + 0.35 * sources))
    for panel, (question_type, answers_of) in zip(panels, types.items(), strict=True):
        shares = [{a: 100 * n / len(answers) for a, n in Counter(answers).items()} for answers in answers_of.values()]
        ranked = sorted({a for share in shares for a in share}, key=lambda a: (-sum(s.get(a, 0) for s in shares), a))
        segments = [([share.get(answer, 0) for share in shares], literal(answer, 16)) for answer in ranked[:shown]]
        colors = palette(len(segments))
        if len(ranked) > shown:
            segments.append(([sum(share.get(a, 0) for a in ranked[shown:]) for share in shares], "(others)"))
        left, bars = np.zeros(len(shares)), []
        for (widths, _), color in zip(segments, [*colors, GREY], strict=False):
            bars.append(panel.barh(range(len(shares)), widths, left=left, color=color))
            left += widths
        panel.set_yticks(range(len(shares)), [literal(name, 18) for name in answers_of])
        panel.set(title=literal(question_type), xlim=(0, 100), xlabel="% of questions")
        panel.invert_yaxis()
        labels = [label for _, label in segments]
        panel.legend(bars, labels, loc="upper left", bbox_to_anchor=(1, 1.05), frameon=False, fontsize="x-small")
    return figure
