"""`cibext score`, `convert` and `extract`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from cibext.vqa.answers import METRICS
from cibext.vqa.commands import flags
from cibext.vqa.features import convert
from cibext.vqa.metrics import score
from cibext.vqa.readers import read_ids, read_predictions, read_questions
from cibext.vqa.records import Question
from cibext.vqa.report import score_table
from cibext.vqa.rows import collector_paused


def register(subparsers: Any) -> None:
    parser = flags.command(subparsers, "score", _score, "Score predictions: accuracy, consensus and flips.")
    group = flags.question_flags(parser, "the parts that have predictions")
    flags.paths(group, "--predictions", "results files", required=True)
    flags.paths(group, "--original-annotations", "VQA P2, IV-VQA, CV-VQA: annotations of the unperturbed questions")
    flags.paths(group, "--original-predictions", "and the results for those")
    group.add_argument("--counterexamples", type=Path, metavar="FILE", help="VQA-CE: counterexamples.json")
    group.add_argument("--hard", type=Path, metavar="FILE", help="VQA-CE: hard.json")
    parser.add_argument(
        "--metric",
        choices=METRICS,
        help="official (the default); normalized, even when annotators agree; dvqa, min(1, matches/3); "
        "exact (the default for one answer a question); soft (for LXMERT-style targets)",
    )
    parser.add_argument("--allow-missing", action="store_true", help="count questions without a prediction as wrong")
    parser.add_argument("--allow-unknown", action="store_true", help="ignore predictions for other questions")
    parser.add_argument("--question-types", action="store_true", help="add each question type to the table")
    parser.add_argument("--json", action="store_true", help="print an object with every measure, unrounded")
    parser.add_argument("--per-question", action="store_true", help="the same, with each question's accuracy")

    parser = flags.command(
        subparsers, "convert", _convert, "Convert region features into a store that is read on demand."
    )
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE", help="TSV files, h5 files or npz folders")
    parser.add_argument("--output", type=Path, required=True, metavar="STORE", help="a new folder")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32", help="float16 halves the size")
    parser.add_argument("--skip-damaged", action="store_true", help="report unreadable images and go on")

    parser = flags.command(
        subparsers, "extract", _extract, "Store grid features of pictures, from a pretrained network."
    )
    flags.paths(parser, "--images", "folders of pictures", required=True, metavar="FOLDER")
    parser.add_argument("--output", type=Path, required=True, metavar="STORE", help="a new folder")
    flags.grid_flags(parser)


@collector_paused()
def _score(args: Namespace) -> None:
    if bool(args.original_annotations) != bool(args.original_predictions):
        raise ValueError("--original-annotations and --original-predictions go together")
    if args.benchmark == "vqa-ce" and not args.counterexamples:
        raise ValueError("VQA-CE needs --counterexamples and --hard, its two lists of question ids")
    questions, predictions = flags.load_questions(args, "all"), read_predictions(args.predictions)
    if args.split is None and len({question.split for question in questions}) > 1:
        predicted = {str(prediction.question_id) for prediction in predictions}
        touched = {question.split for question in questions if str(question.question_id) in predicted}
        questions = [question for question in questions if question.split in touched or not touched]
    result = score(
        questions,
        predictions,
        metric=args.metric,
        originals=read_questions(args.original_annotations) if args.original_annotations else (),
        original_predictions=read_predictions(args.original_predictions),
        subsets=_subsets(args, questions),
        allow_missing=args.allow_missing,
        allow_unknown=args.allow_unknown,
        per_question=args.per_question,
    )
    if splits := {question.split for question in questions if question.split}:
        result["split"] = "+".join(sorted(splits))
    as_json = args.json or args.per_question
    print(json.dumps(result) if as_json else score_table(result, question_types=args.question_types))


def _subsets(args: Namespace, questions: list[Question]) -> dict[str, list[int | str]]:
    subsets = {name: read_ids(path) for name in ("counterexamples", "hard") if (path := getattr(args, name))}
    if len(subsets) == 2:
        others = {*subsets["counterexamples"], *subsets["hard"]}
        subsets["easy"] = [question.question_id for question in questions if question.question_id not in others]
    return subsets


def _convert(args: Namespace) -> None:
    count = convert(args.sources, args.output, dtype=args.dtype, skip_damaged=args.skip_damaged)
    print(f"{count:,} images in {args.output}")


def _extract(args: Namespace) -> None:
    from cibext.vqa.images import ImageFolder, extract_grid

    count = extract_grid(ImageFolder(args.images), args.output, network=args.network, grid=args.grid)
    print(f"{count:,} images in {args.output}")
