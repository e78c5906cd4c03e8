"""From a dataclass of settings to flags, through jsonargparse, and back."""

import argparse
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from jsonargparse import ActionYesNo, ArgumentParser, DefaultHelpFormatter

from cibext.vqa._commands.settings_file import read_settings
from cibext.vqa._config import C, Columns, Config, Settings, names

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def parse(kind: type[C], flags: Sequence[str], command: str) -> C:
    """Flags override the file of `--settings`."""
    values = given(kind, flags, command)
    if absent := [item.name for item in fields(kind) if item.default is MISSING and item.name not in values]:
        raise ValueError(f"{command} needs {', '.join(map(flag, absent))}")
    return kind(**values, given=frozenset(values))


def given(kind: type[Config], flags: Sequence[str], command: str) -> dict[str, Any]:
    """The settings that these flags, and the files that they name, give a value."""
    parser = parser_of(kind, command)
    try:
        values = parser.parse_args(list(flags), defaults=False).as_dict()
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    filed: dict[str, Any] = {}
    for path in values.pop("settings", []):
        filed |= read_settings(path, kind, parser)
    return {name: value for name, value in filed.items() if value is not None} | values


def words(values: Mapping[str, Any]) -> list[str]:
    """The flags that give these settings."""
    found = []
    for name, value in values.items():
        if isinstance(value, bool):
            found.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            found += [flag(name), *map(str, value)] if value else []
        else:
            found += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return found


def parser_of(kind: type[Config], command: str) -> ArgumentParser:
    """With a group for each class that `kind` inherits settings from."""
    style: dict[str, Any] = {"formatter_class": _Help, "allow_abbrev": False, "exit_on_error": False}
    usage = "%(prog)s " + "".join(f"{item.name.upper()}... " for item in fields(kind) if "bare" in item.metadata)
    parser = ArgumentParser(prog=f"cibext {command}", usage=f"{usage}[FLAGS]", description=kind.__doc__, **style)
    if issubclass(kind, Settings):
        text = "YAML files with any of the settings below, by their flags' names. Later files and flags override them"
        parser.add_argument("--settings", type=Path, nargs="+", action="extend", metavar="PATH", help=text)
    groups: dict[type, Any] = {kind: parser}
    for item in sorted((item for item in fields(kind) if item.metadata), key=lambda item: item.name in names(Columns)):
        owner = next(base for base in kind.__mro__ if item.name in inspect.get_annotations(base))
        groups[owner] = groups.get(owner) or parser.add_argument_group(owner.__doc__)
        name = item.name if "bare" in item.metadata else flag(item.name)
        groups[owner].add_argument(name, help=_help(item), **_options(item))
    return parser


class _Help(DefaultHelpFormatter):
    def _expand_help(self, action: argparse.Action) -> str:  # jsonargparse would add each Python type
        return action.help or ""


def _help(item: Field) -> str:
    default, other = item.default, item.metadata.get("generative")
    if default is MISSING:
        return f"{item.metadata['help']} (required)"
    if default is None or default is False or default == ():
        return item.metadata["help"]
    shown = "on" if default is True else " ".join(map(str, default)) if isinstance(default, tuple) else default
    also = "" if other is None or callable(other) else f"; for generative models {other}"
    return f"{item.metadata['help']} (default: {shown}{also})"


def _options(item: Field) -> dict[str, Any]:
    """Lists are written `--images a b`, and switches `--cib` or `--no-cib`."""
    hint: Any = get_args(item.type)[0] if get_origin(item.type) in (Union, UnionType) else item.type
    options: dict[str, Any] = {}
    if get_origin(hint) in (Sequence, tuple):
        options["nargs"], hint = "+" if get_origin(hint) is Sequence else len(get_args(hint)), get_args(hint)[0]
        options |= {"action": "extend"} if item.metadata.get("adds_up", hint is Path) else {}
    if hint is bool:
        return {"action": ActionYesNo(no_prefix="no-")}
    if choices := get_args(hint) if get_origin(hint) is Literal else item.metadata.get("choices"):
        spelled = {choice.replace("-", "_"): choice for choice in choices}
        return {"type": lambda text: spelled.get(str(text).lower().replace("-", "_"), text), "choices": choices}
    if get_origin(hint) is Annotated:
        return options | {"type": _number(*get_args(hint)), "metavar": _METAVARS[get_args(hint)[0]]}
    return options | {"type": hint, "metavar": _METAVARS[hint]}


def _number(kind: type, least: float, most: float) -> Callable[[Any], float]:
    def number(text: Any) -> float:
        try:
            if least <= (value := kind(str(text))) <= most and math.isfinite(value):
                return value
        except ValueError:
            pass
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number {limits}, not {text}")

    return number
