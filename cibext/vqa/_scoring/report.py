"""The result of `score` as a table, and the notes on any scored predictions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cibext.vqa._messages import printable, with_names

# What is said when a result has such a key.
_NOTES = {
    "normalized_accuracy": "spelling (case, punctuation, articles) costs points: {metric} normalized gives {:.2f}",
    "unfinished": "{:,} replies end inside their thinking, and count as wrong",
    "no_letter": "{:,} answers to multiple-choice questions begin with no option's letter, and count as wrong",
    "missing": "{:,} questions have no prediction and count as wrong",
    "unknown": "{:,} predictions are for other questions and were ignored",
    "reworded": "{:,} predictions quote other words than the question with their id; are they for this file?",
    "unchecked": "{:,} predictions are matched by row number alone, so a reordered table would go unnoticed",
    "unpaired": "{:,} perturbed questions have no original among the annotations to be paired with",
}


def notes(result: Mapping[str, Any], name_of: Callable[[str], str] = str) -> list[str]:
    """`name_of` spells a setting's name."""
    return [with_names(_NOTES[key], name_of).format(result[key]) for key in filter(result.get, _NOTES)]


def score_table(result: Mapping[str, Any], *, question_types: bool = False) -> str:
    rows = [(printable(name), value) for name, value in _rows(result, question_types)]
    width = min(60, max(len(name) for name, _ in rows))
    split = f" of split {printable(result['split'])}" if "split" in result else ""
    lines = [f"{result['questions']:,} questions{split}, metric {result['metric']}"]
    lines += [f"{name:<{width}}  {'none' if value is None else format(value, '.2f'):>6}" for name, value in rows]
    return "\n".join(lines)


def _rows(result: Mapping[str, Any], question_types: bool) -> Iterator[tuple[str, float | None]]:
    def indented(key: str) -> list[tuple[str, float]]:
        return [(f"  {name}", value) for name, value in result.get(key, {}).items()]

    yield "accuracy", result["accuracy"]
    yield from indented("per_answer_type")
    yield from result.get("subsets", {}).items()
    for side in "original", "perturbed":
        if f"{side}_accuracy" in result:
            yield f"{side} questions", result[f"{side}_accuracy"]
    if len(result.get("per_perturbation", ())) > 1:
        yield from indented("per_perturbation")
    for k, value in result.get("consensus", {}).items():
        yield f"CS({k}), {result['consensus_groups'][k]:,} groups", value
        for kind, values in result.get("consensus_per_perturbation", {}).items():
            yield f"  {kind}", values[k]
    for k, value in result.get("consensus_merged", {}).items():
        yield f"CS({k}), merged by original", value
    if "answer_flips" in result:
        yield "answer flips", result["answer_flips"]
        yield from ((name.replace("_", " "), value) for name, value in indented("answer_flips_by_kind"))
        yield "not both correct", result["not_both_correct"]
    if question_types:
        yield from ((f"type: {name}", value) for name, value in result["per_question_type"].items())
