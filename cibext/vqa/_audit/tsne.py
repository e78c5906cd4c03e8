"""t-SNE of the joint feature (the CIB paper's Figure 4)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox

from cibext.vqa._audit.drawing import COLORS, GREY, legend, literal, palette

_SIDE = 5.0  # of a panel, in inches
_MOST_JOINED = 8  # the lines of an answer with more questions would cover the panel
_PLACES = [(radius, np.array([np.cos(a), np.sin(a)])) for radius in (7, 16, 28, 44) for a in np.arange(12) * np.pi / 6]
_NAME = {
    "fontsize": "x-small",
    "ha": "center",
    "va": "center",
    "bbox": {"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 1},
}
_POINTER = {"arrowstyle": "-", "color": "0.3", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}


class Group(NamedTuple):
    answers: Sequence[str]  # the true answers of N questions
    points: Mapping[str, np.ndarray]  # [N, 2] for each run


def choose(answers: Sequence[str], frequent: int, rare: int, limit: int) -> dict[str, list[int]]:
    """The questions to embed, by position: those with the commonest answers and those with the rarest."""
    ranked = _ranked(answers)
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


def embed(features: np.ndarray) -> np.ndarray:
    """[N, d] to [N, 2]."""
    from sklearn.manifold import TSNE

    return TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)


def draw(groups: Mapping[str, Group]) -> Figure:
    """A panel for each group and run. No two answers of a group share a colour.

    A group has its own legend if there are colours for all its answers. Otherwise the commonest are coloured and named
    in place as room allows, the rest are grey, and lines join the questions that share an answer.
    """
    runs = len(next(iter(groups.values())).points)
    rows, columns = (len(groups), 1) if runs > 1 else (1, len(groups))
    figure = Figure(figsize=(_SIDE * runs * columns, (_SIDE + 0.8) * rows), layout="constrained")
    crowded = []
    for part, (title, group) in zip(figure.subfigures(rows, columns, squeeze=False).flat, groups.items(), strict=True):
        ranked, answers = _ranked(group.answers), np.array(group.answers, dtype=object)
        colors = dict(zip(ranked, palette(COLORS), strict=False))
        for panel, (run, points) in zip(part.subplots(1, runs, squeeze=False)[0], group.points.items(), strict=True):
            panel.set(title=literal(f"{run}: {title}"), xticks=[], yticks=[])
            dots = partial(panel.scatter, s=np.clip(4000 / len(points), 9, 30), linewidths=0, zorder=2)
            if len(ranked) <= COLORS:
                dots(*points.T, color=[colors[answer] for answer in answers])
            else:
                dots(*points.T, color=GREY)
                panel.margins(0.2)
                crowded.append((panel, dots, {answer: points[answers == answer] for answer in ranked}, colors))
        if len(ranked) <= COLORS:
            handles = {answer: Patch(color=color) for answer, color in colors.items()}
            legend(part, handles, 3 * runs, fontsize="x-small", labelspacing=0.3)
        else:
            part.supxlabel("Grey answers are not named. Thick lines join equal answers.", fontsize="small")
    if crowded:
        figure.draw_without_rendering()  # names are placed in pixels, so the layout must be final
        figure.set_layout_engine("none")
    for panel, dots, members, colors in crowded:
        panel.autoscale(False)
        anchors = {answer: _central(members[answer]) for answer in colors}
        named = {answer: colors[answer] for answer in _name(panel, np.concatenate(list(members.values())), anchors)}
        for answer, color in named.items():
            dots(*members[answer].T, color=color)
        _join(panel, members, named)
    return figure


def _ranked(answers: Sequence[str]) -> list[str]:
    return [answer for answer, _ in Counter(answers).most_common()]


def _central(points: np.ndarray) -> np.ndarray:
    return points[np.linalg.norm(points - np.median(points, 0), axis=1).argmin()]


def _join(panel: Any, members: Mapping[str, np.ndarray], colors: Mapping[str, Any]) -> None:
    for answer, points in members.items():
        if 1 < len(points) <= _MOST_JOINED:
            lines = [(_central(points), point) for point in points]
            panel.add_collection(LineCollection(lines, colors=colors.get(answer, GREY), linewidths=1.5, zorder=1))


def _name(panel: Any, points: np.ndarray, anchors: Mapping[str, np.ndarray]) -> list[str]:
    """Puts names near their anchors, over as few points as can be. Returns the answers for which there was room.

    No name covers another name, a pointer or an anchor.
    """
    to_pixels, scale = panel.transData.transform, panel.figure.dpi / 72
    pixels, uncovered = to_pixels(points), to_pixels(list(anchors.values()))
    taken: dict[str, Bbox] = {}
    for answer, anchor in anchors.items():
        text = literal(answer, 18, 2)
        trial = panel.text(*anchor, text, **_NAME)
        half = trial.get_window_extent().size / 2 + 2 * scale
        trial.remove()
        start, free = to_pixels(anchor), []
        for radius, direction in _PLACES:
            offset = direction * (radius * scale + (half / np.maximum(abs(direction), 1e-9)).min())
            box, pointer = Bbox([start + offset - half, start + offset + half]), np.linspace(start, start + offset, 30)
            if panel.bbox.count_contains(box.get_points()) < 2 or box.count_contains(uncovered):
                continue
            if not any(other.overlaps(box) or other.count_contains(pointer) for other in taken.values()):
                free.append((box.count_contains(pixels), offset, box, pointer))
        if free:
            _, offset, taken[answer], pointer = min(free, key=lambda place: place[0])
            uncovered = np.concatenate([uncovered, pointer])
            panel.annotate(text, anchor, offset / scale, textcoords="offset points", arrowprops=_POINTER, **_NAME)
    return list(taken)
