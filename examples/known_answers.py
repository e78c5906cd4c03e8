"""Train every estimator on correlated Gaussians whose mutual information is known, and plot what each reports.

This is the test of Poole et al. (2019) and of the CLUB paper: x and y have 20 dimensions, and the true value steps
through 2, 4, 6, 8 and 10 nats while the estimators keep training. Each estimate is taken on a batch not yet trained on.

    python examples/known_answers.py --out known_answers.png
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cibext.nn import CLUB, JSD, MINE, NWJ, InfoNCE, L1Out

DIM = 20
LEVELS = (2, 4, 6, 8, 10)
BATCH = 128
HIDDEN = 128


def draw(nats: float) -> tuple[Tensor, Tensor]:
    """A batch with I(x; y) = −(DIM/2)·log(1 − rho²) = nats."""
    noise_variance = math.exp(-2 * nats / DIM)
    x = torch.randn(BATCH, DIM)
    return x, math.sqrt(1 - noise_variance) * x + math.sqrt(noise_variance) * torch.randn(BATCH, DIM)


def train(estimator: CLUB | L1Out | NWJ | InfoNCE | MINE | JSD, steps: int) -> Tensor:
    """The estimate at each step of each level, [levels, steps]."""
    optimizer = torch.optim.Adam(estimator.parameters(), lr=2e-3)
    values = torch.empty(len(LEVELS), steps)
    for level, nats in enumerate(LEVELS):
        for step in range(steps):
            x, y = draw(nats)
            loss = estimator.learning_loss(x, y)
            with torch.no_grad():
                values[level, step] = estimator(x, y) if isinstance(estimator, (CLUB, L1Out)) else -loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return values


def plot(curves: dict[str, Tensor], path: Path) -> None:
    # CLUB's value under the true density is DIM·rho²/(1 − rho²), less the share of true pairs among the negatives.
    exact_club = [DIM * math.expm1(2 * nats / DIM) * (1 - 1 / BATCH) for nats in LEVELS]
    guides = {
        "CLUB": ("CLUB of the true density", exact_club),
        "InfoNCE": (f"log {BATCH}", [math.log(BATCH)] * len(LEVELS)),
        "JSD": ("log 4", [math.log(4)] * len(LEVELS)),
    }
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(2, 3, sharex=True).flat, curves.items(), strict=True):
        steps = values.shape[1]
        edges = range(0, values.numel() + 1, steps)
        window = max(1, steps // 20)
        smooth = values.flatten().unfold(0, window, window).mean(1)
        axes.plot(values.flatten(), color="#c6dbef", linewidth=0.5, label="one batch")
        axes.plot((torch.arange(len(smooth)) + 0.5) * window, smooth, color="#08519c", label=f"mean of {window}")
        axes.stairs(LEVELS, edges, baseline=None, color="black", label="true information", zorder=3)
        if name in guides:
            label, heights = guides[name]
            axes.stairs(heights, edges, baseline=None, color="#d95f02", linestyle="--", label=label, zorder=3)
        axes.set(title=name, ylim=(0, 40 if name == "CLUB" else 16))
        axes.legend(loc="upper left", fontsize=8, frameon=False)
    figure.supxlabel("training step")
    figure.supylabel("nats")
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("known_answers.png"), help="where to write the plot")
    parser.add_argument("--steps", type=int, default=2000, help="training steps at each level (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.steps < 4:
        parser.error("--steps must be at least 4")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(args.seed)
    estimators: list[CLUB | L1Out | NWJ | InfoNCE | MINE | JSD] = [
        # The true log-variance falls to −1, the edge of the default range.
        CLUB(DIM, DIM, HIDDEN, logvar_range=(-3, 3)),
        L1Out(DIM, DIM, HIDDEN, logvar_range=(-3, 3)),
        NWJ(DIM, DIM, HIDDEN),
        InfoNCE(DIM, DIM, HIDDEN),
        MINE(DIM, DIM, HIDDEN),
        JSD(DIM, DIM, HIDDEN),
    ]
    print("Mean ± standard deviation over the batches of each level's last quarter")
    print(f"{'true':8}" + "".join(f"{nats:>16}" for nats in LEVELS))
    curves = {}
    for estimator in estimators:
        name = type(estimator).__name__
        curves[name] = train(estimator, args.steps)
        tails = curves[name][:, -max(2, args.steps // 4) :]
        print(f"{name:8}" + "".join(f"{f'{t.mean():.2f} ± {t.std():.2f}':>16}" for t in tails), flush=True)
    plot(curves, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
