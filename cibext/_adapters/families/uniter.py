"""UNITER: one sequence of words and regions."""

from typing import Any

from torch import Tensor

from .._adapter import Batch, Seen, Tokens
from .._hooks import Site
from ._shared import PaperAdapter


class UniterAdapter(PaperAdapter):
    image_keys = ("img_feat", "img_pos_feat", "visual_mask")
    question_keys = ("input_ids", "position_ids", "text_mask")

    def __init__(self, model: Any) -> None:
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        self.num_answers = model.config.num_labels
        self._masks = type(model).masks
        self.taps = {
            "embedding": {"visual": Site("uniter.img_embeddings"), "text": Site("uniter.embeddings")},
            "final": {"visual": Site("uniter", 1), "text": Site("uniter", 0)},
        }
        self.head = {"joint": Site("vqa_output", input=True), "scores": Site("vqa_output")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        return Tokens(seen["visual"], seen["text"], *self._masks(batch))

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        # The packed mask and its index describe one pairing, so they give way to a mask per side.
        unpacked = {key: value for key, value in batch.items() if key not in ("attn_masks", "gather_index")}
        unpacked["visual_mask"], unpacked["text_mask"] = self._masks(batch)
        return super().recombine(unpacked, image=image, question=question)
