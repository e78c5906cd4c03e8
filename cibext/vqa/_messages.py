"""What the toolkit says. Users' text stays text in it, and no flag is named."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable


class SettingError(ValueError):
    """A fault that another setting would mend. `advice` has the setting's name in braces, and none of users' text."""

    def __init__(self, fault: str, advice: str = "") -> None:
        self.fault, self.advice = fault, advice
        super().__init__(self.spelled(str))

    def spelled(self, name_of: Callable[[str], str]) -> str:
        """The message, with each setting under the name that the caller knows it by."""
        advice = re.sub(r"\{(\w+)\}", lambda found: name_of(found[1]), self.advice)
        return f"{self.fault}; {advice}" if advice else self.fault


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


def say(message: str, *, result: bool = False) -> None:
    print(printable(message), file=sys.stdout if result else sys.stderr, flush=True)
