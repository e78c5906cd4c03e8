"""The sub-commands: the only code that knows of flags. Optional packages are imported only when one runs."""

from typing import Any

from cibext.vqa._commands import audit, compare, demo, features, plot, predict, score, split, sweep, train


def register(subparsers: Any) -> None:
    for module in demo, split, train, predict, score, audit, compare, sweep, features, plot:
        module.register(subparsers)
