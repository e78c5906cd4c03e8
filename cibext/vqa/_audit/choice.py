"""Which of a sweep's candidates, if any, beats plain training beyond noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cibext.vqa._audit import intervals
from cibext.vqa._audit.measures import Outcome
from cibext.vqa._audit.wording import aligned, signed
from cibext.vqa._messages import SettingError
from cibext.vqa._scoring.report import notes

Scores = Mapping[str, tuple[np.ndarray, np.ndarray]]  # of one run: for each measure, the questions' scores and images
_GOALS = {"shifted": "accuracy under shift", "perturbed": "the mean of the perturbed probes"}


def scores_of(outcome: Outcome, shifted: Outcome | None) -> Scores:
    scores = {name: (outcome.scores(name), outcome.images) for name in outcome.names}
    if shifted is None and not outcome.perturbed:
        raise SettingError("there is no perturbed probe and no shifted part to choose by", "add one to {probes}")
    return scores | ({"shifted": (shifted.scores("clean"), shifted.images)} if shifted else {})


def against_plain(scores: Mapping[str, Sequence[Scores]]) -> dict[str, dict[str, Any]]:
    """For each candidate and measure: `accuracy`, that of the `runs`, and the difference from plain seed by seed."""
    plain = scores["plain"]
    if other := next((name for name, runs in scores.items() if list(runs[0]) != list(plain[0])), None):
        raise ValueError(f"one of {other} and plain reads images and the other features, so their probes differ")

    def figures(runs: Sequence[Scores], measure: str) -> dict[str, Any]:
        own, base = (np.stack([run[measure][0] for run in side]) for side in (runs, plain))
        found = {"accuracy": 100 * float(own.mean()), "runs": (100 * own.mean(1)).tolist()}
        return found | intervals.difference(base, own, plain[0][measure][1], paired=True)

    return {name: {measure: figures(runs, measure) for measure in plain[0]} for name, runs in scores.items()}


def choose(scores: Mapping[str, Sequence[Scores]], max_cost: float) -> dict[str, Any]:
    """The largest gain that survives Holm's correction and costs at most `max_cost` points of clean accuracy."""
    table = against_plain(scores)
    goal = next(name for name in _GOALS if name in table["plain"])
    gains = {name: row[goal] for name, row in table.items() if name not in ("plain", "blind")}
    for name, p_value in intervals.holm({name: gain["p_value"] for name, gain in gains.items()}).items():
        gains[name]["adjusted_p_value"] = p_value
    real = [name for name, g in gains.items() if g["difference"] > 0 and g["adjusted_p_value"] < intervals.ALPHA]
    cheap = [name for name in real if table[name]["clean"]["difference"] >= -max_cost - 1e-9]
    best = max(cheap, key=lambda name: gains[name]["difference"], default="plain")
    return {"goal": goal, "choice": best, "too_costly": [n for n in real if n not in cheap], "validation": table}


def against_guessing(scores: Mapping[str, Sequence[Scores]], guessed: np.ndarray) -> dict[str, Any]:
    """The clean accuracy of always giving the commonest answer, and the candidates that clearly beat it."""
    clean = {name: np.stack([run["clean"][0] for run in runs]) for name, runs in scores.items() if name != "blind"}
    leads = {name: intervals.difference(guessed, own, scores[name][0]["clean"][1]) for name, own in clean.items()}
    return {"accuracy": 100 * float(guessed.mean()), "beaten_by": [n for n in leads if leads[n]["interval"][0] > 0]}


def text(result: Mapping[str, Any]) -> str:
    best, goal, table = result["choice"], result["goal"], result["validation"]
    if best != "plain":
        lines = [
            f"Use {best}. On validation it gains {signed(table[best][goal])} points on {_GOALS[goal]}, "
            f"and clean accuracy moves by {signed(table[best]['clean'])}."
        ]
    else:
        cheaply = " at the allowed cost" * bool(result["too_costly"])
        lines = [f"Use plain. Nothing beats it beyond noise on {_GOALS[goal]}{cheaply}."]
    if (guess := result.get("commonest_answer")) and best not in guess["beaten_by"]:
        who = f"{best} does not clearly beat" if guess["beaten_by"] else "no model clearly beats"
        scores = f"{best} scores {table[best]['clean']['accuracy']:.1f}% against {guess['accuracy']:.1f}%"
        lines.append(f"But {who} always giving the question type's commonest answer: {scores}.")
    if result["too_costly"]:
        lines.append(f"These gain too, but cost too much clean accuracy: {', '.join(result['too_costly'])}.")
    if best != "plain" and "test" in result:
        gain = result["test"][best][goal]
        verdict = "confirms" if gain["interval"][0] > 0 else "does not confirm"
        lines.append(f"The test {verdict} the gain: {signed(gain)}, and clean {signed(result['test'][best]['clean'])}.")
    if table["blind"]["clean"]["interval"][1] >= 0:
        lines.append("A blind model is not clearly worse than plain: these questions may not need their images.")
    if len(result["seeds"]) == 1:
        lines.append("With one seed, the intervals leave out how much runs differ.")
    lines += [f"{run}: {note}." for run, found in result.get("remarks", {}).items() for note in notes(found)]
    for title in (title for title in ("validation", "test") if title in result):
        measures = [name for name in ("clean", "perturbed", "shifted") if name in table["plain"]]
        rows = [[title, *(cell for name in measures for cell in (name, "against plain"))]]
        for name, row in result[title].items():
            cells = ((f"{row[m]['accuracy']:.1f}", signed(row[m]) * (name != "plain")) for m in measures)
            rows.append([name, *(cell for pair in cells for cell in pair)])
        lines += ["", *aligned(rows)]
    return "\n".join(lines)
