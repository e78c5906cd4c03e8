"""`cibext train`, `predict` and `demo`."""

import json
import statistics
import tempfile
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import cibext
from cibext.backbones.families import CLASSIFIERS
from cibext.vqa import demo
from cibext.vqa.commands import flags
from cibext.vqa.commands.flags import AMOUNT, COUNT, WHOLE
from cibext.vqa.metrics import score
from cibext.vqa.readers import read_predictions, read_questions, write_predictions
from cibext.vqa.rows import read_json

_SWITCH = {"action": "store_true"}
# Flags are the keyword arguments of attach and DVQA. Only those given are passed on, so the defaults are theirs.
_CIB: dict[str, dict[str, Any]] = {
    "beta": {"type": AMOUNT, "help": "the regulariser's weight (1e-4)"},
    "tap": {"choices": ("embedding", "unimodal", "final")},
    "upper": {"choices": ("club", "l1out")},
    "lower": {"choices": ("nwj", "infonce", "mine", "jsd")},
    "terms": {"choices": ("full", "compression", "alignment", "no_lower")},
    "scope": {"choices": ("sample", "batch")},
    "pairing": {"choices": ("pooled", "matched")},
    "density": {"choices": ("unit", "learned")},
    "normalize": _SWITCH | {"help": "layer-normalise the tokens first"},
    "gather": _SWITCH | {"help": "take the critic's negatives from all processes"},
    "hidden_dim": {"type": COUNT, "help": "the critic's width (384)"},
    "critic_embed": {"action": "store_false", "help": "leave out the two d-to-d layers before the critic"},
    "score_cap": {"type": AMOUNT, "help": "the limit of the critic's scores; 0 for none (10)"},
    "min_std": {"type": AMOUNT, "help": "for --pairing matched (0.01)"},
    "logvar_range": {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH"), "help": "for --density learned (-4 4)"},
}
_DVQA: dict[str, dict[str, Any]] = {
    "tau": {"type": AMOUNT, "help": "epochs before the sample loss starts (0.6 of --epochs)"},
    "sample_weight": {"type": AMOUNT, "help": "(3)"},
    "question_negative_weight": {"type": AMOUNT, "help": "(0.7)"},
    "contrastive_weight": {"type": AMOUNT, "help": "(1)"},
    "temperature": {"type": AMOUNT, "help": "of the contrastive loss (1)"},
    **{
        part: {"action": "store_false", "help": "leave this component out"}
        for part in ("image_negatives", "question_negatives", "question_branch", "vision_branch")
    },
}


def register(subparsers: Any) -> None:
    summary = "Fine-tune a small LXMERT with CIB on generated scenes. Needs no download."
    parser = flags.command(subparsers, "demo", partial(_demo, subparsers.choices), summary)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="keep the data and the run in this new folder")
    parser.add_argument("--epochs", type=COUNT, default=demo.EPOCHS, help="(%(default)s)")

    summary = "Train an answer classifier with CIB, D-VQA, both or neither. The same command resumes a stopped run."
    parser = flags.command(subparsers, "train", _train, summary)
    parser.add_argument("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    _data_flags(parser)
    _model_flags(parser)
    _optimiser_flags(parser)
    for switch, title, options in (
        ("cib", "CIB (of each set of choices, the first is the default)", _CIB),
        ("dvqa", "D-VQA", _DVQA),
    ):
        group = parser.add_argument_group(title)
        group.add_argument(f"--{switch}", action="store_true", help="switch it on")
        for name, option in options.items():
            group.add_argument(_flag(name, option), dest=name, default=SUPPRESS, **option)

    parser = flags.command(subparsers, "predict", _predict, "Answer questions, in the official results format.")
    parser.add_argument("--model", type=Path, required=True, metavar="RUN", help="the --output of cibext train")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the results file to write")
    flags.image_flags(flags.question_flags(parser, "test", need_annotations=False))
    flags.loader_flags(parser)
    parser.add_argument(
        "--bias-weights", type=Path, metavar="FILE", help="write D-VQA's mean detection weights by type and by image"
    )


def _flag(name: str, option: dict[str, Any]) -> str:
    return ("--no-" if option.get("action") == "store_false" else "--") + name.replace("_", "-")


def _data_flags(parser: ArgumentParser) -> None:
    group = flags.question_flags(parser, "train")
    flags.image_flags(group)
    flags.grid_flags(group)
    group.add_argument("--answers", type=Path, metavar="FILE", help="JSON list of the answers (default: from the data)")
    group.add_argument(
        "--min-answer-count", type=COUNT, help="else keep answers this common (9 from 100,000 questions up, or 1)"
    )
    group.add_argument(
        "--soft-scores", choices=("official", "dvqa"), default="official", help="a vote is worth 0.3 (default), or 1/3"
    )


def _model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="pretrained weights: a hub name, a folder, or the original authors' file")
    group.add_argument(
        "--backbone", type=str.lower, choices=CLASSIFIERS, help="needed unless --model's config names it"
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="JSON object of changes to the model's config")
    group.add_argument("--tokenizer", help="a hub name, a folder, or 'words' (default: the model's; with none, words)")
    group.add_argument("--word-vectors", type=Path, metavar="FILE", help="GloVe text file, for UpDn")
    group.add_argument("--max-tokens", type=flags.number(int, 3, 512), default=20, help="(%(default)s)")


def _optimiser_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument("--epochs", type=COUNT, default=10, help="(%(default)s)")
    flags.loader_flags(group, "questions a step, over all processes and --accumulate")
    group.add_argument("--accumulate", type=COUNT, default=1, help="split each batch into this many passes")
    group.add_argument("--lr", type=AMOUNT, default=2e-5, help="AdamW's peak learning rate (%(default)s)")
    group.add_argument("--estimator-lr", type=AMOUNT, help="that of CIB's critic (ten times --lr)")
    group.add_argument("--warmup-steps", type=WHOLE, default=1000, help="(%(default)s)")
    group.add_argument("--schedule", choices=("linear", "cosine", "constant"), default="linear", help="(%(default)s)")
    group.add_argument("--weight-decay", type=AMOUNT, default=0.01, help="(%(default)s)")
    group.add_argument("--max-grad-norm", type=AMOUNT, default=5.0, help="0 for no clipping (%(default)s)")
    group.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="(%(default)s)")
    group.add_argument("--seed", type=flags.number(int, 0, 2**32 - 1), default=0, help="(%(default)s)")
    group.add_argument("--log-steps", type=COUNT, default=50, help="(%(default)s)")
    group.add_argument("--save-steps", type=COUNT, default=1000, help="steps between checkpoints (%(default)s)")
    group.add_argument("--report-to", nargs="+", metavar="NAME", help="Trainer's loggers, such as tensorboard")


def _options(args: Namespace, switch: str, known: dict[str, dict[str, Any]], **defaults: Any) -> dict[str, Any] | None:
    given = {name: getattr(args, name) for name in known if hasattr(args, name)}
    if getattr(args, switch):
        return defaults | given
    if given:
        raise ValueError(f"{', '.join(_flag(name, known[name]) for name in given)} would do nothing without --{switch}")
    return None


def _train(args: Namespace) -> None:
    cib, dvqa = _options(args, "cib", _CIB, beta=1e-4), _options(args, "dvqa", _DVQA, tau=args.epochs * 6 / 10)
    if cib and cib.get("score_cap") == 0:
        cib["score_cap"] = None
    questions = flags.load_questions(args, "train")
    import accelerate  # noqa: F401  (Trainer's own complaint would not name the extra)

    from cibext.vqa.training import train

    train(questions, Namespace(**vars(args) | {"cib": cib, "dvqa": dvqa}))


def _predict(args: Namespace) -> None:
    from cibext.vqa.inference import Predictor

    for output in filter(None, (args.output, args.bias_weights)):
        flags.check_output(args, output)
    questions = flags.load_questions(args, "test")
    with Predictor(args.model, questions, args) as predictor:
        weights = predictor.detection_weights() if args.bias_weights else {}
        answers = predictor.answers()
    if not predictor.is_main:
        return
    write_predictions(args.output, questions, answers)
    print(f"{len(answers):,} answers in {args.output}")
    if weights:
        means = {}
        for branch, values in weights.items():
            groups = defaultdict(list)
            for question, value in zip(questions, values, strict=True):
                group = (question.question_type or "all") if branch == "question" else str(question.image_id)
                groups[group].append(value)
            means[branch] = {name: statistics.fmean(members) for name, members in groups.items()}
        args.bias_weights.write_text(json.dumps(means, indent=1), encoding="utf-8")


def _demo(parsers: dict[str, ArgumentParser], args: Namespace) -> None:
    if args.output and args.output.exists() and any(args.output.iterdir()):
        raise ValueError(f"{args.output} is not empty; give --output a new folder")
    print("back end: " + ", ".join(f"{name}={value}" for name, value in cibext.build_info().items()), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.output or Path(scratch)
        demo.write_data(folder)
        questions, run, results = folder / "questions.jsonl", folder / "run", folder / "predictions.json"
        data = ["--annotations", questions, "--features", folder / "features"]
        training = [*demo.TRAINING, "--epochs", args.epochs, "--config", folder / "config.json", "--output", run]
        _train(parsers["train"].parse_args(map(str, [*data, *training])))  # type: ignore[call-overload]
        _predict(parsers["predict"].parse_args(map(str, [*data, "--model", run, "--output", results])))  # type: ignore[call-overload]
        log = read_json(run / "log.json")
        result = score(read_questions(questions, split="test"), read_predictions(results))

    print(f"\n{'term':<10}{'first':>10}{'last':>10}")
    for term, meaning in demo.TERMS.items():
        print(f"{term:<10}{log[0][term]:>10.4f}{log[-1][term]:>10.4f}   {meaning}")
    print(f"\nheld-out accuracy: {result['accuracy']:.1f}% of {result['questions']:,} questions")
    for name, value in result["per_question_type"].items():
        print(f"  {name:<12}{value:>6.1f}%")
