"""The sub-commands for benchmarks and training. Optional packages are imported only when one runs."""

from typing import Any

from cibext.vqa.commands import data, plot, train


def register(subparsers: Any) -> None:
    for module in train, data, plot:
        module.register(subparsers)
