"""One file for each model family, with all that is particular to it, and the registry that finds it."""

from ._family import Classifier as Classifier
from ._family import Generator as Generator
from ._family import Inputs as Inputs
from ._family import Padded as Padded
from ._family import Rescore as Rescore
from ._registry import CLASSIFIERS as CLASSIFIERS
from ._registry import GENERATORS as GENERATORS
from ._registry import adapter_for, register_adapter
from .decoder import DecoderAdapter

__all__ = ["DecoderAdapter", "adapter_for", "register_adapter"]
