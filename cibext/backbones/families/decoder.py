"""One adapter for decoder VLMs, which splice image tokens into a language model's input."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .._adapter import Adapter, Batch, Seen, Tokens
from .._probes import Site
from ._family import Family

IGNORED = -100  # the label of a position that is not supervised
_WHOLE_TEXT = (
    "The labels supervise the prompt too, so they cannot separate question from answer. Set the prompt's labels "
    "to -100, or add question_mask ([B, S], nonzero on the question's tokens) to the batch."
)


class DecoderAdapter(Adapter):
    """Both sides are rows of one sequence, told apart by masks.

    The taps are on the language model, not the projector, whose rows follow tiles or windows rather than samples.
    """

    generative = True
    extra_keys = ("question_mask",)
    counts_tokens = True

    def __init__(self, model: Any) -> None:
        config = model.config
        self.visual_dim = self.text_dim = self.joint_dim = config.get_text_config().hidden_size
        ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
        self.visual_token_ids = tuple(i for i in ids if i is not None)
        language_model = "model.text_model" if hasattr(model.model, "text_model") else "model.language_model"
        self.taps = {
            "embedding": {"sequence": Site(language_model, "inputs_embeds", input=True)},
            "final": {"sequence": Site(language_model)},
        }
        self.head = {"joint": Site(language_model), "scores": Site("lm_head")}

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        return Tokens(seen["sequence"], seen["sequence"], *self._masks(batch))

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        raise ValueError(
            "A decoder VLM's image tiles, placeholders and question share one sequence, so swapping rows would "
            "mis-pair them. Build the swapped batch with the model's processor."
        )

    def _masks(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Image positions and question positions, both [B, S]."""
        ids, labels, question = batch.get("input_ids"), batch.get("labels"), batch.get("question_mask")
        if ids is None:
            raise ValueError("A decoder VLM needs input_ids, not inputs_embeds: the ids say where the image is.")
        real = _real(batch)
        visual = torch.zeros_like(real)
        for token_id in self.visual_token_ids:
            visual = visual | (ids == token_id)
        visual, text = visual & real, ~visual & real
        if question is not None:
            if question.shape != ids.shape:
                raise ValueError(f"question_mask is {list(question.shape)}, but input_ids is {list(ids.shape)}.")
            return visual, text & (question != 0)
        if labels is None:
            if not torch.compiler.is_compiling():
                warnings.warn(
                    "The batch has neither labels nor question_mask, so all its text counts as the question, "
                    "including any answer.",
                    stacklevel=2,
                )
            return visual, text
        first = text & (text.cumsum(1) == 1)
        separable = ~(first & (labels != IGNORED)).any()
        if torch.compiler.is_compiling():
            _torch.assert_async(separable, _WHOLE_TEXT)
        elif not separable:
            raise ValueError(_WHOLE_TEXT)
        return visual, text & (labels == IGNORED)

    def joint_feature(self, seen: Seen, batch: Batch) -> Tensor:
        visual, question = self._masks(batch)
        prompt = visual | question
        last = (prompt * torch.arange(prompt.shape[1], device=prompt.device)).argmax(1)
        return seen["joint"][torch.arange(len(last), device=last.device), last]

    def has_image(self, batch: Batch) -> bool:
        keys = ("pixel_values", "pixel_values_videos", "image_hidden_states", "mm_encoder_outputs")
        return any(batch.get(key) is not None for key in keys)

    def loss_share(self, batch: Batch) -> Tensor | None:
        total, labels = batch.get("num_items_in_batch"), batch.get("labels")
        if total is None or labels is None:
            return None
        shifted = batch.get("shift_labels")
        return ((labels[:, 1:] if shifted is None else shifted) != IGNORED).sum() / total


def _real(batch: Batch) -> Tensor:
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if mask is None:
        if positions is not None and not torch.compiler.is_compiling() and (positions[..., 1:] == 0).any():
            raise ValueError("Packed sequences put several samples in one row. CIB needs one padded row per sample.")
        return torch.ones_like(batch["input_ids"], dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != batch["input_ids"].shape:
        raise ValueError("attention_mask must be a [B, S] tensor like input_ids, with 1 on real tokens.")
    return mask != 0


_DECODERS = ("Llava", "Idefics3", "SmolVLM", "Qwen2VL", "Qwen2_5_VL", "PaliGemma")
FAMILY = Family(tuple(f"{name}ForConditionalGeneration" for name in _DECODERS), DecoderAdapter)
