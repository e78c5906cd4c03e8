"""What the three models share: embeddings, the answer head, the loss and the loader of original checkpoints."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import BertConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

EPS = 1e-12


class AnswerClassifier(PreTrainedModel):
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _supports_sdpa = True
    _head: str  # the prefix of the answer head's keys
    _unused: str  # matches the original's keys that VQA never reads

    def get_input_embeddings(self) -> nn.Module:
        """Return the word embedding layer."""
        return next(module for name, module in self.named_modules() if name.endswith(".word_embeddings"))

    def load_original(self, checkpoint: Mapping[str, Any]) -> None:
        """Load a pretrained or fine-tuned state dict that was saved by the model's original code.

        The heads of other tasks are ignored. If the answer head's weights are missing, or were made for a different
        number of answers, they keep their initial values and you get a warning. Any other mismatch raises an error
        before anything is loaded.

        Examples:
            ```python
            model.load_original(torch.load("uniter-base.pt", map_location="cpu", weights_only=True))
            ```
        """
        state = {}
        for key, value in checkpoint.get("state_dict", checkpoint).items():
            key = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key.removeprefix("module.")))
            state[key] = value
        own = self.state_dict()
        state = {key: value for key, value in self._rename(state).items() if not re.match(self._unused, key)}
        unknown = [key for key in state if key not in own]
        unfit = [key for key in own if key not in state or state[key].shape != own[key].shape]
        fresh = [key for key in unfit if key.startswith(self._head)]
        missing = [key for key in unfit if not key.startswith((self._head, "cib."))]
        if unknown or missing:
            raise ValueError(
                f"The checkpoint does not fit this {type(self).__name__}; compare the configs. "
                f"Missing or of another shape: {_some(missing)}. Unknown: {_some(unknown)}."
            )
        if fresh:
            warnings.warn(f"The checkpoint has no fitting weights for {_some(fresh)}: train them.", stacklevel=2)
        self.load_state_dict({key: value for key, value in state.items() if key not in fresh}, strict=False)

    def _rename(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state

    def _answer(self, scores: Tensor, labels: Tensor | None) -> SequenceClassifierOutput:
        loss: Any = None
        if labels is not None:
            if labels.shape != scores.shape:
                raise ValueError(
                    f"labels must be soft targets of shape {list(scores.shape)}, not {list(labels.shape)}."
                )
            wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
            loss = binary_cross_entropy_with_logits(wide, labels.to(wide.dtype)) * labels.shape[1]
        return SequenceClassifierOutput(loss=loss, logits=scores)  # type: ignore[arg-type]


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (f" and {len(keys) - 6} more" if len(keys) > 6 else "") or "none"


class TextEmbeddings(nn.Module):
    """BERT's embeddings, optionally with a task token after CLS."""

    def __init__(self, config: BertConfig, tasks: int = 0) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=0)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.task_embeddings = nn.Embedding(tasks, config.hidden_size) if tasks else None
        self.LayerNorm = nn.LayerNorm(config.hidden_size, EPS)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self, ids: Tensor, positions: Tensor | None = None, types: Tensor | None = None, tasks: Tensor | None = None
    ) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device) if positions is None else positions
        types = torch.zeros_like(ids) if types is None else types
        text = self.word_embeddings(ids) + self.position_embeddings(positions) + self.token_type_embeddings(types)
        if self.task_embeddings is not None and tasks is not None:
            text = torch.cat([text[:, :1], self.task_embeddings(tasks.view(-1, 1)), text[:, 1:]], 1)
        return self.dropout(self.LayerNorm(text))


def answer_head(width: int, answers: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width, EPS), nn.Linear(2 * width, answers)
    )


def additive(mask: Tensor, like: Tensor) -> Tensor:
    """A [B, N] mask as the [B, 1, 1, N] term that attention adds to its scores."""
    return (mask == 0)[:, None, None].to(like.dtype) * -10000.0
