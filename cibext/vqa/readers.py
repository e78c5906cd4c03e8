"""Every benchmark's questions and annotations as `Question`s, and results files as `Prediction`s."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cibext.vqa.answers import fold
from cibext.vqa.records import Prediction, Question, image_key, some
from cibext.vqa.rows import Row, collector_paused, read_json, read_rows

BENCHMARKS = (
    "vqa-v2",
    "vqa-cp",
    "vqa-rephrasings",
    "vqa-p2",
    "iv-vqa",
    "cv-vqa",
    "vqa-ce",
    "avqa",
    "advqa",
    "lxmert",
    "vqa-rad",
    "custom",
)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_ID = ("question_id", "qid", "id")
_IMAGE = ("image", "image_path", "image_name", "image_file", "file_name", "filename", "image_id", "img_id")
_TEXT = ("question", "sent")
_EDITED_IMAGE = re.compile(r"\d{12}_\d{12}")
_RAD_SPLITS = {"freeform": "train", "para": "train", "test_freeform": "test", "test_para": "test"}


def read_questions(
    annotations: Paths = (), *, questions: Paths = (), benchmark: str | None = None, split: str | None = None
) -> list[Question]:
    """Reads one or more files of a benchmark, joining `questions` to `annotations` by id.

    A set that is a single file (VQA-RAD, LXMERT-style targets, your own CSV or JSON Lines) needs only the first
    argument. Layouts are recognised by their fields; `benchmark` is needed to tell IV-VQA from CV-VQA, and otherwise
    checks that the files are what you meant. `split` keeps one part of a file that holds several.
    Every record is returned, or a ValueError names the file, the record and the cause.

    Example:
        >>> test = read_questions("VQA_RAD_Dataset_Public.json", split="test")  # doctest: +SKIP
    """
    if benchmark is not None and benchmark not in BENCHMARKS:
        raise ValueError(f"benchmark must be one of {', '.join(BENCHMARKS)}, not {benchmark!r}")
    answer_files, question_files = _paths(annotations), _paths(questions)
    if not answer_files and not question_files:
        raise ValueError("no file given: pass annotations, questions or both")
    with collector_paused():
        answered, asked = _read(answer_files, benchmark), _read(question_files, benchmark)
        if answered and asked:
            for these, those, here, there in (
                (answered, asked, answer_files, question_files),
                (asked, answered, question_files, answer_files),
            ):
                if alone := [f"{id_} (image {image})" for id_, image in these if (id_, image) not in those]:
                    raise ValueError(
                        f"{len(alone):,} questions of {some(here)} are not in {some(there)}: {some(alone)}"
                    )
            answered = {key: fields | answered[key] for key, fields in asked.items()}
        records = list((answered or asked).values())
        name = _benchmark(records, benchmark, some(answer_files + question_files))
        for fields in records:
            fields["benchmark"] = name
        result = [Question(**fields) for fields in records]
    return result if split is None else select_split(result, split)


def select_split(questions: list[Question], split: str | None, default: str = "all") -> list[Question]:
    """The questions of one split. `default` applies only to a file that holds several."""
    splits = {question.split or "(none)" for question in questions}
    wanted = fold(split) if split else default if len(splits) > 1 else "all"
    if wanted != "all" and wanted not in splits:
        raise ValueError(
            f"no question is in split {wanted!r}; --split may be {some([*sorted(splits - {'(none)'}), 'all'])}"
        )
    return [question for question in questions if wanted in ("all", question.split)]


def read_predictions(paths: Paths) -> list[Prediction]:
    """Reads results files: rows of `question_id`, `answer` and optionally `image_id`, as JSON, JSON Lines or CSV.

    Example:
        >>> predictions = read_predictions("results.json")  # doctest: +SKIP
    """
    predictions = []
    with collector_paused():
        for path in _paths(paths):
            for place, row in read_rows(path, _ID):
                try:
                    if "answer" not in row:
                        raise ValueError(f"no answer field among {some(row, 8)}; is this a results file?")
                    # An empty answer is a real one: it is entry 0 of LXMERT's vocabulary.
                    answer = "" if row["answer"] is None else _answer(row["answer"])
                    image = None if row.get("image_id") is None else _identifier(row["image_id"], "image_id")
                    id_ = _identifier(_first(row, _ID), "question_id")
                    predictions.append(Prediction(question_id=id_, answer=answer, image_id=image))
                except ValueError as error:
                    raise ValueError(f"{path}, {place}: {error}") from None
    return predictions


def write_predictions(path: Path, questions: Sequence[Question], answers: Sequence[str]) -> None:
    """The official results format, with `image_id` added only where a question id does not identify a row."""
    repeats = len({str(question.question_id) for question in questions}) < len(questions)
    rows = [
        {"question_id": question.question_id, "answer": answer} | ({"image_id": question.image_id} if repeats else {})
        for question, answer in zip(questions, answers, strict=True)
    ]
    path.write_text(json.dumps(rows), encoding="utf-8")


def read_ids(path: Path) -> list[int | str]:
    """A bare list of question ids, as VQA-CE publishes its subsets."""
    ids = read_json(path)
    try:
        if not isinstance(ids, list):
            raise ValueError("expected a list of question ids")
        return [_identifier(id_.get("question_id") if isinstance(id_, dict) else id_, "question_id") for id_ in ids]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def _read(paths: list[Path], benchmark: str | None) -> dict[tuple[str, str], Row]:
    records: dict[tuple[str, str], Row] = {}
    for path in paths:
        before, numbered = len(records), None
        for place, row in read_rows(path, _TEXT):
            try:
                has_id = _first(row, _ID) is not None
                if numbered is not None and has_id != numbered:
                    raise ValueError("some records have a question_id and others have none")
                numbered = has_id
                fields = _fields(row, len(records), benchmark)
                key = str(fields["question_id"]), image_key(fields["image_id"])
                if key in records:
                    raise ValueError(f"question {key[0]} on image {key[1]} occurs twice")
            except ValueError as error:
                raise ValueError(f"{path}, {place}: {error}") from None
            records[key] = fields
        if len(records) == before:
            raise ValueError(f"{path} holds no questions")
    return records


def _fields(row: Row, position: int, benchmark: str | None) -> Row:
    """The `Question` fields that one row of any layout gives."""
    if (image := _first(row, _IMAGE)) is None:
        raise ValueError(f"no image is named (fields: {some(row, 8)}); expected image, image_id or img_id")
    image, id_, text = _identifier(image, "image"), _first(row, _ID), _first(row, _TEXT)
    if id_ is None and text is None:
        raise ValueError(f"neither a question nor a question_id (fields: {some(row, 8)})")
    id_ = position if id_ is None else _identifier(id_, "question_id")
    if isinstance(id_, str) and re.fullmatch(rf"\d+-{re.escape(str(image))}", id_):
        id_ = int(id_.partition("-")[0])  # the CIB authors' "<question>-<image>"
    fields: Row = {"question_id": id_, "image_id": image}
    if text is not None:
        if not isinstance(text, str):
            raise ValueError(f"the question must be text, not {text!r:.40}")
        fields["text"] = text
    for name in ("question_type", "answer_type", "perturbation"):
        if row.get(name) is not None:
            fields[name] = str(row[name]).strip()

    answers = _first(row, ("answers", "answer"))
    if answers is not None:
        fields["answers"] = _answers(answers)
    elif row.get("label") is not None:
        fields |= {"soft_scores": _soft_scores(row["label"]), "benchmark": "lxmert"}

    if "phrase_type" in row:
        return fields | _rad_fields(row, fields)
    if benchmark == "custom" or "question_id" not in row or not ("image_id" in row or "img_id" in row):
        fields.setdefault("benchmark", "custom")
    if fields.get("benchmark") == "custom" or "answer" in row:
        fields |= {name: fold(str(row[name])) for name in ("group", "split") if row.get(name) not in (None, "")}
    if row.get("rephrasing_of") not in (None, -1, id_):
        fields |= {"original_id": _identifier(row["rephrasing_of"], "rephrasing_of"), "perturbation": "rephrasing"}
    elif row.get("original_id") is not None:
        fields["original_id"] = _identifier(row["original_id"], "original_id")
        fields.setdefault("perturbation", "perturbed")
    elif isinstance(image, str) and _EDITED_IMAGE.fullmatch(image_key(image)):
        fields |= {"original_id": id_, "perturbation": "edit"}
    return fields


def _rad_fields(row: Row, fields: Row) -> Row:
    phrase_type = fold(str(row["phrase_type"]))
    if phrase_type not in _RAD_SPLITS:
        raise ValueError(f"phrase_type is {row['phrase_type']!r}, not one of {', '.join(_RAD_SPLITS)}")
    extra: Row = {name: fields[name].upper() for name in ("question_type", "answer_type") if name in fields}
    extra |= {"benchmark": "vqa-rad", "split": _RAD_SPLITS[phrase_type]}
    if phrase_type.endswith("para"):
        extra["perturbation"] = "rephrasing"
    if row.get("qid_linked_id") not in (None, "NULL"):
        # A link also joins inversions and open/closed conversions. A rephrasing keeps the image and the answer.
        extra["group"] = "|".join(
            [str(row["qid_linked_id"]), str(fields["image_id"]), *map(fold, fields.get("answers", ()))]
        )
    return extra


def _benchmark(records: list[Row], named: str | None, files: str) -> str:
    kinds = {fields.get("perturbation") for fields in records if "original_id" in fields}
    layout = Counter(fields.get("benchmark", "vqa-v2") for fields in records).most_common(1)[0][0]
    if named is None:
        return "vqa-rephrasings" if "rephrasing" in kinds else "vqa-p2" if kinds - {"edit"} else layout
    if (named == "vqa-rad") != (layout == "vqa-rad") and named != "custom":
        raise ValueError(f"{files}: not {named} (VQA-RAD, and it alone, has a phrase_type field)")
    if named == "vqa-rephrasings" and "rephrasing" not in kinds:
        raise ValueError(f"{files}: no record has rephrasing_of, which VQA-Rephrasings keeps in its questions file")
    if named == "vqa-p2" and not kinds - {"edit"}:
        raise ValueError(f"{files}: no record has original_id, as those of VQA P2 do")
    return named


def _first(row: Row, names: Sequence[str]) -> Any:
    for name in names:
        if row.get(name) is not None:
            return row[name]
    return None


def _identifier(value: Any, name: str) -> int | str:
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and value.strip():
        text = value.strip()
        whole = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0+)?", text)  # spreadsheets and pandas write 7 as 7.0
        return int(whole[1]) if whole else text
    raise ValueError(
        f"{name} is missing" if value is None else f"{name} must be a whole number or text, not {value!r:.40}"
    )


def _answer(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value).removesuffix(".0")
    raise ValueError(f"an answer must be text or a number, not {value!r:.40}")


def _answers(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        return (_answer(value),)
    return tuple(
        _answer(item.get("answer") or _answer_field(item)) if isinstance(item, dict) else _answer(item)
        for item in value
    )


def _answer_field(item: Row) -> Any:
    return next((value for name, value in item.items() if name.strip().lower() == "answer"), item)


def _soft_scores(label: Any) -> dict[str, float]:
    if not isinstance(label, dict) or not all(type(v) in (int, float) and 0 <= v <= 1 for v in label.values()):
        raise ValueError(f"label must map answers to scores from 0 to 1, not {label!r:.60}")
    return {answer: float(value) for answer, value in label.items()}
