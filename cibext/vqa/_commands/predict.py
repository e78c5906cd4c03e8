"""`cibext predict`."""

import json
import statistics
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._data.predictions import write_predictions
from cibext.vqa._data.questions import select_split
from cibext.vqa._data.records import Question, type_of
from cibext.vqa._data.writing import check_format
from cibext.vqa._files import whole
from cibext.vqa._training.settings import GENERATIVE_BATCH, Loading


def register(subparsers: Any) -> None:
    parser = flags.command(subparsers, "predict", _predict, "Answer questions, in the official results format.")
    parser.add_argument(
        "--model", type=Path, required=True, help="a run, one of its checkpoints, a model's folder or a hub name"
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="a .json, .jsonl, .csv, .tsv or .parquet to write"
    )
    group = flags.question_flags(parser, "test", need_annotations=False)
    flags.image_flags(group)
    group.add_argument("--network", help="the run's image model, if it has moved")
    flags.loader_flags(parser)
    flags.asking_flags(parser.add_argument_group("generative models (default: as the run was trained)"))
    flags.prior_flags(parser, group)
    parser.add_argument(
        "--bias-weights", type=Path, metavar="FILE", help="write D-VQA's mean detection weights by type and by image"
    )


def _predict(args: Namespace) -> str | None:
    from cibext.vqa._training import generate, vlm
    from cibext.vqa._training.predict import Predictor

    check_outputs(args, *filter(None, (args.output, args.bias_weights)))
    check_format(args.output)
    if args.bias_weights:
        check_format(args.bias_weights, json_only=True)
    everything = flags.read_all(args)
    questions = flags.keep(everything, select_split(everything, args.split, "test"))
    if (family := vlm.generator_for(str(args.model))) is not None:
        flags.refuse(
            args, ("features", "network", "bias_weights", "prior_correction", "train_annotations"), "a generative model"
        )
        loading = flags.typed(Loading, args, batch_size=args.batch_size or GENERATIVE_BATCH)
        given = {name: getattr(args, name) for name in flags.ASKING}
        if (texts := generate.generate(family, str(args.model), questions, loading, args.output, **given)) is None:
            return None
        write_predictions(args.output, questions, texts, everything, generated=True)
        generate.forget(args.output)
        return f"{len(texts):,} answers in {args.output}"
    flags.refuse(args, flags.ASKING, "an answer classifier")
    if args.prior_correction is None:
        flags.refuse(args, ["train_annotations"], "a prediction without --prior-correction")
    with Predictor(args.model, questions, flags.typed(Loading, args)) as predictor:
        weights = predictor.detection_weights() if args.bias_weights else {}
        if args.prior_correction:
            answers = predictor.corrected_answers(args.prior_correction, flags.training_questions(args))
        else:
            answers = predictor.answers()
    if not predictor.is_main:
        return None
    write_predictions(args.output, questions, answers, everything)
    if weights:
        with whole(args.bias_weights) as partial:
            partial.write_text(json.dumps(_mean_weights(questions, weights), indent=1), encoding="utf-8")
    return f"{len(answers):,} answers in {args.output}" + (f", and weights in {args.bias_weights}" if weights else "")


def _mean_weights(questions: list[Question], weights: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    means = {}
    for branch, values in weights.items():
        groups = defaultdict(list)
        for question, value in zip(questions, values, strict=True):
            groups[(type_of(question) or "all") if branch == "question" else str(question.image_id)].append(value)
        means[branch] = {name: statistics.fmean(members) for name, members in groups.items()}
    return means
