"""ViLBERT: two streams, joined by co-attention layers."""

from typing import Any

from torch.nn.functional import pad

from .._adapter import Batch, Seen, Tokens
from .._hooks import Site
from ._shared import PaperAdapter


class VilbertAdapter(PaperAdapter):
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
