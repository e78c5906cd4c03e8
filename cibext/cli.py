"""The `cibext` command."""

import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. A fault in the input is one line and status 2, unless CIBEXT_TRACEBACK is set."""
    if not sys.stderr.isatty():  # the other libraries' bars stay out of a log by themselves
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    words = list(sys.argv[1:] if argv is None else argv)
    is_core = words[:1] in (["bench"], ["doctor"])  # which do without the toolkit
    front = importlib.import_module("cibext._bench.commands" if is_core else "cibext.vqa._commands.main")
    run, tell = front.run, front.tell
    try:
        with warnings.catch_warnings(), _unwinding_when_killed():
            warnings.showwarning = lambda message, *_, **__: tell("warning", message)
            return run(words)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        if os.environ.get("CIBEXT_TRACEBACK", "0") not in ("", "0"):
            raise
        tell("cibext: error", _in_words(error))
        return 2


def _in_words(error: BaseException) -> object:
    if isinstance(error, MemoryError):
        return "there is not enough memory for this input"
    if not isinstance(error, ImportError):
        return error
    while isinstance(error.__cause__, ImportError):  # transformers words a missing package as a missing class
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f'this command needs {error.name.partition(".")[0]}: run pip install ".[vqa]" in the checkout'
    return error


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
