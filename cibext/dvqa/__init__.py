"""D-VQA (Wen et al., NeurIPS 2021), which trains a VQA model not to answer from the question or the image alone.

Use `add_sample_loss` for a generative model under a Trainer, and `DVQA` otherwise. The other names are their parts.
"""

from ..backbones.models import UpDn
from ._algorithm import DVQA, add_sample_loss
from ._branches import BiasBranches, mean_by_group
from ._known import KnownAnswers
from ._losses import contrastive_loss, sample_loss, sequence_sample_loss
from ._negatives import negative_batches, negative_indices
from ._sample import SampleLoss as SampleLoss

__all__ = [
    "DVQA",
    "BiasBranches",
    "KnownAnswers",
    "UpDn",
    "add_sample_loss",
    "contrastive_loss",
    "mean_by_group",
    "negative_batches",
    "negative_indices",
    "sample_loss",
    "sequence_sample_loss",
]
