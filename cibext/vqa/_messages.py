"""What the toolkit says. Users' text stays text in it, and no flag is named."""

import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from typing import Any


class SettingError(ValueError, UserWarning):
    """A fault that another setting would mend. `advice` has the setting's name in braces, and none of users' text.

    Each of `offers` is advice to give the setting of its name, which stands for `{}`. A command leaves out those for
    settings that it lacks, or that were given already.
    """

    def __init__(self, fault: str, advice: str = "", **offers: str) -> None:
        self.fault, self.advice, self.offers = fault, advice, offers
        super().__init__(self.spelled(str))

    def spelled(self, name_of: Callable[[str], str]) -> str:
        """The message, with each setting under the name that the caller knows it by."""
        offers = (text.format(name_of(name)) for name, text in self.offers.items())
        advice = ", or ".join(filter(None, [with_names(self.advice, name_of), *offers]))
        return self.fault + "; " * bool(advice and self.fault and not self.fault.endswith(": ")) + advice


def with_names(text: str, name_of: Callable[[str], str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda found: name_of(found[1]), text)


class located:
    """Puts `place` before the message of a ValueError, or of an error of these other `kinds`, raised inside it.

    A class, since readers enter one for each row, and `contextmanager` takes several times as long.
    """

    def __init__(self, place: object, *kinds: type[Exception]) -> None:
        self._place, self._kinds = place, kinds

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind and isinstance(error, (ValueError, *self._kinds)):
            own = error if isinstance(error, SettingError) else SettingError(str(error))
            raise SettingError(f"{self._place}: {own.fault}", own.advice, **own.offers) from error


def printable(text: object) -> str:
    """Control characters written as escapes, so that they neither drive a terminal nor break an SVG."""
    return "".join(
        c if c.isprintable() or c in "\u200c\u200d" or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in str(text)
    )


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few of a list that may be huge."""
    names = list(items)
    shown = ", ".join(printable(f"{name!s:.300}") for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def is_main() -> bool:
    """Under torchrun, only the first process speaks and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str, *, result: bool = False) -> None:
    if is_main():
        print(printable(message), file=sys.stdout if result else sys.stderr, flush=True)


def warn(message: str | SettingError) -> None:
    warnings.warn(message, stacklevel=1)


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A tqdm bar on a terminal. A redirected log gets a line a minute instead."""
    from tqdm import tqdm

    line = "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} to go\n"
    style = {"delay": 1} if sys.stderr.isatty() else {"delay": 60, "mininterval": 60, "bar_format": line}
    return tqdm(items, printable(what), **{"leave": False, "miniters": 1, "disable": not is_main()} | style | options)
