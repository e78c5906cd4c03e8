"""VL-BERT: one sequence, in which every word also holds the whole image."""

from collections.abc import Mapping
from typing import Any

from .._adapter import Batch, Seen, Tokens
from .._hooks import Site
from ._shared import PaperAdapter


class VLBertAdapter(PaperAdapter):
    image_keys = ("boxes", "im_info")
    question_keys = ("question",)

    def __init__(self, model: Any) -> None:
        self.visual_dim = self.text_dim = self.joint_dim = model.config.hidden_size
        self.num_answers = model.config.num_labels
        self._masks = type(model).masks
        self.taps = {
            "embedding": {"sequence": Site("vlbert.embedding_dropout")},
            "final": {"sequence": Site("vlbert")},
        }
        self.head = {"joint": Site("final_mlp", input=True), "scores": Site("final_mlp")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        mask_v, mask_l = self._masks(batch)
        sequence, length = seen["sequence"], mask_l.shape[1]  # text, regions, END
        return Tokens(sequence[:, length:-1], sequence[:, :length], mask_v, mask_l)

    def separate_sites(self) -> Mapping[str, Site]:
        # At the embedding tap every word holds the whole-image feature, and every region the question's length.
        return {"visual": Site("image_feature_extractor"), "text": Site("vlbert.word_embeddings")}

    def separate_tokens(self, seen: Seen, batch: Batch) -> Tokens:
        return Tokens(seen["visual"], seen["text"], *self._masks(batch))
