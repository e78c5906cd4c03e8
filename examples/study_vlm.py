"""The study of split words, consistency, D-VQA and prior correction in docs/evidence.md. The same command resumes it.

    python examples/study_vlm.py --data VQA_MED_FOLDER --output study

The folder holds images/ and questions.csv, with the columns image, question, answer and question_type. A sweep trains
every candidate, chooses on the validation part, and then asks the test part once. Last, each model is asked the test
questions in wordings that training never had. Flags that this script does not know go to the sweep.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from _study_data import change, make_parts, make_wordings, run

from cibext._bench.table import markdown
from cibext.vqa._config import best_precision

SWEEP = (
    "--model HuggingFaceTB/SmolVLM-256M-Instruct --image-size 256 --prompt {question} --max-new-tokens 12 --epochs 2 "
    "--lr 1e-3 --log-steps 15 --save-steps 50 --seeds 3"
)
PROBES = "typos", "dropped_words", "image_noise", "blur"  # no candidate trains on any of these changes
CANDIDATES = {
    "split-words": "--split-words 0.25",
    "two-views": "--split-words 0.25 --consistency 0",  # augmentation alone, at the compute of the next
    "consistency": "--split-words 0.25 --consistency 3",
    "dvqa": "--dvqa",
}
CORRECTIONS = {f"prior-{strength}": f"--prior-correction {strength}" for strength in (0.5, 0.7, 1)}  # of the plain runs
TESTED = *CANDIDATES, "prior-0.7"  # the weakest correction that gained 5 points under shift on validation


def sweep_flags() -> list[str]:
    candidates = [f"--candidate={name}={flags}" for name, flags in (CANDIDATES | CORRECTIONS).items()]
    return [*SWEEP.split(), "--probes", *PROBES, "--predict-precision", best_precision(), *candidates]


def new_wordings(folder: Path, images: Path, table: Path, seeds: list[int]) -> dict[str, Any]:
    """Each candidate's accuracy in the held-out wordings against plain's, and CS(k) over all of a question's four."""
    found: dict[str, Any] = {}
    data, files = ("--annotations", table), {}
    for name in "plain", *CANDIDATES:
        files[name] = [folder / "wordings" / f"{name}-{seed}.json" for seed in seeds]
        for file in (file for file in files[name] if not file.exists()):
            model = folder / "sweep" / "runs" / file.stem
            run("predict", *data, "--split", "all", "--images", images, "--model", model, "--output", file)
        scores = [json.loads(run("score", *data, "--predictions", file, "--json")) for file in files[name]]
        sides = "--baseline", *files["plain"], "--predictions", *files[name], "--same-seeds", "--allow-unknown"
        found[name] = {
            part: json.loads(run("compare", *data, "--split", part, *sides, "--json")) for part in ("seen", "new")
        }
        found[name]["consensus"] = {k: sum(s["consensus"][k] for s in scores) / len(scores) for k in "1234"}
    return found


def tables(result: dict[str, Any]) -> list[str]:
    """In Markdown: the test's results, each probe's, the new wordings', and the corrections' on validation."""

    def by_name(heading: list[str], rows: dict[str, list[str]]) -> str:
        return markdown(heading, [[f"`{name}`", *cells] for name, cells in rows.items()])

    def of_part(part: str, names: Iterable[str], *measures: str) -> str:
        rows = {name: [change(result[part][name][measure]) for measure in measures] for name in names}
        rows["plain"] = [f"{result[part]['plain'][measure]['accuracy']:.1f}" for measure in measures]
        return by_name([text.replace("_", " ").capitalize() for text in (f"{part} part", *measures)], rows)

    wordings = {
        name: [
            *(f"{own[part]['predictions']['accuracy']:.1f}" for part in ("seen", "new")),
            change(own["new"]) * (name != "plain"),
            *(f"{own['consensus'][k]:.1f}" for k in "1234"),
        ]
        for name, own in result["wordings"].items()
    }
    return [
        of_part("test", result["test"], "clean", "perturbed", "shifted"),
        of_part("test", ["plain", *CANDIDATES], *PROBES),
        by_name(["Test part", "Seen", "New", "New, against plain", *(f"CS({k})" for k in "1234")], wordings),
        of_part("validation", ["plain", *CORRECTIONS], "clean", "perturbed", "shifted"),
    ]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", type=Path, required=True, help="the VQA-Med folder")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the runs and results.json")
    parser.add_argument("--no-test", action="store_true", help="stop after the choice on validation")
    args, more = parser.parse_known_args(words)
    (folder := args.output).mkdir(parents=True, exist_ok=True)
    parts, images = make_parts(args.data, folder), args.data / "images"
    inputs = "--annotations", parts, "--images", images, "--output", folder / "sweep"
    ending = ["--no-test"] if args.no_test else ["--test-also", *TESTED]
    print(run("sweep", *inputs, *sweep_flags(), "--validate-steps", 10**6, *ending, *more))
    if not args.no_test:
        result = json.loads((folder / "sweep" / "sweep.json").read_text(encoding="utf-8"))["result"]
        result["wordings"] = new_wordings(folder, images, make_wordings(parts, folder), result["seeds"])
        (folder / "results.json").write_text(json.dumps(result) + "\n", encoding="utf-8")
        print(*tables(result), sep="\n\n")


if __name__ == "__main__":
    main()
