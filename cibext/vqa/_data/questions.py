"""Questions and annotations of any layout as `Question`s."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from cibext.vqa._data import cells
from cibext.vqa._data.cells import filled, first, identifier
from cibext.vqa._data.layouts import BARE, BENCHMARKS, COLUMNS, KNOWN, LAYOUTS, Layout, Row, parallel
from cibext.vqa._data.names import EDITED_IMAGE, image_key
from cibext.vqa._data.records import Column, Embedded, Question, fold, grouped
from cibext.vqa._data.rows import collector_paused, read_rows
from cibext.vqa._data.tables import field_name
from cibext.vqa._messages import SettingError, located, some, warn

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_Columns = dict[str, tuple[str, ...]]
_Key = tuple[str, str, int]  # the id, the image, and how many records had both before


def read_questions(
    annotations: Paths = (),
    *,
    questions: Paths = (),
    benchmark: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    require_images: bool = True,
) -> list[Question]:
    """Reads a VQA data set, in any supported layout, as a list of `Question` records.

    Most data sets need only the first argument. No record is silently skipped, and the only ones left out are
    conversations without an image, with a warning.

    Args:
        annotations: The data set with its true answers: one or more files (JSON, JSON Lines, a text table, xlsx
            or Parquet), a `datasets` folder, or a name on the Hugging Face Hub.
        questions: Question files, if the benchmark keeps them apart. They are joined to `annotations` by question id
            and image.
        benchmark: The benchmark's name, such as `"vqa-v2"`. Layouts are recognised by their fields, so it is needed
            only for IV-VQA, CV-VQA and OK-VQA, which look like others. Otherwise it checks what the files are.
        split: The split to keep, if the data has several.
        columns: Your own column names for any of `"id"`, `"image"`, `"question"`, `"answer"`, `"split"`, `"group"`,
            `"question_type"` and `"answer_type"`. The name `""` says that there is no such column.
        require_images: Pass `False` to accept rows that name no image, which is enough for `score`.

    Raises:
        ValueError: If a record cannot be used. The message names the file, the record and the cause.

    Example:
        >>> test = read_questions("sheet.csv", split="test", columns={"image": "Photo"})  # doctest: +SKIP
    """
    if benchmark is not None and benchmark not in BENCHMARKS:
        raise ValueError(f"benchmark must be one of {', '.join(BENCHMARKS)}, not {benchmark!r}")
    if unknown := set(columns or ()) - set(COLUMNS):
        raise ValueError(f"columns takes {', '.join(COLUMNS)}, not {some(sorted(unknown))}")
    answer_files, question_files = as_paths(annotations), as_paths(questions)
    if not answer_files and not question_files:
        raise SettingError("no file is given", "give {annotations}, {questions} or both")
    reader, files = _Reader(benchmark, columns or {}, require_images), some(answer_files + question_files)
    with collector_paused():
        answered, asked = reader.read(answer_files), reader.read(question_files)
        if absent := [name for name in reader.own.values() if name and name.partition(".")[0] not in reader.seen]:
            raise ValueError(f"{files}: no column is named {some(absent)}; there are {some(reader.seen, 20)}")
        records = list((answered or asked).values())
        if answered and asked:
            records = _join(answered, asked, some(answer_files), some(question_files))
        _name_images(records)
        name = _benchmark(records, benchmark, files)
        for fields in records:
            fields["benchmark"] = name
        result = [Question(**fields) for fields in records]
    return result if split is None else select_split(result, split)


def select_split(questions: list[Question], split: str | None, default: str = "all") -> list[Question]:
    """The questions of one split. `default` applies only to a file that holds several."""
    splits = {question.split for question in questions}
    wanted = fold(split) if split else default if len(splits) > 1 else "all"
    if wanted != "all" and wanted not in splits:
        there = some([*sorted(filter(None, splits)), "all"], 10)
        raise SettingError(f"no question is in split {wanted!r} (there are {there})", split="choose one with {}")
    return [question for question in questions if wanted in ("all", question.split)]


def split_sizes(questions: Sequence[Question]) -> str:
    """As in "8 of split test, 37 with no split"."""
    sizes = Counter(question.split for question in questions).most_common()
    return some((f"{count:,} of split {split}" if split else f"{count:,} with no split" for split, count in sizes), 8)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


class _Reader:
    def __init__(self, benchmark: str | None, columns: Mapping[str, str], require_images: bool) -> None:
        self._require_images = require_images
        self.benchmark, self.own = benchmark, {role: field_name(name) for role, name in columns.items()}
        self.seen: dict[str, None] = {}  # every field's name
        self._plans: dict[tuple[str, ...], list[tuple[Layout, _Columns]]] = {}

    def read(self, paths: list[Path]) -> dict[_Key, Row]:
        records: dict[_Key, Row] = {}
        counts: Counter[tuple[str, str]] = Counter()
        for path in paths:
            before, numbered, imageless = len(records), None, 0
            column = cache(partial(Column, path.resolve()))
            for place, row in read_rows(path, KNOWN | {name.partition(".")[0] for name in self.own.values()}, BARE):
                with located(place):
                    layout, columns = self._plan(row)
                    if layout.turns and first(row, columns["image"]) is None:
                        imageless += 1
                        continue
                    for fields in self._questions(row, layout, columns, column):
                        if numbered is not None and numbered != ("question_id" not in fields):
                            raise ValueError("some records have a question_id and others have none")
                        numbered = fields["numbered"] = "question_id" not in fields
                        key = str(fields.setdefault("question_id", len(records))), image_key(fields["image_id"])
                        if counts[key] and not layout.ids_repeat:
                            raise SettingError(
                                f"question {some(key[:1])} on image {some(key[1:])} occurs twice",
                                'if these are no question ids, set {id_column} to ""',
                            )
                        records[(*key, counts[key])] = fields
                        counts[key] += 1
            if imageless:
                warn(f"{path}: {imageless:,} conversations have no image and are left out")
            if len(records) == before:
                raise ValueError(f"{path} holds no questions")
            _mark_alternatives(list(records.values())[before:])
        return records

    def _plan(self, row: Row) -> tuple[Layout, _Columns]:
        """The row's layout, and which of its fields may hold what."""
        if (names := tuple(row)) not in self._plans:
            self.seen |= dict.fromkeys(names)
            self._plans[names] = [
                (layout, {role: self._names(role, layout, row) for role in COLUMNS})
                for layout in LAYOUTS
                if all(mark in row for mark in layout.marks)
                # Beside a question, "text" or "messages" is a column like any other.
                and not ((layout.turns or "question" in layout.columns) and self._names("question", LAYOUTS[-1], row))
            ]
        return next(
            (layout, columns)
            for layout, columns in self._plans[names]
            if layout.image is None
            or layout.benchmark == self.benchmark
            or (self.benchmark is None and layout.image.search(str(first(row, columns["image"]))))
        )

    def _names(self, role: str, layout: Layout, row: Row) -> tuple[str, ...]:
        if (own := self.own.get(role)) == "":
            return ()
        if own and own.partition(".")[0] in row:
            return (own,)
        usual = tuple(name for name in COLUMNS[role] if name in row and name not in self.own.values())
        return usual or ((layout.columns[role],) if role in layout.columns else ())

    def _questions(self, row: Row, layout: Layout, columns: _Columns, column: Callable[[str], Column]) -> Iterator[Row]:
        if layout.turns:
            columns, parts = columns | {"question": ("question",), "answer": ("answers",)}, layout.turns(row)
        else:
            parts = parallel(row, columns["id"], filled(row, columns["question"]), filled(row, columns["answer"]))
        for part in parts:
            image = _image(part, columns["image"], self._require_images)
            fields = _fields(part, columns, image, column) | {"benchmark": layout.benchmark}
            yield fields | layout.finish(part, fields) if layout.finish else fields


def _mark_alternatives(records: list[Row]) -> None:
    """Annotators' votes come in lists of one length, and often agree. Lists of accepted spellings do neither."""
    lists = [fields["answers"] for fields in records if "answers" in fields]
    long = [answers for answers in lists if len(answers) > 3]  # in a shorter one, any match counts anyway
    if len(set(map(len, lists))) > 1 and 2 * sum(len(set(answers)) < len(answers) for answers in long) < len(long):
        for fields in records:
            fields.setdefault("any_answer", len(fields.get("answers", ())) > 3)


def _fields(row: Row, columns: _Columns, fields: Row, column: Callable[[str], Column]) -> Row:
    """The `Question` fields that one row gives, added to those of its image."""
    id_, text = first(row, columns["id"]), first(row, columns["question"])
    if id_ is None and text is None:
        raise _lacking("neither a question nor a question_id", row, columns["question"], "question_column")
    if id_ is not None:
        id_ = identifier(id_, "question_id")
        number, _, image = str(id_).partition("-")  # the CIB authors' "<question>-<image>"
        id_ = fields["question_id"] = int(number) if number.isdecimal() and image == str(fields["image_id"]) else id_
    if text is not None:
        if not isinstance(text, str):
            raise ValueError(f"the question must be text, not {text!r:.40}")
        fields["text"] = cells.text(text)
    for name in "question_type", "answer_type", "split", "group":
        if (value := first(row, columns[name])) is not None and (value := _label(value)):
            fields[name] = fold(value) if name in ("split", "group") else value
    if name := filled(row, columns["answer"]):
        value, fields["_column"] = first(row, (name,)), column(name)
        if name == "label" and isinstance(label := cells.structure(value), dict):
            fields["soft_scores"] = cells.soft_scores(label)
        else:
            fields["answers"] = cells.answers(value)
    return fields | _links(row, id_, fields["image_id"])


def _lacking(fault: str, row: Row, names: Sequence[str], setting: str) -> SettingError:
    """Naming a column helps only where none was found."""
    if names:
        return SettingError(f"{fault}: its {some(names)} is empty")
    return SettingError(f"{fault} (fields: {some(row, 8)})", **{setting: "name its column with {}"})


def _label(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _image(row: Row, names: Sequence[str], required: bool) -> Row:
    """An embedded image is called by the row's other image column, or its file's name, or else its content."""
    fields: Row = {}
    for name in names:
        value = first(row, (name,))
        if isinstance(value := cells.unpacked(value), list):
            if len(value) > 1 and required:
                raise ValueError(f"{len(value)} images are given, and a question takes one")
            value = value[0]
        if isinstance(value, dict):  # `datasets` writes this to JSON
            value = value.get("path") or value
        if isinstance(value, Embedded):
            fields.setdefault("_embedded", value)
        elif isinstance(value, str) and len(value) > cells.LONGEST_NAME:
            if required:
                raise ValueError(f"{name} holds {len(value):,} characters, which is no image's name")
        elif value is not None:
            return fields | {"image_id": identifier(value, "image")}
    if not fields and required:
        raise _lacking("no image is named", row, names, "image_column")
    if not fields:
        return {"image_id": ""}
    return fields | {"image_id": fields["_embedded"].name or _by_content(fields["_embedded"])}


def _by_content(image: Embedded) -> str:
    return f"picture-{image.digest[:16]}"


def _name_images(records: list[Row]) -> None:
    """Different images under one name, as when every split has its 0.jpg, are called by their content instead."""
    for namesakes in grouped((fields["image_id"], fields) for fields in records if "_embedded" in fields).values():
        if len({fields["_embedded"].digest for fields in namesakes}) > 1:
            for fields in namesakes:
                fields["image_id"] = _by_content(fields["_embedded"])


def _links(row: Row, id_: int | str | None, image: int | str) -> Row:
    """What ties a perturbed question to its original. Originals may point to themselves, or to -1."""
    kind = _label(row.get("perturbation") or "")
    if fold(kind) == "original":
        return {}
    fields = {"perturbation": kind} if kind else {}
    for name, usual in ("rephrasing_of", "rephrasing"), ("original_id", kind or "perturbed"):
        if row.get(name) is not None and (original := identifier(row[name], name)) not in (-1, id_):
            return {"original_id": original, "perturbation": usual}
    if id_ is not None and isinstance(image, str) and EDITED_IMAGE.fullmatch(image_key(image)):
        return {"original_id": id_, "perturbation": "edit"}
    return fields


def _join(answered: dict[_Key, Row], asked: dict[_Key, Row], answer_files: str, question_files: str) -> list[Row]:
    for these, those, here, there in (
        (answered, asked, answer_files, question_files),
        (asked, answered, question_files, answer_files),
    ):
        if alone := [f"{key[0]} (image {key[1]})" for key in these if key not in those]:
            raise ValueError(f"{len(alone):,} questions of {here} are not in {there}: {some(alone)}")
    for key, fields in asked.items():
        if fields["numbered"] and answered[key].get("text", fields["text"]) != fields["text"]:
            raise ValueError(f"{question_files} and {answer_files} have no ids, and differ in question {key[0]}")
    return [fields | answered[key] for key, fields in asked.items()]


def _benchmark(records: list[Row], named: str | None, files: str) -> str:
    kinds = {fields.get("perturbation") for fields in records if "original_id" in fields}
    layouts = Counter("lxmert" if "soft_scores" in fields else fields["benchmark"] for fields in records)
    layout = layouts.most_common(1)[0][0]
    if named is None:
        return "vqa-rephrasings" if "rephrasing" in kinds else "vqa-p2" if kinds - {"edit"} else layout
    if (named == "vqa-rad") != (layout == "vqa-rad") and named != "custom":
        raise ValueError(f"{files}: not {named} (VQA-RAD, and it alone, has a phrase_type field)")
    if named == "vqa-rephrasings" and "rephrasing" not in kinds:
        raise ValueError(f"{files}: no record has rephrasing_of, which VQA-Rephrasings keeps in its questions file")
    if named == "vqa-p2" and not kinds - {"edit"}:
        raise ValueError(f"{files}: no record has original_id, as those of VQA P2 do")
    return named
