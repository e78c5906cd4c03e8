"""The records that every layout is read into."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cibext.vqa._messages import SettingError, some

T = TypeVar("T")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\w+(?:'\w+)?")  # Chinese and Japanese have no spaces


class Embedded(NamedTuple):
    """Where a table holds an image's bytes."""

    digest: str
    name: str | None  # of the file that it was made from
    file: Path
    column: str
    row: int


class Column(NamedTuple):
    """Where an answer was read from."""

    file: Path
    name: str


class Change(NamedTuple):
    """What is done to a question's image before a model sees it."""

    name: str
    seed: int = 0


BLANK = Change("blank")


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """One question about one image, with all that the data set says about it.

    Attributes:
        question_id: The question's id, or its row's position if the file has no ids.
        image_id: The image's id or file name, or `""` if its row names no image.
        text: The question, or `None` if only a file of answers was read.
        answers: The true answers. Four or more are annotators' votes, unless `any_answer` is set.
        soft_scores: A score from 0 to 1 for each answer. LXMERT's files have these in place of `answers`.
        question_type: The data set's category of the question, such as `"what color"`.
        answer_type: The data set's category of the answer, such as `"yes/no"`.
        original_id: For a rephrased question or an edited image, the id of the original question.
        perturbation: How this question differs from its original, such as `"rephrasing"` or `"edit"`.
        group: A value that rephrasings of one question share, in data sets that mark none as the original.
        split: The split, such as `"train"`.
        benchmark: The layout that the question was read from.
        any_answer: Whether `answers` are alternatives, each of which is fully right.
        numbered: Whether the file had no ids, so that `question_id` is the row's position.

    Example:
        >>> Question(question_id=1, image_id="cat.jpg", text="What is it?", answers=("cat",)).answers
        ('cat',)
    """

    question_id: int | str
    image_id: int | str
    text: str | None = None
    answers: tuple[str, ...] = ()
    soft_scores: Mapping[str, float] | None = None
    question_type: str | None = None
    answer_type: str | None = None
    original_id: int | str | None = None
    perturbation: str | None = None
    group: str | None = None
    split: str | None = None
    benchmark: str = "custom"
    any_answer: bool = False
    numbered: bool = field(default=False, compare=False, repr=False)
    _embedded: Embedded | None = field(default=None, compare=False, repr=False)
    _change: Change | None = field(default=None, compare=False, repr=False)
    _column: Column | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prediction:
    """A model's answer to one question, with enough to tell which question that is.

    Attributes:
        question_id: The question's id. It is enough on its own unless ids repeat, as in IV-VQA.
        answer: The predicted answer.
        image_id: The question's image. It is enough on its own if each image has one question, as in VizWiz.
        text: The question's text.
        generated: Whether the answer is a generative model's free text, which `score` normalises by default.

    Example:
        >>> Prediction(question_id=1, answer="cat").answer
        'cat'
    """

    question_id: int | str | None = None
    answer: str
    image_id: int | str | None = None
    text: str | None = None
    generated: bool = False
    _column: Column | None = field(default=None, compare=False, repr=False)


def image_name(question: Question) -> int | str:
    """The name to find an image by. An embedded one lies in a folder named for its content, as it were, so that the
    features of one file's 0.jpg are not taken for another's."""
    return f"{question._embedded.digest[:16]}/{question.image_id}" if question._embedded else question.image_id


def grouped(pairs: Iterable[tuple[Any, T]]) -> dict[Any, list[T]]:
    """The values of (key, value) pairs under each key, in order."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def numbered(names: Iterable[object]) -> list[int]:
    """A number for each name, counting up from 0. Equal names get the same."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]


def blinded(questions: Sequence[Question]) -> list[Question]:
    return [replace(question, _change=BLANK) for question in questions]


def fold(text: str) -> str:
    """Ignores letter case, spacing and Unicode's two ways to write an accent, and nothing else."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def type_key(question: Question) -> str:
    """Equal for questions of one type, however it is spelled."""
    return fold(type_of(question) or "")


def check_answered(questions: Sequence[Question], purpose: str) -> None:
    if bare := [q.question_id for q in questions if not q.answers and q.soft_scores is None]:
        offers = {"annotations": "give {}", "answer_column": "name its column with {}"}
        fault = f"{len(bare):,} questions have no answer {purpose} ({some(bare)})"
        raise SettingError(fault, **offers if len(bare) == len(questions) else {})


def check_texts(questions: Sequence[Question]) -> None:
    if silent := [question.question_id for question in questions if question.text is None]:
        offers = {"questions": "give {}", "question_column": "name its column with {}"}
        fault = f"{len(silent):,} questions have no text ({some(silent)})"
        raise SettingError(fault, **offers if len(silent) == len(questions) else {})


def type_of(question: Question) -> str | None:
    """The data's question type, or else the question's first two words."""
    return question.question_type or " ".join(_WORD.findall(fold((question.text or "")[:100]))[:2]) or None
