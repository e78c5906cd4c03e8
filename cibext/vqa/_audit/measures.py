"""From a model's answers to the probes, to an audit's figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cibext.vqa._audit import intervals, wording
from cibext.vqa._audit.probes import PERTURBED, Probes, is_changed
from cibext.vqa._data.records import Question, type_key
from cibext.vqa._scoring.accuracy import Scored, remarks, scored
from cibext.vqa._scoring.answers import lenient_form
from cibext.vqa._scoring.robustness import consensus, rephrasing_groups
from cibext.vqa._training.targets import best_answer


def flatten(probes: Probes) -> list[Question]:
    return [question for probe in probes.values() for question in probe]


class Outcome:
    """`answers` are for `flatten(probes)`. Each of `rows` is [variants][questions]."""

    def __init__(self, probes: Probes, answers: Sequence[str], metric: str) -> None:
        self.questions, self.metric = probes["clean"], metric
        self.images, count = intervals.images_of(self.questions), len(self.questions)
        rows = scored(flatten(probes), answers, metric)
        variants = (rows[start : start + count] for start in range(0, len(rows), count))
        self.rows = {name: [next(variants) for _ in range(len(probe) // count)] for name, probe in probes.items()}
        self.remarks = remarks(rows[:count], answers[:count], metric)  # on the clean answers, which come first
        self.perturbed = [name for name in probes if name in PERTURBED]
        self.names = [*probes, *["perturbed"] * bool(self.perturbed)]  # what `scores` and `flips` take

    def scores(self, name: str) -> np.ndarray:
        """Each question's accuracy in one probe, or its mean over the "perturbed" ones."""
        if name == "perturbed":
            return np.mean([self.scores(each) for each in self.perturbed], 0)
        return np.mean([[row.accuracy for row in variant] for variant in self.rows[name]], 0)

    def flips(self, name: str) -> np.ndarray:
        """For each question, the share of its answers that are not its clean one."""
        if name == "perturbed":
            return np.mean([self.flips(each) for each in self.perturbed], 0)
        return np.mean([list(map(_differ, self.rows["clean"][0], variant)) for variant in self.rows[name]], 0)

    def samples(self) -> Iterator[dict[str, Any]]:
        """Every answer, with the question and the image as the model got them."""
        for name, variants in self.rows.items():
            for question, answer, accuracy in (row for variant in variants for row in variant):
                asked = {"question_id": question.question_id, "image_id": question.image_id, "question": question.text}
                found = {"answer": answer, "true_answer": best_answer(question), "accuracy": 100 * accuracy}
                yield {"probe": name, **asked, **found}


def _differ(first: Scored, second: Scored) -> bool:
    return lenient_form(first.answer or "") != lenient_form(second.answer or "")


def measure(outcome: Outcome, training: Sequence[Question]) -> dict[str, Any]:
    """Answers' frequencies are those of `training`, or else of the audited questions."""
    images, clean = outcome.images, outcome.scores("clean")

    def figures(name: str) -> dict[str, Any]:
        scores, flips = outcome.scores(name), intervals.accuracy(outcome.flips(name), images)
        found = intervals.accuracy(scores, images) | {"flips": flips["accuracy"], "flips_interval": flips["interval"]}
        return found | {"questions": len(scores), "change": intervals.difference(clean, scores, images)}

    probes = {name: figures(name) for name in outcome.rows}
    if "rephrased" in probes:
        groups = zip(*outcome.rows["clean"], *outcome.rows["rephrased"], strict=True)
        probes["rephrased"] |= consensus([rows for rows in groups if is_changed(rows[1].question, rows[0].question)], 4)
    if own := rephrasing_groups(outcome.rows["clean"][0]):
        members = [row for group in own for row in group]
        scores, questions = np.array([row.accuracy for row in members]), [row.question for row in members]
        flips = 100 * float(np.mean([_differ(group[0], row) for group in own for row in group[1:]]))
        probes["own_groups"] = intervals.accuracy(scores, intervals.images_of(questions))
        probes["own_groups"] |= {"flips": flips, "questions": len(members)} | consensus(own, 4)

    guessed, common = guessing(outcome.questions, training, outcome.metric)
    baseline = intervals.accuracy(guessed, images) | {"from": "training" if _answered(training) else "audited"}
    baseline["lead"] = intervals.difference(guessed, clean, images)
    for name, chosen in ("common_answers", common), ("rare_answers", ~common):
        if chosen.any():
            flipped = 100 * float(outcome.flips("perturbed")[chosen].mean()) if outcome.perturbed else None
            probes[name] = intervals.accuracy(clean[chosen], images[chosen])
            probes[name] |= {"flips": flipped, "questions": int(chosen.sum())}
            baseline[name] = 100 * float(guessed[chosen].mean())
    result = {"questions": len(clean), "images": int(images.max()) + 1, "metric": outcome.metric, "probes": probes}
    result |= outcome.remarks
    result |= {"perturbed": figures("perturbed")} if outcome.perturbed else {}
    result |= {"commonest_answer": baseline, "question_types": _by_type(outcome, guessed)}
    return result | {"findings": wording.findings(result)}


def _by_type(outcome: Outcome, guessed: np.ndarray) -> dict[str, dict[str, float]]:
    """Each question type's mean accuracy in every probe, the largest type first."""
    names, types = np.unique(list(map(type_key, outcome.questions)), return_inverse=True)
    scores = {name: outcome.scores(name) for name in outcome.names}
    sizes = np.bincount(types)
    means = {name: 100 * np.bincount(types, own) / sizes for name, own in (scores | {"guessing": guessed}).items()}
    return {
        str(names[i]): {"questions": int(sizes[i])} | {name: float(own[i]) for name, own in means.items()}
        for i in np.argsort(-sizes, kind="stable")
    }


def _answered(questions: Sequence[Question]) -> list[Question]:
    return [question for question in questions if best_answer(question) is not None]


def guessing(questions: Sequence[Question], training: Sequence[Question], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """For each question, the score of its type's commonest answer, and whether its own answer is common.

    Common answers are the fewest that cover half of a type's questions. An unknown type counts as all types together.
    """
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    for question in _answered(training) or questions:
        for kind in type_key(question), None:
            counts[kind][best_answer(question) or ""] += 1
    common: dict[str | None, dict[str, None]] = {}
    for kind, count in counts.items():
        ranked = sorted(count, key=lambda answer: (-count[answer], answer))
        covered = np.cumsum([count[answer] for answer in ranked])
        common[kind] = dict.fromkeys(ranked[: np.searchsorted(covered, covered[-1] / 2) + 1])
    lists = [common.get(type_key(question), common[None]) for question in questions]
    guessed = [row.accuracy for row in scored(questions, [next(iter(own)) for own in lists], metric)]
    return np.array(guessed), np.array([best_answer(q) in own for q, own in zip(questions, lists, strict=True)])
