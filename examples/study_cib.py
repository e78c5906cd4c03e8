"""The study of CIB's defaults on SmolVLM and VQA-Med 2019, in docs/evidence.md. The same command resumes it.

    python examples/study_cib.py --data VQA_MED_FOLDER --output study

The folder holds images/ and questions.csv, with the columns image, question, answer and question_type. Every run is
trained and validated first. Strengths are then chosen on validation, and last the test is used once.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from _planted import AGREEMENT, load, make_parts, plant
from _study_data import Rows, change
from _study_model import Features, Learner, Method
from safetensors.torch import load_file, save_file

from cibext._bench.table import markdown
from cibext.vqa._audit.intervals import difference
from cibext.vqa._files import write_json


def at_betas(*betas: float) -> dict[str, Method]:
    return {f"CIB at beta {beta}": Method(cib={"beta": beta}) for beta in betas}


PLAIN, CIB = Method(), Method(cib={})
BETAS = 3e-4, 5e-4, 1e-3  # the candidates for the default at the embedding tap
MOST_COST = 0.5  # points on validation: half of the limit of 1, which leaves room for the estimate's error
NO_CRITIC = {"CIB without the critic": Method(cib={"terms": "no_lower"})}
WIDER = "HuggingFaceTB/SmolVLM-500M-Instruct"
# Each experiment compares its methods with its own "plain". A name gives a baseline's strength after a comma.
EXPERIMENTS = {
    "wider": {"CIB": replace(CIB, model=WIDER)},  # one seed, for the gradient ratio alone
    "real": {"plain": PLAIN, **at_betas(*BETAS), **NO_CRITIC},
    "attention": {"plain": Method(connector=False), "CIB": replace(CIB, connector=False)},
    "planted": {
        "plain": Method(stops=(0.5, 0.75, 1)),
        **{f"weight decay, {decay}": Method(weight_decay=decay) for decay in (5, 20)},
        **{f"noise, {noise}": Method(noise=noise) for noise in (0.3, 1)},
        "CIB": CIB,
        **at_betas(max(BETAS)),
        **NO_CRITIC,
    },
}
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


def encode(args: argparse.Namespace, experiment: str, part: str) -> None:
    """Stores the vision tower's output for each image of a part."""
    learner, found = Learner(next(iter(EXPERIMENTS[experiment].values())), 0), {}
    parts = make_parts(args.data, experiment == "planted")
    for name, own in groupby(parts[part], itemgetter("image")):
        image = load(args.data, name)
        if experiment == "planted":
            image = plant(image, list(own), parts["train"], AGREEMENT[part])
        found[name] = learner.encode(image)
    save_file(found, stored(args, experiment, part))


def stored(args: argparse.Namespace, experiment: str, part: str) -> Path:
    return args.output / f"{'real' if experiment == 'attention' else experiment}-{part}.safetensors"


def data(args: argparse.Namespace, experiment: str, part: str) -> tuple[Rows, Features]:
    return make_parts(args.data, experiment == "planted")[part], load_file(stored(args, experiment, part))


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def train(args: argparse.Namespace, run: Run) -> None:
    learner = Learner(run.method, run.seed)
    for share, log in zip(run.method.stops, learner.train(*data(args, run.experiment, "train")), strict=True):
        save_file(learner.weights, run.stopped(share).file(args, "safetensors"))
        write_json(run.stopped(share).file(args, "train"), log)
    print(*run, "trained", sep=": ", flush=True)


def evaluate(args: argparse.Namespace, part: str, run: Run) -> None:
    learner = Learner(run.method, run.seed)
    for key, weight in load_file(run.file(args, "safetensors")).items():
        learner.weights[key].data = weight
    rows, features = data(args, run.experiment, part)
    found = {"scores": learner.score(rows, features), "upper_v": learner.upper_v(rows[:64], features)}
    write_json(run.file(args, part), found)
    print(*run, f"scored on {part}", sep=": ", flush=True)


def add(args: argparse.Namespace, results: dict[str, dict], experiment: str, part: str, names: list[str]) -> None:
    """Adds a part's figures to `results`. CIB is also compared with the baseline that was best on validation."""
    images = np.array([row["image"] for row in make_parts(args.data, experiment == "planted")[part]])
    scores = {}
    for name in names:
        runs = [read(Run(experiment, name, seed).file(args, part)) for seed in SEEDS]
        scores[name] = np.array([run["scores"] for run in runs])
        accuracies, upper_v = (100 * scores[name].mean(1)).tolist(), fmean(run["upper_v"] for run in runs)
        results[name][part] = {"accuracies": accuracies, "upper_v": upper_v}
    best = max((name for name in names if "," in name), key=lambda name: validation(results[name]), default=None)
    for name, own in scores.items():
        others = [] if name == "plain" else ["plain", best] if best and "CIB" in name else ["plain"]
        results[name][part]["against"] = {
            other: difference(scores[other], own, images, paired=True) for other in others
        }


def validation(own: dict) -> float:
    return fmean(own["validation"]["accuracies"])


def default_beta(real: dict[str, dict]) -> float:
    """The strongest candidate that costs little enough on validation, or else the weakest."""
    costs = (validation(real["plain"]) - validation(real[name]) for name in at_betas(*BETAS))
    return max((beta for beta, cost in zip(BETAS, costs, strict=True) if cost <= MOST_COST), default=min(BETAS))


def chosen(results: dict[str, dict]) -> list[str]:
    """What is tested: each baseline at its best strength on validation, and CIB at the chosen and the largest beta."""
    strengths = groupby(results, lambda name: name.partition(",")[0])
    best = [max(names, key=lambda name: validation(results[name])) for _, names in strengths]
    if not at_betas(*BETAS).keys() <= results.keys():
        return best
    return [name for name in best if name not in at_betas(*set(BETAS) - {default_beta(results), max(BETAS)})]


def tables(results: dict[str, dict[str, dict]]) -> list[str]:
    """In Markdown: the real images, the planted ones, and what CIB did to the tokens."""
    (default,) = at_betas(default_beta(results["real"]))

    def cell(own: dict, part: str) -> str:
        if part not in own:
            return "not tested"
        return (
            change(own[part]["against"]["plain"]) if own[part]["against"] else f"{fmean(own[part]['accuracies']):.1f}"
        )

    def label(name: str) -> str:
        return "**CIB, with no options**" if name in ("CIB", default) else name[0].upper() + name[1:]

    def logged(own: dict, key: str) -> str:
        return f"{fmean(log[key] for log in own['logs']):.2g}"

    found = []
    for key, heading, *parts in (
        ("real", "LoRA and the connector", "validation", "test"),
        ("attention", "LoRA on attention alone", "validation", "test"),
        ("planted", "Planted images", "agreeing", "validation", "test"),
    ):
        columns = ["Validation, markers as in training" if part == "agreeing" else part.title() for part in parts]
        shown = {name: own for name, own in results[key].items() if parts[0] in own}
        rows = [[label(name), *(cell(own, part) for part in parts)] for name, own in shown.items()]
        found.append([[heading, *columns], *rows])
    tokens = [["Model", "Width", "Tap", "Beta", "Gradient ratio", "`upper_v`, plain → CIB"]]
    for key, tap, names in ("real", "embedding", at_betas(*BETAS)), ("attention", "final", ["CIB"]):
        for own in (results[key][name] for name in names):
            ends = " → ".join(f"{each['validation']['upper_v']:.0f}" for each in (results[key]["plain"], own))
            tokens.append(["256M", "576", tap, logged(own, "beta"), logged(own, "cib/gradient_ratio"), ends])
    wider = results["wider"]["CIB"]
    tokens.append(["500M", "960", "embedding", logged(wider, "beta"), logged(wider, "cib/gradient_ratio"), ""])
    return [markdown(heading, rows) for heading, *rows in (*found, tokens)]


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
    results: dict[str, dict[str, dict]] = {experiment: {} for experiment in EXPERIMENTS}
    with multiprocessing.get_context("spawn").Pool(args.workers, torch.set_num_threads, [1]) as pool:

        def finish(job: Callable[[Run], None], part: str, runs: list[Run]) -> None:
            """Does what is left to do on a part of the data."""
            runs = [run for run in runs if not run.file(args, part).exists()]
            needed = {stored(args, run.experiment, part): run.experiment for run in runs}
            pool.map(partial(encode, args, part=part), [key for path, key in needed.items() if not path.exists()], 1)
            pool.map(job, runs, 1)

        def score(part: str, names: dict[str, list[str]]) -> None:
            scored = [Run(key, name, seed) for key, own in names.items() for name in own for seed in SEEDS]
            finish(partial(evaluate, args, part), part, scored)
            for key, own in names.items():
                add(args, results[key], key, part, own)

        finish(partial(train, args), "train", runs)
        for run in (whole.stopped(share) for whole in runs for share in reversed(whole.method.stops)):
            results[run.experiment].setdefault(run.name, {"logs": []})["logs"].append(read(run.file(args, "train")))
        compared = {key: own for key, own in results.items() if key != "wider"}
        score("validation", {key: list(own) for key, own in compared.items()})
        score("agreeing", {"planted": chosen(results["planted"])})
        print(f"Validation chooses {default_beta(results['real'])} as the default beta.")
        if not args.no_test:
            score("test", {key: chosen(own) for key, own in compared.items()})
            print(*tables(results), sep="\n\n")
    write_json(args.output / "results.json", results)


if __name__ == "__main__":
    main()
