"""`cibext score` and `compare`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cibext.vqa._commands.flags import flag
from cibext.vqa._commands.reading import keep, read_all
from cibext.vqa._config import Data, Scoring, required, setting
from cibext.vqa._data.predictions import read_ids, read_predictions
from cibext.vqa._data.questions import Paths, read_questions, select_split
from cibext.vqa._data.records import Prediction, Question
from cibext.vqa._data.rows import collector_paused
from cibext.vqa._messages import located, say
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._scoring.matching import positions
from cibext.vqa._scoring.metrics import Result, accuracy, score
from cibext.vqa._scoring.report import notes, score_table

_SPELLING = 0.5  # the points by which spelling may move a difference before a metric must be chosen


class _Matching(Scoring, Data):
    """Predictions"""

    predictions: Sequence[Path] = required(
        "files of predictions. Without --split, the splits that they answer are scored"
    )
    prediction_column: str | None = setting(None, "the column with the predicted answer, if it is not recognised")
    allow_missing: bool = setting(False, "count questions without a prediction as wrong")
    allow_unknown: bool = setting(False, "ignore predictions for questions that are not in the data")

    def read(self, paths: Paths) -> list[Prediction]:
        names = self.columns() | {"prediction": self.prediction_column}
        roles = "prediction", "id", "image", "question"
        columns = {role: name for role in roles if (name := names.get(role)) is not None}
        return read_predictions(paths, columns=columns)

    def answered(self, predictions: Sequence[Prediction]) -> list[Question]:
        """The questions of the chosen split, or else of the splits that have predictions."""
        everything = read_all(self, require_images=False)
        questions = select_split(everything, self.split)
        if self.split is None and len({question.split for question in questions}) > 1:
            touched = {questions[at].split for at in positions(questions, predictions) if at is not None}
            questions = [question for question in questions if question.split in touched or not touched]
        return keep(everything, questions)


class Score(_Matching):
    """Score predictions: accuracy, consistency across rephrasings, and answer flips on edited images."""

    question_types: bool = setting(False, "add each question type's accuracy to the table")
    per_question: bool = setting(False, "print JSON that also has each question's accuracy")
    original_annotations: Sequence[Path] = setting(
        (), "for VQA P2, IV-VQA and CV-VQA: the annotations of the original, unperturbed questions"
    )
    original_predictions: Sequence[Path] = setting((), "the predictions for those original questions")
    counterexamples: Path | None = setting(None, "VQA-CE's counterexamples.json")
    hard: Path | None = setting(None, "VQA-CE's hard.json")

    @collector_paused()
    def run(self) -> None:
        if bool(originals := self.original_annotations) != bool(self.original_predictions):
            raise ValueError("--original-annotations and --original-predictions go together")
        if self.benchmark == "vqa-ce" and not self.counterexamples:
            raise ValueError("VQA-CE needs --counterexamples and --hard, its two lists of question ids")
        questions = self.answered(predictions := self.read(self.predictions))
        subsets = {name: read_ids(path) for name in ("counterexamples", "hard") if (path := getattr(self, name))}
        if len(subsets) == 2:
            others = {*subsets["counterexamples"], *subsets["hard"]}
            subsets["easy"] = [question.question_id for question in questions if question.question_id not in others]
        result = score(
            questions,
            predictions,
            metric=self.metric,
            originals=read_questions(originals, columns=self.columns(), require_images=False) if originals else (),
            original_predictions=self.read(self.original_predictions),
            subsets=subsets,
            allow_missing=self.allow_missing,
            allow_unknown=self.allow_unknown,
            per_question=self.per_question,
        )
        if splits := {question.split for question in questions if question.split}:
            result["split"] = "+".join(sorted(splits))
        as_json = self.json or self.per_question
        print(json.dumps(result) if as_json else score_table(result, question_types=self.question_types), flush=True)
        for note in notes(result, flag):
            say(note, result=not as_json)
        if result.get("unpaired") and not originals:
            say("--original-annotations takes the original questions", result=not as_json)


class Compare(_Matching):
    """Test whether one set of predictions beats another by more than the variation over images and seeds."""

    baseline: Sequence[Path] = required("the baseline's predictions. Pass one file per seed, here and to --predictions")
    same_seeds: bool = setting(False, "pair the two lists' files in order, as runs that share a seed")

    def run(self) -> None:
        from cibext.vqa._audit import intervals

        lists = {"baseline": self.baseline, "predictions": self.predictions}
        if self.same_seeds and len(self.baseline) != len(self.predictions):
            raise ValueError("--same-seeds needs as many --baseline files as --predictions")
        if any(len({path.resolve() for path in paths}) < len(paths) for paths in lists.values()):
            raise ValueError("a file is listed twice, and would pass for two runs that agree")
        files = {path: self.read(path) for path in (*self.baseline, *self.predictions)}
        questions = self.answered(files[self.baseline[0]])
        metric = choose_metric(questions, self.metric, generated=any(p.generated for f in files.values() for p in f))
        found = {path: self._scored(path, questions, predictions, metric) for path, predictions in files.items()}
        self._check_spelling(found, metric)
        sides = {
            name: np.array([[row["accuracy"] / 100 for row in found[path]["per_question"]] for path in paths])
            for name, paths in lists.items()
        }
        images = intervals.images_of(questions)
        result = intervals.difference(sides["baseline"], sides["predictions"], images, paired=self.same_seeds)
        result |= {name: {"accuracy": 100 * s.mean(), "runs": (100 * s.mean(1)).tolist()} for name, s in sides.items()}
        result |= {"questions": len(questions), "images": int(images.max()) + 1, "metric": metric}
        print(json.dumps(result) if self.json else "\n".join(_lines(result, intervals.ALPHA)), flush=True)
        for path, own in found.items():
            for note in notes(own, flag):
                say(f"{path}: {note}")
        if any(question.image_id == "" for question in questions):
            say("a question that names no image counts as having its own, so the interval may be too narrow")
        if len(self.baseline) == len(self.predictions) == 1:
            say("with one run a side, this compares two models, not two ways to train: give a file for each seed")

    def _scored(self, path: Path, questions: list[Question], predictions: list[Prediction], metric: str) -> Result:
        allowed = {"allow_missing": self.allow_missing, "allow_unknown": self.allow_unknown}
        with located(path):
            return accuracy(questions, predictions, metric, per_question=True, **allowed)[0]

    def _check_spelling(self, found: dict[Path, Result], metric: str) -> None:
        """A side that writes "Yes." where the other writes "yes" would seem worse than it is."""

        def gap(key: str) -> float:
            points: dict[Path, Any] = {path: own.get(key, own["accuracy"]) for path, own in found.items()}
            return fmean(points[path] for path in self.predictions) - fmean(points[path] for path in self.baseline)

        if self.metric is None and abs(gap("accuracy") - gap("normalized_accuracy")) >= _SPELLING:
            raise ValueError(
                "spelling (case, punctuation, articles) costs one side more than the other: the difference is "
                f"{gap('accuracy'):+.2f} points under --metric {metric} and {gap('normalized_accuracy'):+.2f} under "
                "--metric normalized; give one of the two"
            )


def _lines(result: Result, alpha: float) -> Iterator[str]:
    if result["p_value"] >= alpha:
        yield "The difference is within noise."
    else:
        yield f"The predictions are {'better' if result['difference'] > 0 else 'worse'} than the baseline."
    interval = "{:+.2f} to {:+.2f}".format(*result["interval"])
    yield f"difference   {result['difference']:+.2f} points, 95% interval {interval}, p = {result['p_value']:.2g}"
    for name in "baseline", "predictions":
        runs = ", ".join(f"{accuracy:.2f}" for accuracy in result[name]["runs"])
        yield f"{name:<12} {result[name]['accuracy']:.2f}" + f" ({runs})" * (len(result[name]["runs"]) > 1)
    yield f"{result['questions']:,} questions about {result['images']:,} images, metric {result['metric']}"
