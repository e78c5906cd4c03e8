"""The CIB loss and stand-alone estimators of mutual information."""

from ._estimators import CLUB, JSD, MINE, NWJ, InfoNCE, L1Out
from ._loss import CIBLoss, CIBOutput
from ._optim import param_groups

__all__ = ["CLUB", "JSD", "MINE", "NWJ", "CIBLoss", "CIBOutput", "InfoNCE", "L1Out", "param_groups"]
