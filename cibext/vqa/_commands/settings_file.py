"""The YAML files of `--settings`. Their values are checked by the parser of the flags."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser

from cibext.vqa._config import Config, names
from cibext.vqa._messages import located, some

MAX_BYTES = 100_000  # of a file; one that gives every setting takes 3,000


class _Loader(yaml.SafeLoader):
    """Values stay text, as on a command line: YAML would make 8 of 010, 1.1 of a folder 1.10, and false of "no".

    A mapping is a tuple of its pairs, so that a repeated key shows.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in own if tag.endswith(":null")]
        for first, own in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_constructor("tag:yaml.org,2002:map", lambda loader, node: tuple(loader.construct_pairs(node, deep=True)))


def read_settings(path: Path, kind: type[Config], parser: ArgumentParser) -> dict[str, Any]:
    """A setting that is `null` or `[]` is None: it has its default again, whatever an earlier file says."""
    actions = {action.dest: action for action in parser._actions if action.dest in names(kind)}
    values: dict[str, Any] = {}
    with located(path, yaml.YAMLError, argparse.ArgumentError):
        for key, texts in _entries(path):
            name = key.lower().lstrip("-").replace("-", "_")
            negated = name.startswith("no_") and name[3:] in actions and actions[name[3:]].nargs == 0
            if (name := name[3:] if negated else name) not in actions or name in values:
                raise ValueError(
                    f"{some([key])} is set twice" if name in values else f"there is no setting {some([key])}"
                )
            values[name] = None
            if texts:
                with located(key, argparse.ArgumentTypeError):
                    value = _shaped(texts, actions[name].nargs, negated)
                    values[name] = parser.parse_object({name: value}, defaults=False)[name]
    return values


def _entries(path: Path) -> Iterator[tuple[str, list[str]]]:
    with path.open("rb") as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"a settings file holds at most {MAX_BYTES:,} bytes; is this a data file?")
    try:
        pairs = yaml.load(content, _Loader)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not (isinstance(pairs, tuple) and all(isinstance(key, str) for key, _ in pairs)):
        raise ValueError("expected lines such as `batch-size: 8`")
    for key, value in pairs:
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise ValueError(f"{some([key])} takes plain values: put text that has braces or a colon in quotes")
        yield key, list(map(os.path.expanduser, items))


def _shaped(texts: list[str], count: int | str | None, negated: bool) -> Any:
    """`count` is argparse's `nargs`, which is 0 for a switch."""
    if count != "+" and len(texts) != (count or 1):
        raise ValueError(f"expected {count or 1} {'values' if count else 'value'}, not {len(texts)}")
    if count != 0:
        return texts if count else texts[0]
    if (on := _Loader.bool_values.get(texts[0].lower())) is None:
        raise ValueError(f"expected true or false, not {some(texts)}")
    return on != negated
