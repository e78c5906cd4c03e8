"""VL-BERT (Su et al., ICLR 2020) on precomputed region features: one BERT in which every word also sees the image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import BertConfig
from transformers import initialization as init
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.bert.modeling_bert import BertEncoder, BertPredictionHeadTransform

from ._base import EPS, AnswerClassifier, additive

_FREQUENCIES = 256  # sines, and as many cosines, for each of a box's four numbers


def _masks(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The visual [B, K] mask, and the text [B, L + 4] mask over CLS, the question, SEP, MASK and SEP."""
    question = batch["question"]
    length = (question != 0).sum(1, keepdim=True) + 4
    return batch["boxes"][..., 0] > -1.5, torch.arange(question.shape[1] + 4, device=question.device) < length


class VLBertConfig(BertConfig):
    """The configuration of VL-BERT. The defaults are those of VL-BERT-base.

    Besides BERT's fields, it has `num_labels`, the number of answers, and `feature_size`, the width of the region
    features. `visual_scale_text_init` and `visual_scale_object_init` are the initial gains of the visual features that
    are added to the word and the region embeddings. At the original's value of 0, a new model ignores the image at
    first, so use 1 to train from scratch.
    """

    model_type = "cibext-vlbert"
    type_vocab_size: int = 3
    feature_size: int = 2048
    visual_scale_text_init: float = 0.0
    visual_scale_object_init: float = 0.0
    cls_token_id: int = 101
    sep_token_id: int = 102
    mask_token_id: int = 103


class _Regions(nn.Module):
    def __init__(self, config: VLBertConfig) -> None:
        super().__init__()
        linear = nn.Linear(8 * _FREQUENCIES + config.feature_size, config.hidden_size)
        self.obj_downsample = nn.Sequential(nn.Dropout(config.hidden_dropout_prob), linear, nn.ReLU())

    def forward(self, boxes: Tensor, im_info: Tensor) -> Tensor:
        corners = boxes[..., :4].to(torch.promote_types(boxes.dtype, torch.float32))
        low, high, size = corners[..., :2], corners[..., 2:], im_info[:, None, :2]
        percent = torch.cat([(low + high) / 2 / size, (high - low) / size], -1) * 100  # centre and extent
        steps = torch.arange(_FREQUENCIES, dtype=corners.dtype, device=boxes.device) / _FREQUENCIES
        angles = percent.unsqueeze(-1) / 1000**steps
        geometry = torch.cat([angles.sin(), angles.cos()], -1).flatten(2).to(boxes.dtype)
        return self.obj_downsample(torch.cat([geometry, boxes[..., 4:]], -1))


class _Gate(nn.LayerNorm):
    """A LayerNorm whose gain starts at a chosen value."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__(width, EPS)
        self.gain = gain


class _VLBert(nn.Module):
    def __init__(self, config: VLBertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.end_embedding = nn.Embedding(1, width)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.visual_ln_text = _Gate(width, config.visual_scale_text_init)
        self.visual_ln_object = _Gate(width, config.visual_scale_object_init)
        self.embedding_LayerNorm = nn.LayerNorm(width, EPS)
        self.embedding_dropout = nn.Dropout(config.hidden_dropout_prob)
        self.encoder = BertEncoder(config)

    def forward(self, ids: Tensor, mask_l: Tensor, regions: Tensor, region_word: Tensor, mask_v: Tensor) -> Tensor:
        """The final states [B, L + K + 1, d] of text, regions and END.

        The original packs each sample's real rows to the front. Positions are explicit, so masking equals that.
        """
        batch, count = mask_v.shape
        length = mask_l.sum(1, keepdim=True)
        steps = torch.arange(ids.shape[1], device=ids.device).expand(batch, -1)
        positions = torch.cat([steps, length.expand(-1, count), length + 1], 1)
        types = pad((steps >= length - 2).long(), (0, count + 1), value=2)
        words = self.word_embeddings(ids) + self.visual_ln_text(regions[:, :1])
        end = self.end_embedding(ids.new_zeros(batch, 1))
        sequence = torch.cat([words, self.visual_ln_object(regions) + region_word, end], 1)
        sequence = sequence + self.position_embeddings(positions) + self.token_type_embeddings(types)
        sequence = self.embedding_dropout(self.embedding_LayerNorm(sequence))
        mask = torch.cat([mask_l, mask_v, mask_v.new_ones(batch, 1)], 1)
        return self.encoder(sequence, additive(mask, sequence))[0]


class VLBertForQuestionAnswering(AnswerClassifier):
    """VL-BERT with its VQA head, a classifier over A answers. Its output is as in `UniterForQuestionAnswering`.

    This class implements the original's variant with precomputed region features, the `mlm` classifier, and equal
    visual and hidden widths. It does not include the ResNet of the authors' end-to-end checkpoints.

    Examples:
        ```python
        logits = VLBertForQuestionAnswering(VLBertConfig(num_labels=3129))(**batch).logits
        ```
    """

    config: VLBertConfig
    base_model_prefix = "vlbert"
    masks = staticmethod(_masks)
    _head = "final_mlp."
    _unused = (
        r"(vlbert\.(mlm_head|mvrc_head|relationsip_head|pooler)|object_mask_(visual|word)_embedding"
        r"|aux_text_visual_embedding)\."
    )

    def __init__(self, config: VLBertConfig) -> None:
        super().__init__(config)
        self.image_feature_extractor = _Regions(config)
        self.object_linguistic_embeddings = nn.Embedding(1, config.hidden_size)
        self.vlbert = _VLBert(config)
        self.final_mlp = nn.Sequential(
            BertPredictionHeadTransform(config),
            nn.Dropout(config.hidden_dropout_prob),
            nn.Linear(config.hidden_size, config.num_labels or 0),
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, _Gate):
            init.constant_(module.weight, module.gain)
            init.zeros_(module.bias)

    def _rename(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        # Fine-tuning starts the answer head from the transform of the masked-word head.
        prefix = "vlbert.mlm_head.predictions.transform."
        return {key.replace(prefix, "final_mlp.0."): value for key, value in state.items() if prefix in key} | state

    def forward(
        self, boxes: Tensor, im_info: Tensor, question: Tensor, *, labels: Tensor | None = None
    ) -> SequenceClassifierOutput:
        """Score the answers for one batch.

        Args:
            boxes: `[B, K, 4 + feature_size]`. Each row has a region's x1, y1, x2 and y2 in pixels, and then its
                features. Box 0 is the whole image, and padding rows hold −2.
            im_info: `[B, 2]` or wider. Its first two columns are the image's width and height.
            question: The question's token ids, `[B, L]`, without special tokens and padded with 0.
            labels: Soft targets, `[B, A]`.
        """
        config = self.config
        mask_v, mask_l = _masks({"boxes": boxes, "question": question})
        slot = mask_l.sum(1, keepdim=True) - 2  # where MASK goes, in CLS, question, SEP, MASK, SEP
        words = question.gather(1, (question == 0).int().argsort(dim=1, stable=True))  # padding to the end
        ids = pad(pad(words, (1, 0), value=config.cls_token_id), (0, 3))
        for offset, token in ((-1, config.sep_token_id), (0, config.mask_token_id), (1, config.sep_token_id)):
            ids = ids.scatter(1, slot + offset, token)
        regions = self.image_feature_extractor(boxes, im_info)
        sequence = self.vlbert(ids, mask_l, regions, self.object_linguistic_embeddings(ids.new_zeros(1)), mask_v)
        joint = sequence[torch.arange(len(ids), device=ids.device), slot[:, 0]]
        return self._answer(self.final_mlp(joint), labels)
