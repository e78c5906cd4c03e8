"""The answer classifiers that `cibext train` builds, and how each wants a batch."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Inputs = dict[str, Tensor]


class Padded(NamedTuple):
    ids: Tensor  # [B, L]
    text_mask: Tensor  # [B, L]
    features: Tensor  # [B, K, dim]; for ViLT, pixels [B, 3, H, W]
    boxes: Tensor  # [B, K, 4], fractions of the image; for ViLT, empty
    visual_mask: Tensor  # [B, K]; for ViLT, [B, H, W]


def _lxmert(x: Padded) -> Inputs:
    visual = {"visual_feats": x.features, "visual_pos": x.boxes, "visual_attention_mask": x.visual_mask}
    return {"input_ids": x.ids, "attention_mask": x.text_mask, **visual}


def _visualbert(x: Padded) -> Inputs:
    visual = {"visual_embeds": x.features, "visual_attention_mask": x.visual_mask}
    return {"input_ids": x.ids, "attention_mask": x.text_mask, **visual}


def _vilt(x: Padded) -> Inputs:
    return {"input_ids": x.ids, "attention_mask": x.text_mask, "pixel_values": x.features, "pixel_mask": x.visual_mask}


def _uniter(x: Padded) -> Inputs:
    size = x.boxes[..., 2:] - x.boxes[..., :2]
    positions = torch.cat([x.boxes, size, size.prod(-1, keepdim=True)], -1)
    masks = {"text_mask": x.text_mask, "visual_mask": x.visual_mask}
    return {"input_ids": x.ids, "img_feat": x.features, "img_pos_feat": positions, **masks}


def _with_whole_image(x: Padded) -> Padded:
    """Puts first a region that has the mean feature and the whole image as its box."""
    mean = x.features.sum(1, keepdim=True) / x.visual_mask.sum(1)[:, None, None]  # padding is zero
    whole = x.boxes.new_tensor([0, 0, 1, 1]).expand(len(mean), 1, 4)
    features, boxes = torch.cat([mean, x.features], 1), torch.cat([whole, x.boxes], 1)
    return x._replace(features=features, boxes=boxes, visual_mask=pad(x.visual_mask, (1, 0), value=1))


def _vilbert(x: Padded) -> Inputs:
    x = _with_whole_image(x)
    area = (x.boxes[..., 2:] - x.boxes[..., :2]).prod(-1, keepdim=True)
    visual = {"input_imgs": x.features, "image_loc": torch.cat([x.boxes, area], -1)}
    return {"input_txt": x.ids, "attention_mask": x.text_mask, "image_attention_mask": x.visual_mask, **visual}


def _vlbert(x: Padded) -> Inputs:
    x = _with_whole_image(x)
    boxes = torch.cat([x.boxes, x.features], -1).masked_fill(x.visual_mask[..., None] == 0, -2)
    return {"boxes": boxes, "im_info": boxes.new_ones(len(boxes), 2), "question": x.ids * x.text_mask}


def _updn(x: Padded) -> Inputs:
    return {"input_ids": x.ids, "visual_feats": x.features, "visual_attention_mask": x.visual_mask}


class Family(NamedTuple):
    module: str
    model_class: str
    model_type: str  # in config.json
    inputs: Callable[[Padded], Inputs]
    feature_field: str | None  # the config's width of a region feature; None for a model that reads pixels
    answers_field: str = "num_labels"
    tokenizer: str = "google-bert/bert-base-uncased"  # for checkpoints that come without one
    special_tokens: bool = True
    whole_image_first: bool = False

    def load_class(self) -> Any:
        return getattr(importlib.import_module(self.module), self.model_class)


_COMPACT = "cibext.backbones.models"
FAMILIES = {
    "lxmert": Family(
        "transformers", "LxmertForQuestionAnswering", "lxmert", _lxmert, "visual_feat_dim", "num_qa_labels"
    ),
    "visualbert": Family(
        "transformers", "VisualBertForQuestionAnswering", "visual_bert", _visualbert, "visual_embedding_dim"
    ),
    "vilt": Family("transformers", "ViltForQuestionAnswering", "vilt", _vilt, None),
    "uniter": Family(
        _COMPACT,
        "UniterForQuestionAnswering",
        "cibext-uniter",
        _uniter,
        "img_dim",
        tokenizer="google-bert/bert-base-cased",
    ),
    "vilbert": Family(
        _COMPACT, "VilbertForQuestionAnswering", "cibext-vilbert", _vilbert, "v_feature_size", whole_image_first=True
    ),
    "vlbert": Family(
        _COMPACT,
        "VLBertForQuestionAnswering",
        "cibext-vlbert",
        _vlbert,
        "feature_size",
        special_tokens=False,
        whole_image_first=True,
    ),
    "updn": Family("cibext.dvqa", "UpDn", "cibext-updn", _updn, "visual_dim", "num_answers", special_tokens=False),
}
