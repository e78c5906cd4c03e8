"""`cibext train`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cibext.backbones.families import CLASSIFIERS
from cibext.vqa._commands import flags
from cibext.vqa._commands.flags import AMOUNT, COUNT, WHOLE
from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._training.settings import Loading, Settings

_SWITCH = {"action": "store_true"}
# Flags are the keyword arguments of attach and DVQA. Only those given are passed on, so the defaults are theirs.
_CIB: dict[str, dict[str, Any]] = {
    "beta": {"type": AMOUNT, "help": "the regulariser's weight (1e-4)"},
    "visual_weight": {"type": AMOUNT, "help": "of the upper bound on the visual tokens (1)"},
    "text_weight": {"type": AMOUNT, "help": "of that on the text tokens (1)"},
    "noise_std": {
        "type": AMOUNT,
        "nargs": "+",
        "metavar": "STD",
        "help": "noise on the tapped tokens; or visual, text",
    },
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
    "answer_aware": _SWITCH | {"help": "no negative whose image or question has the same answer in the training set"},
    "type_candidates": _SWITCH | {"help": "take the sample loss's softmax over the answers of the question's type"},
    "hinge": _SWITCH | {"help": "a negative costs only what its probability exceeds the true pair's by"},
    "detach_joint": _SWITCH | {"help": "the contrastive loss trains only the branches, as in the authors' LXMERT"},
    **{
        part: {"action": "store_false", "help": "leave this component out"}
        for part in ("image_negatives", "question_negatives", "question_branch", "vision_branch")
    },
}


def register(subparsers: Any) -> None:
    summary = "Train an answer classifier with CIB, D-VQA, both or neither. The same command resumes a stopped run."
    parser = flags.command(subparsers, "train", _train, summary)
    parser.add_argument("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    _data_flags(parser)
    _model_flags(parser)
    _optimiser_flags(parser)
    parser.set_defaults(**asdict(Settings()))
    for switch, title, options in (
        ("cib", "CIB (of each set of choices, the first is the default)", _CIB),
        ("dvqa", "D-VQA", _DVQA),
    ):
        group = parser.add_argument_group(title)
        group.add_argument(f"--{switch}", action="store_true", help="switch it on")
        for name, option in options.items():
            group.add_argument(_flag(name, option), dest=name, default=SUPPRESS, **option)


def _flag(name: str, option: dict[str, Any]) -> str:
    return flags.flag(f"no_{name}" if option.get("action") == "store_false" else name)


def _data_flags(parser: ArgumentParser) -> None:
    group = flags.question_flags(parser, "train")
    flags.image_flags(group)
    flags.grid_flags(group)
    group.add_argument("--answers", type=Path, metavar="FILE", help="JSON list of the answers (default: from the data)")
    group.add_argument(
        "--min-answer-count", type=COUNT, help="else keep answers this common (9 from 100,000 questions up, or 1)"
    )
    group.add_argument("--soft-scores", choices=("official", "dvqa"), help="a vote is worth 0.3 (default), or 1/3")


def _model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="pretrained weights: a hub name, a folder, a finished run, or the authors' file")
    group.add_argument(
        "--backbone", type=str.lower, choices=CLASSIFIERS, help="needed unless --model's config names it"
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="JSON object of changes to the model's config")
    group.add_argument("--tokenizer", help="a hub name, a folder, or 'words' (default: the model's; with none, words)")
    group.add_argument("--word-vectors", type=Path, metavar="FILE", help="GloVe text file, for UpDn")
    group.add_argument("--max-tokens", type=flags.number(int, 3, 512), help="(%(default)s)")


def _optimiser_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument("--epochs", type=COUNT, help="(%(default)s)")
    flags.loader_flags(group, "questions a step, over all processes and --accumulate")
    group.add_argument("--accumulate", type=COUNT, help="split each batch into this many passes")
    group.add_argument("--lr", type=AMOUNT, help="AdamW's peak learning rate (%(default)s)")
    group.add_argument("--estimator-lr", type=AMOUNT, help="that of CIB's critic (ten times --lr)")
    group.add_argument("--warmup-steps", type=WHOLE, help="(%(default)s)")
    group.add_argument("--schedule", choices=("linear", "cosine", "constant"), help="(%(default)s)")
    group.add_argument("--halve-after", type=COUNT, nargs="+", metavar="EPOCHS", help="halve the rate after so many")
    group.add_argument("--weight-decay", type=AMOUNT, help="(%(default)s)")
    group.add_argument("--max-grad-norm", type=AMOUNT, help="0 for no clipping (%(default)s)")
    group.add_argument("--precision", choices=("fp32", "bf16", "fp16"), help="(%(default)s)")
    group.add_argument("--seed", type=flags.number(int, 0, 2**32 - 1), help="(%(default)s)")
    group.add_argument("--log-steps", type=COUNT, help="(%(default)s)")
    group.add_argument("--save-steps", type=COUNT, help="steps between checkpoints (%(default)s)")
    group.add_argument("--report-to", nargs="+", metavar="NAME", help="Trainer's loggers, such as tensorboard")


def _options(args: Namespace, switch: str, known: dict[str, dict[str, Any]], **defaults: Any) -> dict[str, Any] | None:
    given = {name: getattr(args, name) for name in known if hasattr(args, name)}
    if getattr(args, switch):
        return defaults | given
    if given:
        raise ValueError(f"{', '.join(_flag(name, known[name]) for name in given)} would do nothing without --{switch}")
    return None


def _train(args: Namespace) -> str | None:
    cib, dvqa = _options(args, "cib", _CIB, beta=1e-4), _options(args, "dvqa", _DVQA, tau=args.epochs * 6 / 10)
    if cib and cib.get("score_cap") == 0:
        cib["score_cap"] = None
    if cib and len(cib.get("noise_std", ())) == 1:
        (cib["noise_std"],) = cib["noise_std"]
    check_unowned(args.output)
    questions = flags.load_questions(args, "train")
    if args.split is None and (questions[0].split or "").startswith("test"):
        flags.note(f"warning: every question is of split {questions[0].split}, and all are trained on")
    import accelerate  # noqa: F401  (Trainer's own complaint would not name the extra)

    from cibext.vqa._training.train import train

    return train(questions, args.output, flags.typed(Settings, args, cib=cib, dvqa=dvqa), flags.typed(Loading, args))
