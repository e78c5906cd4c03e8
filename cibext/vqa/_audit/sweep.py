"""Training candidates over seeds, choosing one on validation, and testing the choice once.

A sweep's folder has `runs/NAME-SEED/`; `answers/`, what each model said to the probes; `shared/`, features and
encodings, which may be deleted; and `sweep.json`, with `format`, `version`, `cibext`, the `result`, and from the
moment that the test part is touched `tested`, a digest of what was tried. `Legacy` has the rules that older
sweeps keep.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from cibext.vqa import _identity
from cibext.vqa._audit import choice, probes
from cibext.vqa._audit.measures import Outcome, flatten, guessing
from cibext.vqa._config import Candidate, Choosing
from cibext.vqa._data.records import Question
from cibext.vqa._data.rows import read_json
from cibext.vqa._files import claimed, scratch_folder, write_json
from cibext.vqa._formats import Format
from cibext.vqa._legacy import Legacy
from cibext.vqa._messages import SettingError, say
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._training import driver
from cibext.vqa._training.answering import Model
from cibext.vqa._training.generative import generate
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import OWN_NAMES, questions_digest

FORMAT = Format("sweep", 5, "sweep.json")


def state_of(folder: Path) -> dict[str, Any]:
    return FORMAT.read(folder) if (folder / FORMAT.file).exists() else FORMAT.head()


def legacy_of(folder: Path) -> Legacy:
    return Legacy.of("sweep", state_of(folder)["version"])


@dataclass(frozen=True)
class Part:
    questions: Sequence[Question]
    shifted: Sequence[Question] = ()


@dataclass(frozen=True)
class Sweep:
    """`candidates` starts with "plain" and "blind". `held_out` is what each run validates on while it trains."""

    folder: Path
    candidates: Mapping[str, Candidate]
    seeds: Sequence[int]
    training: Sequence[Question]
    held_out: Sequence[Question]
    validation: Part
    test: Part | None
    rules: Choosing
    _remarks: dict[str, dict[str, float]] = field(default_factory=dict)  # on the answers of each run to each part

    def run(self) -> dict[str, Any]:
        for part in filter(None, (self.validation, self.test)):
            self._metric([*part.questions, *part.shifted])  # fails now if they cannot be scored
        with claimed(self.folder, FORMAT.file):
            write_json(self.folder / FORMAT.file, state := state_of(self.folder))
            if state.get("tested", self._plan()) != self._plan():
                raise SettingError(
                    f"{self.folder} has used its test part, and a choice made after that would not be a fair one",
                    "repeat its command, or choose another {output} and new test data",
                )
            result = self._choose()
            if self.test is not None:
                write_json(self.folder / FORMAT.file, state := state | {"tested": self._plan(), "result": result})
                wanted = "plain", "blind", result["choice"], *self.rules.test_also
                tested = [name for name in self.candidates if name in wanted]
                scores = {name: [self._audit(name, seed, "test", self.test) for seed in self.seeds] for name in tested}
                result["test"] = choice.against_plain(scores)
            result["remarks"] = {run: found for run, found in self._remarks.items() if found}
            write_json(self.folder / FORMAT.file, state | {"result": result})
        return result

    def run_of(self, name: str, seed: int) -> Path:
        """Candidates that differ only when they predict share their runs."""
        return self.folder / "runs" / f"{self._trainer_of(name)}-{seed}"

    def _trainer_of(self, name: str) -> str:
        trainings = {other: (replace(c, prior_correction=None), c.recorded()) for other, c in self.candidates.items()}
        return next(other for other, training in trainings.items() if training == trainings[name])

    def _settings(self, name: str, seed: int) -> Candidate:
        return replace(self.candidates[name], seed=seed, shared=self.folder / "shared")

    def _choose(self) -> dict[str, Any]:
        scores: dict[str, list[choice.Scores]] = {name: [] for name in self.candidates}
        for number, (seed, name) in enumerate(product(self.seeds, self.candidates), 1):
            say(f"{name}, seed {seed} ({number} of {len(scores) * len(self.seeds)})")
            if self._trainer_of(name) == name:  # which also checks that a finished run had these settings and inputs
                say(driver.train(self.training, self.held_out, self.run_of(name, seed), self._settings(name, seed)))
            scores[name].append(self._audit(name, seed, "validation", self.validation))
        asked = self.validation.questions
        guess = choice.against_guessing(scores, guessing(asked, self.training, self._metric(asked))[0])
        return {"seeds": list(self.seeds)} | choice.choose(scores, self.rules.max_cost) | {"commonest_answer": guess}

    def _audit(self, name: str, seed: int, title: str, part: Part) -> choice.Scores:
        model = Model(self.run_of(name, seed), self._settings(name, seed))
        asked = probes.make(part.questions, pixels=model.reads_pixels, names=self.rules.probes)
        questions, path = [*flatten(asked), *part.shifted], self.folder / "answers" / f"{name}-{seed}-{title}.json"
        key = _key(model, questions)
        if not path.exists() or (kept := read_json(path)).get("key") != key:
            write_json(path, kept := {"key": key, "answers": model.answers(questions, path)})
            generate.forget(path)
        metric = self._metric(questions)
        count = len(questions) - len(part.shifted)
        shifted = Outcome({"clean": list(part.shifted)}, kept["answers"][count:], metric) if part.shifted else None
        outcome = Outcome(asked, kept["answers"][:count], metric)
        self._remarks[path.stem] = outcome.remarks
        return choice.scores_of(outcome, shifted)

    def _metric(self, questions: Sequence[Question]) -> str:
        """One for all candidates, whatever kinds of model they are."""
        generated = any(candidate.kind == "generative" for candidate in self.candidates.values())
        return choose_metric(questions, self.rules.metric, generated=generated)

    def _plan(self) -> str:
        """Settings are not in it, since each run checks its own."""
        parts = [part and questions_digest([*part.questions, *part.shifted]) for part in (self.validation, self.test)]
        names = {name: (self._trainer_of(name), c.prior_correction) for name, c in self.candidates.items()}
        rules = sorted(self.rules.test_also), sorted(self.rules.probes or ()), self.rules.metric, self.rules.max_cost
        return _identity.digest([json.dumps([names, list(self.seeds), parts, rules], sort_keys=True).encode()])


def _key(model: Model, questions: Sequence[Question]) -> str:
    """Of all that the answers are made from. The run's description covers its settings and what it started from."""
    with scratch_folder() as scratch:
        images = Images(questions, model.settings, scratch, regions=not model.reads_pixels).digests
    files = (file for file in sorted(model.source.iterdir()) if file.is_file() and OWN_NAMES.fullmatch(file.name))
    asked = [(question.text, question.question_type) for question in questions]
    return _identity.key([*map(_identity.of_file, files)], model.settings.prior_correction, asked, images)
