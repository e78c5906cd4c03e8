"""Every measure of a set of predictions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cibext.vqa._data.records import Prediction, Question, type_of
from cibext.vqa._data.rows import collector_paused
from cibext.vqa._messages import some
from cibext.vqa._scoring.accuracy import Scored, accuracy_by, choose_metric, mean_accuracy, remarks, scored
from cibext.vqa._scoring.matching import match
from cibext.vqa._scoring.robustness import originals_of, robustness

Result = dict[str, Any]


def score(
    questions: Sequence[Question],
    predictions: Sequence[Prediction],
    *,
    metric: str | None = None,
    originals: Sequence[Question] = (),
    original_predictions: Sequence[Prediction] = (),
    subsets: Mapping[str, Collection[int | str]] | None = None,
    allow_missing: bool = False,
    allow_unknown: bool = False,
    per_question: bool = False,
) -> dict[str, Any]:
    """Scores predictions against the true answers, as `cibext score` does.

    Args:
        questions: The questions with their true answers, as from `read_questions`.
        predictions: One prediction for each question, in any order. A `<think>` block is dropped from each. If the
            true answer is a multiple-choice letter, only the letter that the prediction begins with is scored.
        metric: `"official"`, `"normalized"`, `"dvqa"`, `"exact"`, `"soft"`, `"yes-no"`, `"anls"`, `"relaxed"` or
            `"set"`. The default is the first of these that fits: `"yes-no"` for POPE, `"normalized"` for TextVQA and
            for `generated` predictions, `"soft"` for LXMERT's files, `"exact"` if each question has one answer or a
            list of alternatives, and `"official"`.
        originals: The unperturbed questions, for a benchmark whose files hold only the perturbed ones.
        original_predictions: The predictions for `originals`.
        subsets: Named collections of question ids, each of which also gets an accuracy of its own.
        allow_missing: Score a question without a prediction as 0, instead of raising an error.
        allow_unknown: Count and ignore predictions that fit no question, instead of raising an error.
        per_question: Also return each question's accuracy, under `per_question`.

    Returns:
        What `cibext score` prints as JSON. It has `accuracy`, from 0 to 100, and every other measure that the
            data allows, such as the consensus of rephrased questions.

    Raises:
        ValueError: If a question has several predictions, or if predictions are missing or unknown and that is not
            allowed, or if the true answers and the predictions were read from one field of one file.

    Example:
        >>> asked = [Question(question_id=1, image_id=7, answers=("cat",) * 2 + ("dog",) * 8)]
        >>> score(asked, [Prediction(question_id=1, answer="A cat.")])["accuracy"]
        60.0
    """
    if not questions:
        raise ValueError("there are no questions to score")
    if bool(originals) != bool(original_predictions):
        raise ValueError("the original questions and their predictions must be given together")
    metric = choose_metric([*questions, *originals], metric, generated=any(p.generated for p in predictions))
    benchmark = questions[0].benchmark
    with collector_paused():
        allowed = {"allow_missing": allow_missing, "allow_unknown": allow_unknown}
        result, rows = accuracy(questions, predictions, metric, per_question=per_question, **allowed)
        bases = [row for row in rows if row.question.perturbation is None]
        if originals:
            answers = match(originals, original_predictions, allow_missing=True, allow_unknown=True).answers
            if not (bases := originals_of(rows, scored(originals, answers, metric))):
                raise ValueError("none of the original questions is the original of a scored question")
            if absent := [row.question.question_id for row in bases if row.answer is None]:
                if not allow_missing:
                    raise ValueError(f"{len(absent):,} original questions have no prediction: {some(absent)}")
                result["missing"] += len(absent)
        elif benchmark == "vqa-p2":  # its combined file holds all of VQA v2's validation set
            bases = originals_of(rows, bases)
        result |= robustness(rows, bases, benchmark)
    if subsets:
        result["subsets"] = _subsets(rows, subsets)
    return result


def accuracy(
    questions: Sequence[Question],
    predictions: Sequence[Prediction],
    metric: str,
    *,
    per_question: bool,
    **allowed: bool,
) -> tuple[Result, list[Scored]]:
    """The part of `score` that links no questions, and each question's own score. `allowed` goes to `match`."""
    matched = match(questions, predictions, **allowed)
    rows = scored(questions, matched.answers, metric)
    result: Result = {
        "accuracy": mean_accuracy(rows),
        "metric": metric,
        "questions": len(rows),
        "missing": matched.answers.count(None),
        "unknown": matched.unknown,
        "per_answer_type": accuracy_by(rows, lambda question: question.answer_type),
        "per_question_type": accuracy_by(rows, type_of),
    }
    result |= {name: count for name in ("reworded", "unchecked") if (count := getattr(matched, name))}
    result |= remarks(rows, matched.answers, metric)
    if per_question:
        result["per_question"] = [
            {"question_id": row.question.question_id, "image_id": row.question.image_id, "accuracy": 100 * row.accuracy}
            for row in rows
        ]
    return result, rows


def _subsets(rows: list[Scored], subsets: Mapping[str, Collection[int | str]]) -> dict[str, float | None]:
    known = {str(row.question.question_id) for row in rows}
    result: dict[str, float | None] = {}
    for name, ids in subsets.items():
        members = set(map(str, ids))
        if absent := sorted(members - known):
            raise ValueError(f"{len(absent):,} ids of the subset {name!r} are not in the annotations: {some(absent)}")
        inside = [row for row in rows if str(row.question.question_id) in members]
        result[name] = mean_accuracy(inside) if inside else None
    return result
