"""The papers' pictures. Each function draws from plain values and returns a matplotlib figure."""

import math
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import NullLocator
from PIL.Image import Image

from cibext.vqa._messages import printable

_NOT_TERMS = ("step", "epoch", "learning_rate", "grad_norm")
_GREY = "0.8"


class Attended(NamedTuple):
    picture: Image
    question: str
    answer: str
    boxes: np.ndarray  # [K, 4], fractions of the picture
    weights: Sequence[float]  # [K]


def _literal(text: str, width: int = 40) -> str:
    """Users' text as a label: never read as mathematics, nor hidden from a legend by a leading underscore."""
    lines = textwrap.wrap(printable(" ".join(text.split())), width, max_lines=3, placeholder="…") or ["(empty)"]
    return "\n".join(lines).replace("$", r"\$")


def _panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _legend(figure: Figure, colors: Mapping[str, Any], columns: int) -> None:
    handles = [Patch(color=color) for color in colors.values()]
    labels = [_literal(name, 24) for name in colors]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")


def _palette(count: int) -> list[Any]:
    strong = [i for i in range(0, 20, 2) if i != 14]  # 14 and 15 are grey, which stands for the rest
    colors = [colormaps["tab20"](i + light) for light in (0, 1) for i in strong]
    colors += [colormaps["tab20b"](i) for i in (0, 4, 8, 12, 16, 2, 6, 10, 14, 18, 7, 19)]
    return [colors[i % len(colors)] for i in range(count)]


def loss_curves(logs: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """A panel for each term and a line for each run."""
    terms = list(dict.fromkeys(key for log in logs.values() for entry in log for key in entry if key not in _NOT_TERMS))
    figure, panels = _panels(len(terms), 4, (2.6, 2.2))
    colors = dict(zip(logs, _palette(len(logs)), strict=True))
    for term, panel in zip(terms, panels, strict=True):
        for name, log in logs.items():
            if points := [(entry["epoch"], entry[term]) for entry in log if term in entry]:
                panel.plot(*zip(*points, strict=True), color=colors[name], marker="." if len(points) <= 30 else None)
        panel.set(title=_literal(term), xlabel="epoch")
    if len(logs) > 1:
        _legend(figure, colors, 4)
    return figure


def score_against_beta(points: Sequence[tuple[float | None, float]], label: str) -> Figure:
    """Runs with one beta give a mean and a standard deviation. A beta of None or 0 is the baseline."""
    scores = defaultdict(list)
    for beta, value in points:
        scores[beta or 0].append(value)
    figure, (panel,) = _panels(1, 1, (5.5, 3.4))
    if baseline := scores.pop(0, None):
        panel.axhline(statistics.mean(baseline), color="0.4", linestyle="--", label="without CIB")
    if not scores:
        raise ValueError("none of the runs was trained with CIB and a positive beta")
    betas = sorted(scores)
    spreads = [statistics.stdev(scores[beta]) if len(scores[beta]) > 1 else math.nan for beta in betas]
    means = [statistics.mean(scores[beta]) for beta in betas]
    panel.errorbar(
        betas, means, spreads if np.isfinite(spreads).any() else None, marker="o", capsize=3, label="with CIB"
    )
    panel.set(xscale="log", xlabel="β", ylabel=_literal(label))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.legend(frameon=False)
    return figure


def attended_regions(rows: Mapping[str, Sequence[Attended]]) -> Figure:
    """A row for each run and a column for each question: the most attended region in magenta, the second in green."""
    columns = len(next(iter(rows.values())))
    figure, panels = _panels(columns * len(rows), columns, (2.5, 3.0))
    for i, (name, item) in enumerate((name, item) for name, items in rows.items() for item in items):
        panel = panels[i]
        panel.imshow(item.picture.convert("RGB"), extent=(0, 1, 1, 0), aspect=item.picture.height / item.picture.width)
        top = np.argsort(item.weights[: len(item.boxes)])[::-1][:2]
        for region, color, width in reversed(list(zip(top, ("magenta", "limegreen"), (2.5, 2), strict=False))):
            x1, y1, x2, y2 = item.boxes[region]
            panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linewidth=width))
        panel.set_title(_literal(item.question, 30), fontsize="medium")
        panel.set(xticks=[], yticks=[], xlabel=_literal(item.answer, 30))
        if i % columns == 0 and len(rows) > 1:
            panel.set_ylabel(_literal(name, 24))
    return figure


def tsne_groups(answers: Sequence[str], frequent: int, rare: int, limit: int) -> dict[str, list[int]]:
    """The questions to embed, by position: those with the commonest answers and those with the rarest."""
    ranked = [answer for answer, _ in Counter(answers).most_common()]
    groups = {"commonest": ranked[:frequent], "rarest": ranked[frequent:][::-1][:rare]}
    chosen = {}
    for title, members in groups.items():
        wanted = set(members)
        positions = [i for i, answer in enumerate(answers) if answer in wanted]
        if len(positions) > 3:
            chosen[f"{len(members)} {title} answers"] = np.random.default_rng(0).permutation(positions)[:limit].tolist()
    if not chosen:
        raise ValueError("t-SNE needs at least four questions")
    return chosen


def joint_tsne(panels: Mapping[str, tuple[np.ndarray, Sequence[str]]], columns: int) -> Figure:
    """A panel for each title's features [N, d], coloured by the N true answers."""
    from sklearn.manifold import TSNE

    figure, axes = _panels(len(panels), columns, (4.2, 4.2))
    ranked = [answer for answer, _ in Counter(a for _, answers in panels.values() for a in answers).most_common()]
    colors = dict(zip(ranked, _palette(len(ranked)), strict=True))
    for panel, (title, (features, answers)) in zip(axes, panels.items(), strict=True):
        points = TSNE(perplexity=min(30, (len(answers) - 1) / 3), random_state=0).fit_transform(features)
        panel.scatter(*points.T, s=9, c=[colors[answer] for answer in answers], linewidths=0)
        panel.set(title=_literal(title), xticks=[], yticks=[])
    _legend(figure, dict(list(colors.items())[:18]), 3 * min(columns, 2))
    return figure


def answer_distributions(types: Mapping[str, Mapping[str, Sequence[str]]], shown: int = 6) -> Figure:
    """A panel for each question type, and in it a stacked bar of the answers of each source."""
    sources = max(map(len, types.values()))
    figure, panels = _panels(len(types), 2, (5.2, 1.3 + 0.35 * sources))
    for panel, (question_type, answers_of) in zip(panels, types.items(), strict=True):
        shares = [{a: 100 * n / len(answers) for a, n in Counter(answers).items()} for answers in answers_of.values()]
        ranked = sorted({a for share in shares for a in share}, key=lambda a: (-sum(s.get(a, 0) for s in shares), a))
        segments = [([share.get(answer, 0) for share in shares], _literal(answer, 16)) for answer in ranked[:shown]]
        colors = _palette(len(segments))
        if len(ranked) > shown:
            segments.append(([sum(share.get(a, 0) for a in ranked[shown:]) for share in shares], "(others)"))
        left, bars = np.zeros(len(shares)), []
        for (widths, _), color in zip(segments, [*colors, _GREY], strict=False):
            bars.append(panel.barh(range(len(shares)), widths, left=left, color=color))
            left += widths
        panel.set_yticks(range(len(shares)), [_literal(name, 18) for name in answers_of])
        panel.set(title=_literal(question_type), xlim=(0, 100), xlabel="% of questions")
        panel.invert_yaxis()
        labels = [label for _, label in segments]
        panel.legend(bars, labels, loc="upper left", bbox_to_anchor=(1, 1.05), frameon=False, fontsize="x-small")
    return figure
