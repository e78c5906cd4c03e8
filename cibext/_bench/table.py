"""Benchmark reports as a Markdown table, which reads well in a terminal too."""

from collections.abc import Sequence
from typing import Any

from cibext._bench.cases import Case
from cibext._bench.race import BASELINES


def speed_up(report: dict[str, Any], baseline: str, ours: str = "cibext") -> float | None:
    theirs = report["contenders"].get(baseline)
    return theirs["median"] / report["contenders"][ours]["median"] if isinstance(theirs, dict) else None


def number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _ratio(report: dict[str, Any], baseline: str, ours: str = "cibext") -> str:
    ratio = speed_up(report, baseline, ours)
    return report["contenders"].get(baseline, "not run") if ratio is None else f"{number(ratio)}×"


def _mebibytes(result: Any) -> str:
    known = isinstance(result, dict) and result["peak_bytes"] is not None
    return f"{result['peak_bytes'] / 2**20:,.0f}" if known else "–"


def table(reports: Sequence[dict[str, Any]]) -> str:
    graphs = any("cibext+graph" in report["contenders"] for report in reports)
    header = ["Op", "Shape", "Input", "ms", "Floor, ms", *[f"vs {name}" for name in BASELINES]]
    rows = [[*header, *["Graph, ms", "vs compile's graph"] * graphs, "MiB: cibext / eager / compile"]]
    for report in reports:
        case, results = Case(**report["case"]), report["contenders"]
        row = [case.op, case.shape, case.variant]
        row += [number(1e3 * results["cibext"]["median"]), number(1e3 * report["floor"])]
        row += [_ratio(report, name) for name in BASELINES]
        if "cibext+graph" in results:
            row += [number(1e3 * results["cibext+graph"]["median"]), _ratio(report, "compile+graph", "cibext+graph")]
        elif graphs:
            row += ["not run"] * 2
        rows.append([*row, " / ".join(_mebibytes(results.get(name)) for name in ("cibext", "eager", "compile"))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
