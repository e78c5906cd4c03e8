"""Which question each prediction answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from cibext.vqa._data.layouts import without_tag
from cibext.vqa._data.names import ImageIndex, identity, same_image
from cibext.vqa._data.records import Prediction, Question, fold, grouped
from cibext.vqa._messages import SettingError, some


class Matched(NamedTuple):
    answers: list[str | None]  # one for each question
    unknown: int  # predictions for no question
    reworded: int  # predictions with a question's id and another question's words
    unchecked: int  # predictions with nothing but a row's position to go by


def match(
    questions: Sequence[Question],
    predictions: Sequence[Prediction],
    *,
    allow_missing: bool = False,
    allow_unknown: bool = False,
) -> Matched:
    if both := {q._column for q in questions if q._column} & {p._column for p in predictions}:
        file, field = min(both)
        raise SettingError(
            f"the field {some([field])} of {file} would be both the true answer and the prediction",
            prediction_column="name the model's with {}",
            answer_column="name the true one with {}",
        )
    answers: list[str | None] = [None] * len(questions)
    unknown, repeated, reworded, unchecked = [], [], 0, 0
    for prediction, position in zip(predictions, positions(questions, predictions), strict=True):
        name = next(v for v in (prediction.question_id, prediction.image_id, prediction.text, "") if v is not None)
        if position is None:
            unknown.append(name)
        elif answers[position] is not None:
            repeated.append(name)
        else:
            answers[position], question = prediction.answer, questions[position]
            reworded += not _same_text(prediction, question)
            unchecked += question.numbered and prediction.image_id is None and prediction.text is None
    missing = [question.question_id for question, answer in zip(questions, answers, strict=True) if answer is None]
    if unknown and len(missing) == len(questions):
        raise ValueError(
            f"no prediction is for any of the questions: they are for {some(unknown)}, not {some(missing)}"
        )
    faults = [
        (f"{len(ids):,} {what} ({some(ids)})", advice)
        for ids, allowed, what, advice in (
            (missing, allow_missing, "missing", "{allow_missing} scores the missing as wrong"),
            (repeated, False, "repeated", ""),
            (unknown, allow_unknown, "unknown", "{allow_unknown} ignores the unknown"),
        )
        if ids and not allowed
    ]
    if faults:
        counts, advice = zip(*faults, strict=True)
        raise SettingError(
            f"the predictions do not match the questions: {', '.join(counts)}", ", and ".join(filter(None, advice))
        )
    return Matched(answers, len(unknown), reworded, unchecked)


def positions(questions: Sequence[Question], predictions: Sequence[Prediction]) -> list[int | None]:
    """The position of each prediction's question, or None."""
    if len(questions) == len(predictions) and all(
        p.question_id is None and p.text is not None and _same_text(p, q) and _is_named(p.image_id, q)
        for p, q in zip(predictions, questions, strict=True)
    ):
        return list(range(len(questions)))  # POPE's answers: the questions' words, in their order
    return list(map(_Finder(questions).find, predictions))


def _words(text: str | None) -> str:
    return fold(without_tag(text or ""))


def _first_line(text: str | None) -> str:
    return fold(without_tag(text or "").partition("\n")[0])


def _is_named(image: int | str | None, question: Question) -> bool:
    return image is None or identity(image) == identity(question.image_id)


def _same_image(image: int | str | None, question: Question) -> bool:
    return image is None or question.image_id == "" or same_image(image, question.image_id)


def _same_text(prediction: Prediction, question: Question) -> bool:
    """A prompt may wrap the question in instructions, and a question file may do so too."""
    if prediction.text is None or question.text is None or prediction.text == question.text:
        return True
    return _words(question.text) in _words(prediction.text) or _words(prediction.text) == _first_line(question.text)


_CLUES: dict[str, Callable[[Question], object]] = {
    "id": lambda question: str(question.question_id),
    "image": lambda question: identity(question.image_id),
    "line": lambda question: _first_line(question.text),
    "text": lambda question: _words(question.text),
}


class _Finder:
    """Narrows the questions down by one clue after another, through a table for each set of clues."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self._questions, self._has_images = questions, any(question.image_id != "" for question in questions)
        self._tables: dict[tuple[str, ...], dict[tuple[object, ...], list[int]]] = {}
        self._taken: Counter[int] = Counter()

    def find(self, prediction: Prediction) -> int | None:
        id_, image, text = prediction.question_id, prediction.image_id, prediction.text
        image = image if self._has_images else None  # an answer key may name none
        if id_ is not None and not self._having({"id": str(id_)}):
            if "-" in str(id_) and self._having({"id": str(id_).partition("-")[0]}):
                id_, _, image = str(id_).partition("-")  # the CIB authors' "<question>-<image>"
            elif text is not None and image is None:
                id_, image = None, id_  # LLaVA calls a TextVQA question by its image
        clues: dict[str, object] = {} if id_ is None else {"id": str(id_)}
        if image is not None and (not clues or len(self._having(clues)) > 1):
            at = self._images.find(image)
            clues["image"] = None if at is None else identity(self._images.names[at])
        for name, value in () if text is None else (("line", _first_line(text)), ("text", _words(text))):
            if not clues or len(self._having(clues)) > 1:
                clues[name] = value
        if not clues or not (found := self._having(clues)):
            return None
        if len(found) > 1:
            return self._next_twin(found, clues)

        question = self._questions[found[0]]
        right_image, right_text = _same_image(image, question), _same_text(prediction, question)
        if question.numbered and id_ is not None and not (right_image and right_text):
            asked = some(clue for clue in (text, image) if clue is not None)
            raise ValueError(
                f"prediction {id_} is for ({asked}), but that row of the table is "
                f"({some([question.text, question.image_id])}). A table without ids is matched by position: "
                "was it reordered or edited after predicting?"
            )
        return found[0] if right_image and (right_text or id_ is not None) else None

    def _next_twin(self, found: list[int], clues: dict[str, object]) -> int:
        """Questions that are alike in every way take their predictions in order."""
        if "text" in clues and not self._taken[found[0]]:
            twins = [self._questions[position] for position in found]
            # Without images, only their answers can show that two are different questions.
            alike = len({identity(twin.image_id) if twin.image_id != "" else twin.answers for twin in twins}) == 1
        else:
            alike = "text" in clues
        if not alike:
            question = self._questions[found[0]]
            name = question.question_id if "id" in clues else question.image_id if "image" in clues else question.text
            raise SettingError(
                f"{some([name])} fits {len(found):,} questions, so its predictions need an image_id, "
                "a question_id or the question's words as well",
                **{} if "id" in clues else {"id_column": "name a column of ids that both files have with {}"},
            )
        self._taken[found[0]] += 1
        return found[min(self._taken[found[0]], len(found)) - 1]

    def _having(self, clues: dict[str, object]) -> list[int]:
        if (names := tuple(clues)) not in self._tables:
            keys = (tuple(_CLUES[name](question) for name in names) for question in self._questions)
            self._tables[names] = grouped((key, position) for position, key in enumerate(keys))
        return self._tables[names].get(tuple(clues.values()), [])

    @cached_property
    def _images(self) -> ImageIndex:
        return ImageIndex(list({identity(q.image_id): str(q.image_id) for q in self._questions}.values()), "the data")
