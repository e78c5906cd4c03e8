"""The study of CIB's defaults on SmolVLM and VQA-Med 2019, in docs/evidence.md. The same command resumes it.

    python examples/study_cib.py --data VQA_MED_FOLDER --output study

The folder holds images/ and questions.csv, with the columns image, question, answer and question_type. Every run is
trained and validated first. Each baseline's strength is then chosen on validation, and last the test is used once.
"""

import argparse
import json
import multiprocessing
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _planted import AGREEMENT, load, make_parts, plant
from _study_data import change
from _study_model import Features, Learner, Method
from safetensors.torch import load_file, save_file

from cibext._bench.table import markdown
from cibext.vqa._audit.intervals import difference
from cibext.vqa._files import write_json

PLAIN, CIB = Method(), Method(cib={})
VARIANTS = {
    "CIB at three times the beta": replace(CIB, times_beta=3),
    "CIB without the critic": Method(cib={"terms": "no_lower"}),
}
WIDER = "HuggingFaceTB/SmolVLM-500M-Instruct"
# Each experiment compares its methods with its own "plain". A name gives a baseline's strength after a comma.
EXPERIMENTS = {
    "real": {"plain": PLAIN, "CIB": CIB},
    "attention": {"plain": Method(connector=False), "CIB": replace(CIB, connector=False)},
    "planted": {
        "plain": Method(stops=(0.5, 0.75, 1)),
        "CIB": CIB,
        **{f"weight decay, {decay}": Method(weight_decay=decay) for decay in (5, 20)},
        **{f"noise, {noise}": Method(noise=noise) for noise in (0.3, 1)},
        **VARIANTS,
    },
    "wider": {"CIB": replace(CIB, model=WIDER)},  # one seed, and no test
}
SETTINGS = {"real": ("LoRA and the connector", "embedding"), "attention": ("LoRA on attention alone", "final")}
SEEDS = 0, 1, 2


class Run(NamedTuple):
    experiment: str
    name: str
    seed: int

    @property
    def method(self) -> Method:
        return EXPERIMENTS[self.experiment].get(self.name, PLAIN)

    def file(self, args: argparse.Namespace, ending: str) -> Path:
        return args.output / f"{'-'.join(map(str, self)).replace(',', '').replace(' ', '_')}.{ending}"

    def stopped(self, share: float) -> "Run":
        return self if share == 1 else self._replace(name=f"early stopping, {share}")


def features(args: argparse.Namespace, experiment: str, part: str) -> Features:
    """The vision tower's output for each image of a part. "agreeing" is validation, with markers as in training."""
    path = args.output / f"{'real' if experiment == 'attention' else experiment}-{part}.safetensors"
    if not path.exists():
        learner, parts, found = Learner(EXPERIMENTS[experiment]["CIB"], 0), make_parts(args.data), {}
        for name, own in groupby(parts.get(part, parts["validation"]), itemgetter("image")):
            image = load(args.data, name)
            if experiment == "planted":
                image = plant(image, list(own), parts["train"], AGREEMENT.get(part, AGREEMENT["train"]))
            found[name] = learner.encode(image)
        save_file(found, path)
    return load_file(path)


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def train(args: argparse.Namespace, run: Run) -> None:
    learner, parts = Learner(run.method, run.seed), make_parts(args.data)
    logs = learner.train(parts["train"], features(args, run.experiment, "train"))
    for share, log in zip(run.method.stops, logs, strict=True):
        for part in "validation", *{"planted": ["agreeing"], "wider": []}.get(run.experiment, ["more"]):
            rows = parts.get(part, parts["validation"])
            log[part] = 100 * np.mean(learner.score(rows, features(args, run.experiment, part)))
        save_file(learner.weights, run.stopped(share).file(args, "safetensors"))
        write_json(run.stopped(share).file(args, "json"), log)
        print(*run.stopped(share), f"{log['validation']:.1f}% on validation", sep=": ", flush=True)


def test(args: argparse.Namespace, run: Run) -> None:
    learner = Learner(run.method, run.seed)
    for key, weight in load_file(run.file(args, "safetensors")).items():
        learner.weights[key].data = weight
    write_json(
        run.file(args, "test"), learner.score(make_parts(args.data)["test"], features(args, run.experiment, "test"))
    )


def validated(args: argparse.Namespace, runs: list[Run]) -> dict[str, dict[str, dict]]:
    """By experiment and name: each seed's log, and the mean accuracy."""
    found: dict[str, dict[str, dict]] = {experiment: {} for experiment in EXPERIMENTS}
    for run in (whole.stopped(share) for whole in runs for share in sorted(whole.method.stops, reverse=True)):
        own = found[run.experiment].setdefault(run.name, {"runs": []})
        own["runs"].append(read(run.file(args, "json")))
        own["validation"] = np.mean([log["validation"] for log in own["runs"]])
    return found


def chosen(results: dict[str, dict]) -> list[str]:
    """Each method at its best strength on validation."""
    strengths = groupby(results, lambda name: name.partition(",")[0])
    return [max(names, key=lambda name: results[name]["validation"]) for _, names in strengths]


def compare(args: argparse.Namespace, experiment: str, results: dict[str, dict]) -> None:
    """Adds the test's figures to `results`. CIB is also compared with the baseline that was best on validation."""
    images, names = np.array([row["image"] for row in make_parts(args.data)["test"]]), chosen(results)
    scores = {
        name: np.array([read(Run(experiment, name, seed).file(args, "test")) for seed in SEEDS]) for name in names
    }
    best = max((name for name in names if "," in name), key=lambda name: results[name]["validation"], default=None)
    for name, own in scores.items():
        others = [] if name == "plain" else ["plain", best] if best and "CIB" in name else ["plain"]
        results[name]["test"] = (100 * own.mean(1)).tolist()
        results[name]["against"] = {other: difference(scores[other], own, images, paired=True) for other in others}


def tables(results: dict[str, dict[str, dict]]) -> list[str]:
    """In Markdown: the real images, the planted ones, and what CIB did to the tokens."""

    def accuracy(own: dict) -> str:
        return change(own["against"]["plain"]) if own["against"] else f"{np.mean(own['test']):.1f}"

    def mean(own: dict, key: str) -> float:
        return float(np.mean([log[key] for log in own["runs"]]))

    real = [["What trains", "Tap", "Plain", "CIB against plain"]]
    for key, (trains, tap) in SETTINGS.items():
        real.append([trains, tap, *(accuracy(results[key][name]) for name in ("plain", "CIB"))])
    planted = [["Planted images", "Validation, markers as in training", "Validation", "Test"]]
    for name, own in results["planted"].items():
        if "test" in own:
            cells = (f"{mean(own, key):.1f}" for key in ("agreeing", "validation"))
            planted.append([name[0].upper() + name[1:], *cells, accuracy(own)])
    tokens = [["Model", "Width", "Tap", "Beta", "Gradient ratio", "`upper_v`, first and last"]]
    for key, model, width in ("real", "256M", "576"), ("attention", "256M", "576"), ("wider", "500M", "960"):
        own, tap = results[key]["CIB"], SETTINGS.get(key, SETTINGS["real"])[1]
        ends = f"{mean(own, 'first_upper_v'):.0f} → {mean(own, 'cib/upper_v'):.0f}"
        tokens.append([model, width, tap, f"{mean(own, 'beta'):.2g}", f"{mean(own, 'cib/gradient_ratio'):.2g}", ends])
    return [markdown(heading, rows) for heading, *rows in (real, planted, tokens)]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the VQA-Med folder")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the runs and results.json")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each with one thread")
    parser.add_argument("--no-test", action="store_true", help="stop after validation")
    args = parser.parse_args(words)
    args.output.mkdir(parents=True, exist_ok=True)
    runs = [
        Run(experiment, name, seed)
        for experiment, methods in EXPERIMENTS.items()
        for name in methods
        for seed in SEEDS[: 1 if experiment == "wider" else None]
    ]
    with multiprocessing.get_context("spawn").Pool(args.workers, torch.set_num_threads, [1]) as pool:
        pool.map(partial(train, args), [run for run in runs if not run.file(args, "json").exists()], chunksize=1)
        results = validated(args, runs)
        if not args.no_test:
            tested = {experiment: own for experiment, own in results.items() if experiment != "wider"}
            runs = [Run(key, name, seed) for key, own in tested.items() for name in chosen(own) for seed in SEEDS]
            pool.map(partial(test, args), [run for run in runs if not run.file(args, "test").exists()], chunksize=1)
            for experiment, own in tested.items():
                compare(args, experiment, own)
            print(*tables(results), sep="\n\n")
    write_json(args.output / "results.json", results)


if __name__ == "__main__":
    main()
