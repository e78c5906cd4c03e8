"""The `cibext` command."""

import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_EXTRA_MODULES = {
    *("accelerate", "bitsandbytes", "datasets", "h5py", "jinja2", "matplotlib", "peft", "PIL", "pyarrow"),
    *("rapidfuzz", "scipy", "sklearn", "tqdm"),
}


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
