"""The demo's task beside tuned baselines, and at other widths: the tables of generated scenes in docs/evidence.md.

    python -m benchmarks.demo benchmarks/results/demo.json

The file keeps every run's accuracies, and runs that it holds are not repeated.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cibext
from cibext._adapters.families.decoder import chosen_options
from cibext._bench.table import markdown
from cibext.vqa._commands import demo_task as task

TUNING_SEEDS = range(100, 103)  # other models and other scenes than the reported seeds'
WIDTHS = 256, 768, 2048
DEFAULT_BETA = chosen_options(WIDTHS[0], {})["beta"]
Accuracies = Callable[..., np.ndarray]


def cib(beta: float, trainer: Any) -> None:
    """`beta` takes the default's place, so it too falls with the width."""
    cibext.attach(trainer).cib.beta *= beta / DEFAULT_BETA


def decay_everywhere(strength: float, trainer: Any) -> None:
    trainer.args.weight_decay = strength


def decay_on_the_connector(strength: float, trainer: Any) -> None:
    decay_everywhere(strength, trainer)
    trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters() if "projector" in n]


def noise(strength: float, trainer: Any) -> None:
    def add(connector: torch.nn.Module, _: Any, tokens: torch.Tensor) -> torch.Tensor:
        size = strength * tokens.detach().square().mean().sqrt()
        return tokens + size * torch.randn_like(tokens) if connector.training else tokens

    trainer.model.model.multi_modal_projector.register_forward_hook(add)


PLAIN, CIB = "Plain", "CIB at beta"
METHODS: dict[str, tuple[Callable[..., None], list[float]]] = {
    PLAIN: (lambda *_: None, [0]),
    CIB: (cib, [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]),
    "Weight decay": (decay_everywhere, [0.3, 1, 3, 10, 30]),
    "Weight decay on the connector": (decay_on_the_connector, [1, 3, 10, 30, 100]),
    "Noise on the image tokens, times their size": (noise, [0.1, 0.3, 0.6, 1, 2]),
}


def accuracies(file: Path, name: str, strength: float, seeds: range, width: int = WIDTHS[0]) -> np.ndarray:
    """[seeds, 2]: clean and perturbed."""
    known = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    keys = {seed: f"{name}: {strength}, width {width}, seed {seed}" for seed in seeds}
    for seed, key in keys.items():
        if key not in known:
            known[key] = [round(x, 2) for x in task.accuracies(seed, partial(METHODS[name][0], strength), width)]
            lines = ",\n".join(json.dumps({key: value})[1:-1] for key, value in known.items())
            file.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    return np.array([known[key] for key in keys.values()])


def baselines(measure: Accuracies) -> list[list[str]]:
    plain = measure(PLAIN, 0, task.SEEDS)

    def row(label: str, name: str, strength: float) -> list[str]:
        return [label, *task.summary(measure(name, strength, task.SEEDS) - plain, "+")]

    rows = [["Training", "Clean", "Perturbed"], [PLAIN, *task.summary(plain)]]
    rows.append(row("**CIB, with no options**", CIB, DEFAULT_BETA))
    for name, (_, strengths) in list(METHODS.items())[1:]:
        best = max(strengths, key=lambda strength: measure(name, strength, TUNING_SEEDS).mean())
        rows.append(row(f"{name}: {best}", name, best))
    return rows


def widths(measure: Accuracies) -> list[list[str]]:
    """The mean of clean and perturbed."""
    betas = METHODS[CIB][1][:3]
    rows = [["Width", "Plain", *(f"Beta {beta}{' (default)' * (beta == DEFAULT_BETA)}" for beta in betas)]]
    for width in WIDTHS:
        plain = measure(PLAIN, 0, task.SEEDS, width).mean(1)
        gains = [measure(CIB, beta, task.SEEDS, width).mean(1) - plain for beta in betas]
        rows.append([f"{width:,}", f"{plain.mean():.1f}", *task.summary(np.transpose(gains), "+")])
    return rows


def tables(file: Path) -> list[str]:
    found = (table(partial(accuracies, file)) for table in (baselines, widths))
    return [markdown(heading, [[cell.replace("-", "−") for cell in row] for row in rows]) for heading, *rows in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    print(*tables(parser.parse_args().results), sep="\n\n")
