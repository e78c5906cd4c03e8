"""Fused kernels for fine-tuning vision-language models with the Correlation Information Bottleneck."""

from cibext import _pickles as _pickles
from cibext import backbones, dvqa, nn, reference
from cibext._version import __version__ as __version__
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
