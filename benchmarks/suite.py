"""The cases that `make bench` times, and the speed-ups that they should reach."""

from dataclasses import replace

from cibext._bench.cases import USUAL_DECODER, Case

_GAUSSIAN = ["club", "l1out", "gaussian_skl", "gaussian_skl_pairs"]
_LONG = {"batch": 8, "tokens": 576, "dim": 1024}
_USUAL = [Case(op) for op in ["loss", *_GAUSSIAN, "nwj"]]

# As `attach` runs on a decoder VLM: in bfloat16, with a new length at every step, and with the critic's update.
_ONE_SEQUENCE = Case("decoder", dim=4096, **USUAL_DECODER)
ATTACHED = {
    (batch, dim): replace(_ONE_SEQUENCE, batch=batch, dim=dim).attached()
    for batch, dim in ((1, 4096), (1, 576), (8, 4096), (1, 2048), (1, 8192), (8, 576))
}
RECIPE = ATTACHED[1, 4096]  # a 7B model
RECIPE_TOKENS = replace(_ONE_SEQUENCE, terms="no_lower", detach_text=True)  # its token kernels alone
DECODER = replace(_ONE_SEQUENCE, batch=8, dim=2048, varying=False)  # a CIBLoss with the paper's critic
LONG_DECODER = replace(DECODER, batch=1, tokens=8121, terms="no_lower")  # 8,192 tokens, and the token kernels alone
_LONG_DECODERS = replace(LONG_DECODER, batch=4)
# So small that only the host's work is timed. The critic's rows are samples, so it has no length to vary.
HOST_CASES = {
    op: Case(op, batch=2, tokens=5, words=2, dim=16, hidden=16, varying=op != "nwj") for op in ("club", "nwj", "loss")
} | {"attach": replace(RECIPE, tokens=5, words=2, dim=16, hidden=16)}
_LARGE = [Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs", "loss"]]  # past every cache
MEMORY_BOUND = [*[replace(case, batch=64) for case in _LARGE], *_LARGE, DECODER]  # where bfloat16 should beat float32

# The most telling come first, because a run with a time limit may not reach the end.
CASES = [
    *ATTACHED.values(),
    RECIPE_TOKENS,
    replace(RECIPE, varying=False),  # which a GPU can capture as a graph
    LONG_DECODER,
    _USUAL[0],
    Case("score_bound", batch=4096, lower="infonce"),
    DECODER,
    Case("loss", batch=1024, tokens=4, words=4, critic="dot", lower="infonce"),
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
    RECIPE: "`attach` on a 7B decoder VLM, 1 × 800 × 4,096",
    ATTACHED[8, 4096]: "The same at a batch of 8",
    ATTACHED[1, 576]: "`attach` on SmolVLM-256M, 1 × 800 × 576",
    Case("loss"): "`CIBLoss` at the paper's shape, 64 × (36 + 20) × 768",
    Case("nwj", batch=1024): "`nwj`, 1,024 rows",
}

# Speed-ups over each baseline. Every other case must at least match torch.compile.
TARGETS: dict[str, dict[Case, dict[str, float]]] = {
    "cpu": {
        **{case: {"compile": 3} for case in ATTACHED.values() if case.batch == 1},
        DECODER: {"literal": 5, "eager": 5, "compile": 1.8},
        Case("club"): {"eager": 5, "compile": 1.8},
        Case("nwj"): {"eager": 4, "compile": 2.5},
        Case("nwj", batch=1024): {"eager": 50, "compile": 12},
        Case("loss"): {"eager": 1.8, "compile": 1.45},
        Case("l1out"): {"eager": 2.5, "compile": 1.2},
        Case("gaussian_skl"): {"eager": 4, "compile": 1.3},
        Case("gaussian_skl_pairs"): {"eager": 4, "compile": 1.3},
    },
    "cuda": {RECIPE: {"compile": 3}, Case("nwj", batch=2880): {"compile": 5}, Case("loss"): {"eager": 3, "compile": 1}},
}
HOST_TARGET = 2.75  # over eager
ATTACH_HOST_TARGET = 2  # over torch.compile
RECIPE_OVER_TOKENS = 4  # at most
DECODER_COPIES = 1.5  # of the sequence, at most, beside the critic's gradients
# On a GPU these, whose inputs exceed the cache, should reach this share of the copy bandwidth in device time.
STREAMING = dict.fromkeys([Case(op, batch=640) for op in ["club", "gaussian_skl", "gaussian_skl_pairs"]], 0.7)
STREAMING[_LONG_DECODERS] = 0.85
