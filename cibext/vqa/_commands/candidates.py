"""A sweep's candidates, each as the sweep's own settings with a few fields replaced."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._config import Candidate, Cib, Data, Dvqa, Kind, Settings, names
from cibext.vqa._messages import located

Recipes = dict[str, dict[str, Any]]
_METHODS = {"cib": Cib, "dvqa": Dvqa}
# What all candidates must share to be compared.
_FIXED = (*names(Data), "features", "images", "validation", "validation_questions", "seed", "blind")

# What the SmolVLM study in docs/evidence.md adds to a generative model's default candidates.
STUDIED: Recipes = {
    "split-words": {"split_words": 0.25},
    "consistency": {"split_words": 0.25, "consistency": 3.0},
    "prior-correction": {"prior_correction": 0.7},
}


def usual(settings: Settings, kind: Kind, betas: Sequence[float], *, everything: bool, older: bool) -> Recipes:
    """The candidates for the methods that are asked for, or else `everything`. `older` is up to version 3."""
    recipes: Recipes = {"plain": {}, "blind": {"blind": True}}
    if everything:
        recipes["augmentation"] = {"drop_words": 0.1, "typos": 0.1, "image_noise": 0.5 if kind == "regions" else 0.05}
    if kind != "generative" and (everything or settings.dvqa):
        recipes["prior-correction"] = {"prior_correction": 1.0}
    if everything or settings.cib or betas:
        tried = betas or ((1e-4 if older else None, 1e-2) if settings.beta is None else (settings.beta,))
        own: list[dict] = [{"cib": True} if beta is None else {"cib": True, "beta": beta} for beta in tried]
        labels = ("default" if beta is None else f"{beta:g}".replace("+", "") for beta in tried)
        recipes |= {f"cib-{label}": recipe for label, recipe in zip(labels, own, strict=True)}
        if not betas:
            recipes["cib-noise"] = own[0] | {"noise_std": [0.1 if kind == "generative" else 1.0]}
        if not betas and (older or kind != "generative"):  # a decoder's text is left alone by default
            recipes["cib-visual-only"] = own[-1] | {"text_weight": 0.0}
    if everything or settings.dvqa:
        recipes |= {"dvqa": {"dvqa": True}, "dvqa-weight-1": {"dvqa": True, "sample_weight": 1.0}}
        variants = "answer_aware", "hinge", *["type_candidates"] * (kind != "generative")
        recipes |= {f"dvqa-{name.replace('_', '-')}": {"dvqa": True, name: True} for name in variants}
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
