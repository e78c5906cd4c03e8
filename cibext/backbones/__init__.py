"""Adding CIB to a model or a Trainer, and the adapters that say where each model family keeps its tokens."""

from ._adapter import Adapter, Features, Tokens
from ._attach import attach, find_handle, paused
from ._driver import Driver as Driver
from ._handle import Handle
from ._modules import ModuleAdapter
from ._pairing import Pairing, Pairs
from ._probes import Site
from ._probes import recording as recording
from ._state import TRAINING_FILE as TRAINING_FILE
from ._state import Moments as Moments
from ._step import Step as Step
from ._trainer import prepare_trainer
from .families import DecoderAdapter, adapter_for, register_adapter

__all__ = [
    "Adapter",
    "DecoderAdapter",
    "Features",
    "Handle",
    "ModuleAdapter",
    "Pairing",
    "Pairs",
    "Site",
    "Tokens",
    "adapter_for",
    "attach",
    "find_handle",
    "paused",
    "prepare_trainer",
    "register_adapter",
]
