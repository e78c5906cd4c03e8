"""BLIP-VQA: a vision tower, a question encoder that attends to it, and an answer decoder."""

from typing import Any

from torch import Tensor, nn

from ..._torch import IGNORED, unwrap
from .._adapter import Adapter, Batch, Seen
from .._hooks import Site
from ._shared import has_stock_forward


class BlipAdapter(Adapter):
    """BLIP has no unimodal tap: the first layer of its question encoder already attends to the image."""

    generative = True
    text_mask_key = "attention_mask"
    image_keys = ("pixel_values",)
    question_keys = ("input_ids", "attention_mask")
    label_keys = ("labels", "decoder_input_ids", "decoder_attention_mask")

    def __init__(self, model: Any) -> None:
        self.visual_dim = model.config.vision_config.hidden_size
        self.text_dim = self.joint_dim = model.config.text_config.hidden_size
        self.taps = {
            "embedding": {"visual": Site("vision_model.embeddings"), "text": Site("text_encoder.embeddings")},
            "final": {"visual": Site("vision_model"), "text": Site("text_encoder")},
        }
        self.head = {"joint": Site("text_encoder"), "scores": Site("text_decoder.cls")}
        self._pad_token_id = model.config.text_config.pad_token_id
        if has_stock_forward(model, "BlipForQuestionAnswering"):
            self.encodings = {"visual": Site("text_encoder", "encoder_hidden_states", input=True)}

    def fuse(self, model: nn.Module, encoded: Seen, batch: Batch, image: Tensor, question: Tensor) -> Tensor:
        core: Any = unwrap(model)
        mask, question = batch.get("attention_mask"), question.to(batch["input_ids"].device)
        mask = None if mask is None else mask[question]
        asked = core.text_encoder(batch["input_ids"][question], mask, encoder_hidden_states=encoded["visual"][image])[0]
        answers = batch["labels"] if batch.get("decoder_input_ids") is None else batch["decoder_input_ids"]
        return core.text_decoder(
            input_ids=answers,
            attention_mask=batch.get("decoder_attention_mask"),
            encoder_hidden_states=asked,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0]

    def answer_labels(self, batch: Batch) -> Tensor:
        labels, mask = batch["labels"], batch.get("decoder_attention_mask")  # BLIP's labels keep their padding
        return labels.masked_fill(labels == self._pad_token_id if mask is None else mask == 0, IGNORED)

    def joint_feature(self, seen: Seen, batch: Batch) -> Tensor:
        return seen["joint"][:, 0]
