"""The questions and files that the commands' settings name."""

import os
from collections.abc import Sequence
from pathlib import Path

from cibext.vqa._config import Data
from cibext.vqa._data.questions import read_questions, select_split, split_sizes
from cibext.vqa._data.records import Question
from cibext.vqa._messages import say, some


def read_all(data: Data, *, require_images: bool = True) -> list[Question]:
    options = {"benchmark": data.benchmark, "columns": data.columns(), "require_images": require_images}
    return read_questions(data.annotations, questions=data.questions, **options)  # type: ignore[arg-type]


def read_split(data: Data, default: str) -> tuple[list[Question], list[Question]]:
    """The questions of the chosen split, and all of them."""
    everything = read_all(data)
    return keep(everything, select_split(everything, data.split, default)), everything


def read_training(data: Data, paths: Sequence[Path]) -> list[Question]:
    everything = read_questions(paths, columns=data.columns()) if paths else []
    if len(splits := {question.split for question in everything}) > 1 and "train" not in splits:
        raise ValueError(f"{some(paths)} holds several splits ({split_sizes(everything)}), and none is named train")
    return keep(everything, select_split(everything, None, "train"))


def keep(questions: list[Question], chosen: list[Question]) -> list[Question]:
    """Says which splits are used and which are not."""
    if len(chosen) < len(questions):
        used = {question.split for question in chosen}
        others = [question for question in questions if question.split not in used]
        say(f"questions: {split_sizes(chosen)}. Left out: {split_sizes(others)}")
    return chosen


def named(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path under the shortest name that tells it from the others."""
    for name_of in (lambda path: path.name.removesuffix(".json"), lambda path: path.parent.name):
        found = {name_of(path.resolve()): path for path in paths}
        if len(found) == len(paths):
            return found
    return {str(path): path for path in paths}


def one_process() -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("this command runs in one process: start it without torchrun")
