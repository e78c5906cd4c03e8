"""How often each answer is the right one for each type of question in training, and dividing that out of the scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cibext.vqa._data.records import Question, fold, type_of
from cibext.vqa._data.rows import read_json
from cibext.vqa._messages import SettingError, some, warn
from cibext.vqa._training.targets import best_answer

# Under "type" by the data's question type, and under "words" by the question's first words: each answer's weight.
Priors = Mapping[str, Mapping[str, Mapping[str, float]]]


def _names(question: Question) -> dict[str, str]:
    names = {"type": question.question_type, "words": type_of(replace(question, question_type=None)) or "?"}
    return {kind: fold(name) for kind, name in names.items() if name}


def count(questions: Sequence[Question], targets: Sequence[Mapping[int, float]], answers: Sequence[str]) -> Priors:
    priors: dict[str, dict[str, Counter[str]]] = {"type": defaultdict(Counter), "words": defaultdict(Counter)}
    for question, target in zip(questions, targets, strict=True):
        for kind, name in _names(question).items():
            priors[kind][name].update({answers[answer]: weight for answer, weight in target.items() if weight})
    return priors


def count_written(questions: Sequence[Question]) -> Priors:
    """Of the answers as a generative model is taught to write them."""
    answers = [best_answer(question, str.strip) or "" for question in questions]
    return count(questions, [{index: 1} for index in range(len(answers))], answers)


def recorded(run: Path) -> Priors:
    if not (run / "priors.json").exists():
        raise SettingError(f"{run} does not record its training answers", "give {train_annotations}")
    return read_json(run / "priors.json")


def type_in(priors: Priors, question: Question) -> tuple[str, str] | None:
    """Where a question's prior is in `priors`; None for a type that training lacks."""
    return next(((kind, name) for kind, name in _names(question).items() if priors[kind].get(name)), None)


def types_of(priors: Priors, questions: Sequence[Question]) -> list[tuple[str, str] | None]:
    """`type_in` for all that a command asks, with a word on those that it cannot correct."""
    keys = [type_in(priors, question) for question in questions]
    if unknown := [type_of(q) for q, key in zip(questions, keys, strict=True) if key is None]:
        message = f"{len(unknown):,} questions are of types that training lacks ({some(dict.fromkeys(unknown))})"
        if len(unknown) == len(questions):
            raise ValueError(f"{message}, so there is no prior to correct")
        warn(f"{message}: their answers are not corrected")
    return keys


def log_prior(priors: Priors, questions: Sequence[Question], answers: Sequence[str]) -> Callable:
    """A function that gives log p(answer | type), up to a constant, for the questions at some positions.

    An answer that a type never had in training counts as its commonest: having no prior earns it no bonus.
    """
    keys, columns = types_of(priors, questions), {answer: column for column, answer in enumerate(answers)}
    rows = {key: torch.zeros(len(answers)) for key in set(keys)}
    for key in filter(None, rows):
        weights = torch.tensor(list((seen := priors[key[0]][key[1]]).values()))
        rows[key][[columns[answer] for answer in seen]] = (weights / weights.max()).log()
    return lambda samples: torch.stack([rows[keys[sample]] for sample in samples])
