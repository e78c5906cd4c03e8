"""The flags of `bench` and `doctor`. This file imports no toolkit."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import cibext

# Each takes several values. The defaults are those of `cases.Case`.
SIZES = {
    "batch": "batch size, which is also the number of rows that the critic scores (default: 64)",
    "tokens": "visual tokens per sample (default: 36)",
    "words": "text tokens per sample (default: 20)",
    "dim": "token width (default: 768)",
    "text_dim": "width of the text tokens, for --ops loss only (default: the same as --dim)",
    "hidden": "critic width, the size of its hidden layer (default: 384)",
}
_OPTIONS = {
    "upper": "the estimator of the two upper bounds on mutual information: club (default) or l1out",
    "lower": "the estimator of the lower bound: nwj (default), or another such as infonce. It also applies to "
    "--ops score_bound",
    "terms": "which terms to compute: full (default) for all four, compression for the two upper bounds, alignment for "
    "the lower bound and the symmetric KL divergence, or no_lower for all but the lower bound",
    "scope": "which tokens the upper bounds compare: sample (default) for those within each sample, or batch for all",
    "pairing": "what the critic scores: pooled (default) for each sample's mean tokens, or matched for each token with "
    "its nearest token in the other modality",
    "density": "the Gaussian assumed for each token: unit (default) for unit variance around the token, or learned for "
    "one that a small network predicts",
    "critic": "how an image and a question are scored: concat (default) for a network on the joined pair, dot for the "
    "dot product of two networks' outputs, or bilinear",
}
_HELP = {
    "--for": "instead of checking the ops, say whether this build runs on a card of this compute capability, such as "
    "8.0 for an A100, and which driver it needs",
    "--ops": "what to time (default: loss club nwj, or only the loss if --model or a CIBLoss option is given). 'loss' "
    "is CIBLoss on a tensor of visual tokens and a tensor of text tokens. 'decoder' is CIBLoss as a decoder VLM uses "
    "it: with normalize=True, on one sequence of the visual tokens, the text tokens and 25 answer tokens. The others "
    "are single ops: club, l1out, gaussian_skl, gaussian_skl_pairs, critic_scores, score_bound, and each lower bound, "
    "such as nwj",
    "--model": "time what `attach` would run on this transformers model: the loss at its widths, with the options that "
    "attach chooses and the critic's update. Give a hub name or a folder; only its config is read. For a decoder VLM "
    "the other defaults become --batch 1 --tokens 729 --words 46 --dtype bfloat16 --vary-length",
    "--critic-dim": "sum a wider input of the critic down to this many features (default: no limit)",
    "--detach-text": "give the text tokens no gradient",
    "--dtype": "the inputs' dtype (default: float32)",
    "--ragged": "mask some of the tokens or rows as padding",
    "--vary-length": "change the number of visual tokens by up to 3 at every call, as real batches do",
    "--queue": "keep this many earlier samples as extra negatives for the critic (default: 0)",
    "--normalize": "layer-normalise the tokens first, as --ops decoder always does",
    "--no-critic-embed": "leave out the linear layer that each side's mean token passes through before the critic",
    "--device": "where to run: cpu, cuda or cuda:N (default: cuda if torch sees a GPU)",
    "--no-compile": "skip the torch.compile baseline, whose compilation is most of the wait",
    "--json": "print every figure as JSON, in seconds and bytes",
    "--plot": "save a plot of time and memory against the first size that has several values. It needs matplotlib",
}


def _add(group: Any, flag: str, **settings: Any) -> None:
    group.add_argument(flag, help=_HELP[flag], **settings)


def _at_least(least: int) -> Any:
    def size(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= 2**31:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, up to 2^31, not {text!r}")
        return int(text)

    return size


def _capability(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", text)):
        raise argparse.ArgumentTypeError(f"must be a compute capability, such as 8.0 for an A100, not {text!r}")
    return int(found[1]), int(found[2])


def run(words: list[str]) -> int:
    args = parser()[0].parse_args(words)
    from cibext._bench import bench, doctor

    if args.command == "doctor":
        return 0 if (doctor.examine() if args.card is None else doctor.answer_for(args.card)) else 1
    bench.bench(args)
    return 0


def tell(kind: str, fault: object) -> None:
    """In one line, with no character that could drive a terminal."""
    message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(fault).split()))
    print(f"{kind}: {message}", file=sys.stderr, flush=True)


def parser() -> tuple[argparse.ArgumentParser, Any]:
    """That of `cibext` with these two commands, and its subparsers, to which the toolkit adds its own."""
    epilog = (
        "`cibext COMMAND --help` lists a command's flags. bench and doctor come with the core package. The other "
        'commands are the optional toolkit for visual question answering (VQA), whose packages `pip install ".[vqa]"` '
        "installs. Set CIBEXT_TRACEBACK=1 to see the traceback of an error."
    )
    top = argparse.ArgumentParser(prog="cibext", description=cibext.__doc__, epilog=epilog)
    top.add_argument("--version", action="version", version=f"cibext {cibext.__version__}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="command")
    bench = subparsers.add_parser(
        "bench",
        help="Time the ops against plain PyTorch at your own shapes.",
        description="Time one forward and one backward pass of cibext and of plain PyTorch on random inputs, after "
        "checking that they agree. The result is a table of times and peak memory, with a legend for its columns.",
        epilog="Example: cibext bench --ops decoder --batch 2 --tokens 256 1024 --dim 2048 --plot speed.png",
    )
    _add(bench, "--ops", nargs="+", metavar="OP")
    inputs = bench.add_argument_group("inputs", "Give a size or dtype several values to time every combination.")
    for size, meaning in SIZES.items():
        least = 1 if size == "batch" else 2
        inputs.add_argument(f"--{size.replace('_', '-')}", type=_at_least(least), nargs="+", metavar="N", help=meaning)
    flag: Any = {"action": "store_const", "const": True}
    _add(inputs, "--model", metavar="NAME")
    _add(inputs, "--dtype", nargs="+", choices=["float32", "bfloat16", "float16"])
    _add(inputs, "--ragged", **flag)
    _add(inputs, "--vary-length", **flag, dest="varying")
    options = bench.add_argument_group(
        "CIBLoss's options",
        "These apply to --ops loss and decoder. In Python, help(cibext.CIBLoss) explains them in full.",
    )
    for option, meaning in _OPTIONS.items():
        options.add_argument(f"--{option}", metavar="NAME", help=meaning)
    _add(options, "--queue", type=_at_least(0), metavar="N")
    _add(options, "--critic-dim", type=_at_least(1), metavar="N")
    _add(options, "--normalize", **flag)
    _add(options, "--detach-text", **flag)
    _add(options, "--no-critic-embed", action="store_const", const=False, dest="critic_embed")
    running = bench.add_argument_group("running and output")
    _add(running, "--device")
    _add(running, "--no-compile", action="store_true")
    _add(running, "--json", action="store_true")
    _add(running, "--plot", type=Path, metavar="FILE")
    doctor = subparsers.add_parser(
        "doctor",
        help="Show what was built, and check every op on every device.",
        description="Show what was built, and check the installation. Each kernel runs on the CPU and on every GPU, in "
        "four dtypes, and its relative error in values and gradients is measured against plain PyTorch in float64. "
        "If the build does not match the NVIDIA driver or its cards, the output says how to rebuild it. The exit "
        "status is 1 if any check fails.",
    )
    _add(doctor, "--for", type=_capability, metavar="X.Y", dest="card")
    return top, subparsers
