"""The sub-commands: the only code that knows of flags. Optional packages are imported only when one runs."""

from typing import Any

from cibext.vqa._commands import demo, features, plot, predict, score, train


def register(subparsers: Any) -> None:
    for module in demo, train, predict, score, features, plot:
        module.register(subparsers)
