"""Compares a results file with the targets in `suite.py`."""

from collections.abc import Iterator
from typing import Any

from benchmarks import suite
from benchmarks.suite import DECODER, DECODER_COPIES, HOST_TARGET, STREAMING, TARGETS
from cibext._bench.cases import Case
from cibext._bench.table import speed_up


def by_case(document: dict[str, Any]) -> dict[Case, dict[str, Any]]:
    return {Case(**report["case"]): report for report in document["results"]}


def median(report: dict[str, Any]) -> float:
    return report["contenders"]["cibext"]["median"]


def device_time(report: dict[str, Any]) -> float:
    """Without the host's work, where the case was captured as a CUDA graph."""
    return report["contenders"].get("cibext+graph", report["contenders"]["cibext"])["median"]


def copies(report: dict[str, Any]) -> float | None:
    """Peak memory, without the critic's gradients, in units of the input."""
    case, peak = Case(**report["case"]), report["contenders"]["cibext"]["peak_bytes"]
    return None if peak is None else (peak - 4 * case.weights) / case.input_bytes


def _line(what: str, value: float | None, target: float, *, at_most: bool = False) -> str:
    if value is None:
        return f"not run  {what}"
    met = value <= target if at_most else value >= target
    return f"{'met' if met else 'MISSED':9}{what}: {value:.2f}, for at {'most' if at_most else 'least'} {target}"


def verdicts(document: dict[str, Any]) -> Iterator[str]:
    device, reports = document["machine"]["device"], by_case(document)
    for case, targets in TARGETS[device].items():
        for name, target in targets.items():
            yield _line(f"{case} over {name}", speed_up(reports[case], name) if case in reports else None, target)
    for name, seconds in document.get("eager_host_seconds", {}).items():
        yield _line(f"host cost of {name} over eager", seconds / document["host_seconds"][name], HOST_TARGET)
    for name, seconds in document.get("compile_host_seconds", {}).items():
        yield _line(
            f"host cost of {name} over compile", seconds / document["host_seconds"][name], suite.ATTACH_HOST_TARGET
        )
    yield _line(
        "attach over its token kernels", document.get("attach_over_tokens"), suite.RECIPE_OVER_TOKENS, at_most=True
    )
    peak = copies(reports[DECODER]) if DECODER in reports else None
    yield _line("copies of the decoder's sequence", peak, DECODER_COPIES, at_most=True)
    for name, ratio in document.get("bfloat16_over_float32", {}).items():
        yield _line(f"{name}, bfloat16's time over float32's", ratio, 1, at_most=True)
    for case, target in STREAMING.items() if device == "cuda" else ():
        share = reports[case]["floor"] / device_time(reports[case]) if case in reports else None
        yield _line(f"{case}, share of the copy bandwidth", share, target)
    step = document.get("lxmert_step_seconds")
    yield _line(
        "percent of an LXMERT step", 100 * step["regulariser"] / step["plain"] if step else None, 1, at_most=True
    )
