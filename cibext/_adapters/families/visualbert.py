"""VisualBERT: one sequence of words, then regions."""

from typing import Any

from torch import Tensor

from .._adapter import Batch, Seen, Tokens
from .._hooks import Site
from ._shared import TEXT_KEYS, PaperAdapter, prefix, text_length


class VisualBertAdapter(PaperAdapter):
    image_keys = ("visual_embeds", "visual_attention_mask", "visual_token_type_ids")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        config, base = model.config, prefix(model, "visual_bert")
        self.visual_dim = self.text_dim = self.joint_dim = config.hidden_size
        self.taps = {
            "embedding": {"sequence": Site(f"{base}embeddings")},
            "final": {"sequence": Site(f"{base}additional_layer" if config.bypass_transformer else f"{base}encoder")},
        }
        if base:
            # The pooler is unused, and the returned logits are log-probabilities whenever labels are passed.
            self.head = {"joint": Site("cls", input=True), "scores": Site("cls")}
            self.num_answers = config.num_labels

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        sequence, length = seen["sequence"], text_length(batch)
        masks = batch.get("visual_attention_mask"), batch.get("attention_mask")
        return Tokens(sequence[:, length:], sequence[:, :length], *masks)

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        if batch.get("image_text_alignment") is not None:
            raise ValueError("image_text_alignment ties each image to its own question, so the two cannot be swapped.")
        return super().recombine(batch, image=image, question=question)
