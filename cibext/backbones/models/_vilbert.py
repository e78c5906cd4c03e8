"""ViLBERT (Lu et al., NeurIPS 2019): a text and a visual BERT, joined by co-attention."""

import copy
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, relu, scaled_dot_product_attention
from transformers import BertConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.bert.modeling_bert import BertIntermediate, BertLayer, BertOutput

from ._base import EPS, AnswerClassifier, TextEmbeddings, additive, answer_head


class VilbertConfig(BertConfig):
    """The configuration of ViLBERT. The defaults are those of the released model with six co-attention layers.

    It has the fields of the original config, plus `num_labels`, the number of answers. Fields without a prefix describe
    the text stream, those with `v_` the visual stream, and those with `bi_` the co-attention. Co-attention layer i runs
    before visual layer `v_biattention_id[i]` and text layer `t_biattention_id[i]`.
    """

    model_type = "cibext-vilbert"
    v_feature_size: int = 2048
    v_hidden_size: int = 1024
    v_num_hidden_layers: int = 6
    v_num_attention_heads: int = 8
    v_intermediate_size: int = 1024
    v_hidden_act: str = "gelu"
    v_hidden_dropout_prob: float = 0.1
    v_attention_probs_dropout_prob: float = 0.1
    bi_hidden_size: int = 1024
    bi_num_attention_heads: int = 8
    v_biattention_id: list[int] | tuple[int, ...] = (0, 1, 2, 3, 4, 5)
    t_biattention_id: list[int] | tuple[int, ...] = (6, 7, 8, 9, 10, 11)
    task_specific_tokens: bool = False


def _visual_config(config: VilbertConfig) -> VilbertConfig:
    visual = copy.copy(config)
    sizes = ("hidden_size", "num_attention_heads", "intermediate_size")
    for name in (*sizes, "hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob"):
        setattr(visual, name, getattr(config, f"v_{name}"))
    return visual


class _RegionEmbeddings(nn.Module):
    def __init__(self, config: VilbertConfig) -> None:
        super().__init__()
        self.image_embeddings = nn.Linear(config.v_feature_size, config.v_hidden_size)
        self.image_location_embeddings = nn.Linear(5, config.v_hidden_size)
        self.LayerNorm = nn.LayerNorm(config.v_hidden_size, EPS)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.dropout(self.LayerNorm(self.image_embeddings(features) + self.image_location_embeddings(boxes)))


class _CoAttention(GradientCheckpointingLayer):
    """Each stream's queries attend to the other stream. In key names, 1 is the visual stream and 2 the text."""

    def __init__(self, text: VilbertConfig, visual: VilbertConfig) -> None:
        super().__init__()
        self.heads = text.bi_num_attention_heads
        self.streams = {"1": visual, "2": text}
        self.biattention, self.biOutput = nn.ModuleDict(), nn.ModuleDict()
        for side, config in self.streams.items():
            for role in ("query", "key", "value"):
                self.biattention[role + side] = nn.Linear(config.hidden_size, text.bi_hidden_size)
            self.biOutput["dense" + side] = nn.Linear(text.bi_hidden_size, config.hidden_size)
            self.biOutput["LayerNorm" + side] = nn.LayerNorm(config.hidden_size, EPS)
            self.biOutput["dropout" + side] = nn.Dropout(config.hidden_dropout_prob)
        self.v_intermediate, self.v_output = BertIntermediate(visual), BertOutput(visual)
        self.t_intermediate, self.t_output = BertIntermediate(text), BertOutput(text)

    def _attend(self, own: str, states: Tensor, other: str, source: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            self.biattention[name](x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for name, x in (("query" + own, states), ("key" + other, source), ("value" + other, source))
        )
        dropout = self.streams[other].attention_probs_dropout_prob if self.training else 0.0
        context = scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2).flatten(2)
        update = self.biOutput["dropout" + own](self.biOutput["dense" + own](context))
        return self.biOutput["LayerNorm" + own](states + update)

    def forward(self, text: Tensor, visual: Tensor, text_mask: Tensor, visual_mask: Tensor) -> tuple[Tensor, Tensor]:
        text, visual = (
            self._attend("2", text, "1", visual, visual_mask),
            self._attend("1", visual, "2", text, text_mask),
        )
        return self.t_output(self.t_intermediate(text), text), self.v_output(self.v_intermediate(visual), visual)


class _Encoder(nn.Module):
    def __init__(self, config: VilbertConfig) -> None:
        super().__init__()
        t_ids, v_ids = list(config.t_biattention_id), list(config.v_biattention_id)
        t_stops, v_stops = [0, *t_ids, config.num_hidden_layers], [0, *v_ids, config.v_num_hidden_layers]
        if not t_ids or len(t_ids) != len(v_ids) or t_stops != sorted(t_stops) or v_stops != sorted(v_stops):
            raise ValueError(
                f"t_biattention_id {t_ids} and v_biattention_id {v_ids} must be equally long, ascending lists of "
                f"layers within the {config.num_hidden_layers} text and {config.v_num_hidden_layers} visual layers."
            )
        self.t_stops, self.v_stops = t_stops, v_stops
        visual = _visual_config(config)
        self.layer = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))
        self.v_layer = nn.ModuleList(BertLayer(visual) for _ in range(config.v_num_hidden_layers))
        self.c_layer = nn.ModuleList(_CoAttention(config, visual) for _ in t_ids)

    def forward(self, text: Tensor, visual: Tensor, text_mask: Tensor, visual_mask: Tensor) -> tuple[Tensor, Tensor]:
        for stage in range(len(self.c_layer) + 1):
            for i in range(self.t_stops[stage], self.t_stops[stage + 1]):
                text = self.layer[i](text, text_mask)
            for i in range(self.v_stops[stage], self.v_stops[stage + 1]):
                visual = self.v_layer[i](visual, visual_mask)
            if stage < len(self.c_layer):
                text, visual = self.c_layer[stage](text, visual, text_mask, visual_mask)
        return text, visual


class _Vilbert(nn.Module):
    def __init__(self, config: VilbertConfig) -> None:
        super().__init__()
        self.embeddings = TextEmbeddings(config, tasks=20 if config.task_specific_tokens else 0)
        self.v_embeddings = _RegionEmbeddings(config)
        self.encoder = _Encoder(config)
        self.t_pooler = nn.Sequential(OrderedDict(dense=nn.Linear(config.hidden_size, config.bi_hidden_size)))
        self.v_pooler = nn.Sequential(OrderedDict(dense=nn.Linear(config.v_hidden_size, config.bi_hidden_size)))


class VilbertForQuestionAnswering(AnswerClassifier):
    """ViLBERT with its VQA head, a classifier over A answers. Its output is as in `UniterForQuestionAnswering`.

    Examples:
        ```python
        logits = VilbertForQuestionAnswering(VilbertConfig(num_labels=3129))(**batch).logits
        ```
    """

    config: VilbertConfig
    base_model_prefix = "bert"
    _head = "vil_prediction."
    _unused = (
        r"(cls|vil_prediction_gqa|vil_binary_prediction|vil_tri_prediction|vil_logit|vision_logit|linguisic_logit"
        r"|.*\.q_dense[12])\."
    )

    def __init__(self, config: VilbertConfig) -> None:
        super().__init__(config)
        # Options of the original's config files that change the result but not the keys.
        if getattr(config, "fusion_method", "mul") != "mul" or not getattr(config, "with_coattention", True):
            raise ValueError('Only fusion_method="mul" with co-attention is implemented, as in the released models.')
        self.bert = _Vilbert(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        head = answer_head(config.bi_hidden_size, config.num_labels or 0)
        self.vil_prediction = nn.Sequential(OrderedDict(logit_fc=head))
        self.post_init()

    def forward(
        self,
        input_txt: Tensor,
        input_imgs: Tensor,
        image_loc: Tensor,
        *,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_attention_mask: Tensor | None = None,
        task_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """Score the answers for one batch.

        Args:
            input_txt: The question's token ids, `[B, L]`.
            input_imgs: The region features, `[B, K, v_feature_size]`. The model pools region 0, so make that one the
                mean of the features, with the whole image as its box.
            image_loc: The regions' boxes, `[B, K, 5]`: x1, y1, x2, y2 and area, as fractions of the image.
            token_type_ids: BERT's segment ids, `[B, L]`. They are 0 by default.
            attention_mask: `[B, L]`, 0 for padding.
            image_attention_mask: `[B, K]`, 0 for padding.
            task_ids: `[B, 1]`. Pass it only if the config sets `task_specific_tokens`.
            labels: Soft targets, `[B, A]`.
        """
        if self.config.task_specific_tokens != (task_ids is not None):
            raise ValueError("Pass task_ids if, and only if, the config sets task_specific_tokens.")
        text = self.bert.embeddings(input_txt, None, token_type_ids, task_ids)
        visual = self.bert.v_embeddings(input_imgs, image_loc)
        text_mask = torch.ones_like(input_txt) if attention_mask is None else attention_mask
        if task_ids is not None:
            text_mask = pad(text_mask, (1, 0), value=1)
        visual_mask = input_txt.new_ones(visual.shape[:2]) if image_attention_mask is None else image_attention_mask
        text, visual = self.bert.encoder(text, visual, additive(text_mask, text), additive(visual_mask, visual))
        joint = relu(self.bert.t_pooler(text[:, 0])) * relu(self.bert.v_pooler(visual[:, 0]))
        return self._answer(self.vil_prediction(self.dropout(joint)), labels)
