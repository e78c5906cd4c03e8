"""The one adapter of every decoder VLM."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch import IGNORED, unwrap
from ..._adapter import VIRTUAL, Adapter, Batch, Seen, Tokens
from ..._hooks import Site
from ..._pairing import Pairing
from ._roles import RoleFinder, expanded
from ._samples import boundaries, token_mask
from ._sequences import SequencePairing, refusal

_VISUAL_IDS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index")
_IMAGE_INPUTS = ("pixel_values", "images", "image_hidden_states", "mm_encoder_outputs", "image_embeds", "image_patches")
_IMAGE_PARTS = ("mm_", "vision_", "image_")  # LLaVA's authors keep these modules inside the decoder stack
_BETA, _FULL_BETA_WIDTH = 3e-4, 768  # for normalised tokens; examples/study_cib.py chooses the beta
_MORE_ROWS = (
    "The decoder got {} positions for {} input_ids. If the model expands each placeholder into its image's tokens, "
    "pass adapter=DecoderAdapter(model, visual_token_ids=[...]), and a batch that is not packed and has no "
    "position_ids."
)


class DecoderAdapter(Adapter):
    """The adapter that `attach` picks for decoder VLMs, such as LLaVA, SmolVLM and Qwen-VL.

    It fits any model that replaces placeholder token ids with image tokens, and passes the result to a decoder stack as
    `inputs_embeds`. A placeholder may stand for one image token, as in transformers' classes and InternVL, or for all
    of an image's, as in the LLaVA authors' code. The visual and the text tokens are positions of that one sequence,
    told apart by masks. The taps are on the language model rather than on the connector, whose output is ordered by
    image tile or window and not by sample.

    The batch must have `input_ids`. Packed and padding-free batches give the same terms as the equivalent padded batch.
    Their samples are told apart by `cu_seq_lens_q` or, failing that, by where `position_ids` restart, for up to 512
    samples per batch.

    Args:
        model: A transformers model, or any module with a `config` if you pass both other arguments.
        visual_token_ids: The placeholder ids. The default is the config's `image_token_id` and `video_token_id`, or
            InternVL's `model.img_context_token_id`, or −200 for a config with LLaVA's `mm_vision_tower`.
        language_model: The decoder stack's name in `named_modules()`. The default is that of `model.get_decoder()`.

    Examples:
        ```python
        adapter = DecoderAdapter(model, visual_token_ids=[92546], language_model="llm.model")
        ```
    """

    generative = True
    label_keys = ("labels", "shift_labels")
    extra_keys = ("question_mask",)
    counts_tokens = True

    def __init__(self, model: Any, *, visual_token_ids: Any = None, language_model: str | None = None) -> None:
        model = unwrap(model)
        config, names = model.config, {module: name for name, module in model.named_modules()}
        decoder = _decoder_stack(model) if language_model is None else model.get_submodule(language_model)
        self.visual_token_ids = _placeholders(model) if visual_token_ids is None else tuple(visual_token_ids)
        if reason := self._misfit(model, decoder):
            raise TypeError(
                f"{type(model).__name__} {reason}, so its image and question are not rows of one decoder input. Name "
                "the two modules that output them with cibext.backbones.ModuleAdapter, and pass that as adapter=."
            )

        stack, words = names[decoder], _word_embeddings(model, decoder)
        self.word_embeddings = names[words]
        table: Any = next(module for module in words.modules() if hasattr(module, "embedding_dim"))  # in any wrapper
        self.visual_dim = self.text_dim = self.joint_dim = table.embedding_dim
        # A model with its own code may make more rows than it has ids. Its decoder's mask then shows how many.
        is_own = visual_token_ids is not None or not _ids(config, _VISUAL_IDS)
        mask = {"mask": Site(stack, "attention_mask", input=True, optional=True)} if is_own else {}
        self._longest: int | None = getattr(config, "tokenizer_model_max_length", None)
        self.taps = {
            "embedding": {"sequence": Site(stack, "inputs_embeds", input=True), **mask},
            "final": {"sequence": Site(stack), **mask},
        }
        if (head := _output_head(model) or _output_head(model.get_submodule(stack.rpartition(".")[0]))) is not None:
            self.head = {"joint": Site(stack), "scores": Site(names[head])}
        pixels = inspect.signature(type(model).forward).parameters.get("pixel_values")
        if pixels is None or pixels.default is not pixels.empty:  # it can run without them
            self.encodings = {
                "sequence": self.taps["embedding"]["sequence"],
                "deepstack": Site(stack, "deepstack_visual_embeds", input=True),
            }
        self._roles = RoleFinder(self.visual_token_ids, _ids(config, ("audio_token_id",)), self)

    def _misfit(self, model: Any, decoder: nn.Module) -> str | None:
        takes = inspect.signature(decoder.forward).parameters
        if {"cross_attention_states", "perceiver_embeddings"} & set(takes):
            return "feeds its images by cross-attention"
        if any(getattr(getattr(each, "config", None), "is_encoder_decoder", False) for each in model.modules()):
            return "has an encoder-decoder language model, which reads images by cross-attention"
        if decoder is model or any(name in key for key in takes for name in _IMAGE_INPUTS):
            return "merges its images inside its decoder"
        if not self.visual_token_ids:
            return "has no image_token_id in its config"
        return None

    def can_train(self, model: nn.Module, tap: str) -> bool:
        """At the embedding tap only the image's path counts: the vision tower and the connector."""
        if tap != "embedding":
            return True
        stack = model.get_submodule(self.taps["final"]["sequence"].module)
        others = {x for name, x in stack.named_parameters() if not name.startswith(_IMAGE_PARTS)}
        for name in filter(None, [self.word_embeddings, self.head and self.head["scores"].module]):
            others.update(model.get_submodule(name).parameters())  # type: ignore[arg-type]
        return any(weight.requires_grad and weight not in others for weight in model.parameters())

    def defaults(self, model: nn.Module, tap: str, given: Mapping[str, Any]) -> dict[str, Any]:
        # Image tokens are many times the size of words, and compressing the words costs accuracy.
        wants_text = "text_weight" in given or given.get("visual_weight") == 0 or not self.can_train(model, tap)
        return chosen_options(self.visual_dim, given) | {"detach_text": not wants_text}

    def use_processor(self, processor: Any) -> None:
        self._roles.use_processor(processor)

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        roles, sequence = self._roles(batch), _rows_of_ids(seen["sequence"], batch)
        if sequence is not None and sequence.shape[1] != roles.visual.shape[1]:
            real = seen["mask"] != 0 if "mask" in seen else sequence.new_ones(sequence.shape[:2], dtype=torch.bool)
            if real.dim() != 2 or "mask" not in self.taps["final"] or self.sample_boundaries(batch) is not None:
                raise ValueError(_MORE_ROWS.format(sequence.shape[1], roles.visual.shape[1]))
            roles = expanded(roles, token_mask(batch), _rows_of_ids(real, batch).to(roles.visual.device), self._longest)
        return Tokens(sequence, sequence, roles.visual, roles.question)

    def sample_boundaries(self, batch: Batch) -> Tensor | None:
        return None if batch.get("input_ids") is None else boundaries(self, batch)

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        raise ValueError(
            "A decoder VLM's image tiles, placeholders and question share one sequence, so swapping rows would "
            "mis-pair them. Use cibext.dvqa.negative_batches, which rebuilds the rows."
        )

    def pairing(self, batch: Batch) -> Pairing:
        for key in ("input_ids", "labels"):
            if not isinstance(batch.get(key), Tensor):
                raise refusal(f"the batch has no '{key}' tensor")
        return SequencePairing(self, batch, *self._roles.image_and_answer(batch))

    def joint_feature(self, seen: Seen, batch: Batch) -> Tensor:
        visual, question = self._roles(batch)
        states = _rows_of_ids(seen["joint"], batch)
        prompt = (visual | question).to(states.device)
        last = (prompt * torch.arange(prompt.shape[1], device=prompt.device)).argmax(1)
        return states[torch.arange(len(last), device=last.device), last]

    def has_image(self, batch: Batch) -> bool:
        return any(value is not None and name in key for key, value in batch.items() for name in _IMAGE_INPUTS)

    def loss_share(self, batch: Batch) -> Tensor | None:
        total, labels, shifted = (batch.get(key) for key in ("num_items_in_batch", "labels", "shift_labels"))
        if total is None or labels is None:
            return None
        count = ((labels[:, 1:] if shifted is None else shifted) != IGNORED).sum()
        return torch.where(count > 0, count / total, 0)  # a step may have no label at all


def chosen_options(width: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that depend on a decoder's width alone."""
    chosen: dict[str, Any] = {"normalize": True, "detach_text": True}
    has_critic = given.get("terms", "full") in ("full", "alignment")
    if has_critic and given.get("critic", "concat") == "concat" and given.get("pairing", "pooled") == "pooled":
        chosen |= {"critic_embed": False, "critic_dim": 768}
        if given.get("density", "unit") == "unit" and not given.get("critic_embed"):  # or it is the paper's critic
            chosen["hidden_dim"] = 192
    if given.get("normalize", True):  # the terms grow with the width
        chosen["beta"] = _BETA * min(1, math.sqrt(_FULL_BETA_WIDTH / width))
    return chosen


def is_generative_vlm(model: Any) -> bool:
    """Whether `DecoderAdapter` should take the model, or else say why not."""
    if not (hasattr(model, "get_decoder") and hasattr(model, "config")):
        return False
    return bool(_placeholders(model)) or (model.can_generate() and hasattr(model.config, "vision_config"))


def _rows_of_ids(sequence: Tensor, batch: Batch) -> Tensor:
    """One row for each of `input_ids`: prompt tuning's virtual tokens belong to neither side."""
    virtual = batch.get(VIRTUAL)
    return sequence[:, virtual:] if virtual else sequence


def _ids(config: Any, names: tuple[str, ...]) -> tuple[int, ...]:
    values = (getattr(config, name, None) for name in names)
    return tuple(dict.fromkeys(value for value in values if isinstance(value, int)))


def _placeholders(model: Any) -> tuple[int, ...]:
    of_llava = (-200,) if hasattr(model.config, "mm_vision_tower") else ()
    return _ids(model.config, _VISUAL_IDS) or _ids(model, ("img_context_token_id",)) or of_llava


def _word_embeddings(model: Any, decoder: Any) -> nn.Module:
    for owner in (model, decoder):
        with suppress(AttributeError, NotImplementedError):
            if (words := owner.get_input_embeddings()) is not None:
                return words
    return next(module for module in decoder.modules() if hasattr(module, "embedding_dim"))


def _output_head(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _decoder_stack(model: Any) -> nn.Module:
    decoder: Any = unwrap(model.get_decoder())
    if decoder is model or not (hasattr(decoder, "lm_head") or _output_head(decoder)):
        return decoder
    inner = decoder.get_decoder()  # that was a whole causal LM, whose output is logits
    return inner if inner is not decoder else next((m for m in decoder.children() if hasattr(m, "config")), decoder)
