"""What the families' adapters share."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._adapter import Adapter

TEXT_KEYS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")


class PaperAdapter(Adapter):
    """A backbone of the papers, which keeps the paper's loss."""

    def defaults(self, model: nn.Module, tap: str, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"normalize": False}


def prefix(model: Any, name: str) -> str:
    """The path to the encoder, which is the model itself where users put their own head on it."""
    return f"{name}." if hasattr(model, name) else ""


def text_length(batch: Any) -> int:
    ids = batch.get("input_ids")
    return (batch["inputs_embeds"] if ids is None else ids).shape[1]


def has_stock_forward(module: nn.Module, class_name: str) -> bool:
    """False for a user's subclass with a `forward` of its own, which `fuse` would leave out."""
    return type(module).forward.__qualname__ == f"{class_name}.forward"
