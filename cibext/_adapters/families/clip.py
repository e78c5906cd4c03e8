"""CLIP and SigLIP: a vision tower and a text tower that meet only in the loss."""

from typing import Any

from .._hooks import Site
from .._modules import ModuleAdapter


class TwoTowerAdapter(ModuleAdapter):
    """Neither tower sees the other, so the `final` tap is the `unimodal` one: each tower's last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__(
            visual="vision_model.embeddings",
            text="text_model.embeddings",
            visual_dim=model.config.vision_config.hidden_size,
            text_dim=model.config.text_config.hidden_size,
            visual_mask="pixel_attention_mask" if model.config.model_type == "siglip2" else None,
            text_mask="attention_mask",
            visual_channels_first=False,
            text_channels_first=False,
        )
        towers = {"visual": Site("vision_model"), "text": Site("text_model")}
        self.taps = {**self.taps, "unimodal": towers, "final": towers}
