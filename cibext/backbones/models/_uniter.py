"""UNITER (Chen et al., ECCV 2020): one BERT over words and regions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.bert.modeling_bert import BertEncoder, BertPooler

from ._base import EPS, AnswerClassifier, TextEmbeddings, additive, answer_head


def _masks(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The visual [B, K] and text [B, L] masks, given as such or as the original's packed mask and gather index."""
    ids, regions = batch["input_ids"], batch["img_feat"]
    packed, index = batch.get("attn_masks"), batch.get("gather_index")
    if packed is None and index is None:
        visual, text = batch.get("visual_mask"), batch.get("text_mask")
        visual = ids.new_ones(regions.shape[:2]) if visual is None else visual
        return visual != 0, (torch.ones_like(ids) if text is None else text) != 0
    if packed is None or index is None:
        raise ValueError("attn_masks and gather_index go together. Pass both, or text_mask and visual_mask instead.")
    length = ids.shape[1]
    # Added rather than assigned: the padding's indices repeat those of real rows.
    real = index.new_zeros(len(ids), length + regions.shape[1]).scatter_add(1, index, (packed != 0).long()) != 0
    return real[:, length:], real[:, :length]


class UniterConfig(BertConfig):
    """The configuration of UNITER. The defaults are those of UNITER-base.

    It has BERT's fields, plus `img_dim`, the width of the region features, and `num_labels`, the number of answers.
    """

    model_type = "cibext-uniter"
    vocab_size: int = 28996  # cased
    img_dim: int = 2048


class _RegionEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.img_linear = nn.Linear(config.img_dim, config.hidden_size)
        self.img_layer_norm = nn.LayerNorm(config.hidden_size, EPS)
        self.pos_linear = nn.Linear(7, config.hidden_size)
        self.pos_layer_norm = nn.LayerNorm(config.hidden_size, EPS)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, EPS)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, features: Tensor, boxes: Tensor, region_type: Tensor) -> Tensor:
        regions = self.img_layer_norm(self.img_linear(features)) + self.pos_layer_norm(self.pos_linear(boxes))
        return self.dropout(self.LayerNorm(regions + region_type))


class _Uniter(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.embeddings = TextEmbeddings(config)
        self.img_embeddings = _RegionEmbeddings(config)
        self.encoder = BertEncoder(config)
        self.pooler = BertPooler(config)

    def forward(
        self, ids: Tensor, positions: Tensor | None, features: Tensor, boxes: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        text = self.embeddings(ids, positions)
        regions = self.img_embeddings(features, boxes, self.embeddings.token_type_embeddings(ids.new_ones(1)))
        # The original packs each sample's real rows to the front. Attention ignores order, so masking equals that.
        sequence = self.encoder(torch.cat([text, regions], 1), additive(mask, text))[0]
        return sequence[:, : ids.shape[1]], sequence[:, ids.shape[1] :], self.pooler(sequence)


class UniterForQuestionAnswering(AnswerClassifier):
    """UNITER with its VQA head, a classifier over A answers.

    The output has `logits`, `[B, A]`. Given soft `labels` of the same shape, it also has `loss`: the binary
    cross-entropy, summed over the answers and averaged over the batch.

    Examples:
        ```python
        logits = UniterForQuestionAnswering(UniterConfig(num_labels=3129))(**batch).logits
        ```
    """

    config: UniterConfig
    base_model_prefix = "uniter"
    masks = staticmethod(_masks)
    _head = "vqa_output."
    _unused = r"(cls|feat_regress|region_classifier|itm_output|uniter\.img_embeddings\.mask_embedding)\."

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = _Uniter(config)
        self.vqa_output = answer_head(config.hidden_size, config.num_labels or 0)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        img_feat: Tensor,
        img_pos_feat: Tensor,
        *,
        text_mask: Tensor | None = None,
        visual_mask: Tensor | None = None,
        attn_masks: Tensor | None = None,
        gather_index: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """Score the answers for one batch.

        Mark padding either with `text_mask` and `visual_mask`, or with `attn_masks` and `gather_index`.

        Args:
            input_ids: The question's token ids, `[B, L]`.
            img_feat: The region features, `[B, K, img_dim]`.
            img_pos_feat: The regions' boxes, `[B, K, 7]`: x1, y1, x2, y2, width, height and area, as fractions of the
                image.
            text_mask: `[B, L]`, 0 for padding.
            visual_mask: `[B, K]`, 0 for padding.
            attn_masks: The original code's mask over the packed sequence of words and regions.
            gather_index: The original code's index that packs that sequence.
            position_ids: The words' positions. By default they count from 0.
            labels: Soft targets, `[B, A]`.
        """
        masks = {"text_mask": text_mask, "visual_mask": visual_mask, "attn_masks": attn_masks}
        visual, text = _masks({"input_ids": input_ids, "img_feat": img_feat, "gather_index": gather_index} | masks)
        _, _, joint = self.uniter(input_ids, position_ids, img_feat, img_pos_feat, torch.cat([text, visual], 1))
        return self._answer(self.vqa_output(joint), labels)
