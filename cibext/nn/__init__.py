"""The CIB loss and stand-alone estimators of mutual information.

The estimators have the interface of the CLUB authors' `mi_estimators.py` and load its state dicts. Each class says
where its value differs. Unlike theirs, these keep the gradients apart: `learning_loss` trains only the estimator, and
an upper bound's `forward` trains only the model that made its inputs. Masked rows may hold NaN. `VarUB` is left out,
because its value does not depend on y.

Under FSDP2, shard an estimator as one unit, not layer by layer, and register any method that you call besides
`forward`: `register_fsdp_forward_method(club, "learning_loss")`.
"""

from typing import NoReturn

from ._consistency import consistency_loss
from ._critic import Critic as Critic
from ._estimators import CLUB, JSD, MINE, NWJ, InfoNCE, L1Out
from ._loss import CHOICES as CHOICES
from ._loss import DEFAULTS as DEFAULTS
from ._loss import CIBLoss, CIBOutput
from ._optim import param_groups
from ._pairing import fold as fold
from ._queue import Queue as Queue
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
    "consistency_loss",
    "param_groups",
]


def __getattr__(name: str) -> NoReturn:
    if name == "VarUB":  # an ImportError, since `from cibext.nn import VarUB` would hide an AttributeError's words
        raise ImportError(
            "cibext.nn has no VarUB, whose value does not depend on y. Use CLUB or L1Out for an upper bound, or take "
            "the KL to a unit Gaussian from CLUB.get_mu_logvar(x)."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
