"""UNITER, ViLBERT and VL-BERT for VQA, on transformers' BERT layers and with the original state-dict keys."""

from ._uniter import UniterConfig, UniterForQuestionAnswering
from ._vilbert import VilbertConfig, VilbertForQuestionAnswering
from ._vlbert import VLBertConfig, VLBertForQuestionAnswering

__all__ = [
    "UniterConfig",
    "UniterForQuestionAnswering",
    "VLBertConfig",
    "VLBertForQuestionAnswering",
    "VilbertConfig",
    "VilbertForQuestionAnswering",
]
