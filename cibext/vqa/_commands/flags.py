"""Flags that several sub-commands share."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from cibext.vqa._data.layouts import BENCHMARKS, COLUMNS
from cibext.vqa._data.questions import read_questions, select_split, split_sizes
from cibext.vqa._data.records import Prediction, Question
from cibext.vqa._messages import SettingError, say
from cibext.vqa._scoring.answers import METRICS
from cibext.vqa._scoring.matching import positions
from cibext.vqa._training.settings import GENERATIVE_BATCH, GRID, NETWORK, Loading, Settings

T = TypeVar("T")
ASKING = ("prompt", "image_size", "max_new_tokens")
MATCHING_NOTES = {
    "missing": "{:,} questions have no prediction and count as wrong",
    "unknown": "{:,} predictions are for other questions and were ignored",
    "reworded": "{:,} predictions quote other words than the question with their id; are they for this file?",
    "unchecked": "{:,} predictions are matched by row number alone, so a reordered table would go unnoticed",
}


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def command(subparsers: Any, name: str, run: Callable[[Namespace], str | None], summary: str) -> ArgumentParser:
    """`run` returns the line that the command ends with."""

    def run_and_report(args: Namespace) -> None:
        try:
            if (last_line := run(args)) is not None:
                say(last_line, result=True)
        except SettingError as error:
            raise ValueError(error.spelled(flag)) from None

    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run_and_report, run_quietly=run)
    return parser


def typed(kind: type[T], args: Namespace, **values: Any) -> T:
    """The dataclass `kind`, from the flags that have its fields' names and were given, and then `values`."""
    names = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(args).items() if name in names and value is not None} | values)


def number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def finite_number(text: str) -> float:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            limits = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return finite_number


COUNT, WHOLE, AMOUNT = number(int, 1), number(int, 0), number(float, 0)
SEED, STRENGTH = number(int, 0, 2**32 - 1), number(float, 0, 100)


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
    columns = parser.add_argument_group('columns, where yours have other names ("" for none)')
    for role in COLUMNS:
        columns.add_argument(flag(f"{role}_column"), metavar="NAME")
    return group


def image_flags(group: Any) -> None:
    paths(group, "--features", "feature stores, h5 files or folders of npz files", metavar="PATH")
    paths(group, "--images", "folders of pictures, unless the data holds its own", metavar="FOLDER")


def grid_flags(group: Any) -> None:
    group.add_argument("--network", help=f"image model for grid features ({NETWORK})")
    group.add_argument("--grid", type=number(int, 1, 32), help=f"cells along each side ({GRID})")


def loader_flags(group: Any, batch: str = "questions at a time") -> None:
    group.add_argument(
        "--batch-size", type=COUNT, help=f"{batch} ({Loading.batch_size}; generative: {GENERATIVE_BATCH})"
    )
    group.add_argument("--workers", type=WHOLE, help="processes that read batches (0)")


def asking_flags(group: Any) -> None:
    """How a generative model is asked."""
    group.add_argument(
        "--prompt", help="text with {question} in it (default: the question, and a plea for a short answer)"
    )
    group.add_argument("--image-size", type=number(int, 8, 8192), help="the most pixels along a picture's side")
    group.add_argument("--max-new-tokens", type=number(int, 1, 4096), help=f"of an answer ({Settings.max_new_tokens})")


def prior_flags(parser: ArgumentParser, data: Any) -> None:
    parser.add_argument(
        "--prior-correction",
        type=STRENGTH,
        metavar="T",
        help="classifiers: take T times log p(answer | question type) from each score; 1 removes the training prior",
    )
    paths(data, "--train-annotations", "the training set, for its answers' frequencies")


def metric_flag(parser: Any) -> None:
    parser.add_argument("--metric", choices=METRICS, help="as for cibext score")


def probe_flags(group: Any) -> None:
    group.add_argument("--probes", nargs="+", metavar="NAME", help="only these and clean, such as no_image typos")
    group.add_argument("--limit", type=COUNT, metavar="N", help="audit about N questions, of images drawn at random")
    metric_flag(group)


def one_process() -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("this command runs in one process: start it without torchrun")


def named(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path under the shortest name that tells it from the others."""
    for name_of in (lambda path: path.name.removesuffix(".json"), lambda path: path.parent.name):
        found = {name_of(path.resolve()): path for path in paths}
        if len(found) == len(paths):
            return found
    return {str(path): path for path in paths}


def refuse(args: Namespace, names: Sequence[str], kind: str) -> None:
    if given := [flag(name) for name in names if getattr(args, name, None) not in (None, [])]:
        raise ValueError(f"{', '.join(given)} would do nothing for {kind}")


def own_columns(args: Namespace, roles: Sequence[str] = tuple(COLUMNS)) -> dict[str, str]:
    return {role: name for role in roles if (name := getattr(args, f"{role}_column", None)) is not None}


def read_all(args: Namespace) -> list[Question]:
    return read_questions(
        args.annotations, questions=args.questions, benchmark=args.benchmark, columns=own_columns(args)
    )


def load_questions(args: Namespace, default_split: str) -> list[Question]:
    questions = read_all(args)
    return keep(questions, select_split(questions, args.split, default_split))


def predicted_questions(args: Namespace, predictions: Sequence[Prediction]) -> list[Question]:
    """Those of `--split`, or else of the splits that have predictions."""
    everything = read_all(args)
    questions = select_split(everything, args.split)
    if args.split is None and len({question.split for question in questions}) > 1:
        touched = {questions[at].split for at in positions(questions, predictions) if at is not None}
        questions = [question for question in questions if question.split in touched or not touched]
    return keep(everything, questions)


def training_questions(args: Namespace) -> list[Question]:
    if not args.train_annotations:
        return []
    return select_split(read_questions(args.train_annotations, columns=own_columns(args)), None, "train")


def keep(questions: list[Question], chosen: list[Question]) -> list[Question]:
    """Says which splits are used and which are not."""
    if len(chosen) < len(questions):
        used = {question.split for question in chosen}
        others = [question for question in questions if question.split not in used]
        note(f"questions: {split_sizes(chosen)}. Left out: {split_sizes(others)}")
    return chosen


def note(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        say(message)
