"""Adding CIB to a model or a Trainer, and the adapters that say where each model family keeps its tokens."""

from .._adapters import (
    Adapter,
    DecoderAdapter,
    Features,
    ModuleAdapter,
    Pairing,
    Pairs,
    Site,
    Tokens,
    adapter_for,
    register_adapter,
)
from .._regulariser import Handle, attach, find_handle, paused, prepare_trainer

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
