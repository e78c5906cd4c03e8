"""The bound that a fitted critic finds where the truth is known: python -m benchmarks.known_answers.

It prints the figures of docs/critics.md on the fold and on the queue's drift. Each figure is in nats, and is the
mean over the last third of a run, and over the seeds.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cibext
from cibext._bench.table import markdown
from cibext._regulariser._fitting import Fitter
from cibext.nn import fold

Draw = Callable[[int], Tensor]  # from the step to its [2, batch, width] pairs
NATS, DIRECTIONS, SEEDS = 2.0, 4, 3


def found(draw: Draw, steps: int, **options: Any) -> float:
    """As `attach` fits it. Each pair is a sample with one token on each side."""
    options.setdefault("queue", 64)
    cib = cibext.CIBLoss(draw(0).shape[2], terms="alignment", **options)
    Fitter(cib, None, chooses_queue=False)
    values = [cib(*draw(step)[:, :, None]).lower_vl.item() for step in range(steps)]
    return sum(values[-(steps // 3) :]) / (steps // 3)


def spread_out(width: int, batch: int, folded: int) -> tuple[Draw, float]:
    """Every feature shares a little with its counterpart. Returns the pairs, and the nats that a fold keeps."""
    rho = math.sqrt(-math.expm1(-2 * NATS / width))
    mix = torch.tensor([[1, 0], [rho, math.sqrt(1 - rho**2)]])
    return lambda _: torch.tensordot(mix, torch.randn(2, batch, width), 1), NATS * folded / width


def few_directions(width: int, batch: int, folded: int, share: float) -> tuple[Draw, float]:
    """All that the sides have in common lies in a few random directions, which have `share` of the variance."""
    bases = torch.linalg.qr(torch.randn(2, width, DIRECTIONS)).Q.mT * math.sqrt(share * width / DIRECTIONS)
    signal = share * width / DIRECTIONS
    rho = math.sqrt(-math.expm1(-2 * NATS / DIRECTIONS)) * (signal + 1 - share) / signal
    mix = torch.tensor([[1, 0], [rho, math.sqrt(1 - rho**2)]])

    def draw(_: int) -> Tensor:
        causes = torch.tensordot(mix, torch.randn(2, batch, DIRECTIONS), 1)
        return causes @ bases + math.sqrt(1 - share) * torch.randn(2, batch, width)

    grams = [x @ x.T for x in fold(bases, None, folded)[0].double()]
    eye = torch.eye(DIRECTIONS, dtype=torch.float64)
    visual, text = (torch.linalg.solve(gram + (1 - share) * eye, gram) for gram in grams)
    return draw, -torch.logdet(eye - rho**2 * visual @ text).item() / 2


def independent(width: int, batch: int, *, drift: float = 0.0, questions: int = 0) -> Draw:
    """`drift` is how many standard deviations both means move while a queue of 64 fills, each in one direction."""
    heading, known = torch.randn(2, 1, width) / math.sqrt(width), torch.randn(questions, width)

    def draw(step: int) -> Tensor:
        pairs = torch.randn(2, batch, width)
        if questions:
            pairs[1] = known[torch.randint(questions, (batch,))]
        return pairs + heading * drift * (step - 1500) * batch / 64

    return draw


def _seeded(run: Callable[..., Any], *args: Any) -> Tensor:
    results = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        results.append(run(*args))
    return torch.tensor(results).mean(0)


def _folded(make: Callable[..., Any], width: int, folded: int, embed: bool) -> tuple[float, float]:
    draw, kept = make(width, 4, folded)
    return kept, found(draw, 3000, critic_dim=folded, critic_embed=embed, hidden_dim=384 if embed else 192)


def _invented(scene: dict[str, Any], options: dict[str, Any]) -> float:
    return found(independent(576, 4, **scene), 2000, **options)


def main() -> None:
    kinds: dict[str, Callable[..., Any]] = {
        "4 directions with half the variance": partial(few_directions, share=0.5),
        "4 directions with a twentieth": partial(few_directions, share=0.05),
        "All features alike": spread_out,
    }
    rows = []
    for width, folded, embed in [
        (576, 576, True),
        (576, 576, False),
        (4096, 4096, False),
        (4096, 768, False),
        (8192, 768, False),
    ]:
        cells = ["{:.2f} / {:.2f}".format(*_seeded(_folded, make, width, folded, embed)) for make in kinds.values()]
        rows.append([f"{width:,}", "The paper's" if embed else "The default" if folded <= 768 else "No fold", *cells])
    print(markdown(["Width", "Critic", *kinds], rows), end="\n\n", flush=True)

    scenes: dict[str, Any] = {"Still": {}, "12 questions": {"questions": 12}, "Drifting": {"drift": 2}}
    scenes["12 questions, drifting"] = {"questions": 12, "drift": 2}
    critics = {
        "A decoder's default, NWJ": {"critic_embed": False, "hidden_dim": 192},
        "The paper's, NWJ": {},
        "dot, InfoNCE": {"critic": "dot", "lower": "infonce", "hidden_dim": 128},
        "bilinear, InfoNCE": {"critic": "bilinear", "lower": "infonce"},
    }
    rows = [
        [name, *[f"{_seeded(_invented, scene, own):.2f}" for scene in scenes.values()]] for name, own in critics.items()
    ]
    print(markdown(["Critic", *scenes], rows))


if __name__ == "__main__":
    main()
