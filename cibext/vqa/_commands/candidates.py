"""A sweep's candidates, each as the sweep's own settings with a few fields replaced."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._config import Candidate, Cib, Data, Dvqa, Kind, Settings, names, with_betas
from cibext.vqa._legacy import Legacy
from cibext.vqa._messages import located

Recipes = dict[str, dict[str, Any]]
_METHODS = {"cib": Cib, "dvqa": Dvqa}
# What all candidates must share to be compared.
_FIXED = (*names(Data), "features", "images", "validation", "validation_questions", "seed", "blind")


def usual(settings: Settings, kind: Kind, betas: Sequence[float], legacy: Legacy, *, everything: bool) -> Recipes:
    """The baselines, and the methods that are asked for or else `everything`, as they did best in docs/evidence.md."""
    recipes: Recipes = {"plain": {}, "blind": {"blind": True}}
    if legacy.many_candidates:
        return recipes | legacy.candidates(settings, kind, betas, everything)
    if everything and kind == "generative":  # a classifier's tokenizer may have no subwords
        recipes["split-words"] = {"split_words": 0.25}
    if everything or settings.dvqa:
        recipes["prior-correction"] = {"prior_correction": 0.7}
    if everything or settings.cib or betas:
        recipes |= with_betas(betas or [settings.beta])
    if everything or settings.dvqa:
        recipes["dvqa"] = {"dvqa": True}
        if kind != "generative":
            recipes["dvqa-answer-aware"] = {"dvqa": True, "answer_aware": True}
    return recipes


def with_own(recipes: Recipes, texts: Sequence[str]) -> Recipes:
    for text in texts:
        name, equals, words = text.partition("=")
        if not (equals and re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,59}", name)):
            raise ValueError(f"--candidate takes NAME=FLAGS, with a name of a-z, 0-9, '.', '_' and '-', not {text!r}")
        if name in recipes:
            raise ValueError(f"there are two candidates called {name}")
        with located(f"candidate {name}"):
            recipes = recipes | {name: flags.given(Candidate, shlex.split(words), "sweep")}
    return recipes


def candidates(settings: Settings, recipes: Recipes, kinds: Mapping[str, Kind]) -> dict[str, Candidate]:
    """The sweep's own settings hold for all, but CIB's and D-VQA's only for the candidates that use them."""
    common = {k: v for k, v in settings.chosen(Settings).items() if k not in names(Cib, Dvqa)}
    for switch, group in _METHODS.items():
        if (options := settings.chosen(group)) and not any(recipe.get(switch) for recipe in recipes.values()):
            raise ValueError(f"{shlex.join(flags.words(options))} would do nothing, as no candidate has --{switch}")
    found = {}
    for name, recipe in recipes.items():
        if name != "blind" and (fixed := [k for k in _FIXED if k in recipe and recipe[k] != getattr(settings, k)]):
            raise ValueError(f"candidate {name}: {flags.flag(fixed[0])} must be the same for all candidates")
        options = settings.chosen(*(group for switch, group in _METHODS.items() if recipe.get(switch)))
        found[name] = Candidate().changed(**common | options | recipe).for_model(kinds[name])
    used = {key for own in found.values() for key in own.given - set(own.unused())}
    for name, own in found.items():
        with nullcontext() if name == "plain" else located(f"candidate {name}"):
            own.check(used_elsewhere=used - set(recipes[name]))
    return found
