"""Turns results files into tables and a plot: python -m benchmarks.report [FOLDER].

It prints every case and every target. Without a folder, it reads benchmarks/results and also rewrites the README and
the manual, which show the main cases, the losses and the missed targets.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.suite import ATTACHED, DECODER, HEADLINES, RECIPE, RECIPE_TOKENS, TARGETS
from benchmarks.targets import by_case, copies, median, verdicts
from cibext._bench.cases import Case
from cibext._bench.race import BASELINES
from cibext._bench.table import markdown, memory, number, speed_up
from cibext._formats import refuse_newer

FORMAT_VERSION = 3  # earlier ones lack some of the cases' options, and read as their defaults
RESULTS = Path(__file__).resolve().parent / "results"
README = RESULTS.parents[1] / "README.md"
MANUAL = RESULTS.parents[1] / "docs" / "benchmarks.md"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def _ratio(report: dict[str, Any], baseline: str) -> str:
    ratio = speed_up(report, baseline)
    return report["contenders"].get(baseline, "–") if ratio is None else f"{number(ratio)}×"


def _captured(report: dict[str, Any]) -> list[str]:
    """cibext's time as a CUDA graph, and its speed-up over the compiled baseline's graph."""
    ours = report["contenders"].get("cibext+graph")
    return [number(1e3 * ours["median"]) if ours else "–", _ratio(report, "compile+graph")]


def table(reports: list[dict[str, Any]]) -> str:
    """One row for each case, where `cibext bench` prints one for each contender."""
    graphs = any("cibext+graph" in report["contenders"] for report in reports)
    header = ["Op", "Shape", "Input", "ms", "Floor, ms", *[f"vs {name}" for name in BASELINES]]
    header += [*["Graph, ms", "vs compile's graph"] * graphs, "Memory: cibext / eager / compile"]
    rows = []
    for report in reports:
        case, results = Case(**report["case"]), report["contenders"]
        row = [case.op, case.shape, case.variant, number(1e3 * median(report)), number(1e3 * report["floor"])]
        row += [_ratio(report, name) for name in BASELINES] + _captured(report) * graphs
        peaks = [results.get(name) for name in ("cibext", "eager", "compile")]
        rows.append([*row, " / ".join(memory(x["peak_bytes"]) if isinstance(x, dict) else "–" for x in peaks)])
    return markdown(header, rows)


def _name(about: dict[str, Any]) -> str:
    """A virtual machine often gives several generations of processor one name."""
    return f"{about['hardware']} ({about['cpu_isa']})" if about["device"] == "cpu" else about["hardware"]


def _host_rows(document: dict[str, Any]) -> Iterator[str]:
    for name, seconds in document.get("host_seconds", {}).items():
        theirs = (document.get(f"{kind}_host_seconds", {}).get(name) for kind in ("eager", "compile"))
        yield f"| `{name}` | {1e6 * seconds:.0f} | {' | '.join(f'{x / seconds:.2f}×' if x else '–' for x in theirs)} |"


def _losses(report: dict[str, Any]) -> list[str]:
    ratios = {name: speed_up(report, name) for name in ("compile", "compile+graph")}
    return [f"{name} ({ratio:.2f}×)" for name, ratio in ratios.items() if ratio is not None and ratio < 1]


def _main_cases(document: dict[str, Any]) -> list[dict[str, Any]]:
    """What `attach` runs, the cases with a target, and those that lose to torch.compile."""
    device = document["machine"]["device"]
    graphed = [replace(RECIPE, varying=False)] * (device == "cuda")
    main = {*ATTACHED.values(), RECIPE_TOKENS, *graphed, *HEADLINES, *TARGETS[device]}
    return [report for case, report in by_case(document).items() if case in main or _losses(report)]


def _notes(document: dict[str, Any]) -> Iterator[str]:
    reports = by_case(document)
    losses = [f"{case}, {loss}" for case, report in reports.items() for loss in _losses(report)]
    yield f"- Cases measured: {len(reports)}. Lost to `torch.compile`: {'; '.join(losses) or 'none'}."
    if ratio := document.get("attach_over_tokens"):
        yield f"- `attach` at 1x800x4096 takes {ratio:.2f} times as long as its token kernels alone."
    if DECODER in reports and (peak := copies(reports[DECODER])) is not None:
        yield f"- At {DECODER.shape}, peak memory is {peak:.2f} times the input's size, plus the critic's gradients."
    if halves := document.get("bfloat16_over_float32", {}).values():
        yield f"- In {len(halves)} cases, bfloat16 takes {min(halves):.2f} to {max(halves):.2f} times float32's time."
    if step := document.get("lxmert_step_seconds"):
        yield (
            f"- The default loss and its optimiser step add {1e3 * step['regulariser']:.1f} ms to a full-size LXMERT "
            f"training step of {step['plain']:.3g} s: {step['regulariser'] / step['plain']:.2%}."
        )


def section(document: dict[str, Any], reports: list[dict[str, Any]]) -> str:
    about = document["machine"]
    compiler = about["compiler"] if about["device"] == "cpu" else f"CUDA {about['cuda_version']}"
    conditions = (
        f"cibext {about['cibext']}, {about['threads']} CPU threads, {compiler}, torch {about['torch']}, Python "
        f"{about['python']}. It copies {about['bytes_per_second'] / 1e9:,.0f} GB and does "
        f"{about['operations_per_second'] / 1e9:,.0f} billion multiply-adds a second."
    )
    host = list(_host_rows(document))
    host_table = "\n".join(["| Host cost | µs | vs eager | vs compile |\n|---|---|---|---|", *host]) if host else ""
    parts = [
        f"### {_name(about)}",
        conditions,
        "\n".join(_notes(document)),
        host_table,
        table(reports),
    ]
    return "\n\n".join(filter(None, parts))


def _for_the_manual(document: dict[str, Any]) -> str:
    found = (re.fullmatch(r"MISSED +(.*), for (.*)", line) for line in verdicts(document))
    missed = [f"- {line[1]} (target: {line[2]})" for line in found if line]
    targets = ["These ratios miss the targets in `benchmarks/suite.py`:", "\n".join(missed)] if missed else []
    return "\n\n".join([section(document, _main_cases(document)), *targets])


def headlines(document: dict[str, Any]) -> str:
    about, reports = document["machine"], by_case(document)
    where = f"{_name(about)}, {about['threads']} threads" if about["device"] == "cpu" else about["hardware"]
    graphs = about["device"] == "cuda"
    header = ["ms", "vs eager", "vs `torch.compile`", *["CUDA graph, ms", "vs compile's graph"] * graphs]
    rows = [
        f"| {where}, torch {about['torch'].partition('+')[0]} | {' | '.join(header)} |",
        "|---" * (1 + len(header)) + "|",
    ]
    for case, label in HEADLINES.items():
        if case in reports:
            ratios = [speed_up(reports[case], name) for name in ("eager", "compile")]
            cells = [number(1e3 * median(reports[case])), *[f"{number(x)}×" if x else "–" for x in ratios]]
            rows.append(f"| {label} | {' | '.join(cells + _captured(reports[case]) * graphs)} |")
    return "\n".join(rows)


def plot(documents: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10 * len(documents), 11), layout="constrained")
    for axes, document in zip(figure.subplots(1, len(documents), squeeze=False)[0], documents, strict=True):
        reports = sorted(document["results"], key=lambda report: report["case"]["op"], reverse=True)
        for name, marker in (("eager", "s"), ("compile", "o"), ("compile+graph", "^")):
            ratios = [speed_up(report, name) or float("nan") for report in reports]
            if any(name in report["contenders"] for report in reports):
                axes.plot(ratios, [str(Case(**report["case"])) for report in reports], marker, label=f"over {name}")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="speed-up, forward plus backward", title=_name(document["machine"]))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(path, dpi=80)


def load(folder: Path) -> list[dict[str, Any]]:
    documents = []
    for path in [path for device in TARGETS for path in sorted(folder.glob(f"{device}-*.json"))]:
        documents.append(json.loads(path.read_bytes()))
        refuse_newer(path, documents[-1]["format_version"], FORMAT_VERSION)
    return sorted(documents, key=_release, reverse=True)


def _release(document: dict[str, Any]) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", document["machine"]["cibext"])]


def newest(documents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the latest release that was measured on their kind of device."""
    latest = {document["machine"]["device"]: _release(document) for document in reversed(documents)}
    return [document for document in documents if _release(document) == latest[document["machine"]["device"]]]


def pages(documents: list[dict[str, Any]]) -> dict[Path, str]:
    """The README and the manual's page, with their tables made from `documents`."""

    def rewritten(page: Path, parts: Iterator[str]) -> str:
        text = "\n\n".join(parts) + "\n"
        return GENERATED.sub(lambda _: text, page.read_text(encoding="utf-8"))

    return {
        README: rewritten(README, map(headlines, newest(documents))),
        MANUAL: rewritten(MANUAL, map(_for_the_manual, documents)),
    }


def main(folder: Path | None) -> None:
    documents = load(folder or RESULTS)
    if not documents:
        sys.exit(f"no results files in {folder}")
    for document in documents:
        print(section(document, document["results"]), "\n".join(verdicts(document)), sep="\n\n", end="\n\n")
    if folder is None:
        for page, text in pages(documents).items():
            page.write_text(text, encoding="utf-8")
        plot(newest(documents), MANUAL.parent / "images" / "speed.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
