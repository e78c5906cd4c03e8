"""The cases that `make bench` times, and the speed-ups that they should reach."""

from dataclasses import replace

from cibext._bench.cases import Case

_GAUSSIAN = ["club", "l1out", "gaussian_skl", "gaussian_skl_pairs"]
_LONG = {"batch": 8, "tokens": 576, "dim": 1024}
_USUAL = [Case(op) for op in ["loss", *_GAUSSIAN, "nwj"]]

# The most telling come first, because a run with a time limit may not reach the end.
CASES = [
    *_USUAL,
    Case("nwj", batch=1024),
    Case("nwj", batch=2880),
    *[Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs", "loss"]],
    *[replace(case, dtype="bfloat16") for case in [*_USUAL, Case("nwj", batch=1024)]],
    *[replace(case, ragged=True) for case in _USUAL],
    *[Case(op, tokens=100) for op in ["loss", "club", "l1out"]],
    *[Case(op, **_LONG) for op in ["loss", "club", "l1out"]],  # type: ignore[arg-type]
    *[Case(op, batch=256) for op in ["nwj", "infonce", "mine", "jsd", "critic_scores"]],
]

# Over eager and over torch.compile. Every other case must at least match torch.compile.
TARGETS: dict[str, dict[Case, tuple[float, float]]] = {
    "cpu": {
        Case("club"): (5, 1.8),
        Case("nwj"): (4, 2.5),
        Case("nwj", batch=1024): (50, 12),
        Case("loss"): (1.8, 1.25),
        Case("l1out"): (2.5, 1.2),
        Case("gaussian_skl"): (4, 1.3),
        Case("gaussian_skl_pairs"): (4, 1.3),
    },
    "cuda": {Case("nwj", batch=2880): (1, 5), Case("loss"): (3, 1)},
}
# On a GPU these, whose inputs exceed the cache, should reach this share of the copy bandwidth.
STREAMING = dict.fromkeys([Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs"]], 0.7)
