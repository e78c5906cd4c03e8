"""Parts of a data set that share no image, with the same answers' frequencies or with changed ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from cibext.vqa._data.arrow import image_bytes
from cibext.vqa._data.names import scene_of
from cibext.vqa._data.questions import read_questions
from cibext.vqa._data.records import Question, check_answered, fold, image_name, type_key
from cibext.vqa._data.writing import FORMULA, PARQUET, dump_rows
from cibext.vqa._files import whole
from cibext.vqa._identity import digest, key
from cibext.vqa._messages import SettingError, some
from cibext.vqa._training.targets import best_answer

SHIFTED = "_shifted"


def _draw(*parts: object) -> float:
    """From 0 to 1, by `parts` alone, so that the order of the rows does not matter."""
    return int(key(*parts)[:13], 16) / 16**13


def split(
    questions: Sequence[Question], shares: Mapping[str, float], *, keep: float | None = None, seed: int = 0
) -> list[Question]:
    """`shares` are each held-out part's share of the images, and the rest are for "train".

    With `keep`, each held-out part is halved into itself and a shifted one. Within a question type, answers are ranked
    by frequency. Training and the unshifted parts keep that share of the questions with the 2nd, 4th, ... answer, and
    the shifted parts that share of the others.
    """
    shares = {name: share for name, share in shares.items() if share}
    if not 0 < sum(shares.values()) < 1:
        raise SettingError("some images must be held out, and some not", "{validation} plus {test} must be below 1")
    if keep is not None:
        shares = {name + ending: share / 2 for name, share in shares.items() for ending in ("", SHIFTED)}
    scenes = _scenes(questions)
    order = sorted(set(scenes), key=lambda scene: _draw(seed, scene))
    names = [name for name, share in shares.items() for _ in range(max(1, round(share * len(order))))]
    if len(names) >= len(order):
        raise ValueError(f"{len(order):,} images are too few for {len(shares) + 1} parts of these sizes")
    part_of = dict(zip(order, names, strict=False))
    parts = [replace(q, split=part_of.get(scene, "train")) for q, scene in zip(questions, scenes, strict=True)]
    if keep is not None:
        parts = _with_changed_priors(parts, scenes, keep, seed)
    if empty := {"train", *shares} - {question.split for question in parts}:
        raise SettingError(f"no question is left for {some(sorted(empty))}", "raise {keep}, or the parts' shares")
    return parts


def hold_out(questions: Sequence[Question], share: float, *, by_name: bool = False) -> tuple[list, list]:
    """The questions to train on, and those about `share` of the scenes, as `split` tells them. Names decide which.

    `by_name` takes every image for a scene of its own.
    """
    names = [str(image_name(question)) for question in questions]
    scenes = names if by_name else _scenes(questions)
    name_of = dict(sorted(zip(scenes, names, strict=True), reverse=True))
    if len(order := sorted(name_of, key=lambda scene: digest([name_of[scene].encode()]))) < 2:
        raise ValueError("the questions are all about one image, so none can be held out")
    held = set(order[: min(max(1, round(share * len(order))), len(order) - 1)])
    pairs = list(zip(questions, scenes, strict=True))
    return [q for q, scene in pairs if scene not in held], [q for q, scene in pairs if scene in held]


def _scenes(questions: Sequence[Question]) -> list[str]:
    """An image counts as one with its edited copies, and with those that a group of rephrasings joins to it."""
    scenes = list(map(scene_of, questions))
    joined, firsts = DisjointSet(scenes), {}  # type: ignore[var-annotated]
    for question, scene in zip(questions, scenes, strict=True):
        if question.group is not None:
            joined.merge(scene, firsts.setdefault(question.group, scene))
    names = {joined[scene]: scene for scene in sorted(joined, reverse=True)}
    return [names[joined[scene]] for scene in scenes]


def _with_changed_priors(questions: list[Question], scenes: list[str], keep: float, seed: int) -> list[Question]:
    pairs = [(type_key(question), best_answer(question)) for question in questions]
    check_answered(questions, "whose prior could be changed")
    counts, ranks = Counter(pairs), defaultdict(dict)  # type: ignore[var-annotated]
    for kind, answer in sorted(counts, key=lambda pair: (-counts[pair], _draw(seed, pair))):
        ranks[kind][answer] = len(ranks[kind])
    if all(len(answers) == 1 for answers in ranks.values()):
        raise ValueError("every question type has one answer only, so there is no prior to change")
    return [
        question
        for question, scene, (kind, answer) in zip(questions, scenes, pairs, strict=True)
        if len(ranks[kind]) == 1
        or ranks[kind][answer] % 2 == str(question.split).endswith(SHIFTED)
        or _draw(seed, scene, answer) < keep  # rephrasings stay or go together
    ]


def write_questions(path: Path, questions: Sequence[Question]) -> None:
    """As one table, which is read back first: no format holds every layout."""
    embedded = {q._embedded for q in questions if q._embedded}
    if embedded and path.suffix.lower() not in PARQUET:
        raise SettingError("the data holds its own images", "end {output} in .parquet")
    content = {image.digest: data for image, data in image_bytes(embedded)}
    several = any(len(q.answers) > 1 and q.benchmark != "vqa-med" for q in questions)
    rows = [_row(question, content, several) for question in questions]
    filled = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    with whole(path) as partial:
        dump_rows(partial, [{name: row[name] for name in filled} for row in rows])
        for before, after in zip(questions, read_questions(partial), strict=True):
            if _meaning(before) != _meaning(after):
                fault = f"question {some([before.question_id])} would not be read back from {path} as it is"
                if any(map(FORMULA.match, (before.text or "", str(before.image_id), *before.answers))):
                    fault += ", since a table marks text that a spreadsheet would run"
                raise SettingError(
                    fault, "" if path.suffix.lower() == ".jsonl" or embedded else "end {output} in .jsonl"
                )


def _row(q: Question, content: Mapping[str, bytes], several: bool) -> dict[str, Any]:
    image = {"bytes": content[q._embedded.digest], "path": str(q.image_id)} if q._embedded else q.image_id
    row: dict[str, Any] = {"question_id": q.question_id, "image": image, "question": q.text}
    if several:
        row["answers"] = list(q.answers) or None
    else:
        row["answer"] = "#".join(q.answers) if q.answers else None
    names = "question_type", "answer_type", "group", "original_id", "perturbation", "split"
    return row | {"label": q.soft_scores and dict(q.soft_scores)} | {name: getattr(q, name) for name in names}


def _meaning(q: Question) -> tuple:
    links = str(q.question_id), str(q.image_id), str(q.original_id), q.perturbation, q.group and fold(q.group), q.split
    # VQA-Med's reader adds the forms without brackets to whatever is now a test answer.
    answers = q.answers[:1] if q.benchmark == "vqa-med" else q.answers
    return *links, (q.text or "").strip(), [answer.strip() for answer in answers], q.soft_scores, q.question_type
