"""LXMERT: two encoders, then cross-attention layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import unwrap
from .._adapter import Batch, Seen
from .._hooks import Site
from ._shared import TEXT_KEYS, PaperAdapter, has_stock_forward, prefix


class LxmertAdapter(PaperAdapter):
    visual_mask_key = "visual_attention_mask"
    text_mask_key = "attention_mask"
    image_keys = ("visual_feats", "visual_pos", "visual_attention_mask")
    question_keys = TEXT_KEYS

    def __init__(self, model: Any) -> None:
        config, base = model.config, prefix(model, "lxmert")
        self.visual_dim = self.text_dim = self.joint_dim = config.hidden_size
        visual, text = Site(f"{base}encoder.visn_fc"), Site(f"{base}embeddings")
        self.taps = {"embedding": {"visual": visual, "text": text}}
        if config.r_layers or config.l_layers:
            self.taps["unimodal"] = {
                "visual": Site(f"{base}encoder.r_layers.{config.r_layers - 1}") if config.r_layers else visual,
                "text": Site(f"{base}encoder.layer.{config.l_layers - 1}") if config.l_layers else text,
            }
        if config.x_layers:
            last = f"{base}encoder.x_layers.{config.x_layers - 1}"
            self.taps["final"] = {"visual": Site(last, 1), "text": Site(last, 0)}
        if hasattr(model, "answer_head"):
            self.head = {"joint": Site("answer_head", input=True), "scores": Site("answer_head")}
            self.num_answers = model.num_qa_labels
            stock = has_stock_forward(model, "LxmertForQuestionAnswering")
            if stock and has_stock_forward(model.lxmert, "LxmertModel") and config.x_layers:
                first = "lxmert.encoder.x_layers.0"
                self.encodings = {"text": Site(first, 0, input=True), "visual": Site(first, 2, input=True)}

    def fuse(self, model: nn.Module, encoded: Seen, batch: Batch, image: Tensor, question: Tensor) -> Tensor:
        core: Any = unwrap(model)
        text, visual = encoded["text"][question], encoded["visual"][image]
        text_mask = _additive(batch.get("attention_mask"), question, core.dtype)
        visual_mask = _additive(batch.get("visual_attention_mask"), image, core.dtype)
        for layer in core.lxmert.encoder.x_layers:
            text, visual = layer(text, text_mask, visual, visual_mask)[:2]
        return core.answer_head(core.lxmert.pooler(text))


def _additive(mask: Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
    if mask is None:
        return None
    return (1 - mask.expand(len(rows), -1)[rows, None, None].to(dtype)) * torch.finfo(dtype).min
