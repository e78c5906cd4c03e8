"""The CIB loss and stand-alone estimators of mutual information."""

from typing import NoReturn

from ._estimators import CLUB, JSD, MINE, NWJ, InfoNCE, L1Out
from ._loss import CIBLoss, CIBOutput
from ._optim import param_groups
from ._variational import CLUBForCategorical, CLUBMean

# The CLUB repository's names. All pairs cost no more than CLUBSample's draw of them, and give its expectation.
CLUBSample, L1OutUB = CLUB, L1Out

__all__ = [
    "CLUB",
    "JSD",
    "MINE",
    "NWJ",
    "CIBLoss",
    "CIBOutput",
    "CLUBForCategorical",
    "CLUBMean",
    "InfoNCE",
    "L1Out",
    "param_groups",
]


def __getattr__(name: str) -> NoReturn:
    if name == "VarUB":  # an ImportError, since `from cibext.nn import VarUB` would hide an AttributeError's words
        raise ImportError(
            "cibext.nn has no VarUB, whose value does not depend on y. Use CLUB or L1Out for an upper bound, or take "
            "the KL to a unit Gaussian from CLUB.get_mu_logvar(x)."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
