"""What an adapter says about a model family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import unwrap, virtual_tokens
from ._hooks import Site, submodule, watching
from ._pairing import Pairing

Batch = Mapping[str, Any]
Seen = Mapping[str, Tensor]

SIDES = ("visual", "text")
VIRTUAL = "num_virtual_tokens"  # under prompt tuning, the batch that an adapter sees has their number under this key


class Tokens(NamedTuple):
    """The visual and text tokens at a tap, with their masks.

    Attributes:
        t_v: The visual tokens, `[B, K, d_v]`.
        t_l: The text tokens, `[B, L, d_l]`.
        mask_v: `[B, K]`, nonzero for a real visual token and 0 for padding. None means that there is no padding.
        mask_l: `[B, L]`, likewise for the text tokens.
    """

    t_v: Tensor
    t_l: Tensor
    mask_v: Tensor | None = None
    mask_l: Tensor | None = None


class Features(NamedTuple):
    """What `Adapter.run` reads from one forward pass, for D-VQA.

    Attributes:
        output: Whatever the model returned.
        scores: The logits of the A answers, `[B, A]`. For a generative model they are the token logits,
            `[B, S, vocabulary]`, or None if a fused output head computed the loss without them.
        joint: The feature that combines the image and the question, `[B, joint_dim]`.
        question: A feature of the question that does not depend on the image, `[B, text_dim]` by default.
        vision: A feature of the image that does not depend on the question, `[B, visual_dim]` by default.
    """

    output: Any
    scores: Any
    joint: Tensor
    question: Tensor
    vision: Tensor


class Adapter:
    """The base class that tells cibext where one model family keeps its tokens, masks, joint feature and logits.

    Subclass it if `ModuleAdapter` is not enough. Read the widths from the model in `__init__`, and keep no reference to
    the model. `attach` needs `taps`, `visual_dim` and `text_dim`. D-VQA also needs `head`, `joint_dim`, `image_keys`,
    `question_keys` and, for a classifier, `num_answers`.

    Name the sites of a tap `"visual"` and `"text"`. If one tensor holds both, name it `"sequence"` and override
    `tokens` to split it. `noise_std` and the gradient ratio rely on these names.

    By default, D-VQA runs the whole model again for its mismatched pairs. If the adapter sets `encodings` and
    implements `fuse`, those pairs reuse the image and question encodings from the pass over the original batch.

    Examples:
        ```python
        class MyAdapter(Adapter):
            text_mask_key = "attention_mask"

            def __init__(self, model):
                self.visual_dim = self.text_dim = model.width
                self.taps = {"embedding": {"visual": Site("regions"), "text": Site("words")}}
        ```
    """

    taps: Mapping[str, Mapping[str, Site]]  # for each tap's name, the sites whose tensors `tokens` receives
    visual_dim: int  # the width of the visual tokens
    text_dim: int  # the width of the text tokens
    visual_mask_key: str | None = None  # the batch key of the visual mask, if there is one
    text_mask_key: str | None = None  # the batch key of the text mask, if there is one
    word_embeddings: str | None = None  # the name of the word embedding module, if one sequence holds image and text

    head: Mapping[str, Site] = {}  # the sites of the joint feature, `"joint"`, and of the logits, `"scores"`
    joint_dim: int = 0  # the width of the joint feature
    num_answers: int = 0  # the number of answers that a classifier chooses from
    branch_dims: tuple[int, int] | None = None  # widths of `Features.question` and `.vision`, if not the tokens'
    generative: bool = False  # whether the model generates its answer, so that its logits are over tokens
    image_keys: tuple[str, ...] = ()  # the batch keys that belong to the image, and are swapped with it
    question_keys: tuple[str, ...] = ()  # the batch keys that belong to the question, and are swapped with it
    encodings: Mapping[str, Site] = {}  # the sites that `fuse` starts from; if empty, D-VQA reruns the whole model
    label_keys: tuple[str, ...] = ("labels",)  # the batch keys that hold the labels

    extra_keys: tuple[str, ...] = ()  # batch keys meant for the adapter, which the model must not receive
    counts_tokens = False  # whether the model divides its loss by Trainer's num_items_in_batch

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        """Return the visual and text tokens, with their masks.

        Args:
            seen: The tensors that were read at the tap's sites, by site name.
            batch: The arguments of the model's `forward`, by name.
        """
        mask_v = batch.get(self.visual_mask_key) if self.visual_mask_key else None
        mask_l = batch.get(self.text_mask_key) if self.text_mask_key else None
        return Tokens(seen["visual"], seen["text"], mask_v, mask_l)

    def sample_boundaries(self, batch: Batch) -> Tensor | None:
        """Return the boundaries of packed samples, as `CIBLoss` takes `cu_seqlens`, or None if nothing is packed."""
        return None

    def use_processor(self, processor: Any) -> None:
        """Read what the adapter needs, such as a chat template, from a processor or tokenizer, which may be None."""

    def can_train(self, model: nn.Module, tap: str) -> bool:
        """Whether a trainable weight comes before `tap`. Unless given a tap, `attach` takes the first such one.

        By default, a tap is passed over if every module whose output it reads has weights, and all of them are frozen.
        """
        sites = self.taps[tap] if "unimodal" in self.taps or tap != "embedding" else self.separate_sites()
        weights = [[] if site.input else list(submodule(model, site.module).parameters()) for site in sites.values()]
        return not all(weights) or any(weight.requires_grad for each in weights for weight in each)

    def defaults(self, model: nn.Module, tap: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `CIBLoss` that suit this model at `tap`. Those in `given`, the user's, take precedence.

        If `normalize` is in neither, the first batch decides it.
        """
        return {}

    def run(self, model: nn.Module, batch: Batch) -> Features:
        """Call `model(**batch)` once and return its `Features`, with gradients, whether or not CIB is attached.

        The question and vision features are the means of the unpadded tokens at `separate_sites`.

        Examples:
            ```python
            logits = adapter_for(model).run(model, batch).scores
            ```
        """
        if not self.head:
            raise ValueError(f"{type(self).__name__} names no answer head in {type(unwrap(model)).__name__}.")
        with watching(model, {**self.separate_sites(), **self.head}) as hooks:
            output = model(**batch)
            seen = hooks.read(need_grad=False, optional=("scores",) if self.generative else ())
        if virtual := virtual_tokens(model):
            batch = {**batch, VIRTUAL: virtual}
        t_v, t_l, mask_v, mask_l = self.separate_tokens(seen, batch)
        scores = seen.get("scores") if self.generative else seen["scores"].flatten(1)
        return Features(output, scores, self.joint_feature(seen, batch), _mean(t_l, mask_l), _mean(t_v, mask_v))

    def recombine(self, batch: Batch, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        """Return a batch whose row i has the image of row `image[i]` and the question of row `question[i]`.

        `image` and `question` are index tensors of shape `[B]`, and None leaves that input in place. The labels and all
        other keys stay in place.

        Examples:
            ```python
            wrong_images = adapter.recombine(batch, image=torch.randperm(batch_size))
            ```
        """
        if not (self.image_keys and self.question_keys):
            raise ValueError(f"{type(self).__name__} does not say which inputs are the image and which the question.")
        mixed = dict(batch)
        for index, keys in ((image, self.image_keys), (question, self.question_keys)):
            for key in keys:
                value = batch.get(key)
                # A single row, such as position ids, is shared by the whole batch.
                if index is not None and value is not None and value.shape[0] != 1:
                    mixed[key] = value[index.to(value.device)]
        return mixed

    def fuse(self, model: nn.Module, encoded: Seen, batch: Batch, image: Tensor, question: Tensor) -> Tensor:
        """Return the logits of new image-question pairs, running only the layers that combine the two.

        `encoded` holds the tensors that were read at the sites in `encodings` during the pass over the original batch.
        Row i of the result is for the image of row `image[i]` and the question of row `question[i]`.
        """
        raise NotImplementedError(f"{type(self).__name__} names encodings, so it must implement fuse.")

    def pairing(self, batch: Batch) -> Pairing:
        """Return a `Pairing`, with which D-VQA mismatches the batch. The default one uses `recombine` and `fuse`."""
        return Pairing(self, batch)

    def separate_sites(self) -> Mapping[str, Site]:
        """Return the deepest sites where the sides are still apart: the `"unimodal"` tap's, or else `"embedding"`'s."""
        return self.taps.get("unimodal") or self.taps["embedding"]

    def separate_tokens(self, seen: Seen, batch: Batch) -> Tokens:
        """Like `tokens`, but for the tensors that were read at `separate_sites`."""
        return self.tokens(seen, batch)

    def joint_feature(self, seen: Seen, batch: Batch) -> Tensor:
        """Return the joint image-question feature, `[B, joint_dim]`, from the tensor at the site `head["joint"]`."""
        return seen["joint"].flatten(1)

    def answer_labels(self, batch: Batch) -> Tensor:
        """Return a generative model's labels, `[B, S]` and not yet shifted, masked with -100 outside the answer."""
        return batch["labels"]

    def is_pooled(self, seen: Seen) -> bool:
        """Whether the image or the text has only one vector per sample, so that `attach` should use `scope="batch"`."""
        return False

    def has_image(self, batch: Batch) -> bool:
        """Whether the batch has an image. `attach` does not use a text-only batch to check what the tap can train."""
        return True

    def loss_share(self, batch: Batch) -> Tensor | None:
        """Return the factor by which the model scaled its mean loss for gradient accumulation, or else None."""
        return None


def side_masks(adapter: Adapter, seen: Seen, batch: Batch) -> tuple[Tensor, Tensor]:
    """Two `[B, S]` masks over the site `"sequence"`, found by letting the adapter split the rows' numbers."""
    sequence = seen["sequence"]
    numbers = torch.arange(sequence.shape[0] * sequence.shape[1], device=sequence.device).view(*sequence.shape[:2], 1)
    tokens = adapter.tokens({**seen, "sequence": numbers}, batch)

    def rows(picked: Tensor, mask: Tensor | None) -> Tensor:
        real = torch.ones_like(picked) if mask is None else (mask != 0).to(picked)
        return (torch.zeros_like(numbers).flatten().scatter_add(0, picked.flatten(), real.flatten()) > 0).view(
            sequence.shape[:2]
        )

    return rows(tokens.t_v, tokens.mask_v), rows(tokens.t_l, tokens.mask_l)


def _mean(tokens: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return tokens.mean(1)
    real = (mask != 0).unsqueeze(-1).to(tokens.device)
    total = torch.where(real, tokens, 0).sum(1, dtype=torch.promote_types(tokens.dtype, torch.float32))
    return (total / real.sum(1).clamp(min=1)).to(tokens.dtype)
