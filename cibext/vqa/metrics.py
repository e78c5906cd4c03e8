"""Accuracy, consensus scores and flips of a set of predictions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cibext.vqa.answers import METRICS, fold, normalize_answer
from cibext.vqa.records import Prediction, Question, image_key, key_of, some
from cibext.vqa.rows import collector_paused


class Scored(NamedTuple):
    question: Question
    answer: str | None  # None where a missing prediction was allowed
    accuracy: float  # 0 to 1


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
    """Everything that `cibext score --json` prints: `accuracy`, from 0 to 100, and each measure the data allows.

    `metric` is "official", "normalized", "dvqa", "exact" or "soft"; by default "official", or "exact" where every
    question has one answer, or "soft" for LXMERT-style targets. `originals` and their predictions serve benchmarks
    whose files hold only the perturbed questions. `subsets` maps names to question ids. Repeated ids raise
    ValueError; so do missing ones (unless allowed: they score 0) and unknown ones (unless allowed: they are counted).

    Example:
        >>> asked = [Question(question_id=1, image_id=7, answers=("cat",) * 2 + ("dog",) * 8)]
        >>> score(asked, [Prediction(question_id=1, answer="A cat.")])["accuracy"]
        60.0
    """
    if not questions:
        raise ValueError("there are no questions to score")
    if bool(originals) != bool(original_predictions):
        raise ValueError("the original questions and their predictions must be given together")
    metric = _choose_metric([*questions, *originals], metric)
    benchmark = questions[0].benchmark
    with collector_paused():
        rows, unknown = match(questions, predictions, metric, allow_missing=allow_missing, allow_unknown=allow_unknown)
        result: dict[str, Any] = {
            "accuracy": _accuracy(rows),
            "metric": metric,
            "questions": len(rows),
            "missing": sum(row.answer is None for row in rows),
            "unknown": unknown,
            "per_answer_type": _accuracy_by(rows, lambda question: question.answer_type),
            "per_question_type": _accuracy_by(rows, lambda question: question.question_type),
        }
        bases = [row for row in rows if row.question.perturbation is None]
        if originals:
            wanted = {_original_key(row.question) for row in rows if row.question.original_id is not None}
            bases = match(originals, original_predictions, metric, allow_missing=True, allow_unknown=True)[0]
            bases = [row for row in bases if key_of(row.question) in wanted]
            if not bases:
                raise ValueError("none of the original questions is the original of a scored question")
            if absent := [row.question.question_id for row in bases if row.answer is None]:
                if not allow_missing:
                    raise ValueError(f"{len(absent):,} original questions have no prediction: {some(absent)}")
                result["missing"] += len(absent)
        result |= _robustness(rows, bases, benchmark)
    if subsets:
        result["subsets"] = _subsets(rows, subsets)
    if per_question:
        result["per_question"] = [
            {"question_id": row.question.question_id, "image_id": row.question.image_id, "accuracy": 100 * row.accuracy}
            for row in rows
        ]
    return result


def match(
    questions: Sequence[Question],
    predictions: Sequence[Prediction],
    metric: str | None = None,
    *,
    allow_missing: bool = False,
    allow_unknown: bool = False,
) -> tuple[list[Scored], int]:
    """Each question with its predicted answer and accuracy, and the number of predictions for no question."""
    accuracy = METRICS[metric or _choose_metric(questions, None)]
    positions: dict[str, list[int]] = defaultdict(list)
    for position, question in enumerate(questions):
        positions[str(question.question_id)].append(position)
    answers: dict[int, str] = {}
    unknown, repeated = [], []
    for prediction in predictions:
        id_, image = str(prediction.question_id), prediction.image_id
        if id_ not in positions and "-" in id_:
            id_, _, image = id_.partition("-")  # the CIB authors' "<question>-<image>"
        found = positions.get(id_, [])
        if image is not None:
            found = [position for position in found if image_key(questions[position].image_id) == image_key(image)]
        if len(found) > 1:
            raise ValueError(f"question id {id_} belongs to {len(found)} images, so its predictions need an image_id")
        if not found:
            unknown.append(prediction.question_id)
        elif found[0] in answers:
            repeated.append(prediction.question_id)
        else:
            answers[found[0]] = prediction.answer
    missing = [question.question_id for position, question in enumerate(questions) if position not in answers]
    faults = [
        f"{len(ids):,} {what} ({some(ids)}){advice}"
        for ids, allowed, what, advice in (
            (missing, allow_missing, "missing", "; --allow-missing scores them as wrong"),
            (repeated, False, "repeated", ""),
            (unknown, allow_unknown, "unknown", "; --allow-unknown ignores them"),
        )
        if ids and not allowed
    ]
    if faults:
        raise ValueError("the predictions' ids do not match the questions': " + ". ".join(faults))
    rows = [
        Scored(question, answers[i], accuracy(answers[i], question)) if i in answers else Scored(question, None, 0.0)
        for i, question in enumerate(questions)
    ]
    return rows, len(unknown)


def _choose_metric(questions: Sequence[Question], metric: str | None) -> str:
    if metric is not None and metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
    if bare := [q.question_id for q in questions if not q.answers and q.soft_scores is None]:
        raise ValueError(
            f"{len(bare):,} questions have no answer to score against ({some(bare)}); are these annotations?"
        )
    soft = {q.soft_scores is not None for q in questions}
    if len(soft) > 1:
        raise ValueError("some questions have human answers and others LXMERT-style targets: score them apart")
    if soft == {True}:
        if metric not in (None, "soft"):
            raise ValueError(
                f"LXMERT-style targets hold no human answers, so only metric 'soft' applies, not {metric!r}"
            )
        return "soft"
    if metric == "soft":
        raise ValueError("metric 'soft' needs LXMERT-style targets")
    single = [q.question_id for q in questions if len(q.answers) == 1]
    if metric is None and 0 < len(single) < len(questions):
        raise ValueError(
            f"{len(single):,} questions have one answer ({some(single)}), on which the official accuracy is always 0, "
            "and the rest have several: choose --metric exact or --metric official"
        )
    return metric or ("exact" if single else "official")


def _percent(values: Iterable[float]) -> float:
    values = list(values)
    return 100 * math.fsum(values) / len(values)


def _accuracy(rows: Iterable[Scored]) -> float:
    return _percent(row.accuracy for row in rows)


def _accuracy_by(rows: Iterable[Scored], name_of: Callable[[Question], str | None]) -> dict[str, float]:
    parts = defaultdict(list)
    for row in rows:
        if (name := name_of(row.question)) is not None:
            parts[name].append(row)
    return {name: _accuracy(parts[name]) for name in sorted(parts)}


def _subsets(rows: list[Scored], subsets: Mapping[str, Collection[int | str]]) -> dict[str, float | None]:
    known = {str(row.question.question_id) for row in rows}
    result: dict[str, float | None] = {}
    for name, ids in subsets.items():
        members = set(map(str, ids))
        if absent := sorted(members - known):
            raise ValueError(f"{len(absent):,} ids of the subset {name!r} are not in the annotations: {some(absent)}")
        result[name] = _accuracy(row for row in rows if str(row.question.question_id) in members) if members else None
    return result


def _original_key(question: Question) -> tuple[str, str]:
    image = image_key(question.image_id)
    return str(question.original_id), image_key(image.partition("_")[0]) if question.perturbation == "edit" else image


def _robustness(rows: list[Scored], bases: list[Scored], benchmark: str) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if perturbed := [row for row in rows if row.question.perturbation is not None]:
        if bases:
            result["original_accuracy"] = _accuracy(bases)
        result["perturbed_accuracy"] = _accuracy(perturbed)
        result["per_perturbation"] = _accuracy_by(perturbed, lambda question: question.perturbation)

    groups: dict[object, list[Scored]] = defaultdict(list)
    for row in rows:
        if row.question.group is not None:
            groups[row.question.group].append(row)
    pairs = []
    if linked := [row for row in perturbed if row.question.original_id is not None]:
        by_key = {key_of(row.question): row for row in bases}
        pairs = [(by_key[key], row) for row in linked if (key := _original_key(row.question)) in by_key]
        result["unpaired"] = len(linked) - len(pairs)
    if edits := [pair for pair in pairs if pair[1].question.perturbation == "edit"]:
        if benchmark not in ("iv-vqa", "cv-vqa"):
            raise ValueError("flips differ between the two sets of edited images: give --benchmark iv-vqa or cv-vqa")
        return result | _flips(edits, counting=benchmark == "cv-vqa")
    for original, row in pairs:
        groups.setdefault(key_of(original.question), [original]).append(row)

    merged = [group for group in groups.values() if len(group) > 1]
    if benchmark == "vqa-p2" and pairs:
        kinds = result["per_perturbation"]
        by_kind = {kind: [pair for pair in pairs if pair[1].question.perturbation == kind] for kind in kinds}
        result |= _consensus(pairs, 2)
        result["consensus_per_perturbation"] = {k: _consensus(v, 2)["consensus"] for k, v in by_kind.items() if v}
        result["consensus_merged"] = _consensus(merged, 2)["consensus"]
    elif merged:
        result |= _consensus(merged, 2 if benchmark == "vqa-rad" else 4)
    return result


def _consensus(groups: Sequence[Sequence[Scored]], largest_k: int) -> dict[str, dict[str, float]]:
    """CS(k), the mean of C(correct, k) / C(size, k) over the groups of at least k questions."""
    counts = [(sum(row.accuracy > 0 for row in group), len(group)) for group in groups]
    shares = {
        str(k): [math.comb(correct, k) / math.comb(size, k) for correct, size in counts if size >= k]
        for k in range(1, largest_k + 1)
    }
    return {
        "consensus": {k: _percent(values) for k, values in shares.items() if values},
        "consensus_groups": {k: len(values) for k, values in shares.items() if values},
    }


def _flips(pairs: Sequence[tuple[Scored, Scored]], *, counting: bool) -> dict[str, Any]:
    kinds: Counter[str] = Counter()
    for original, edited in pairs:
        if not _consistent(original.answer, edited.answer, counting):
            kinds["_to_".join("right" if row.accuracy > 0 else "wrong" for row in (original, edited))] += 1
    names = ("right_to_wrong", "wrong_to_right", "wrong_to_wrong", "right_to_right")
    return {
        "answer_flips": 100 * kinds.total() / len(pairs),
        "answer_flips_by_kind": {name: 100 * kinds[name] / len(pairs) for name in names},
        "not_both_correct": _percent(not (a.accuracy > 0 and b.accuracy > 0) for a, b in pairs),
    }


def _consistent(before: str | None, after: str | None, counting: bool) -> bool:
    if before is None or after is None:
        return False
    if not counting:
        return fold(before) == fold(after)
    if fold(after) in ("many", "black"):  # the publisher's script leaves these two out of its counts
        return True
    before, after = normalize_answer(before), normalize_answer(after)
    return before.isdecimal() and after.isdecimal() and int(before) == int(after) + 1
