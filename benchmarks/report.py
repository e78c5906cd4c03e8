"""Turns results files into the manual's tables and plot: python -m benchmarks.report [FOLDER].

The tables are always printed. The manual is rewritten only from its own folder, benchmarks/results.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.suite import CASES, STREAMING, TARGETS
from cibext._bench.cases import Case
from cibext._bench.table import speed_up, table

RESULTS = Path(__file__).resolve().parent / "results"
MANUAL = RESULTS.parents[1] / "docs" / "benchmarks.md"


def _median(report: dict[str, Any]) -> float:
    return report["contenders"]["cibext"]["median"]


def _against(ratio: float | None, target: float) -> str:
    if ratio is None:
        return "not measured"
    return f"{ratio:.2f}× ({'meets' if ratio >= target else '**misses**'} {target}×)"


def _verdicts(document: dict[str, Any]) -> Iterator[str]:
    device = document["machine"]["device"]
    reports = {Case(**report["case"]): report for report in document["results"]}
    yield "| Target | vs eager | vs compile |\n|---|---|---|"
    for case, targets in TARGETS[device].items():
        ratios = [speed_up(reports[case], name) if case in reports else None for name in ("eager", "compile")]
        yield f"| {case} | {' | '.join(map(_against, ratios, targets))} |"
    yield ""

    pairs = [("compile", "cibext"), ("compile+graph", "cibext+graph")]
    losses = [
        f"{case}, {name} ({ratio:.2f}×)"
        for case, report in reports.items()
        for name, ours in pairs
        if (ratio := speed_up(report, name, ours)) is not None and ratio < 1
    ]
    yield f"- Cases measured: {len(reports)} of {len(CASES)}. Lost to `torch.compile`: {'; '.join(losses) or 'none'}."
    halves = [
        f"{case.op} {case.shape} {_median(report) / _median(reports[wide]):.2f}"
        for case, report in reports.items()
        if case.dtype == "bfloat16" and (wide := replace(case, dtype="float32")) in reports
    ]
    if halves:
        yield f"- bfloat16 time over float32 time (target: at most 1): {'; '.join(halves)}."
    for case, target in STREAMING.items() if device == "cuda" else ():
        if case in reports:
            share = reports[case]["floor"] / _median(reports[case])
            yield f"- {case}: {share:.0%} of copy bandwidth (target: {target:.0%})."
    if "host_seconds" in document:
        costs = "; ".join(f"`{name}` {1e6 * seconds:.0f} µs" for name, seconds in document["host_seconds"].items())
        yield f"- Host cost of forward plus backward, on tiny tensors: {costs}."
    if step := document.get("lxmert_step_seconds"):
        yield (
            f"- The default loss and its optimiser step add {1e3 * step['regulariser']:.1f} ms to a full-size LXMERT "
            f"training step of {step['plain']:.3g} s: {step['regulariser'] / step['plain']:.2%} (target: under 1%)."
        )


def section(document: dict[str, Any]) -> str:
    about = document["machine"]
    kernels = about["cpu_isa"] if about["device"] == "cpu" else f"CUDA {about['cuda_version']}"
    conditions = (
        f"{about['threads']} CPU threads, {kernels} kernels, {about['compiler']}, torch {about['torch']}, Python "
        f"{about['python']}. Measured ceilings: {about['bytes_per_second'] / 1e9:,.0f} GB/s and "
        f"{about['operations_per_second'] / 1e9:,.0f} billion multiply-adds a second."
    )
    parts = [f"### {about['hardware']}", conditions, "\n".join(_verdicts(document)), table(document["results"])]
    return "\n\n".join(parts)


def plot(documents: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8 * len(documents), 9), layout="constrained")
    for axes, document in zip(figure.subplots(1, len(documents), squeeze=False)[0], documents, strict=True):
        reports = sorted(document["results"], key=lambda report: report["case"]["op"], reverse=True)
        for name, marker in (("eager", "s"), ("compile", "o")):
            ratios = [speed_up(report, name) or float("nan") for report in reports]
            axes.plot(ratios, [str(Case(**report["case"])) for report in reports], marker, label=f"over {name}")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="speed-up, forward plus backward", title=document["machine"]["hardware"])
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(path, dpi=80)


def load(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for device in TARGETS for path in sorted(folder.glob(f"{device}-*.json"))]


def main(folder: Path) -> None:
    documents = load(folder)
    if not documents:
        sys.exit(f"no results files in {folder}")
    text = "\n\n".join(map(section, documents))
    print(text)
    if folder.resolve() == RESULTS:
        generated = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)
        MANUAL.write_text(generated.sub(lambda _: text + "\n", MANUAL.read_text()))
        plot(documents, MANUAL.parent / "images" / "speed.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else RESULTS)
