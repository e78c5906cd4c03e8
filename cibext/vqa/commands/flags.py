"""Flags that several sub-commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cibext.vqa.readers import BENCHMARKS, read_questions, select_split
from cibext.vqa.records import Question


def command(subparsers: Any, name: str, run: Callable[[Namespace], int | None], summary: str) -> ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def finite_number(text: str) -> float:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            limits = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return finite_number


COUNT, WHOLE, AMOUNT = number(int, 1), number(int, 0), number(float, 0)


def paths(parser: Any, flag: str, text: str, *, required: bool = False, metavar: str = "FILE") -> None:
    parser.add_argument(
        flag, type=Path, nargs="+", action="extend", default=[], required=required, metavar=metavar, help=text
    )


def question_flags(parser: ArgumentParser, default_split: str, *, need_annotations: bool = True) -> Any:
    group = parser.add_argument_group("data")
    paths(group, "--annotations", "files with the answers, or a whole set in one file", required=need_annotations)
    paths(group, "--questions", "files with the questions, where the benchmark keeps them apart")
    group.add_argument(
        "--benchmark",
        type=lambda name: name.lower().replace("_", "-"),
        choices=BENCHMARKS,
        metavar="NAME",
        help=f"{', '.join(BENCHMARKS)} (default: recognised from the fields)",
    )
    group.add_argument("--split", help=f"a part of a file that holds several, or all (default: {default_split})")
    return group


def image_flags(group: Any) -> None:
    paths(group, "--features", "feature stores, h5 files or folders of npz files", metavar="PATH")
    paths(group, "--images", "folders of pictures", metavar="FOLDER")


def grid_flags(group: Any) -> None:
    group.add_argument("--network", default="microsoft/resnet-18", help="image model for grid features (%(default)s)")
    group.add_argument("--grid", type=number(int, 1, 32), default=6, help="cells along each side (%(default)s)")


def loader_flags(group: Any, batch: str = "questions at a time") -> None:
    group.add_argument("--batch-size", type=COUNT, default=64, help=f"{batch} (%(default)s)")
    group.add_argument("--workers", type=WHOLE, default=0, help="processes that read batches (%(default)s)")


def load_questions(args: Namespace, default_split: str) -> list[Question]:
    questions = read_questions(args.annotations, questions=args.questions, benchmark=args.benchmark)
    return select_split(questions, args.split, default_split)


def check_output(args: Namespace, output: Path) -> None:
    """Fails before the work rather than after it, and never writes over an input."""
    inputs = [
        path for value in vars(args).values() if isinstance(value, list) for path in value if isinstance(path, Path)
    ]
    if output.is_dir() or output.resolve() in {path.resolve() for path in inputs}:
        raise ValueError(f"{output} is a folder or one of the inputs; name a file to write")
    output.parent.mkdir(parents=True, exist_ok=True)
