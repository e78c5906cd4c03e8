"""ViLBERT: two streams, joined by co-attention layers."""

from typing import Any

import torch
from torch.nn.functional import pad

from .._adapter import Adapter, Batch, Seen, Tokens
from .._probes import Site
from ._family import OWN_MODELS, Classifier, Config, Family, Inputs, Padded


class VilbertAdapter(Adapter):
    image_keys = ("input_imgs", "image_loc", "image_attention_mask")
    question_keys = ("input_txt", "token_type_ids", "attention_mask", "task_ids")

    def __init__(self, model: Any) -> None:
        config = model.config
        self.visual_dim, self.text_dim, self.joint_dim = config.v_hidden_size, config.hidden_size, config.bi_hidden_size
        self.num_answers = config.num_labels
        self._task_token = config.task_specific_tokens
        visual, text = Site("bert.v_embeddings"), Site("bert.embeddings")
        visual_layers, text_layers = config.v_biattention_id[0], config.t_biattention_id[0]
        self.taps = {
            "embedding": {"visual": visual, "text": text},
            "unimodal": {
                "visual": Site(f"bert.encoder.v_layer.{visual_layers - 1}") if visual_layers else visual,
                "text": Site(f"bert.encoder.layer.{text_layers - 1}") if text_layers else text,
            },
            "final": {"visual": Site("bert.encoder", 1), "text": Site("bert.encoder", 0)},
        }
        self.head = {"joint": Site("vil_prediction", input=True), "scores": Site("vil_prediction")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        mask = batch.get("attention_mask")
        if mask is not None and self._task_token:
            mask = pad(mask, (1, 0), value=1)
        return Tokens(seen["visual"], seen["text"], batch.get("image_attention_mask"), mask)


class VilbertClassifier(Classifier):
    name = "vilbert"
    module, model_class, model_type = OWN_MODELS, "VilbertForQuestionAnswering", "cibext-vilbert"
    feature_field = "v_feature_size"
    whole_image_first = True
    text_encoder = "bert"

    def inputs(self, x: Padded) -> Inputs:
        x = x.with_whole_image()
        area = (x.boxes[..., 2:] - x.boxes[..., :2]).prod(-1, keepdim=True)
        visual = {"input_imgs": x.features, "image_loc": torch.cat([x.boxes, area], -1)}
        return {"input_txt": x.ids, "attention_mask": x.text_mask, "image_attention_mask": x.visual_mask, **visual}

    def complete(self, config: Config, tokenizer: Any) -> Config:
        if config.get("task_specific_tokens"):
            raise ValueError("ViLBERT's task tokens are for multi-task training: use a single-task checkpoint")
        return config


FAMILY = Family(("VilbertForQuestionAnswering",), VilbertAdapter, VilbertClassifier())
