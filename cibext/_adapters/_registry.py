"""Finding a model's adapter."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _torch
from ._adapter import Adapter
from .families import blip, clip, decoder, lxmert, uniter, updn, vilbert, vilt, visualbert, vlbert

# By name, so that importing cibext does not import transformers. Decoder VLMs are found by their structure.
_ADAPTERS: dict[type | str, Callable[[Any], Adapter]] = {
    **dict.fromkeys(("LxmertForQuestionAnswering", "LxmertModel"), lxmert.LxmertAdapter),
    **dict.fromkeys(("VisualBertForQuestionAnswering", "VisualBertModel"), visualbert.VisualBertAdapter),
    **dict.fromkeys(("ViltForQuestionAnswering", "ViltModel"), vilt.ViltAdapter),
    "BlipForQuestionAnswering": blip.BlipAdapter,
    "UniterForQuestionAnswering": uniter.UniterAdapter,
    "VilbertForQuestionAnswering": vilbert.VilbertAdapter,
    "VLBertForQuestionAnswering": vlbert.VLBertAdapter,
    "UpDn": updn.UpDnAdapter,
    **dict.fromkeys(("CLIPModel", "SiglipModel", "Siglip2Model"), clip.TwoTowerAdapter),
}


def register_adapter(model_class: type[nn.Module], factory: Callable[[Any], Adapter]) -> None:
    """Make `factory(model)` the adapter of `model_class` and its subclasses, in preference to any built-in one.

    Examples:
        ```python
        register_adapter(MyModel, MyAdapter)
        cibext.attach(MyModel())  # no adapter= needed
        ```
    """
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise TypeError(f"model_class must be a subclass of torch.nn.Module, not {model_class!r}.")
    if not callable(factory):
        raise TypeError("factory must be an Adapter subclass, or a function from a model to an Adapter.")
    _ADAPTERS[model_class] = factory


def adapter_for(model: nn.Module) -> Adapter:
    """Return the adapter for `model`, which may be wrapped by `torch.compile`, DDP or PEFT.

    It raises `TypeError` for a model that has none. `list(adapter_for(model).taps)` lists the model's taps.
    """
    model = _torch.unwrap(model)
    for cls in type(model).__mro__:
        factory = _ADAPTERS.get(cls) or _ADAPTERS.get(cls.__name__)
        if factory is not None:
            return factory(model)
    if decoder.is_generative_vlm(model):
        return decoder.DecoderAdapter(model)
    known = ", ".join(key if isinstance(key, str) else key.__name__ for key in _ADAPTERS)
    children = ", ".join(name for name, _ in model.named_children())
    raise TypeError(
        f"There is no adapter for {type(model).__name__}. Name the modules that output its visual and text tokens, "
        "and the arguments of forward that mask them:\n\n"
        "    adapter = cibext.backbones.ModuleAdapter(\n"
        '        visual="image_encoder", text="text_encoder", visual_dim=768, text_dim=768,\n'
        '        visual_mask=None, text_mask="attention_mask")\n'
        "    cibext.attach(model, adapter=adapter)\n\n"
        f"Its top-level modules are: {children}.\nAdapters exist for decoder VLMs, and for: {known}."
    )
