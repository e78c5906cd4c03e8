"""VL-BERT: one sequence, in which every word also holds the whole image."""

from collections.abc import Mapping
from typing import Any

import torch

from .._adapter import Adapter, Batch, Seen, Tokens
from .._probes import Site
from ._family import OWN_MODELS, Classifier, Config, Family, Inputs, Padded


class VLBertAdapter(Adapter):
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


class VLBertClassifier(Classifier):
    name = "vlbert"
    module, model_class, model_type = OWN_MODELS, "VLBertForQuestionAnswering", "cibext-vlbert"
    feature_field = "feature_size"
    special_tokens = False
    whole_image_first = True

    def inputs(self, x: Padded) -> Inputs:
        x = x.with_whole_image()
        boxes = torch.cat([x.boxes, x.features], -1).masked_fill(x.visual_mask[..., None] == 0, -2)
        return {"boxes": boxes, "im_info": boxes.new_ones(len(boxes), 2), "question": x.ids * x.text_mask}

    def complete(self, config: Config, tokenizer: Any) -> Config:
        tokens = {f"{token}_token_id": getattr(tokenizer, f"{token}_token_id") for token in ("cls", "sep", "mask")}
        return {"visual_scale_text_init": 1.0, "visual_scale_object_init": 1.0} | config | tokens  # at 0 it is blind


FAMILY = Family(("VLBertForQuestionAnswering",), VLBertAdapter, VLBertClassifier())
