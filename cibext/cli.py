"""The `cibext` command."""

import argparse
import sys
from collections.abc import Sequence

import cibext
from cibext._bench import commands as bench_commands
from cibext.vqa import commands as vqa_commands

_EXTRA_MODULES = {"accelerate", "h5py", "matplotlib", "PIL", "sklearn", "tqdm"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cibext", description=cibext.__doc__)
    parser.add_argument("--version", action="version", version=f"cibext {cibext.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    vqa_commands.register(subparsers)
    bench_commands.register(subparsers)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except (ValueError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
            raise
        message = f'this command needs {error.name}: install the vqa extra with pip install ".[vqa]" in the checkout'
    print(f"cibext: error: {message}", file=sys.stderr)
    return 2
