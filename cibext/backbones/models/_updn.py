"""UpDn (Anderson et al., 2018) as the D-VQA paper configures it. Module names follow the authors' checkpoints."""

from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _checks
from ..._layers import NormedLinear


class UpDnOutput(NamedTuple):
    logits: Tensor  # [B, A]
    question: Tensor  # [B, hidden_dim]: the GRU's last state
    vision: Tensor  # [B, visual_dim]: the attended region feature
    joint: Tensor  # [B, hidden_dim], before BatchNorm
    attention: Tensor  # [B, K]: the sum of two attention maps, so a row adds up to 2


def _block(inputs: int, outputs: int, dropout: float, *more: nn.Module) -> nn.Module:
    layers = nn.Sequential(NormedLinear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout), *more)
    return nn.Sequential(OrderedDict(main=layers))


class _QuestionEncoder(nn.Module):
    def __init__(self, word_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.rnn = nn.GRU(word_dim, hidden_dim, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.rnn(words)[0][:, -1]


class _Attention(nn.Module):
    def __init__(self, visual_dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.v_proj = _block(visual_dim, hidden_dim, dropout)
        self.q_proj = _block(hidden_dim, hidden_dim, dropout)
        self.nonlinear = _block(hidden_dim, hidden_dim, dropout)
        self.linear = NormedLinear(hidden_dim, 1)

    def forward(self, regions: Tensor, question: Tensor, real: Tensor | None, keys: Tensor | None = None) -> Tensor:
        keys = self.v_proj(regions) if keys is None else keys
        scores = self.linear(self.nonlinear(keys * self.q_proj(question)[:, None]))[..., 0]
        if real is not None:
            scores = scores.masked_fill(~real, torch.finfo(scores.dtype).min)
        return scores.softmax(dim=1)


class UpDn(nn.Module):
    """Bottom-up and top-down attention, the base model of the D-VQA paper. It loads the D-VQA authors' state dicts.

    ```text
    question = GRU(words)
    vision   = Σ_k attention_k · region_k
    joint    = ReLU(W question) · ReLU(W′ vision)
    logits   = MLP(BatchNorm(joint))
    ```

    Its weight-normalised layers are initialised like those of `BiasBranches`.

    Args:
        vocab_size: The number of word ids, including the padding id.
        num_answers: The number of answers to classify.
        visual_dim: The width of the region features.
        hidden_dim: The width of the GRU, the attention layers and the joint feature.
        word_dim: The width of the word embeddings.
        pad_token_id: The id that pads a question at its end. The default is `vocab_size - 1`. As in the original, the
            GRU also reads the padding, so pad every question to the same length.
        dropout_scale: A factor on the authors' four dropout rates: 0.4 on the words, 0.2 in the attention, 0.1 on the
            projections and 0.5 in the classifier.

    Examples:
        >>> model = UpDn(vocab_size=50, num_answers=7, visual_dim=20, hidden_dim=16)
        >>> model(torch.randint(49, (3, 14)), torch.randn(3, 36, 20)).logits.shape
        torch.Size([3, 7])
    """

    def __init__(
        self,
        *,
        vocab_size: int,
        num_answers: int,
        visual_dim: int = 2048,
        hidden_dim: int = 1280,
        word_dim: int = 300,
        pad_token_id: int | None = None,
        dropout_scale: float = 1.0,
    ) -> None:
        super().__init__()
        _checks.sizes(
            vocab_size=vocab_size,
            num_answers=num_answers,
            visual_dim=visual_dim,
            hidden_dim=hidden_dim,
            word_dim=word_dim,
        )
        self.pad_token_id = vocab_size - 1 if pad_token_id is None else pad_token_id
        if not 0 <= self.pad_token_id < vocab_size:
            raise ValueError(f"pad_token_id must be from 0 to {vocab_size - 1}, got {pad_token_id}")
        if not 0 <= dropout_scale < 2:
            raise ValueError(f"dropout_scale must be at least 0 and below 2, got {dropout_scale}")
        self.num_answers, self.visual_dim = num_answers, visual_dim
        self.hidden_dim, self.word_dim = hidden_dim, word_dim

        words = nn.Embedding(vocab_size, word_dim, padding_idx=self.pad_token_id)
        self.w_emb = nn.Sequential(OrderedDict(emb=words, dropout=nn.Dropout(0.4 * dropout_scale)))
        self.q_emb = _QuestionEncoder(word_dim, hidden_dim)
        self.gv_att_1 = _Attention(visual_dim, hidden_dim, 0.2 * dropout_scale)
        self.gv_att_2 = _Attention(visual_dim, hidden_dim, 0.2 * dropout_scale)
        self.q_net = _block(hidden_dim, hidden_dim, 0.1 * dropout_scale)
        self.gv_net = _block(visual_dim, hidden_dim, 0.1 * dropout_scale)
        self.normal = _JointNorm(hidden_dim, affine=False)
        head = NormedLinear(2 * hidden_dim, num_answers)
        self.classifier = _block(hidden_dim, 2 * hidden_dim, 0.5 * dropout_scale, head)

    def forward(
        self,
        input_ids: Tensor,
        visual_feats: Tensor,
        visual_attention_mask: Tensor | None = None,
        *,
        encoded: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> UpDnOutput:
        """Score the answers for one batch.

        The output has `logits`, `[B, num_answers]`, and the intermediate features `question`, `vision`, `joint` and
        `attention`.

        Args:
            input_ids: The question's word ids, `[B, L]`.
            visual_feats: The region features, `[B, K, visual_dim]`.
            visual_attention_mask: `[B, K]`, nonzero for a real region and 0 for padding.
            encoded: Used by D-VQA for its mismatched pairs: the question's state and both projections of the regions,
                from the pass over the original batch.
        """
        has_axes = input_ids.dim() == 2 and visual_feats.dim() == 3
        if not has_axes or visual_feats.shape[::2] != (len(input_ids), self.visual_dim):
            raise ValueError(
                f"input_ids must be [B, L] and visual_feats [B, K, {self.visual_dim}], "
                f"got {list(input_ids.shape)} and {list(visual_feats.shape)}"
            )
        real = None
        if visual_attention_mask is not None:
            if visual_attention_mask.shape != visual_feats.shape[:2]:
                raise ValueError(
                    f"visual_attention_mask must be {list(visual_feats.shape[:2])}, "
                    f"got {list(visual_attention_mask.shape)}"
                )
            real = visual_attention_mask != 0
            visual_feats = visual_feats.where(real[..., None], 0)  # padding may hold NaN
        question, first, second = encoded or (self.q_emb(self.w_emb(input_ids)), None, None)
        attention = self.gv_att_1(visual_feats, question, real, first)
        attention = attention + self.gv_att_2(visual_feats, question, real, second)
        vision = (attention[..., None] * visual_feats).sum(dim=1)
        joint = self.q_net(question) * self.gv_net(vision)
        return UpDnOutput(self.classifier(self.normal(joint)), question, vision, joint, attention)


class _JointNorm(nn.BatchNorm1d):
    """BatchNorm that gives a batch of one its running statistics, so that a last short batch does not end a run."""

    def forward(self, joint: Tensor) -> Tensor:
        if len(joint) == 1:
            return F.batch_norm(joint, self.running_mean, self.running_var, eps=self.eps)
        return super().forward(joint)
