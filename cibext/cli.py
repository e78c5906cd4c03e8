"""The `cibext` command."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cibext
from cibext._bench import commands as bench_commands
from cibext.vqa._commands import COMMANDS, flags
from cibext.vqa._messages import SettingError, printable, say

_EXTRA_MODULES = {
    *("accelerate", "bitsandbytes", "datasets", "h5py", "jinja2", "matplotlib", "peft", "PIL", "pyarrow"),
    *("rapidfuzz", "scipy", "sklearn", "tqdm"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. A fault in the input is one line and status 2, unless CIBEXT_TRACEBACK is set."""
    if not sys.stderr.isatty():  # the other libraries' bars stay out of a log by themselves
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings(), _unwinding_when_killed():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            return _run(argv)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("CIBEXT_TRACEBACK", "0") not in ("", "0"):
            raise
        if not isinstance(error, ModuleNotFoundError):
            _tell("cibext: error", error)
        elif (error.name or "").partition(".")[0] in _EXTRA_MODULES:
            _tell("cibext: error", f'this command needs {error.name}: run pip install ".[vqa]" in the checkout')
        else:
            raise
        return 2


def _run(argv: Sequence[str] | None) -> int:
    """This parser only finds the command. Those of the toolkit then read their own flags."""
    epilog = (
        "`cibext COMMAND --help` lists a command's flags. bench and doctor come with the core package. The other "
        'commands are the optional toolkit for visual question answering (VQA), whose packages `pip install ".[vqa]"` '
        "installs. Set CIBEXT_TRACEBACK=1 to see the traceback of an error."
    )
    parser = argparse.ArgumentParser(prog="cibext", description=cibext.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"cibext {cibext.__version__}")
    levels = {"": parser.add_subparsers(required=True, metavar="command")}
    for command, kind in COMMANDS.items():
        family, _, name = command.rpartition(" ")
        if family not in levels:
            plots = levels[""].add_parser(family, help="Draw plots like those of the CIB and D-VQA papers.")
            levels[family] = plots.add_subparsers(required=True, metavar="kind")
        levels[family].add_parser(name, help=kind.__doc__, add_help=False).set_defaults(toolkit=command)
    bench_commands.register(levels[""])
    args, words = parser.parse_known_args(argv)
    if "toolkit" not in args:
        return args.run(parser.parse_args(argv)) or 0
    settings: Any = flags.parse(COMMANDS[args.toolkit], words, args.toolkit)
    if last_line := settings.run():
        say(last_line, result=True)
    return 0


def _tell(kind: str, fault: object) -> None:
    lines = (fault.spelled(flags.flag) if isinstance(fault, SettingError) else str(fault)).strip().split("\n")
    # A loader's worker puts its traceback before the message.
    message = lines[-1].partition(": ")[2] if "DataLoader worker" in lines[0] else " ".join(map(str.strip, lines))
    print(printable(f"{kind}: {message}"), file=sys.stderr, flush=True)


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
