"""`cibext compare`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cibext.vqa._commands import flags
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.records import Prediction, Question
from cibext.vqa._messages import SettingError
from cibext.vqa._scoring.accuracy import choose_metric, scored
from cibext.vqa._scoring.matching import match


def register(subparsers: Any) -> None:
    summary = "Test whether one way of training beats another, beyond the noise of images and seeds."
    parser = flags.command(subparsers, "compare", _compare, summary)
    group = flags.question_flags(parser, "the parts that have predictions")
    flags.paths(group, "--baseline", "results files, one for each seed", required=True)
    flags.paths(group, "--predictions", "and those of the other way", required=True)
    group.add_argument("--prediction-column", metavar="NAME", help="as for cibext score")
    parser.add_argument("--same-seeds", action="store_true", help="pair the two lists' runs, in order")
    flags.metric_flag(parser)
    parser.add_argument("--allow-missing", action="store_true", help="count questions without a prediction as wrong")
    parser.add_argument("--allow-unknown", action="store_true", help="ignore predictions for other questions")
    parser.add_argument("--json", action="store_true", help="print an object with difference, interval and p_value")


def _compare(args: Namespace) -> None:
    from cibext.vqa._audit import intervals

    if args.same_seeds and len(args.baseline) != len(args.predictions):
        raise ValueError("--same-seeds needs as many --baseline files as --predictions")
    for files in args.baseline, args.predictions:
        if len({file.resolve() for file in files}) < len(files):
            raise ValueError("a file is listed twice, and would pass for two runs that agree")
    columns = flags.own_columns(args, ("prediction", "id", "image", "question"))
    files = {path: read_predictions(path, columns=columns) for path in (*args.baseline, *args.predictions)}
    questions = flags.predicted_questions(args, files[args.baseline[0]])
    metric = choose_metric(questions, args.metric, generated=any(p.generated for own in files.values() for p in own))
    scores = {path: _scores(args, path, questions, predictions, metric) for path, predictions in files.items()}
    sides = {name: np.array([scores[path] for path in getattr(args, name)]) for name in ("baseline", "predictions")}
    images = intervals.images_of(questions)
    result = intervals.difference(sides["baseline"], sides["predictions"], images, paired=args.same_seeds)
    result |= {name: {"accuracy": 100 * s.mean(), "runs": (100 * s.mean(1)).tolist()} for name, s in sides.items()}
    result |= {"questions": len(questions), "images": int(images.max()) + 1, "metric": metric}
    print(json.dumps(result) if args.json else "\n".join(_lines(result, intervals.ALPHA)), flush=True)
    if len(args.baseline) == len(args.predictions) == 1:
        flags.note("with one run a side, this compares two models, not two ways to train: give a file for each seed")


def _scores(
    args: Namespace, path: Path, questions: list[Question], predictions: list[Prediction], metric: str
) -> list[float]:
    try:
        matched = match(questions, predictions, allow_missing=args.allow_missing, allow_unknown=args.allow_unknown)
    except ValueError as error:
        raise SettingError(f"{path}: {getattr(error, 'fault', error)}", getattr(error, "advice", "")) from None
    for key, count in ({"missing": matched.answers.count(None)} | matched._asdict()).items():
        if key in flags.MATCHING_NOTES and count:
            flags.note(f"{path}: {flags.MATCHING_NOTES[key].format(count)}")
    return [row.accuracy for row in scored(questions, matched.answers, metric)]


def _lines(result: dict[str, Any], alpha: float) -> Iterator[str]:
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
