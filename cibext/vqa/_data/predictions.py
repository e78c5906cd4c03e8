"""Results files: read as any benchmark keys its submissions, and written in the format that their name says."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path

from cibext.vqa._data import cells
from cibext.vqa._data.cells import filled, first, identifier
from cibext.vqa._data.layouts import COLUMNS, Row, parallel, without_tag
from cibext.vqa._data.questions import Paths, as_paths
from cibext.vqa._data.records import Column, Prediction, Question
from cibext.vqa._data.rows import collector_paused, read_json, read_rows
from cibext.vqa._data.tables import field_name
from cibext.vqa._data.writing import FORMULA, TABLES, write_rows
from cibext.vqa._messages import SettingError, located, some

_COLUMNS = {
    "id": COLUMNS["id"],
    "image": tuple(name for name in COLUMNS["image"] if name not in ("img_id", "images")),  # SLAKE's img_id is no name
    "question": ("question", "prompt"),
}
_PREDICTED = ("prediction", "predicted_answer", "pred")  # which can only be a model's
_SAID = ("answer", "response", "output", "text")  # which may be the truth or the question too
_RIVAL = re.compile("pred|respon|output|completion|generat(?!ed$)|model_ans")  # in the name of a field of another kind


def read_predictions(paths: Paths, *, columns: Mapping[str, str] | None = None) -> list[Prediction]:
    """Reads files of a model's answers as a list of `Prediction` records, for `score`.

    Each row needs an answer, in a field such as `answer`, `prediction` or LLaVA's `text`. To be matched to its
    question, it also needs at least one of `question_id`, `image` and `question`. Where two fields could hold
    the answer, such as `answer` and `response`, `columns` must name one.

    Args:
        paths: One or more files, in any format that `read_questions` takes.
        columns: Your own column names for any of `"prediction"`, `"id"`, `"image"` and `"question"`.

    Example:
        >>> predictions = read_predictions("results.json")  # doctest: +SKIP
    """
    if unknown := set(columns := columns or {}) - {"prediction", *_COLUMNS}:
        raise ValueError(f"columns takes prediction, {', '.join(_COLUMNS)}, not {some(sorted(unknown))}")
    own = {role: field_name(name) for role, name in columns.items()}
    names = {role: (own[role], *usual) if own.get(role) else usual for role, usual in _COLUMNS.items()}
    known = {*chain(*names.values()), *_PREDICTED, *_SAID, *own.values(), "generated"} - {""}
    predictions = []
    with collector_paused():
        for path in as_paths(paths):
            column, escaped = cache(partial(Column, path.resolve())), path.suffix.lower() in TABLES
            for place, row in read_rows(path, known, {2: ("image", "answer")}):
                with located(place):
                    field = _answer_field(tuple(row), own.get("prediction"), own.get("question"))
                    question = filled(row, names["question"])
                    # Ids that are said to be none still serve where they are all that there is: as positions.
                    clues = names | {"id": ()} if own.get("id") == "" and question else names
                    for part in parallel(row, clues["id"], question, field):
                        predictions.append(_prediction(part, column(field), clues, escaped=escaped))
    return predictions


@lru_cache(maxsize=256)
def _answer_field(fields: tuple[str, ...], named: str | None, question: str | None) -> str:
    """Which of a row's fields is the model's answer. Where that is in doubt, the truth might be taken for it."""
    asks = {question, "text" if "label" in fields or "category" in fields else None}  # as POPE's and LLaVA's do
    held = [name for name in ((named,) if named else _PREDICTED) if name in fields]
    if not (held or named) and (held := [name for name in _SAID if name in fields and name not in asks]) == ["answer"]:
        held += filter(_RIVAL.search, fields)
    if not held:
        fault = f"no field {named or 'with an answer'} among {some(fields, 8)}; is this a results file?"
        raise SettingError(fault, prediction_column="name the field with {}")
    if len(held) > 1:
        fault = f"the model's answer could be in any of the fields {some(held)}"
        raise SettingError(fault, prediction_column="say which with {}")
    return held[0]


def _prediction(row: Row, column: Column, names: Mapping[str, Sequence[str]], *, escaped: bool) -> Prediction:
    if escaped:
        row = {k: v[1:] if isinstance(v, str) and v[:1] == "'" and FORMULA.match(v) else v for k, v in row.items()}
    id_, image, text = (first(row, names[role]) for role in ("id", "image", "question"))
    image = image[0] if isinstance(image := cells.unpacked(image), list) else image
    if not isinstance(image, int | float | str) or len(str(image)) > cells.LONGEST_NAME:
        image = None
    if id_ is None and image is None and text is None:
        raise ValueError(f"question_id is missing, and so are the image and the question (fields: {some(row, 8)})")
    answer = row[column.name]
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    return Prediction(
        question_id=None if id_ is None else identifier(id_, "question_id"),
        image_id=None if image is None else identifier(image, "image_id"),
        text=without_tag(cells.text(text)) if isinstance(text, str) else None,
        _column=column,
        generated=str(row.get("generated")).lower() == "true",
        answer="" if answer is None else cells.answer(answer),  # an empty answer is entry 0 of LXMERT's vocabulary
    )


def write_predictions(
    path: Path,
    questions: Sequence[Question],
    answers: Sequence[str],
    among: Sequence[Question],
    *,
    generated: bool = False,
) -> None:
    """The official rows of `question_id` and `answer`. Where ids do not tell the questions apart from the others
    `among` which they were read, the image and the question's words are added."""
    numbered = any(question.numbered for question in questions)
    with_image = numbered or len({str(q.question_id) for q in among}) < len(among)
    with_text = numbered or len({(str(q.question_id), q.image_id) for q in among}) < len(among)
    rows: list[Row] = [
        {"question_id": question.question_id, "answer": answer}
        | ({"image_id": question.image_id} if with_image else {})
        | ({"question": question.text} if with_text else {})
        | ({"generated": True} if generated else {})
        for question, answer in zip(questions, answers, strict=True)
    ]
    write_rows(path, rows)


def read_ids(path: Path) -> list[int | str]:
    """A bare list of question ids, as VQA-CE publishes its subsets."""
    ids = read_json(path)
    with located(path):
        if not isinstance(ids, list):
            raise ValueError("expected a list of question ids")
        return [identifier(id_.get("question_id") if isinstance(id_, dict) else id_, "question_id") for id_ in ids]
