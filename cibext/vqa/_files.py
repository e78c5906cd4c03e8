"""Writing so that nothing is lost: whole outputs, locks, and scratch folders that a later command clears."""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cibext.vqa._messages import SettingError

LOCK, PARTIAL = ".cibext-lock", ".partial-cibext"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the error of a full disk name `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise OSError(f"cannot write {path}: no space is left on the disk, or a size limit was reached") from None
        raise


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Around a library's call that only writes: torch, safetensors and tokenizers raise errors of their own kinds."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"cannot write {path}; is the disk full? ({error})") from error


@contextmanager
def locked(folder: Path, what: Path, wait: float = 0.2) -> Iterator[None]:
    """Keeps other commands out of `folder`, which is made if need be. The system lifts a killed command's lock."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=wait)
    except Timeout:
        raise ValueError(f"{what} is in use by another cibext command") from None
    with lock:
        try:
            yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)
            if new:
                with suppress(OSError):
                    folder.rmdir()  # if nothing was put in it


@contextmanager
def claimed(folder: Path, marker: str, early: str = "") -> Iterator[None]:
    """Locks a run's or a sweep's folder, and clears away what a killed command was writing there.

    Until it holds the file `marker`, it may hold only what such a command left, and names that match `early`.
    """
    left = re.compile(rf"{re.escape(LOCK)}|{re.escape(marker)}\.partial.*|{early}")
    if folder.exists() and not (folder / marker).exists() and not all(map(left.fullmatch, os.listdir(folder))):
        raise SettingError(f"{folder} holds other files", "give {output} a new or empty folder")
    with locked(folder, folder):
        _clear(folder.glob(f"*{PARTIAL}"))
        yield


@contextmanager
def temporary(folder: Path, what: Path, wait: float = 0.2) -> Iterator[Path]:
    with locked(folder, what, wait):
        try:
            shutil.rmtree(folder / "new", ignore_errors=True)
            (folder / "new").mkdir()
            yield folder / "new"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _clear(folders: Iterable[Path]) -> None:
    """Removes the temporary folders that no running command holds."""
    for folder in folders:
        with suppress(ValueError, OSError), temporary(folder, folder, wait=0):
            pass


@contextmanager
def scratch_folder() -> Iterator[Path]:
    _clear(lock.parent for lock in Path(tempfile.gettempdir()).glob(f"*{PARTIAL}-scratch/{LOCK}"))
    folder = Path(tempfile.mkdtemp(f"{PARTIAL}-scratch"))
    with temporary(folder, folder, wait=5) as inside:
        yield inside


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yields a name to write a file or folder under. It takes the place of `path` only if all goes well."""
    with writing(path):
        if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device
            yield path
            return
        target = path.resolve()
        with temporary(target.with_name(target.name + PARTIAL), path) as folder:
            partial = folder / path.name if path.name else folder / target.name
            yield partial
            for file in partial.iterdir() if partial.is_dir() else [partial]:
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)


def write_json(path: Path, value: Any) -> None:
    with whole(path) as partial:
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")


def walk(root: Path, suffixes: Collection[str]) -> list[Path]:
    """The files under `root` that have one of `suffixes`, in order, through links to folders too."""
    found, links = [], set()

    def visit(folder: Path, above: tuple[Path, ...]) -> None:
        if (real := folder.resolve()) in above:
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.is_dir():
                if os.path.splitext(entry.name)[1].lower() in suffixes and not entry.name.startswith("."):
                    found.append(folder / entry.name)
            elif real / entry.name not in links and os.access(entry, os.R_OK):
                if entry.is_symlink():  # once each: folders that link to one another have endless paths
                    links.add(real / entry.name)
                visit(folder / entry.name, (*above, real))

    visit(root, ())
    return found
