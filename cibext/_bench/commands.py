"""The `bench` and `doctor` commands."""

import argparse
import json
import sys
from typing import Any

import torch

from cibext._bench import doctor, machine
from cibext._bench.cases import OPS, Case
from cibext._bench.race import BASELINES, Race
from cibext._bench.table import table

_SIZES = {
    "batch": "samples, which are also the critic's rows",
    "tokens": "visual tokens per sample",
    "words": "text tokens per sample",
    "dim": "token width",
    "hidden": "critic width",
}


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 2, not {text!r}")
    return int(text)


def _device(name: str) -> torch.device:
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in present:
        raise ValueError(f"--device {name} is not here; choose from {', '.join(present)}")
    if ":" in name:
        torch.cuda.set_device(name)
    return torch.device(name)


def _bench(args: argparse.Namespace) -> None:
    device = _device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    machine.keep_freed_memory()
    ceilings, about, reports = machine.ceilings(device), machine.describe(device), []
    for op in args.ops:
        case = Case(op, **{size: getattr(args, size) for size in _SIZES}, dtype=args.dtype, ragged=args.ragged)
        print(f"timing {case}", file=sys.stderr)
        race = Race(case, device, [name for name in BASELINES if name != "compile" or not args.no_compile])
        for _ in range(7):
            race.round()
        reports.append(race.report(ceilings))
    if args.json:
        print(json.dumps({"machine": about | ceilings, "results": reports}, indent=1))
    else:
        print(f"Forward plus backward on {about['hardware']}, {about['threads']} CPU threads, torch {about['torch']}\n")
        print(table(reports))


def register(subparsers: Any) -> None:
    bench = subparsers.add_parser("bench", help="time the ops against plain PyTorch at your own shapes")
    bench.add_argument(
        "--ops",
        nargs="+",
        choices=OPS,
        default=["loss", "club", "nwj"],
        metavar="OP",
        help=f"any of {', '.join(OPS)} (default: loss club nwj). loss is the default CIBLoss; decoder is that with "
        "normalize=True, on one sequence of the visual tokens, the text tokens and 25 more",
    )
    for size, meaning in _SIZES.items():
        bench.add_argument(
            f"--{size}", type=_size, default=getattr(Case, size), help=f"{meaning} (default: %(default)s)"
        )
    bench.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    bench.add_argument("--ragged", action="store_true", help="mask some rows")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    bench.add_argument("--no-compile", action="store_true", help="skip torch.compile, which is most of the wait")
    bench.add_argument("--json", action="store_true", help="print every figure as JSON")
    bench.set_defaults(run=_bench)
    check = subparsers.add_parser("doctor", help="show what was built and check every op on every device")
    check.set_defaults(run=lambda args: 0 if doctor.examine() else 1)
