"""Training candidates over seeds, choosing one on validation, and testing the choice once.

A sweep's folder has `runs/NAME-SEED/`; `answers/`, what each model said to the probes; `shared/`, features and
encodings, which may be deleted; and `sweep.json`, with `format`, `version`, the `result`, and from the moment that the
test part is touched `tested`, a digest of what was tried.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cibext._formats import refuse_newer
from cibext.vqa._audit import choice, probes
from cibext.vqa._audit.measures import Outcome, flatten
from cibext.vqa._audit.models import Model
from cibext.vqa._data.records import Question
from cibext.vqa._data.rows import read_json
from cibext.vqa._files import LOCK, digest, locked, whole
from cibext.vqa._messages import SettingError, say
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._training import train
from cibext.vqa._training.settings import Loading, Settings
from cibext.vqa._training.validation import fingerprint

VERSION = 1
_FORMAT = "cibext-sweep"
_EARLY = re.compile(rf"{re.escape(LOCK)}|sweep\.json\.partial.*")


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    loading: Loading
    correction: float | None = None


@dataclass(frozen=True)
class Part:
    questions: Sequence[Question]
    shifted: Sequence[Question] = ()


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """`candidates` starts with "plain" and "blind". `held_out` is what each run validates on while it trains."""

    folder: Path
    candidates: Mapping[str, Candidate]
    seeds: Sequence[int]
    training: Sequence[Question]
    held_out: Sequence[Question]
    validation: Part
    test: Part | None
    test_also: Sequence[str] = ()
    probes: Sequence[str] | None = None
    metric: str | None = None
    max_cost: float = 1.0

    def run(self) -> dict[str, Any]:
        for part in filter(None, (self.validation, self.test)):
            choose_metric([*part.questions, *part.shifted], self.metric)  # fails now if they cannot be scored
        with self._held() as state:
            if state.get("tested", self._plan()) != self._plan():
                raise SettingError(
                    f"{self.folder} has used its test part, and a choice made after that would not be a fair one",
                    "repeat its command, or choose another {output} and new test data",
                )
            scores: dict[str, list[choice.Scores]] = {name: [] for name in self.candidates}
            for seed in self.seeds:
                for name in self.candidates:
                    say(
                        f"{name}, seed {seed} ({sum(map(len, scores.values())) + 1} of {len(scores) * len(self.seeds)})"
                    )
                    self._train(name, seed)
                    scores[name].append(self._audit(name, seed, "validation", self.validation))
            result = {"seeds": list(self.seeds)} | choice.choose(scores, self.max_cost)
            if self.test is not None:
                self._write(state := state | {"tested": self._plan(), "result": result})
                tested = {"plain", "blind", result["choice"], *self.test_also}
                result["test"] = choice.against_plain(
                    {
                        name: [self._audit(name, seed, "test", self.test) for seed in self.seeds]
                        for name in self.candidates
                        if name in tested
                    }
                )
            self._write(state | {"result": result})
        return result

    def run_of(self, name: str, seed: int) -> Path:
        """Candidates that differ only when they predict share their runs."""
        return self.folder / "runs" / f"{self._trainer_of(name)}-{seed}"

    def _trainer_of(self, name: str) -> str:
        trainings = {other: repr((c.settings, c.loading)) for other, c in self.candidates.items()}
        return next(other for other, training in trainings.items() if training == trainings[name])

    def _loading(self, name: str) -> Loading:
        return replace(self.candidates[name].loading, shared=self.folder / "shared")

    def _train(self, name: str, seed: int) -> None:
        """Also checks that a finished run had these settings and inputs."""
        if self._trainer_of(name) == name:
            settings = replace(self.candidates[name].settings, seed=seed)
            say(str(train.train(self.training, self.run_of(name, seed), settings, self._loading(name), self.held_out)))

    def _audit(self, name: str, seed: int, title: str, part: Part) -> choice.Scores:
        model = Model(self.run_of(name, seed), self._loading(name), correction=self.candidates[name].correction)
        asked = probes.make(part.questions, pixels=model.reads_pixels(), names=self.probes)
        questions, path = [*flatten(asked), *part.shifted], self.folder / "answers" / f"{name}-{seed}-{title}.json"
        run = (model.source / "run.json").read_bytes()
        key = digest([run, repr((fingerprint(questions), list(asked), model.correction)).encode()])
        if not path.exists() or (kept := read_json(path)).get("key") != key:
            kept = {"key": key, "answers": model.answers(questions, path)}
            with whole(path) as partial:
                partial.write_text(json.dumps(kept), encoding="utf-8")
        metric = choose_metric(questions, self.metric, generated=model.generator is not None)
        count = len(questions) - len(part.shifted)
        shifted = Outcome({"clean": list(part.shifted)}, kept["answers"][count:], metric) if part.shifted else None
        return choice.scores_of(Outcome(asked, kept["answers"][:count], metric), shifted)

    def _plan(self) -> str:
        """Settings are not in it, since each run checks its own."""
        parts = [part and fingerprint([*part.questions, *part.shifted]) for part in (self.validation, self.test)]
        names = {name: (self._trainer_of(name), candidate.correction) for name, candidate in self.candidates.items()}
        rules = sorted(self.test_also), sorted(self.probes or ()), self.metric, self.max_cost
        return digest([json.dumps([names, list(self.seeds), parts, rules], sort_keys=True).encode()])

    @contextmanager
    def _held(self) -> Iterator[dict[str, Any]]:
        path = self.folder / "sweep.json"
        if not path.exists() and not all(_EARLY.fullmatch(entry.name) for entry in self.folder.glob("*")):
            raise SettingError(f"{self.folder} holds other files", "give {output} a new or empty folder")
        with locked(self.folder, self.folder):
            if not path.exists():
                self._write({"format": _FORMAT, "version": VERSION})
            state = read_json(path)
            if not isinstance(state, dict) or state.get("format") != _FORMAT or type(state.get("version")) is not int:
                raise ValueError(f"{path} was not written by `cibext sweep`")
            refuse_newer(self.folder, state["version"], VERSION)
            for name in "answers", "shared":
                (self.folder / name).mkdir(exist_ok=True)
            yield state

    def _write(self, state: Mapping[str, Any]) -> None:
        with whole(self.folder / "sweep.json") as partial:
            partial.write_text(json.dumps(state, indent=1), encoding="utf-8")
