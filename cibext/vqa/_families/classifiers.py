"""The answer classifiers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from cibext._adapters import Adapter
from cibext.vqa._families.base import Classifier, Config, Inputs, Padded

_OWN_MODELS = "cibext.backbones.models"


class LxmertClassifier(Classifier):
    name = "lxmert"
    model_class, model_type = "LxmertForQuestionAnswering", "lxmert"
    feature_field, answers_field = "visual_feat_dim", "num_qa_labels"
    text_encoder = "lxmert"

    def inputs(self, x: Padded) -> Inputs:
        visual = {"visual_feats": x.features, "visual_pos": x.boxes, "visual_attention_mask": x.visual_mask}
        return {"input_ids": x.ids, "attention_mask": x.text_mask, **visual}

    def from_bert(self, config: Config) -> Config:
        layers = min(9, config["num_hidden_layers"])
        return {key: value for key, value in config.items() if key != "num_hidden_layers"} | {"l_layers": layers}


class VisualBertClassifier(Classifier):
    name = "visualbert"
    model_class, model_type = "VisualBertForQuestionAnswering", "visual_bert"
    feature_field = "visual_embedding_dim"
    text_encoder = "visual_bert"

    def inputs(self, x: Padded) -> Inputs:
        visual = {"visual_embeds": x.features, "visual_attention_mask": x.visual_mask}
        return {"input_ids": x.ids, "attention_mask": x.text_mask, **visual}

    def with_head(self, model: Any) -> nn.Module:
        """transformers gives it one linear layer, where the paper's head has two."""
        width = model.config.hidden_size
        first, last = nn.Linear(width, 2 * width), nn.Linear(2 * width, model.config.num_labels)
        model.cls = nn.Sequential(first, nn.GELU(), nn.LayerNorm(2 * width), last)
        for linear in first, last:
            nn.init.normal_(linear.weight, std=model.config.initializer_range)
            nn.init.zeros_(linear.bias)
        return model


class ViltClassifier(Classifier):
    name = "vilt"
    model_class, model_type = "ViltForQuestionAnswering", "vilt"
    feature_field = None

    def inputs(self, x: Padded) -> Inputs:
        visual = {"pixel_values": x.features, "pixel_mask": x.visual_mask}
        return {"input_ids": x.ids, "attention_mask": x.text_mask, **visual}


class UniterClassifier(Classifier):
    name = "uniter"
    module, model_class, model_type = _OWN_MODELS, "UniterForQuestionAnswering", "cibext-uniter"
    feature_field = "img_dim"
    tokenizer = "google-bert/bert-base-cased"
    text_encoder = "uniter"

    def inputs(self, x: Padded) -> Inputs:
        size = x.boxes[..., 2:] - x.boxes[..., :2]
        positions = torch.cat([x.boxes, size, size.prod(-1, keepdim=True)], -1)
        masks = {"text_mask": x.text_mask, "visual_mask": x.visual_mask}
        return {"input_ids": x.ids, "img_feat": x.features, "img_pos_feat": positions, **masks}


class VilbertClassifier(Classifier):
    name = "vilbert"
    module, model_class, model_type = _OWN_MODELS, "VilbertForQuestionAnswering", "cibext-vilbert"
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


class VLBertClassifier(Classifier):
    name = "vlbert"
    module, model_class, model_type = _OWN_MODELS, "VLBertForQuestionAnswering", "cibext-vlbert"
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


class UpDnClassifier(Classifier):
    name = "updn"
    module, model_class, model_type = _OWN_MODELS, "UpDn", "cibext-updn"
    feature_field, answers_field = "visual_dim", "num_answers"
    special_tokens = False
    fixed_length = True  # its GRU reads the padding too
    word_table = "w_emb.emb.weight"

    def inputs(self, x: Padded) -> Inputs:
        return {"input_ids": x.ids, "visual_feats": x.features, "visual_attention_mask": x.visual_mask}

    def complete(self, config: Config, tokenizer: Any) -> Config:
        if unknown := set(config) - set(inspect.signature(self.load_class()).parameters):
            raise ValueError(f"UpDn has no setting {', '.join(map(repr, sorted(unknown)))}")
        return config

    def build(self, config: Config) -> nn.Module:
        return self.load_class()(**config)

    def attention(self, model: nn.Module, adapter: Adapter, batch: Inputs) -> Tensor:
        return model(**batch).attention / 2  # its own: the sum of two maps


CLASSIFIERS = {kind.name: kind() for kind in Classifier.__subclasses__()}
