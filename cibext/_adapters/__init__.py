"""Where a model keeps its tokens: `Adapter`, the hooks that read them, and one file in `families` for each model."""

from ._adapter import SIDES, VIRTUAL, Adapter, Batch, Features, Seen, Tokens, side_masks
from ._hooks import SECOND_OR_ONLY, Hooks, Site, recording, watching
from ._modules import ModuleAdapter
from ._pairing import Pairing, Pairs
from ._registry import adapter_for, register_adapter
from .families.decoder import DecoderAdapter
