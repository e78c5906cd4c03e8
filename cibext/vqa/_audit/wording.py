"""An audit in plain words, and as tables. A sentence claims only what holds across its intervals."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cibext.vqa._audit.probes import NAMES, PERTURBED
from cibext.vqa._messages import printable
from cibext.vqa._scoring.report import notes

Result = Mapping[str, Any]
_NOTABLE, _LARGE = 3, 10  # points
_TYPES_SHOWN = 15
_ROWS = (*NAMES, "perturbed", "own_groups", "common_answers", "rare_answers")
_LABELS = {"clean": "unchanged", "perturbed": "mean of the perturbations", "own_groups": "the data's own rephrasings"}
COLUMNS = ("accuracy", "95% interval", "answers changed")


def label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def signed(found: Result) -> str:
    low, high = found["interval"]
    return f"{found['difference']:+.1f} [{low:+.1f}, {high:+.1f}]"


def findings(result: Result) -> list[str]:
    doubts = [f"Note: {note}." for note in notes(result)]
    return [*_of_image(result), _of_guessing(result), *_of_changes(result), *_of_rarity(result), *doubts]


def _of_image(result: Result) -> Iterator[str]:
    words, probes = {"no_image": "a blank one", "wrong_image": "the wrong one"}, result["probes"]
    if not (asked := {name: probes[name] for name in words if name in probes}):
        return
    scores = " and ".join(f"{found['accuracy']:.1f}% with {words[name]}" for name, found in asked.items())
    scores = f"it scores {probes['clean']['accuracy']:.1f}% with the right image, {scores}."
    mildest = max(asked, key=lambda name: asked[name]["change"]["difference"])
    change, flips = asked[mildest]["change"], max(asked.values(), key=lambda found: found["flips"])
    most = -change["interval"][0]
    if change["difference"] <= -_NOTABLE and change["interval"][1] < 0:
        yield f"This model uses the image: {scores}"
    elif most >= _LARGE:
        yield f"There are too few images to tell how much this model gains from them: {scores}"
    elif flips["flips_interval"][1] < _LARGE:
        yield f"This model barely uses the image, as {flips['flips']:.1f}% of its answers change without it: {scores}"
    else:
        gain = f"the right image gains this model at most {most:.1f} points over {words[mildest]}"
        yield f"Up to {flips['flips']:.1f}% of its answers change with the image, but {gain}: {scores}"


def _of_guessing(result: Result) -> str:
    own, guess = result["probes"]["clean"]["accuracy"], result["commonest_answer"]
    low, high = guess["lead"]["interval"]
    verb = "beats" if low > 0 else "is worse than" if high < 0 else "is not clearly better than"
    return f"It {verb} always giving the question type's commonest answer: {own:.1f}% against {guess['accuracy']:.1f}%."


def _of_changes(result: Result) -> Iterator[str]:
    changes = {name: result["probes"][name]["change"] for name in PERTURBED if name in result["probes"]}
    costs = {name: -found["difference"] for name, found in changes.items() if found["interval"][1] < 0}
    if worst := sorted(costs, key=lambda name: -costs[name])[:3]:
        yield f"It loses most points on: {', '.join(f'{label(name)} ({costs[name]:.1f})' for name in worst)}."
    elif changes:
        most = max(0, *(-found["interval"][0] for found in changes.values()))
        yield f"No perturbation is shown to cost it accuracy. These images leave room for a loss of {most:.1f} points."


def _of_rarity(result: Result) -> Iterator[str]:
    common, rare = (result["probes"].get(f"{kind}_answers") for kind in ("common", "rare"))
    if common and rare and common["interval"][0] > rare["interval"][1]:
        scores = f"{common['accuracy']:.1f}% where the true answer is common, {rare['accuracy']:.1f}% where it is rare"
        yield f"It does worse on rare answers: {scores}."


def comparisons(results: Mapping[str, Result]) -> list[str]:
    first = next(iter(results))
    lines = [
        f"{name} against {first}: " + ", ".join(f"{label(key)} {signed(found)}" for key, found in against.items()) + "."
        for name, result in results.items()
        if (against := result.get("against_first"))
    ]
    caution = "These are points, with 95% intervals, for one run each. Another seed may differ as much."
    return [*lines, caution] if lines else []


def heading(result: Result) -> str:
    return f"{result['questions']:,} questions about {result['images']:,} images, metric {result['metric']}"


def rows(results: Mapping[str, Result]) -> Iterator[tuple[str, list[Result | None], float | None]]:
    """A label, each model's figures, and the score of guessing where it was measured."""
    guess = next(iter(results.values()))["commonest_answer"]
    for name in _ROWS:
        found = [result["probes"].get(name) or result.get(name) for result in results.values()]
        if any(found):
            found = [each and dict(each, flips=None) for each in found] if name == "clean" else found
            yield label(name), found, guess.get("accuracy" if name == "clean" else name)
            for k in list(next(filter(None, found)).get("consensus", ()))[1:]:
                yield f"  right in {k} wordings", [each and {"accuracy": each["consensus"][k]} for each in found], None


def cells(found: Result | None) -> list[str]:
    if found is None:
        return ["-", "", ""]
    interval = "{:.1f} to {:.1f}".format(*found["interval"]) if "interval" in found else ""
    return [number(found["accuracy"]), interval, number(found.get("flips"))]


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def by_type(result: Result) -> list[list[str]]:
    """A table of the largest question types."""
    types = list(result["question_types"].items())[:_TYPES_SHOWN]
    names = [name for name in ("clean", "no_image", "wrong_image", "perturbed", "guessing") if name in types[0][1]]
    body = ([printable(kind[:40]), f"{own['questions']:,}", *(number(own[n]) for n in names)] for kind, own in types)
    return [["question type", "questions", *map(label, names)], *body]


def legend(result: Result) -> list[str]:
    source = "in training" if result["commonest_answer"]["from"] == "training" else "among these, which flatters it"
    return [
        "Figures are percentages. Intervals allow for the questions about one image being alike.",
        "Answers changed: those that differ from the unchanged question's; for common and rare answers, if perturbed.",
        f"Guessing: always giving the question type's commonest answer {source}.",
    ]


def text(results: Mapping[str, Result]) -> str:
    first, several, lines = next(iter(results.values())), len(results) > 1, []
    for name, result in results.items():
        lines += [f"{name}: " * several + sentence for sentence in result["findings"]]
    table = [["", *(cell for name in results for cell in (name, "", "")), ""]] * several
    table.append(["probe", *COLUMNS * len(results), "guessing"])
    table += [
        [name, *(c for each in found for c in cells(each)), number(guess)] for name, found, guess in rows(results)
    ]
    lines += [*comparisons(results), "", heading(first), *aligned(table)]
    for name, result in results.items():
        lines += ["", *[f"{name}:"] * several, *aligned(by_type(result))]
    return "\n".join(map(printable, [*lines, "", *legend(first)]))


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
