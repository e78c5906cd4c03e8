"""The `cibext` command."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cibext
from cibext._bench import commands as bench_commands
from cibext.vqa import _commands as vqa_commands
from cibext.vqa._messages import say

_EXTRA_MODULES = {
    "accelerate",
    "datasets",
    "h5py",
    "jinja2",
    "matplotlib",
    "peft",
    "PIL",
    "pyarrow",
    "scipy",
    "sklearn",
    "tqdm",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cibext", description=cibext.__doc__)
    parser.add_argument("--version", action="version", version=f"cibext {cibext.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    vqa_commands.register(subparsers)
    bench_commands.register(subparsers)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings(), _unwinding_when_killed():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return args.run(args) or 0
    except (ValueError, OSError) as error:
        lines = str(error).strip().split("\n")
        # A loader's worker puts its traceback before the message.
        message = lines[-1].partition(": ")[2] if "DataLoader worker" in lines[0] else " ".join(lines)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
            raise
        message = f'this command needs {error.name}: install the vqa extra with pip install ".[vqa]" in the checkout'
    say(f"cibext: error: {message}")
    return 2


@contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """Lets a command that `kill` or a scheduler stops remove its unfinished files."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
