"""Checks an installation: its fit to the NVIDIA driver, and every op against its float64 reference on every device."""

from collections.abc import Iterator
from typing import Any

import torch

from cibext import _nvidia, reference
from cibext._bench import machine
from cibext._bench.baselines import Eager
from cibext._bench.cases import LOSSES, OPS, Case
from cibext._bench.race import difference, make_step, ours
from cibext.ops import build_info

# Half-precision gradients are rounded once.
_TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}


@machine.exact_products()
def _error(case: Case, device: torch.device) -> float:
    arguments: dict[str, Any] = case.arguments(device)
    exact: dict[str, Any] = case.arguments(torch.device("cpu"))
    exact |= {name: x.detach().double().requires_grad_() for name, x in exact.items() if getattr(x, "requires_grad", 0)}
    if case.op not in LOSSES:
        return difference(make_step(ours(case.op), arguments)(), make_step(getattr(reference, case.op), exact)())
    exact["module"].double().beta = 1.0
    arguments["module"].to(torch.promote_types(getattr(torch, case.dtype), torch.float32)).beta = 1.0
    return difference(make_step(ours(case.op), arguments)(), make_step(getattr(Eager(), case.op), exact)())


def _check(op: str, device: torch.device) -> tuple[bool, str]:
    cases = [Case(op, batch=8, tokens=6, words=4, dim=72, hidden=40, dtype=dtype, ragged=True) for dtype in _TOLERANCES]
    errors = {case.dtype: _error(case, device) for case in cases}
    passed = all(error <= _TOLERANCES[dtype] for dtype, error in errors.items())
    return passed, "  ".join(f"{dtype} {error:.0e}" for dtype, error in errors.items())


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
        return f"the CUDA kernels {_nvidia.TOO_OLD}. The functions in cibext.reference run on any device."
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


def examine() -> bool:
    """Prints what was built and each op's relative error in values and gradients. Returns whether all passed."""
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
        try:
            for op in OPS:
                passed, errors = _check(op, device)
                healthy &= passed
                print(f"  {'ok' if passed else 'WRONG':6}{op:20}{errors}")
        except RuntimeError as error:
            healthy = False
            print(f"  FAILED: {str(error).partition(' To mend it')[0] if mismatch else error}")  # said once, below
    if not torch.cuda.is_available():
        print(f"\nNo GPU was checked: {_why_no_gpu(driver)}.")
    if mismatch:
        print(f"\nMISMATCH: {mismatch}")
    print("\nAll checks passed." if healthy else "\nSome checks FAILED.")
    return healthy
