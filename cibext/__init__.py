"""Fused kernels for fine-tuning vision-language models with the Correlation Information Bottleneck."""

import importlib
from typing import TYPE_CHECKING, Any

from cibext import _lazy

if TYPE_CHECKING:
    from cibext import backbones, dvqa, nn, reference
    from cibext.backbones import attach
    from cibext.nn import CIBLoss, CIBOutput, consistency_loss, param_groups
    from cibext.ops import (
        build_info,
        club,
        critic_scores,
        gaussian_skl,
        gaussian_skl_pairs,
        infonce,
        jsd,
        l1out,
        mine,
        nwj,
        score_bound,
    )

__version__ = "0.2.0"

__all__ = [
    "CIBLoss",
    "CIBOutput",
    "attach",
    "backbones",
    "build_info",
    "club",
    "consistency_loss",
    "critic_scores",
    "dvqa",
    "gaussian_skl",
    "gaussian_skl_pairs",
    "infonce",
    "jsd",
    "l1out",
    "mine",
    "nn",
    "nwj",
    "param_groups",
    "reference",
    "score_bound",
]

_MODULES = ("backbones", "dvqa", "nn", "ops", "reference")
# Any other name is in ops.
_HOMES = {"attach": "backbones"} | dict.fromkeys(("CIBLoss", "CIBOutput", "consistency_loss", "param_groups"), "nn")


def _public(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"cibext.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'cibext' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cibext.{_HOMES.get(name, 'ops')}"), name)


def _load() -> None:
    globals().update({name: _public(name) for name in __all__})
    importlib.import_module("cibext._pickles")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would accept any name
    __getattr__ = _public

_lazy.with_torch(_load)
