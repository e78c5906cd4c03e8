"""UNITER: one sequence of words and regions."""

from typing import Any

import torch
from torch import Tensor

from .._adapter import Adapter, Batch, Seen, Tokens
from .._probes import Site
from ._family import OWN_MODELS, Classifier, Family, Inputs, Padded


class UniterAdapter(Adapter):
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


class UniterClassifier(Classifier):
    name = "uniter"
    module, model_class, model_type = OWN_MODELS, "UniterForQuestionAnswering", "cibext-uniter"
    feature_field = "img_dim"
    tokenizer = "google-bert/bert-base-cased"
    text_encoder = "uniter"

    def inputs(self, x: Padded) -> Inputs:
        size = x.boxes[..., 2:] - x.boxes[..., :2]
        positions = torch.cat([x.boxes, size, size.prod(-1, keepdim=True)], -1)
        masks = {"text_mask": x.text_mask, "visual_mask": x.visual_mask}
        return {"input_ids": x.ids, "img_feat": x.features, "img_pos_feat": positions, **masks}


FAMILY = Family(("UniterForQuestionAnswering",), UniterAdapter, UniterClassifier())
