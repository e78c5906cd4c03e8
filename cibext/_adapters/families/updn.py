"""UpDn: attention over regions, driven by a GRU on the question."""

from typing import Any

from torch import Tensor, nn

from .._adapter import Batch, Features, Seen, Tokens
from .._hooks import Site
from ._shared import PaperAdapter, has_stock_forward


class UpDnAdapter(PaperAdapter):
    """UpDn embeds no regions, so CIB reads their projection in the first attention map."""

    image_keys = ("visual_feats", "visual_attention_mask")
    question_keys = ("input_ids",)

    def __init__(self, model: Any) -> None:
        self.visual_dim, self.text_dim, self.joint_dim = model.hidden_dim, model.word_dim, model.hidden_dim
        self.branch_dims = (model.hidden_dim, model.visual_dim)  # of `question` and `vision`, which are not the taps'
        self.num_answers = model.num_answers
        self.taps = {"embedding": {"visual": Site("gv_att_1.v_proj"), "text": Site("w_emb")}}
        self.head = {"joint": Site("normal", input=True), "scores": Site("classifier")}
        self._pad_token_id = model.pad_token_id
        if has_stock_forward(model, "UpDn"):
            self.encodings = {name: Site(name) for name in ("q_emb", "gv_att_1.v_proj", "gv_att_2.v_proj")}

    def fuse(self, model: nn.Module, encoded: Seen, batch: Batch, image: Tensor, question: Tensor) -> Tensor:
        parts = encoded["q_emb"][question], encoded["gv_att_1.v_proj"][image], encoded["gv_att_2.v_proj"][image]
        return model(**self.recombine(batch, image=image, question=question), encoded=parts).logits

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        words = batch["input_ids"] != self._pad_token_id
        return Tokens(seen["visual"], seen["text"], batch.get("visual_attention_mask"), words)

    def run(self, model: nn.Module, batch: Batch) -> Features:
        out = model(**batch)
        return Features(out, out.logits, out.joint, out.question, out.vision)
