"""Results files: read as any benchmark keys its submissions, and written in the format that their name says."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cibext.vqa._data import cells
from cibext.vqa._data.cells import first, identifier
from cibext.vqa._data.layouts import COLUMNS, Row, without_tag
from cibext.vqa._data.questions import Paths, as_paths
from cibext.vqa._data.records import Embedded, Prediction, Question
from cibext.vqa._data.rows import collector_paused, read_json, read_rows
from cibext.vqa._data.tables import field_name
from cibext.vqa._data.writing import FORMULA, TABLES, write_rows
from cibext.vqa._messages import SettingError, located, some, warn

_COLUMNS = {
    "id": COLUMNS["id"],
    "image": tuple(name for name in COLUMNS["image"] if name not in ("img_id", "images")),  # SLAKE's img_id is no name
    "question": ("question", "prompt"),
    "prediction": ("prediction", "predicted_answer", "pred", "answer", "response", "output", "text"),
}


def read_predictions(paths: Paths, *, columns: Mapping[str, str] | None = None) -> list[Prediction]:
    """Reads files of a model's answers as a list of `Prediction` records, for `score`.

    Each row needs an answer, in a field such as `answer`, `prediction` or LLaVA's `text`. To be matched to its
    question, it also needs at least one of `question_id`, `image` and `question`.

    Args:
        paths: One or more files, in any format that `read_questions` takes.
        columns: Your own column names for any of `"prediction"`, `"id"`, `"image"` and `"question"`.

    Example:
        >>> predictions = read_predictions("results.json")  # doctest: +SKIP
    """
    if unknown := set(columns or ()) - set(_COLUMNS):
        raise ValueError(f"columns takes {', '.join(_COLUMNS)}, not {some(sorted(unknown))}")
    own = {role: (field_name(name),) for role, name in (columns or {}).items()}
    names = {role: own.get(role, ()) + usual for role, usual in _COLUMNS.items()}
    names["prediction"] = own.get("prediction", names["prediction"])
    known = {name for group in names.values() for name in group} | {"generated"}
    predictions = []
    with collector_paused():
        for path in as_paths(paths):
            doubt = None
            for place, row in read_rows(path, known, {2: ("image", "answer")}):
                held = [name for name in names["prediction"] if name in row]
                if held == ["text"] and not own.get("prediction") and ("label" in row or "category" in row):
                    held = []  # a question of POPE's or LLaVA's
                if not held:
                    raise SettingError(
                        f"{place}: no answer field among {some(row, 8)}",
                        "is this a results file? If so, name the field with {prediction_column}",
                    )
                doubt = held[0] if "answer" in held[1:] else doubt
                with located(place):
                    predictions.append(_prediction(row, held[0], names, escaped=path.suffix.lower() in TABLES))
            if doubt:
                warn(f"{path} has both {doubt!r} and 'answer': {doubt!r} is what is scored")
    return predictions


def _prediction(row: Row, answer_field: str, names: Mapping[str, Sequence[str]], *, escaped: bool) -> Prediction:
    if escaped:
        row = {k: v[1:] if isinstance(v, str) and v[:1] == "'" and FORMULA.match(v) else v for k, v in row.items()}
    id_, image, text = (first(row, names[role]) for role in ("id", "image", "question"))
    if isinstance(image, Embedded) or (id_ is not None and not isinstance(image, int | float | str)):
        image = None
    if id_ is None and image is None and text is None:
        raise ValueError(f"question_id is missing, and so are the image and the question (fields: {some(row, 8)})")
    answer = row[answer_field]
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    return Prediction(
        question_id=None if id_ is None else identifier(id_, "question_id"),
        image_id=None if image is None else identifier(image, "image_id"),
        text=without_tag(cells.whole_characters(text)) if isinstance(text, str) else None,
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
