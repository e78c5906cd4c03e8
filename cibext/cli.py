"""The `cibext` command."""

import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cibext._bench import commands as core

_EXTRA_MODULES = {
    *("accelerate", "bitsandbytes", "datasets", "h5py", "jinja2", "matplotlib", "peft", "PIL", "pyarrow"),
    *("rapidfuzz", "scipy", "sklearn", "tqdm"),
}


def __getattr__(name: str) -> Any:
    if name != "COMMANDS":  # the toolkit's, which bench and doctor do without
        raise AttributeError(f"module 'cibext.cli' has no attribute {name!r}")
    return importlib.import_module("cibext.vqa._commands").COMMANDS


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. A fault in the input is one line and status 2, unless CIBEXT_TRACEBACK is set."""
    if not sys.stderr.isatty():  # the other libraries' bars stay out of a log by themselves
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    words = list(sys.argv[1:] if argv is None else argv)
    run, tell = (core.run, core.tell) if words[:1] in (["bench"], ["doctor"]) else (_run, _tell)
    try:
        with warnings.catch_warnings(), _unwinding_when_killed():
            warnings.showwarning = lambda message, *_, **__: tell("warning", message)
            return run(words)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("CIBEXT_TRACEBACK", "0") not in ("", "0"):
            raise
        if not isinstance(error, ModuleNotFoundError):
            tell("cibext: error", error)
        elif (error.name or "").partition(".")[0] in _EXTRA_MODULES:
            tell("cibext: error", f'this command needs {error.name}: run pip install ".[vqa]" in the checkout')
        else:
            raise
        return 2


def _run(argv: list[str]) -> int:
    """This parser only finds the command. Those of the toolkit then read their own flags."""
    from cibext.vqa._commands import COMMANDS, flags
    from cibext.vqa._messages import say

    parser, commands = core.parser()
    levels = {"": commands}
    for command, kind in COMMANDS.items():
        family, _, name = command.rpartition(" ")
        if family not in levels:
            plots = levels[""].add_parser(family, help="Draw plots like those of the CIB and D-VQA papers.")
            levels[family] = plots.add_subparsers(required=True, metavar="kind")
        levels[family].add_parser(name, help=kind.__doc__, add_help=False).set_defaults(toolkit=command)
    args, words = parser.parse_known_args(argv)
    if "toolkit" not in args:
        return core.run(argv)
    settings: Any = flags.parse(COMMANDS[args.toolkit], words, args.toolkit)
    if last_line := settings.run():
        say(last_line, result=True)
    return 0


def _tell(kind: str, fault: object) -> None:
    from cibext.vqa._commands import flags
    from cibext.vqa._messages import SettingError, printable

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
