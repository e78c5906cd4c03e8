"""Checks an installation: its fit to the NVIDIA driver, and every op against its float64 reference on every device."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from cibext import _nvidia
from cibext._bench import machine
from cibext._bench.cases import CRITICS, OPS, Case
from cibext._bench.race import ours
from cibext.ops import _native, _trial, build_info, l1out, token_roles

_DTYPES = ("float64", "float32", "float16", "bfloat16")
_WITHOUT = [(), ("logvar",), ("mu", "logvar"), ("logvar_p", "logvar_q")]  # each has kernels of its own


def _error(case: Case, device: torch.device) -> float:
    """The largest of the trials that the case's calls set off, or infinity if one failed. See ops/_trial.py."""
    arguments = case.arguments(device)
    if "module" in arguments and case.dtype == "float64":
        arguments["module"].double()
    variants = [dict.fromkeys(names) for names in _WITHOUT if set(names) <= arguments.keys()]
    variants += [{"reduction": "none"}] * (len(variants) > 1)
    with _trial.watching() as errors:
        for variant in variants:
            ours(case.op)(**arguments | variant)
        if case.fitted:
            ids = torch.ones(1, 2, dtype=torch.int64, device=device)
            absent = dict.fromkeys(["attention_mask", "labels", "question_mask", "cu_seqlens"])
            token_roles({"ids": ids, **absent}, ((1,), (), (), ()), 0, False)
        if case.op == "l1out" and l1out(arguments["t"][:, :0]) != 0:  # no trial is made for an empty input
            return math.inf
    return max(errors)


def _cases(op: str, dtype: str) -> list[Case]:
    """Sizes at which the op takes each of its kernels."""
    case = Case(op, batch=2, tokens=40, words=4, dim=24, hidden=40, dtype=dtype, ragged=True)
    if op == "decoder":
        return [replace(case, dim=1024).attached(), replace(case, dim=27)]
    if op in (*CRITICS, "score_bound"):
        return [replace(case, batch=8), replace(case, batch=136)]
    return [case, *[replace(case, dim=27)] * (op == "loss"), *[replace(case, tokens=1)] * (op == "l1out")]


def _check(op: str, device: torch.device) -> tuple[bool, str]:
    errors = {dtype: max(_error(case, device) for case in _cases(op, dtype)) for dtype in _DTYPES}
    words = (f"{dtype} {'wrong' if math.isinf(error) else f'{error:.0e}'}" for dtype, error in errors.items())
    return math.isfinite(sum(errors.values())), "  ".join(words)


def _devices() -> Iterator[torch.device]:
    yield torch.device("cpu")
    yield from (torch.device("cuda", index) for index in range(torch.cuda.device_count()))


def _version(text: str) -> _nvidia.Version:
    major, minor, *_ = text.split(".")
    return int(major), int(minor)


def _mismatch(driver: _nvidia.Driver) -> str | None:
    """Why this build cannot run on the driver's cards, and what mends it. It does not depend on torch seeing them."""
    built, cards = build_info(), driver.cards
    if not cards:
        return None
    if max(cards) < _nvidia.LEAST_CAPABILITY:
        return f"the CUDA kernels {_nvidia.TOO_OLD}. Set CIBEXT_REFERENCE=1 to run plain PyTorch."
    if not built["cuda_archs"]:
        problem: str | None = "this machine has a GPU, but cibext was built for the CPU alone"
    else:
        toolkit, archs = _version(built["cuda_version"]), list(map(_nvidia.Arch.parse, built["cuda_archs"]))
        if problem := _nvidia.driver_problem(driver, toolkit):
            problem = f"cibext was built with CUDA {_nvidia.dotted(toolkit)}. {problem}"
        elif missed := _nvidia.uncovered(driver, toolkit, archs):
            problem = (
                f"cibext was built for {' '.join(built['cuda_archs'])} with CUDA {_nvidia.dotted(toolkit)}, which this "
                f"driver cannot run on compute capability {_nvidia.dotted(*missed)}"
            )
    if problem and driver.cuda[0] < 12:
        return f"{problem}. Install driver 580 or later, and run `cibext doctor` again."
    return problem and f"{problem}. To mend it, run:\n\n  {_nvidia.mend(cards, driver)}"


def _why_no_gpu(driver: _nvidia.Driver | None) -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "this torch is built without CUDA"
    if driver and torch.version.cuda and (problem := _nvidia.driver_problem(driver, _version(torch.version.cuda))):
        return f"torch is built with CUDA {torch.version.cuda}. {problem}. Install that driver, or a torch for this one"
    return "torch sees none"


def answer_for(card: _nvidia.Version) -> bool:
    """Prints whether this build runs on a card of that compute capability, and with which driver."""
    built, name = build_info(), f"compute capability {_nvidia.dotted(card)}"
    if card < _nvidia.LEAST_CAPABILITY:
        print(f"No: the CUDA kernels {_nvidia.TOO_OLD}. Set CIBEXT_REFERENCE=1 to run plain PyTorch on such a card.")
        return False
    archs = list(map(_nvidia.Arch.parse, built["cuda_archs"]))
    if archs and (driver := _nvidia.driver_for(card, _version(built["cuda_version"]), archs)):
        print(f"Yes: this build, for {' '.join(built['cuda_archs'])}, runs on {name}. It needs {driver}.")
        return True
    print(f"No: this build is for {' '.join(built['cuda_archs']) or 'the CPU alone'}, and does not run on {name}.")
    print(f"To build for that card, run:\n\n  {_nvidia.mend([card], None)}")
    return False


def examine() -> bool:
    """Prints what was built and each op's relative error in values and gradients. Returns whether all passed."""
    if _native.REFERENCE:
        raise ValueError("CIBEXT_REFERENCE switches off the kernels that this command checks. Unset it.")
    driver = None if torch.version.hip else _nvidia.find_driver()
    about = machine.describe(torch.device("cpu")) | {
        "driver": driver and f"supports CUDA {_nvidia.dotted(driver.cuda)}",
        "gpus": driver and _nvidia.dotted(*driver.cards),
    }
    for key, value in about.items():
        if key != "device":
            print(f"{key:13} {(' '.join(value) if isinstance(value, list) else value) or 'none'}")
    mismatch = driver and _mismatch(driver)
    healthy = not mismatch
    for device in _devices():
        print(f"\n{device}: {machine.describe(device)['hardware']}")
        if torch.version.hip and device.type == "cuda":
            print("  There are no kernels for ROCm, so this GPU runs plain PyTorch.")
            continue
        try:
            for op in sorted(OPS, key="decoder".__ne__):
                passed, errors = _check(op, device)
                healthy &= passed
                print(f"  {'ok' if passed else 'WRONG':6}{op:20}{errors}")
        except RuntimeError as error:
            healthy = False
            print(f"  FAILED: {'see MISMATCH below' if mismatch and device.type == 'cuda' else error}")
    if not torch.cuda.is_available():
        print(f"\nNo GPU was checked: {_why_no_gpu(driver)}.")
    if mismatch:
        print(f"\nMISMATCH: {mismatch}")
    print("\nAll checks passed." if healthy else "\nSome checks FAILED.")
    return healthy
