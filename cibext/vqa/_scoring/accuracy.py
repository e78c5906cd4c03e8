"""Each question's accuracy, and its means."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cibext.vqa._data.records import Question, check_answered, fold, grouped
from cibext.vqa._scoring.answers import METRICS
from cibext.vqa._scoring.replies import chosen_option, final_answer, is_choice

_READ_LETTERS = ("exact", "normalized", "official")  # the others are for benchmarks that have no options


class Scored(NamedTuple):
    question: Question
    answer: str | None  # as it was read from the reply; None where a missing prediction was allowed
    accuracy: float  # 0 to 1


def scored(questions: Sequence[Question], replies: Sequence[str | None], metric: str) -> list[Scored]:
    return [_scored(question, reply, metric) for question, reply in zip(questions, replies, strict=True)]


def _scored(question: Question, reply: str | None, metric: str) -> Scored:
    if reply is None or (answer := final_answer(reply)) is None:
        return Scored(question, reply and "", 0.0)
    if metric in _READ_LETTERS and is_choice(question):
        answer = chosen_option(answer, question) or answer
    return Scored(question, answer, METRICS[metric](answer, question))


def remarks(rows: Sequence[Scored], replies: Sequence[str | None], metric: str) -> dict[str, float]:
    """What costs these replies points, other than being wrong. Every command that scores reports it."""
    wrong = [(row, reply) for row, reply in zip(rows, replies, strict=True) if reply is not None and not row.accuracy]
    finished = [row for row, reply in wrong if final_answer(reply) is not None]
    choices = [
        (row.answer or "", row.question) for row in finished if metric in _READ_LETTERS and is_choice(row.question)
    ]
    found: dict[str, float] = {
        "unfinished": len(wrong) - len(finished),
        "no_letter": sum(chosen_option(answer.upper(), question) is None for answer, question in choices),
    }
    if metric != "normalized":
        normalized = mean_accuracy(scored([row.question for row in rows], replies, "normalized"))
        found["normalized_accuracy"] = normalized if normalized > mean_accuracy(rows) else 0
    return {name: value for name, value in found.items() if value}


def choose_metric(questions: Sequence[Question], metric: str | None, *, generated: bool = False) -> str:
    """`generated` text has capitals and full stops of its own, which should cost nothing."""
    if metric is not None and metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
    check_answered(questions, "to score against")
    soft = {q.soft_scores is not None for q in questions}
    if len(soft) > 1:
        raise ValueError("some questions have human answers and others LXMERT-style targets: score them apart")
    if soft == {True}:
        if metric not in (None, "soft", "normalized"):
            raise ValueError(f"LXMERT-style targets hold no human answers, which metric {metric!r} needs")
        return metric or ("normalized" if generated else "soft")
    if metric == "soft":
        raise ValueError("metric 'soft' needs LXMERT-style targets")
    if questions[0].benchmark == "pope" and all(set(map(fold, q.answers)) <= {"yes", "no"} for q in questions):
        return metric or "yes-no"
    if generated or questions[0].benchmark == "textvqa":  # whose own evaluator always normalises
        return metric or "normalized"
    return metric or ("exact" if all(len(q.answers) == 1 or q.any_answer for q in questions) else "official")


def percent(values: Iterable[float]) -> float:
    values = list(values)
    return 100 * math.fsum(values) / len(values)


def mean_accuracy(rows: Iterable[Scored]) -> float:
    return percent(row.accuracy for row in rows)


def accuracy_by(rows: Iterable[Scored], name_of: Callable[[Question], str | None]) -> dict[str, float]:
    """Names that differ in letter case or spacing are one, spelled as it first occurs."""
    spellings: dict[str, str] = {}
    named = ((name, row) for row in rows if (name := name_of(row.question)) is not None)
    parts = grouped((spellings.setdefault(fold(name), name), row) for name, row in named)
    return {name: mean_accuracy(parts[name]) for name in sorted(parts)}
