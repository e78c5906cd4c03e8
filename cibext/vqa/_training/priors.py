"""How often each answer is the right one for each type of question in training, and dividing that out of the scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cibext.vqa._data.records import Question, fold, type_of
from cibext.vqa._data.rows import read_json
from cibext.vqa._messages import SettingError, some, warn
from cibext.vqa._training.targets import best_answer

# Under "type" by the data's question type, and under "words" by the question's first words: each answer's weight.
Priors = Mapping[str, Mapping[str, Mapping[str, float]]]

_PLAUSIBLE = 0.1  # of the likeliest token's probability. Without a limit, any rare answer's token could win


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


def types_of(priors: Priors, questions: Sequence[Question]) -> list[tuple[str, str] | None]:
    """Where each question's prior is in `priors`; None for a type that training lacks."""
    keys = [next(((kind, name) for kind, name in _names(q).items() if priors[kind].get(name)), None) for q in questions]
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


def token_correction(priors: Priors, strength: float, spell: Callable[[str], list[int]]) -> Callable:
    """A function of some rows' `types_of`, the tokens generated so far and the next token's scores, to new scores.

    A token gains `strength` times log(largest count / its count), among the type's training answers that begin as the
    generated one does. One that no such answer has gains nothing.
    """
    spell = cache(spell)

    @cache
    def counts(key: tuple[str, str]) -> dict[tuple[int, ...], Counter[int]]:
        following: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for answer, weight in priors[key[0]][key[1]].items():
            for place, token in enumerate(tokens := spell(answer)):
                following[tuple(tokens[:place])].update({token: weight})
        return following

    def correct(keys: Sequence[tuple[str, str] | None], generated: Tensor, scores: Tensor) -> Tensor:
        scores = scores.masked_fill(scores < scores.amax(1, keepdim=True) + math.log(_PLAUSIBLE), -math.inf)
        for row, key, tokens in zip(scores, keys, generated.tolist(), strict=True):
            if seen := key and counts(key).get(tuple(tokens)):
                weights = row.new_tensor(list(seen.values()))
                row[list(seen)] -= strength * (weights / weights.max()).log()
        return scores

    return correct
