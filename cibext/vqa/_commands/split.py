"""`cibext split`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._data.questions import split_sizes
from cibext.vqa._data.writing import check_format

_KEEP = 0.15


def register(subparsers: Any) -> None:
    summary = "Split questions by image into train, val and test, and with changed priors val_shifted and test_shifted."
    parser = flags.command(subparsers, "split", _split, summary)
    flags.question_flags(parser, "all")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="a .csv, .tsv, .json, .jsonl or .parquet to write"
    )
    share: dict[str, Any] = {"type": flags.number(float, 0, 1), "metavar": "SHARE"}
    parser.add_argument("--validation", default=0.15, help="of the images (%(default)s)", **share)
    parser.add_argument("--test", default=0.15, help="of the images (%(default)s)", **share)
    parser.add_argument("--changed-priors", action="store_true", help="make training's common answers rare in a test")
    parser.add_argument("--keep", help=f"of the questions whose answer is made rare ({_KEEP})", **share)
    parser.add_argument("--seed", type=flags.SEED, default=0, help="(%(default)s)")


def _split(args: Namespace) -> str:
    from cibext.vqa._audit import splits

    check_outputs(args, args.output)
    check_format(args.output)
    if not args.changed_priors:
        flags.refuse(args, ["keep"], "a split without --changed-priors")
    questions = flags.load_questions(args, "all")
    if len({question.split for question in questions}) > 1:
        flags.note(f"the data's own parts ({split_sizes(questions)}) are mixed; --split takes one of them alone")
    keep = (_KEEP if args.keep is None else args.keep) if args.changed_priors else None
    parts = splits.split(questions, {"val": args.validation, "test": args.test}, keep=keep, seed=args.seed)
    splits.write_questions(args.output, parts)
    dropped = f"; {len(questions) - len(parts):,} are left out to change the priors" if args.changed_priors else ""
    return f"questions in {args.output}: {split_sizes(parts)}{dropped}"
