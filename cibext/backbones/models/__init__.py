"""The VQA models that transformers lacks: UNITER, ViLBERT, VL-BERT and UpDn.

All take precomputed features of image regions, and use the same state-dict keys as their authors' code. The first three
are subclasses of `PreTrainedModel`, built on transformers' BERT layers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._updn import UpDn

if TYPE_CHECKING:
    from ._uniter import UniterConfig, UniterForQuestionAnswering
    from ._vilbert import VilbertConfig, VilbertForQuestionAnswering
    from ._vlbert import VLBertConfig, VLBertForQuestionAnswering

__all__ = [
    "UniterConfig",
    "UniterForQuestionAnswering",
    "UpDn",
    "VLBertConfig",
    "VLBertForQuestionAnswering",
    "VilbertConfig",
    "VilbertForQuestionAnswering",
]


def __getattr__(name: str) -> Any:
    """All but UpDn stand on transformers, which `import cibext` must not load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    file = name.removesuffix("Config").removesuffix("ForQuestionAnswering").lower()
    return getattr(importlib.import_module(f"._{file}", __name__), name)
