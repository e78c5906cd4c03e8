"""Benchmark reports as a Markdown table, which reads well in a terminal too, and its legend."""

from collections.abc import Iterator, Sequence
from typing import Any

from cibext._bench.cases import CRITICS, Case

_CONTENDERS = {
    "cibext": "the fused kernels.",
    "literal": "the broadcast double sums of published code. Most of the gain over it is algebra.",
    "eager": "the fastest plain PyTorch that we know, with closed forms and float32 sums.",
    "compile": "torch.compile of eager.",
    "cibext+graph": "replayed as a CUDA graph, which times only the device. Other +graph rows are compared with it.",
}
_COLUMNS = {
    "ms": "the median time of one forward and one backward pass. With attach, the critic's update counts too.",
    "Spread": "the middle half of the timed rounds. Where two rows' spreads overlap, neither is clearly faster.",
    "Speed-up": "this row's time over cibext's. Above 1, cibext is faster.",
    "Memory": "the most that one call adds, gradients included. On a CPU it is good to about 100 KiB.",
    "floor": "an estimate of the least time, from this machine's copy and matrix rates. A CPU's cache can beat it.",
}
_SHAPES = {
    ("loss",): "samples x (visual + text tokens) x width.",
    ("decoder",): f"samples x tokens x width. The tokens are the visual, the text and {Case.answer} of an answer.",
    ("club", "l1out", "gaussian_skl", "gaussian_skl_pairs"): "samples x tokens x width.",
    CRITICS: "the critic's rows, one for each sample, and its width H.",
    ("score_bound",): "the matrix of scores.",
}


def speed_up(report: dict[str, Any], baseline: str) -> float | None:
    theirs, ours = report["contenders"].get(baseline), "cibext+graph" if "+" in baseline else "cibext"
    return theirs["median"] / report["contenders"][ours]["median"] if isinstance(theirs, dict) else None


def number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def memory(size: int | None) -> str:
    if size is None:
        return "–"
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{number(size / 1024**power)} {'KMG'[power - 1]}iB"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _rows(report: dict[str, Any]) -> Iterator[list[str]]:
    case = Case(**report["case"])
    about = [case.op, case.shape, case.variant]
    for name, result in report["contenders"].items():
        if isinstance(result, str):
            yield [*about, name, "–", "–", "–", result]
        else:
            median, low, high = (number(1e3 * result[key]) for key in ("median", "q1", "q3"))
            ratio = "" if name.startswith("cibext") else f"{number(speed_up(report, name) or 0)}×"
            yield [*about, name, median, f"{low} to {high}", ratio, memory(result["peak_bytes"])]
        about = [""] * len(about)
    yield [*about, "floor", number(1e3 * report["floor"]), "", "", ""]


def table(reports: Sequence[dict[str, Any]]) -> str:
    header = ["Op", "Shape", "Input", "Run by", "ms", "Spread", "Speed-up", "Memory"]
    return markdown(header, [row for report in reports for row in _rows(report)])


def legend(reports: Sequence[dict[str, Any]]) -> str:
    """What the table's words mean, for those that it has."""
    ops = list(dict.fromkeys(report["case"]["op"] for report in reports))
    shapes = {f"Shape of {op}": text for op in ops for kind, text in _SHAPES.items() if op in kind}
    ran = {name: text for name, text in _CONTENDERS.items() if any(name in report["contenders"] for report in reports)}
    lines = [f"- {word}: {text}" for word, text in (ran | _COLUMNS | shapes).items()]
    return "\n".join([*lines, "", "Before the timing, every row's value and gradients were checked against cibext's."])
