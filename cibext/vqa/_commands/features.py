"""`cibext convert` and `extract`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._data.records import picture_name
from cibext.vqa._features.sources import convert
from cibext.vqa._files import scratch_folder
from cibext.vqa._training.settings import GRID, NETWORK


def register(subparsers: Any) -> None:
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
    group = flags.question_flags(parser, "all", need_annotations=False)
    flags.paths(
        group, "--images", "folders of pictures: all of them, or those that the questions name", metavar="FOLDER"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="STORE", help="a new folder")
    flags.grid_flags(parser)


def _convert(args: Namespace) -> str:
    check_unowned(args.output)
    count = convert(args.sources, args.output, dtype=args.dtype, skip_damaged=args.skip_damaged)
    return f"{count:,} images in {args.output}"


def _extract(args: Namespace) -> str:
    from cibext.vqa._features.grid import GridNetwork
    from cibext.vqa._features.pictures import Pictures

    check_unowned(args.output)
    if not (args.images or args.annotations or args.questions):
        raise ValueError("give --images, or --annotations that hold their pictures")
    questions = flags.load_questions(args, "all") if args.annotations or args.questions else []
    with scratch_folder() as scratch:
        pictures = Pictures(args.images, questions, scratch)
        wanted = pictures._index.locate(list(map(picture_name, questions)))
        network = GridNetwork(args.network or NETWORK, args.grid or GRID)
        count = network.extract(pictures, sorted(set(wanted)) or range(len(pictures._paths)), args.output)
    return f"{count:,} images in {args.output}"
