"""`cibext train`."""

import re
from collections.abc import Collection
from pathlib import Path

from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._commands.reading import keep, read_all
from cibext.vqa._config import Settings, required
from cibext.vqa._data.questions import read_questions, select_split
from cibext.vqa._data.records import Question, fold
from cibext.vqa._legacy import Legacy
from cibext.vqa._messages import some
from cibext.vqa._training.runs import RunFolder

VALIDATION_SPLITS = ("val", "valid", "validate", "validation", "dev")


class Train(Settings):
    """Fine-tune a model with CIB, D-VQA, both or neither. Repeat the command to resume a stopped run."""

    output: Path = required("the folder for the run: the model, its settings and its log")

    def run(self) -> str:
        from cibext.vqa._training import driver, kinds

        check_unowned(self.output)
        (settings := self.for_model(kinds.kind_of(self.model, self.backbone))).check()
        questions, held_out = questions_of(self, read_all(self), RunFolder(self.output).legacy())
        if self.split is None and (questions[0].split or "").startswith("test"):
            split = some([questions[0].split])
            raise ValueError(f"every question is of split {split}; to train on them all the same, give --split {split}")
        return driver.train(questions, held_out, self.output, settings)


def questions_of(
    settings: Settings, everything: list[Question], legacy: Legacy, also: Collection[str] = ()
) -> tuple[list[Question], list[Question]]:
    """Those to train on, and those to validate on. The splits `also` have another use, so are not called left out."""
    from cibext.vqa._audit.splits import hold_out

    wanted, questions, held_out = settings.validation, select_split(everything, settings.split, "train"), []
    if wanted is None:
        pass
    elif held_out := [question for question in everything if question.split == fold(wanted)]:
        if not (questions := [question for question in questions if question.split != fold(wanted)]):
            raise ValueError(f"--validation {wanted} leaves no question to train on")
    elif Path(wanted).exists():
        held_out = read_questions(wanted, questions=settings.validation_questions, columns=settings.columns())
        if len(splits := {question.split for question in held_out}) > 1:
            held_out = [question for question in held_out if question.split in VALIDATION_SPLITS]
        if not held_out:
            raise ValueError(f"{wanted} holds several splits ({some(splits)}), and none is named for validation")
    elif re.fullmatch(r"0?\.\d*[1-9]\d*", wanted):
        questions, held_out = hold_out(questions, float(wanted), by_name=legacy.share_by_name)
    else:
        there = some(sorted({question.split for question in everything if question.split})) or "none"
        raise ValueError(
            f"--validation {wanted} is no file, no share between 0 and 1, and no split (there are {there})"
        )
    used = {id(question) for question in (*questions, *held_out)}
    keep(everything, [question for question in everything if id(question) in used or question.split in also])
    return legacy.training(questions), held_out
