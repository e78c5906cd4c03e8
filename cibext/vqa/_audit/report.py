"""An audit as one HTML page that needs no other file, and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.ticker import MaxNLocator

from cibext.vqa._audit import wording
from cibext.vqa._audit.measures import Outcome
from cibext.vqa._data.names import scene_of
from cibext.vqa._data.records import Change, Question, image_name
from cibext.vqa._features.changed import CORRUPTIONS, with_changes
from cibext.vqa._features.image_files import ImageFiles
from cibext.vqa._files import scratch_folder, whole
from cibext.vqa._messages import printable
from cibext.vqa._training.targets import best_answer

_SHOWN, _SIDE, _LONGEST = 8, 224, 400  # questions for each model; pixels; characters of a text
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def write_report(
    path: Path, results: Mapping[str, wording.Result], outcomes: Mapping[str, Outcome], folders: Sequence[Path]
) -> None:
    """Images come from `folders` or the questions' own file. A flip whose image is in neither is shown without."""
    worst = {name: _worst_flips(outcome) for name, outcome in outcomes.items()}
    uris = _data_uris([shot["question"] for flips in worst.values() for flip in flips for shot in flip], folders)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = _plain
    rows = list(wording.rows(results))
    charted = [row for row in rows if any(each and "interval" in each for each in row[1])]
    drawn = [end for _, found, _ in charted for each in filter(None, found) for end in each["interval"]]
    drawn.append(rows[0][2])  # guessing
    page = environment.get_template("report.html").render(
        results=results,
        first=next(iter(results.values())),
        rows=rows,
        charted=charted,
        ticks=[t for t in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(min(drawn), max(drawn)) if 0 <= t <= 100],
        worst=worst,
        image_of=lambda question: uris.get(_view(question)),
        truth=best_answer,
        colors=_COLORS,
        wording=wording,
    )
    with whole(path) as partial:
        partial.write_text(page, encoding="utf-8")


def _plain(value: object) -> str:
    text = " ".join(str(value or "").split())
    return printable(text[:_LONGEST]) + "…" * (len(text) > _LONGEST) or "(empty)"


def _worst_flips(outcome: Outcome) -> list[list[dict[str, Any]]]:
    """The questions that lose most under the perturbed probes, one for each image: the clean answer, then the wrong."""
    if not outcome.perturbed:
        return []
    clean = outcome.rows["clean"][0]
    losses = sum(np.maximum(outcome.scores("clean") - outcome.scores(name), 0) for name in outcome.perturbed)
    found: dict[str, list[dict[str, Any]]] = {}
    for i in np.argsort(-losses, kind="stable")[: np.count_nonzero(losses)]:
        rows = {n: min((own[i] for own in outcome.rows[n]), key=lambda row: row.accuracy) for n in outcome.perturbed}
        shots = {"clean": clean[i]} | {name: row for name, row in rows.items() if row.accuracy < clean[i].accuracy}
        found.setdefault(scene_of(clean[i].question), [{"probe": name} | row._asdict() for name, row in shots.items()])
        if len(found) == _SHOWN:
            break
    return list(found.values())


def _view(question: Question) -> tuple[int | str, Change | None]:
    change = question._change
    return image_name(question), change if change and change.name in CORRUPTIONS else None


def _data_uris(questions: Sequence[Question], folders: Sequence[Path]) -> dict[object, str]:
    uris: dict[object, str] = {}
    if not folders:
        questions = [question for question in questions if question._embedded]
    with scratch_folder() as scratch:
        source = ImageFiles(folders, questions, scratch)
        views = {_view(q): q for q in questions if source._index.find(image_name(q)) is not None}
        changed, renamed = with_changes(source, [replace(q, _change=view[1]) for view, q in views.items()])
        assert isinstance(changed, ImageFiles)
        for view, position in zip(views, changed._index.of(renamed), strict=True):
            image = changed.read(position).convert("RGB")
            image.thumbnail((_SIDE, _SIDE))
            image.save(file := io.BytesIO(), "JPEG", quality=85)
            uris[view] = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return uris
