"""Trying each kind of kernel once on a card, before a run relies on it. `cibext doctor` runs the same trials.

A trial runs the kernels on a small random input, and compares what they give with an answer from the CPU. It does so
several times, planning for cards of other sizes, so that the small input takes the tile shapes of a large one too. An
op that fails is distrusted on that card from then on, and its callers use the reference.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cibext import _torch
from cibext._version import __version__
from cibext.ops import _native

# From a generator: what the kernels give, as a function of the device, what they should give, and how many of
# those tensors are gradients.
Trial = Callable[[torch.Generator], tuple[Callable[[torch.device], Sequence[Tensor]], Sequence[Tensor], int]]

_MULTIPROCESSORS = (0, 1, 4, 12, 36)  # 0 is the card's own number
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
plan_caches: dict[Hashable, dict[Any, Any]] = {}  # emptied when a verdict changes
_passed: set[Hashable] = set()
_distrusted: set[tuple[str, torch.device]] = set()
_watched: list[float] | None = None


def is_due(device: torch.device) -> bool:
    """Whether calls there need a trial. A trial's own do not."""
    return (_watched is not None or _native.is_card(device)) and _native.planning_for.get() is None


def trusted(op: str, device: torch.device, kind: Hashable, trial: Trial) -> bool:
    """Whether that kind of call may use the kernels. While a CUDA graph is captured, one without a trial may not."""
    if not is_due(device):
        return True
    if (op, device) in _distrusted or (op, device, kind) in _passed or is_capturing(device):
        return (op, device) not in _distrusted and (op, device, kind) in _passed
    if device.type == "cuda":
        _native.cuda_kernels(device.index)  # a build that does not fit the card is an error, with its remedy
    try:
        # Rounding can flip a ReLU of the critic. That is a matter of the draw, so only a fault shows on both.
        error, excess = _attempt(trial, device, 0)
        error, excess = (error, excess) if excess <= 1 else _attempt(trial, device, 1)
        fault = None if excess <= 1 else f"is {error:.2g} off the right result"
    except RuntimeError as failure:
        error, fault = torch.nan, f"failed ({failure})"
    if _watched is not None:
        _watched.append(error if fault is None else torch.inf)
    if fault is None:
        _passed.add((op, device, kind))
        return True
    _distrusted.add((op, device))
    _forget_plans()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    warnings.warn(
        f"On {card}, cibext's kernel for {op.lstrip('_')} {fault} on a test input. cibext {__version__} goes on "
        "without it, which gives the right results but takes longer. Please report this, with the output of "
        "`cibext doctor`.",
        stacklevel=2,
    )
    return False


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def watching() -> Iterator[list[float]]:
    """Repeats every trial, on the CPU too. The list gains each one's relative error, or infinity if it failed."""
    global _watched
    _passed.clear()
    _distrusted.clear()
    _forget_plans()
    try:
        yield (_watched := [])
    finally:
        _watched = None


def errors(results: Sequence[Tensor], expected: Sequence[Tensor], gradients: int) -> Tensor:
    """Each tensor's, relative to its norm. The last so many are gradients of one value.

    A single number may be 0, so it is measured against at least 1. A gradient may cancel to 0, as a bias's does under
    InfoNCE, so it is measured against at least a tenth of the largest.
    """
    sizes = [x.double().nan_to_num(neginf=0).norm().clamp(min=1 if x.numel() == 1 else 1e-30) for x in expected]
    largest = max([x.double().norm() for x in expected[len(expected) - gradients :]], default=0)
    found = []
    for place, (got, wanted, size) in enumerate(zip(results, expected, sizes, strict=True), gradients - len(sizes)):
        got, wanted = got.to(wanted.device).double(), wanted.double()
        gap = (got - wanted).where(got != wanted, 0).norm()  # a row's terms may be −∞
        found.append((gap / max(size, largest / 10 * (place >= 0))).item())
    return torch.tensor(found, dtype=torch.float64, device="cpu")


def against_cpu(function: Callable[..., Sequence[Tensor]], draw: Callable[[torch.Generator], list[Any]]) -> Trial:
    """For kernels without a derivative: the CPU's give the answer. `function` may change its arguments."""

    def trial(generator: torch.Generator) -> Any:
        args = draw(generator)

        def run(device: torch.device) -> Sequence[Tensor]:
            return function(*[x.to(device, copy=True) if isinstance(x, Tensor) else x for x in args])

        return run, run(torch.device("cpu")), 0

    return trial


def _attempt(trial: Trial, device: torch.device, seed: int) -> tuple[float, float]:
    """The largest error, and the largest in units of its tolerance."""
    found = []
    with _torch.own_graph(), _torch.exact_products(), torch.device("cpu"), _native.planning(_native.REAL_CPU):
        run, expected, gradients = trial(torch.Generator().manual_seed(seed))
        for count in _MULTIPROCESSORS if _native.is_card(device) else (0,):
            with _native.planning(count):
                found.append(errors(results := run(device), expected, gradients))
        worst = torch.stack(found).amax(0)
        limits = torch.tensor([_TOLERANCES.get(x.dtype, 1e-30) for x in results], dtype=torch.float64)
    return worst.max().item(), (worst / limits).max().item()


def _forget_plans() -> None:
    for plans in plan_caches.values():
        plans.clear()
