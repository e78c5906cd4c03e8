"""The `bench` command: from its flags to cases, and from their races to a table."""

import argparse
import itertools
import json
import math
import sys
import warnings
from typing import Any

import torch

from cibext._bench import machine
from cibext._bench.cases import CRITICS, LOSS_OPTIONS, LOSSES, OPS, USUAL_DECODER, Case
from cibext._bench.race import BASELINES, Race, require_room
from cibext._bench.table import legend, table
from cibext._bounds import BOUNDS

_MOST_CASES = 200
_ROUNDS = 9
_UNSTEADY = "warning: these rounds varied by more than 1.5×. Is something else using the machine?"
_SIZES = {  # the flags that take several values, with their labels in a plot
    "batch": "batch size",
    "tokens": "visual tokens per sample",
    "words": "text tokens per sample",
    "dim": "token width",
    "text_dim": "width of the text tokens",
    "hidden": "critic width",
}
_FLAGS = {"varying": "--vary-length", "critic_embed": "--no-critic-embed"}  # those not named after their field
_FIRST_RELEASE = ("batch", "tokens", "words", "dim", "hidden", "ragged")  # any op has always accepted these


def _flag(field: str) -> str:
    return _FLAGS.get(field, f"--{field.replace('_', '-')}")


def _device(name: str) -> torch.device:
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in present:
        raise ValueError(f"--device {name} is not here; choose from {', '.join(present)}")
    if ":" in name:
        torch.cuda.set_device(name)
    return torch.device(name)


def _of_model(name: str) -> tuple[str, dict[str, list[int]]]:
    """The loss that suits the model, and its sizes. A decoder projects its image tokens to the text's width."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as GENERATIVE

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise ValueError(f"--model {name}: {error}") from error
    text = config.get_text_config()
    width = getattr(text, "hidden_size", None)
    if not isinstance(width, int):
        raise ValueError(f"--model {name}: its config has no hidden_size for the text; give the width with --dim")
    if config.model_type in GENERATIVE and not hasattr(text, "encoder_hidden_size"):  # which means cross-attention
        return "decoder", {"dim": [width]} | {name: [value] for name, value in USUAL_DECODER.items()}
    visual = getattr(getattr(config, "vision_config", None), "hidden_size", width)
    return "loss", {"dim": [visual]} | ({"text_dim": [width]} if visual != width else {})


def _cases(args: argparse.Namespace) -> list[Case]:
    given: dict[str, list[Any]] = {name: getattr(args, name) for name in (*_SIZES, "dtype") if getattr(args, name)}
    single = {name: getattr(args, name) for name in ("ragged", "varying", *LOSS_OPTIONS)}
    given |= {name: [value] for name, value in single.items() if value is not None}
    ops = args.ops or (["loss"] if given.keys() & {"text_dim", *LOSS_OPTIONS} else ["loss", "club", "nwj"])
    widths: dict[str, list[Any]] = {}
    if args.model:
        if given.keys() & {"dim", "text_dim"}:
            raise ValueError("--model sets the widths: leave out --dim and --text-dim")
        suited, widths = _of_model(args.model)
        ops, widths = args.ops or [suited], {name: x for name, x in widths.items() if name not in given}
    if unknown := [op for op in ops if op not in OPS]:
        raise ValueError(f"--ops {unknown[0]} is no op; choose from {', '.join(OPS)}")
    if args.pairing not in (None, "pooled", "matched"):
        raise ValueError(f"--pairing {args.pairing} has no baseline; choose pooled or matched")
    if args.lower not in (None, *BOUNDS):
        raise ValueError(f"--lower {args.lower} is no lower bound; choose from {', '.join(BOUNDS)}")
    if idle := given.keys() - {*_FIRST_RELEASE, *itertools.chain(*map(Case.fields_of, ops))}:
        raise ValueError(f"{_flag(min(idle))} has no effect on {' or '.join(ops)}")

    cases: list[Case] = []
    for op in ops:
        own = {name: values for name, values in (given | widths).items() if name in Case.fields_of(op)}
        if len(cases) + math.prod(map(len, own.values())) > _MOST_CASES:
            raise ValueError(f"these ops and sizes make more than {_MOST_CASES} cases: give fewer")
        if op in (*CRITICS, "score_bound") and 1 in own.get("batch", ()):
            raise ValueError(f"{op} compares samples, so it needs a --batch of at least 2; choose others with --ops")
        cases += [Case(op, **dict(zip(own, values, strict=True))) for values in itertools.product(*own.values())]
    if args.model:
        cases = [
            case.attached(given.keys() & {"hidden", *LOSS_OPTIONS}) if case.op in LOSSES else case for case in cases
        ]
    return list(dict.fromkeys(cases))


def bench(args: argparse.Namespace) -> None:
    for category in (DeprecationWarning, FutureWarning):  # torch.compile's, about torch's own code
        warnings.filterwarnings("ignore", category=category)
    device = _device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    cases = _cases(args)
    for case in cases:
        require_room(case, device)  # this also builds each loss, and so checks its options
    if args.plot:
        from cibext._bench import plot

        varied = (size for size in _SIZES if len({getattr(c, size) for c in cases if size in c.fields_of(c.op)}) > 1)
        if not (size := next(varied, "")):
            raise ValueError("--plot needs several values of one size, such as --tokens 64 256 1024")
        plot.check(args.plot, cases, size)

    machine.keep_freed_memory()
    ceilings, about, reports = machine.ceilings(device), machine.describe(device), []
    for number, case in enumerate(cases, 1):
        print(f"timing {number} of {len(cases)}: {case}", file=sys.stderr)
        race = Race(case, device, [name for name in BASELINES if name != "compile" or not args.no_compile])
        for _ in range(_ROUNDS):
            race.round()
        reports.append(race.report(ceilings))
        del race
        if any(x["q3"] > 1.5 * x["q1"] for x in reports[-1]["contenders"].values() if isinstance(x, dict)):
            print(_UNSTEADY, file=sys.stderr)
    title = f"Forward plus backward on {about['hardware']}, {about['threads']} CPU threads, torch {about['torch']}"
    if args.json:
        print(json.dumps({"machine": about | ceilings, "results": reports}, indent=1))
    else:
        print(title, table(reports), legend(reports), sep="\n\n")
    if args.plot:
        plot.draw(args.plot, reports, size, _SIZES[size], title)
