"""The cases that `make bench` times, and the speed-ups that they should reach."""

from dataclasses import replace

from cibext._bench.cases import Case

_GAUSSIAN = ["club", "l1out", "gaussian_skl", "gaussian_skl_pairs"]
_LONG = {"batch": 8, "tokens": 576, "dim": 1024}
_USUAL = [Case(op) for op in ["loss", *_GAUSSIAN, "nwj"]]

DECODER = Case("decoder", batch=8, tokens=729, words=46, dim=2048, dtype="bfloat16")
SHALLOW_DECODER = replace(DECODER, critic_embed=False)
# As most users train: a few samples, a new length at every step, and a queue of negatives at a batch of one.
VARYING_DECODER = replace(DECODER, batch=4, varying=True)
QUEUED_DECODER = replace(SHALLOW_DECODER, batch=1, varying=True, queue=64)
LONG_DECODER = replace(DECODER, batch=1, tokens=8121, terms="no_lower")  # 8,192 tokens, and the token kernels alone
RECIPE = replace(DECODER, batch=1, dim=576, queue=64)  # the README's example, on SmolVLM-256M
_DECODERS = [
    replace(DECODER, batch=batch, dim=dim) for batch, dim in ((1, 576), (8, 576), (2, 2048), (1, 4096), (8, 4096))
]
_LONG_DECODERS = replace(LONG_DECODER, batch=4)
# So small that only the host's work is timed. The critic's rows are samples, so it has no length to vary.
HOST_CASES = [
    Case(op, batch=2, tokens=5, words=2, dim=16, hidden=16, varying=op != "nwj") for op in ("club", "nwj", "loss")
]
_LARGE = [Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs", "loss"]]  # past every cache
MEMORY_BOUND = [*[replace(case, batch=64) for case in _LARGE], *_LARGE, DECODER]  # where bfloat16 should beat float32

# The most telling come first, because a run with a time limit may not reach the end.
CASES = [
    RECIPE,
    LONG_DECODER,
    _USUAL[0],
    Case("score_bound", batch=4096, lower="infonce"),
    QUEUED_DECODER,
    DECODER,
    Case("loss", batch=1024, tokens=4, words=4, critic="dot", lower="infonce"),
    VARYING_DECODER,
    SHALLOW_DECODER,
    *_DECODERS,
    _LONG_DECODERS,
    *_USUAL[1:],
    Case("loss", varying=True),
    Case("nwj", batch=1024),
    Case("nwj", batch=2880),
    *_LARGE,
    *[replace(case, dtype="bfloat16") for case in _USUAL],
    *[replace(case, ragged=True) for case in _USUAL],
    *[Case(op, **_LONG) for op in ["loss", "club", "l1out"]],  # type: ignore[arg-type]
    *[Case(op, batch=256) for op in ["nwj", "infonce", "mine", "jsd", "critic_scores"]],
]

# The README's rows.
HEADLINES = {
    DECODER: "The loss on a decoder VLM, 8 × 800 × 2048, bfloat16, `normalize=True`",
    SHALLOW_DECODER: "The same with `critic_embed=False`",
    VARYING_DECODER: "The first at a batch of 4, with a new length at every step",
    QUEUED_DECODER: "The second at a batch of 1, with `queue=64` and new lengths",
    RECIPE: "The example above: 1 × 800 × 576, `queue=64`",
    Case("loss"): "The default loss, 64 × (36 + 20) × 768",
    **{Case(op): f"`{op}`, 64 × 36 × 768" for op in ["club", "l1out", "gaussian_skl"]},
    **{Case("nwj", batch=rows): f"`nwj`, {rows:,} rows" for rows in (64, 1024)},
}

# Speed-ups over each baseline. Every other case must at least match torch.compile.
TARGETS: dict[str, dict[Case, dict[str, float]]] = {
    "cpu": {
        DECODER: {"literal": 5, "eager": 5, "compile": 1.8},
        Case("club"): {"eager": 5, "compile": 1.8},
        Case("nwj"): {"eager": 4, "compile": 2.5},
        Case("nwj", batch=1024): {"eager": 50, "compile": 12},
        Case("loss"): {"eager": 1.8, "compile": 1.45},
        Case("l1out"): {"eager": 2.5, "compile": 1.2},
        Case("gaussian_skl"): {"eager": 4, "compile": 1.3},
        Case("gaussian_skl_pairs"): {"eager": 4, "compile": 1.3},
    },
    "cuda": {Case("nwj", batch=2880): {"compile": 5}, Case("loss"): {"eager": 3, "compile": 1}},
}
HOST_TARGET = 2.75  # over eager
DECODER_COPIES = 1.5  # of the sequence, at most, beside the critic's gradients
# On a GPU these, whose inputs exceed the cache, should reach this share of the copy bandwidth in device time.
STREAMING = dict.fromkeys([Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs"]], 0.7)
STREAMING[_LONG_DECODERS] = 0.85
