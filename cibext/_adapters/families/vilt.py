"""ViLT: one sequence of words, then patches of the image."""

from typing import Any

from .._adapter import Batch, Seen, Tokens
from .._hooks import Site
from ._shared import TEXT_KEYS, PaperAdapter, prefix, text_length


class ViltAdapter(PaperAdapter):
    image_keys = ("pixel_values", "pixel_mask", "image_embeds")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        base = prefix(model, "vilt")
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        mask = Site(f"{base}embeddings", 1)  # patches are drawn at random, so no input describes the visual rows
        self.taps = {
            "embedding": {"sequence": Site(f"{base}embeddings"), "mask": mask},
            "final": {"sequence": Site(f"{base}layernorm"), "mask": mask},
        }
        if base:
            self.head = {"joint": Site("classifier", input=True), "scores": Site("classifier")}
            self.num_answers = model.config.num_labels

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        sequence, mask, length = seen["sequence"], seen["mask"], text_length(batch)
        return Tokens(sequence[:, length:], sequence[:, :length], mask[:, length:], mask[:, :length])
