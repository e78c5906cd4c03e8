"""`cibext score`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._data.predictions import read_ids, read_predictions
from cibext.vqa._data.questions import read_questions
from cibext.vqa._data.records import Question
from cibext.vqa._data.rows import collector_paused
from cibext.vqa._messages import say
from cibext.vqa._scoring.answers import METRICS
from cibext.vqa._scoring.metrics import score
from cibext.vqa._scoring.report import score_table

# What is said when the result has such a key.
_NOTES = {
    "normalized_accuracy": "spelling (case, punctuation, articles) costs points: --metric normalized gives {:.2f}",
    **flags.MATCHING_NOTES,
    "unpaired": "{:,} perturbed questions have no original here to be paired with; see --original-annotations",
}


def register(subparsers: Any) -> None:
    parser = flags.command(subparsers, "score", _score, "Score predictions: accuracy, consensus and flips.")
    group = flags.question_flags(parser, "the parts that have predictions")
    flags.paths(group, "--predictions", "results files", required=True)
    group.add_argument(
        "--prediction-column", metavar="NAME", help="their field with the answer, if it has no usual name"
    )
    flags.paths(group, "--original-annotations", "VQA P2, IV-VQA, CV-VQA: annotations of the unperturbed questions")
    flags.paths(group, "--original-predictions", "and the results for those")
    group.add_argument("--counterexamples", type=Path, metavar="FILE", help="VQA-CE: counterexamples.json")
    group.add_argument("--hard", type=Path, metavar="FILE", help="VQA-CE: hard.json")
    parser.add_argument(
        "--metric",
        choices=METRICS,
        help="official (the default); normalized, even when annotators agree (the default for generated text); "
        " dvqa, min(1, matches/3); "
        "exact (the default for one answer a question); soft (for LXMERT-style targets); yes-no (for POPE)",
    )
    parser.add_argument("--allow-missing", action="store_true", help="count questions without a prediction as wrong")
    parser.add_argument("--allow-unknown", action="store_true", help="ignore predictions for other questions")
    parser.add_argument("--question-types", action="store_true", help="add each question type to the table")
    parser.add_argument("--json", action="store_true", help="print an object with every measure, unrounded")
    parser.add_argument("--per-question", action="store_true", help="the same, with each question's accuracy")


@collector_paused()
def _score(args: Namespace) -> None:
    if bool(args.original_annotations) != bool(args.original_predictions):
        raise ValueError("--original-annotations and --original-predictions go together")
    if args.benchmark == "vqa-ce" and not args.counterexamples:
        raise ValueError("VQA-CE needs --counterexamples and --hard, its two lists of question ids")
    columns = flags.own_columns(args, ("prediction", "id", "image", "question"))
    predictions = read_predictions(args.predictions, columns=columns)
    questions = flags.predicted_questions(args, predictions)
    result = score(
        questions,
        predictions,
        metric=args.metric,
        originals=read_questions(args.original_annotations, columns=flags.own_columns(args))
        if args.original_annotations
        else (),
        original_predictions=read_predictions(args.original_predictions, columns=columns),
        subsets=_subsets(args, questions),
        allow_missing=args.allow_missing,
        allow_unknown=args.allow_unknown,
        per_question=args.per_question,
    )
    if splits := {question.split for question in questions if question.split}:
        result["split"] = "+".join(sorted(splits))
    as_json = args.json or args.per_question
    print(json.dumps(result) if as_json else score_table(result, question_types=args.question_types), flush=True)
    for key, note in _NOTES.items():
        if result.get(key):
            say(note.format(result[key]), result=not as_json)


def _subsets(args: Namespace, questions: list[Question]) -> dict[str, list[int | str]]:
    subsets = {name: read_ids(path) for name in ("counterexamples", "hard") if (path := getattr(args, name))}
    if len(subsets) == 2:
        others = {*subsets["counterexamples"], *subsets["hard"]}
        subsets["easy"] = [question.question_id for question in questions if question.question_id not in others]
    return subsets
