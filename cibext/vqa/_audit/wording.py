"""An audit in plain words, and as a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cibext.vqa._audit.probes import NAMES, PERTURBED
from cibext.vqa._messages import printable

Result = Mapping[str, Any]
_NOTABLE, _LARGE = 3, 10  # points
_ROWS = (*NAMES, "perturbed", "own_groups", "common_answers", "rare_answers")
LEGEND = (
    "Accuracy in percent, with a 95% interval over images. Flips are answers that differ from the clean one; for "
    "common and rare answers, under the perturbed probes. CS(k) is how often k wordings are all answered right."
)


def signed(found: Result) -> str:
    low, high = found["interval"]
    return f"{found['difference']:+.1f} [{low:+.1f}, {high:+.1f}]"


def findings(result: Result) -> list[str]:
    return [*_of_image(result["probes"]), _of_guessing(result), *_of_changes(result["probes"]), *_of_rarity(result)]


def _of_image(probes: Result) -> Iterator[str]:
    words = {"no_image": "a blank one", "wrong_image": "the wrong one"}
    if not (asked := [name for name in words if name in probes]):
        return
    scores = " and ".join(f"{probes[name]['accuracy']:.1f}% with {words[name]}" for name in asked)
    scores = f"it scores {probes['clean']['accuracy']:.1f}% with the right one, {scores}."
    change = max((probes[name]["change"] for name in asked), key=lambda found: found["difference"])
    if change["difference"] > -_NOTABLE and change["interval"][0] > -_LARGE:
        yield f"This model barely uses the image: {scores}"
    elif change["difference"] <= -_NOTABLE and change["interval"][1] < 0:
        yield f"This model uses the image: {scores}"
    else:
        yield f"There are too few images to tell whether this model uses them: {scores}"


def _of_guessing(result: Result) -> str:
    own, guess = result["probes"]["clean"]["accuracy"], result["commonest_answer"]
    low, high = guess["lead"]["interval"]
    verb = "beats" if low > 0 else "is worse than" if high < 0 else "is not clearly better than"
    return f"It {verb} always giving the question type's commonest answer: {own:.1f}% against {guess['accuracy']:.1f}%."


def _of_changes(probes: Result) -> Iterator[str]:
    changes = {name: probes[name]["change"] for name in PERTURBED if name in probes}
    costs = {name: -found["difference"] for name, found in changes.items() if found["interval"][1] < 0}
    if worst := sorted((name for name in costs if costs[name] >= _NOTABLE), key=lambda name: -costs[name]):
        listed = ", ".join(f"{name.replace('_', ' ')} ({costs[name]:.1f})" for name in worst[:3])
        yield f"It loses most points on: {listed}."
    elif changes:
        yield f"No perturbation is shown to cost it {_NOTABLE} points."


def _of_rarity(result: Result) -> Iterator[str]:
    common, rare = (result["probes"].get(f"{kind}_answers") for kind in ("common", "rare"))
    if common and rare and common["accuracy"] - rare["accuracy"] >= _LARGE and rare["interval"][1] < common["accuracy"]:
        scores = f"{common['accuracy']:.1f}% where the right one is common, {rare['accuracy']:.1f}% where it is rare"
        yield f"It leans on common answers: {scores}."


def comparisons(results: Mapping[str, Result]) -> list[str]:
    first = next(iter(results))
    lines = [
        f"{name} against {first}: " + ", ".join(f"{key} {signed(found)}" for key, found in against.items()) + "."
        for name, result in results.items()
        if (against := result.get("against_first"))
    ]
    return [*lines, "That is one run each: another seed may differ as much."] if lines else []


def heading(result: Result) -> str:
    return f"{result['questions']:,} questions about {result['images']:,} images, metric {result['metric']}"


def rows(results: Mapping[str, Result]) -> Iterator[tuple[str, list[Result | None], float | None]]:
    """A name, each model's figures, and the commonest answer's score."""
    guess = next(iter(results.values()))["commonest_answer"]
    for name in _ROWS:
        found = [result["probes"].get(name) or result.get(name) for result in results.values()]
        if any(found):
            score = guess.get(name, None if name == "own_groups" else guess["accuracy"])
            yield "mean of perturbed" if name == "perturbed" else name, found, score
            for k in list(next(filter(None, found)).get("consensus", ()))[1:]:
                yield f"  CS({k})", [each and {"accuracy": each["consensus"][k]} for each in found], None


def guessing_note(result: Result) -> str:
    if result["commonest_answer"]["from"] == "training":
        return "Commonest: the score of each question type's commonest training answer."
    return "Commonest: the score of each type's commonest answer among these very questions, which flatters it."


def text(results: Mapping[str, Result]) -> str:
    first, lines = next(iter(results.values())), []
    for name, result in results.items():
        lines += [f"{name}: " * (len(results) > 1) + sentence for sentence in result["findings"]]
    table = [["", *(cell for name in results for cell in (name, "", "")), ""]] * (len(results) > 1)
    table.append(["probe", *["accuracy", "95% interval", "flips"] * len(results), "commonest"])
    for name, found, guess in rows(results):
        table.append([name, *(cell for each in found for cell in cells(each)), "" if guess is None else f"{guess:.1f}"])
    lines += [*comparisons(results), "", heading(first), *aligned(table), "", LEGEND, guessing_note(first)]
    return "\n".join(map(printable, lines))


def cells(found: Result | None) -> list[str]:
    if found is None:
        return ["-", "", ""]
    if "interval" not in found:
        return [f"{found['accuracy']:.1f}", "", ""]
    return [f"{found['accuracy']:.1f}", "{:.1f} to {:.1f}".format(*found["interval"]), f"{found['flips']:.1f}"]


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
