"""A sweep's candidates, each as the words of a `cibext train` command."""

import re
import shlex
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection
from typing import NoReturn

from cibext.vqa._commands import flags, train
from cibext.vqa._data.layouts import COLUMNS

_BETAS = (1e-4, 1e-2)
_DVQA = {
    "dvqa": "--dvqa",
    "dvqa-weight-1": "--dvqa --sample-weight 1",
    "dvqa-answer-aware": "--dvqa --answer-aware",
    "dvqa-hinge": "--dvqa --hinge",
}
# What all candidates must share to be compared.
_FIXED = (
    *("annotations", "questions", "benchmark", "split", "features", "images", "validation", "validation_questions"),
    *("seed", "blind", *(f"{role}_column" for role in COLUMNS)),
)


class _Parser(ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        train.training_flags(self)
        self.add_argument("--prior-correction", type=flags.STRENGTH)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def words(self, args: Namespace, *, without: Collection[str] = (), only: Collection[str] = ()) -> list[str]:
        """Flags that parse to `args`."""
        words = []
        for action in self._actions:
            value, flag = getattr(args, action.dest, SUPPRESS), action.option_strings[0]
            if action.dest in without or (only and action.dest not in only) or value in (action.default, SUPPRESS):
                continue
            if action.nargs == 0:
                words.append(action.option_strings[isinstance(action, BooleanOptionalAction) and not value])
            elif isinstance(value, list):
                words += [flag, *map(str, value)]
            else:
                words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
        return words


def training_words(args: Namespace) -> list[str]:
    return _Parser().words(args, without=["prior_correction"])


def candidates(args: Namespace, generative: bool, pixels: bool) -> dict[str, Namespace]:
    """The sweep's own flags hold for all, but CIB's and D-VQA's options only for the candidates that use them."""
    parser, recipes = _Parser(), {"plain": "", "blind": "--blind"} | _usual(args, generative, pixels)
    for text in args.candidate:
        name, equals, recipe = text.partition("=")
        if not (equals and re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,59}", name)):
            raise ValueError(f"--candidate takes NAME=FLAGS, with a name of a-z, 0-9, '.', '_' and '-', not {text!r}")
        if name in recipes:
            raise ValueError(f"there are two candidates called {name}")
        recipes[name] = recipe
    common = parser.words(args, without=[*train.OPTIONS, *train.OPTIONS["cib"], *train.OPTIONS["dvqa"]])
    base, found = parser.parse_args(common), {}
    for name, recipe in recipes.items():
        try:
            own = parser.parse_args([*common, *shlex.split(recipe)])
            if name != "blind" and (changed := [key for key in _FIXED if getattr(own, key) != getattr(base, key)]):
                raise ValueError(f"{', '.join(map(flags.flag, changed))} must be the same for all candidates")
        except ValueError as error:
            raise ValueError(f"candidate {name}: {error}") from None
        options = [key for switch, keys in train.OPTIONS.items() if getattr(own, switch) for key in keys]
        found[name] = Namespace(**{key: getattr(args, key) for key in options if hasattr(args, key)} | vars(own))
    for switch, keys in train.OPTIONS.items():
        if not any(getattr(own, switch) for own in found.values()) and (given := parser.words(args, only=keys)):
            raise ValueError(f"{shlex.join(given)} would do nothing, as no candidate has --{switch}")
    return found


def _usual(args: Namespace, generative: bool, pixels: bool) -> dict[str, str]:
    """All the usual candidates, unless some are asked for."""
    everything, recipes = not (args.cib or args.betas or args.dvqa or args.candidate), {}
    if everything:
        recipes["augmentation"] = f"--drop-words 0.1 --typos 0.1 --image-noise {0.05 if pixels else 0.5}"
    if not generative and (everything or args.dvqa):
        recipes["prior-correction"] = "--prior-correction 1"
    if everything or args.cib or args.betas:
        if args.betas and hasattr(args, "beta"):
            raise ValueError("give --beta or --betas, not both")
        betas = args.betas or ([args.beta] if hasattr(args, "beta") else _BETAS)
        recipes |= {f"cib-{beta:g}".replace("+", ""): f"--cib --beta {beta}" for beta in betas}
        if not args.betas:
            recipes["cib-noise"] = f"--cib --beta {betas[0]} --noise-std {0.1 if generative else 1}"
            recipes["cib-visual-only"] = f"--cib --beta {betas[-1]} --text-weight 0"
    if everything or args.dvqa:
        recipes |= _DVQA | ({} if generative else {"dvqa-type-candidates": "--dvqa --type-candidates"})
    return recipes
