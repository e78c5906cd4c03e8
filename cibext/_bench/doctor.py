"""Checks an installation: every op against its float64 twin, on every device present."""

from collections.abc import Iterator
from typing import Any

import torch

from cibext import reference
from cibext._bench import machine
from cibext._bench.baselines import Eager
from cibext._bench.cases import LOSSES, OPS, Case
from cibext._bench.race import difference, make_step, ours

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


def examine() -> bool:
    """Prints what was built and each op's relative error in values and gradients. Returns whether all passed."""
    for key, value in machine.describe(torch.device("cpu")).items():
        if key != "device":
            print(f"{key:13} {(' '.join(value) if isinstance(value, list) else value) or 'none'}")
    healthy = True
    for device in _devices():
        print(f"\n{device}: {machine.describe(device)['hardware']}")
        try:
            for op in OPS:
                passed, errors = _check(op, device)
                healthy &= passed
                print(f"  {'ok' if passed else 'WRONG':6}{op:20}{errors}")
        except RuntimeError as error:
            healthy = False
            print(f"  FAILED: {error}")
    if not torch.cuda.is_available():
        print(
            f"\nNo GPU was checked: {'torch sees none' if torch.version.cuda else 'this torch is built without CUDA'}."
        )
    print("\nAll checks passed." if healthy else "\nSome checks FAILED.")
    return healthy
