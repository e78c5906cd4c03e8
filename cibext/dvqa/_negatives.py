"""Turning a batch into its image-negative and question-negative batches (Algorithm 1, line 13)."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks, _deferred_reads
from .._adapters import Adapter, Pairs, adapter_for
from ._known import SIDES, KnownAnswers
from ._pairs import negative_indices, partners_among, partners_differing_in_both
from ._targets import take_targets


class Negative(NamedTuple):
    batch: dict[str, Any]  # the model's inputs; labels stay with their row
    partner: Tensor  # [B]: the row that gave the image or the question
    valid: Tensor  # [B]: False where there is no partner, and the row is left as it was


class Negatives(NamedTuple):
    image: Negative  # (ṽ_i, q_i, a_i)
    question: Negative  # (v_i, q̃_i, a_i)


def negative_batches(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    image_ids: Tensor | None = None,
    generator: torch.Generator | None = None,
    adapter: Adapter | None = None,
    question_ids: Tensor | None = None,
    known_answers: KnownAnswers | None = None,
) -> Negatives:
    """Build two mismatched copies of a batch, one with swapped images and one with swapped questions.

    The result has the fields `image` and `question`. Each holds the new `batch`, the index `partner`, `[B]`, of the row
    from which each row took its image or question, and `valid`, `[B]`, which is False where no partner was available.

    In `image`, the partner is drawn from the rows with a different image. In `question`, it is drawn from the rows with
    both a different question and a different image, since another question about the same image would make a true pair.
    An image's features, boxes and masks move together.

    Args:
        model: The model that the batch is for. It is not run.
        batch: The model's keyword arguments. They are not modified.
        image_ids: Integers, `[B]`, that identify the images. By default, images are compared by content, so pass these
            if augmentation makes copies of one image differ.
        generator: The random generator that draws the partners.
        adapter: Says which inputs are the image and which the question. The default is `adapter_for(model)`.
        question_ids: Integers, `[B]`, that identify the questions. By default, questions are compared by content.
        known_answers: If given, partners that are known to have the row's answer are excluded. The batch must then
            include its labels.

    Examples:
        >>> from cibext.dvqa import UpDn
        >>> model = UpDn(vocab_size=9, num_answers=2, visual_dim=4, hidden_dim=4)
        >>> batch = {"input_ids": torch.tensor([[1, 2], [3, 4]]), "visual_feats": torch.randn(2, 5, 4)}
        >>> negative_batches(model, batch).question.batch["input_ids"].tolist()
        [[3, 4], [1, 2]]
    """
    adapter, targets = adapter_for(model) if adapter is None else adapter, None
    if known_answers is not None:
        rest = dict(batch)
        targets = take_targets(adapter, rest.pop("labels", None), rest)
    mixer = Mixer(adapter, batch, {"image_ids": image_ids, "question_ids": question_ids}, known_answers, targets)
    draws = {side: mixer.draw(side, generator) for side in SIDES}
    return Negatives(
        *(Negative(mixer.pairing.recombine(Pairs(**{side: draws[side][0]})), *draws[side]) for side in SIDES)
    )


class Mixer:
    """Draws partners for either kind of negative from one batch."""

    def __init__(
        self,
        adapter: Adapter,
        batch: Mapping[str, Any],
        given: Mapping[str, Tensor | None],
        known: KnownAnswers | None,
        targets: Tensor | None,
    ) -> None:
        self.pairing, self._known = adapter.pairing(batch), known
        hashes = {"image": self.pairing.image_hashes, "question": self.pairing.question_hashes}
        self._keys: dict[str, Tensor] = {}
        questions = hashes["question"]()
        for side in SIDES:
            ids = given.get(f"{side}_ids")
            if known is not None and known.by_id[side] != (ids is not None):
                built, has = ("with", "lacks") if known.by_id[side] else ("without", "has")
                raise ValueError(f"known_answers was built {built} {side}_ids, and this batch {has} them.")
            keys = ids if ids is not None else questions if side == "question" else hashes[side]()
            _checks.integers(f"the {side}s" if ids is None else f"{side}_ids", keys, len(questions))
            self._keys[side] = keys.to(questions.device)
        if known is None:
            return
        if targets is None:
            raise ValueError("known_answers needs a batch with labels.")
        if known.of_tokens != adapter.generative:
            raise ValueError("Build known_answers with KnownAnswers.from_batches, for this model.")
        self._answers = self.pairing.answer_hashes() if adapter.generative else targets.argmax(1)
        self._unanswered = ~(targets >= 0 if adapter.generative else targets > 0).any(1).to(questions.device)

    def draw(self, side: str, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Each row's partner, and whether it has one."""
        images, questions = self._keys["image"], self._keys["question"]
        if self._known is None:
            if side == "image":
                return negative_indices(images, generator=generator)
            return partners_differing_in_both(images, questions, generator)
        shares_answer = self._known.has(side, self._keys[side], self._answers)
        if not torch.compiler.is_compiling():
            message = (
                f"known_answers does not know a training row's own {side} and answer, so it cannot spare its partners. "
                f"Build it from the whole training set, with {side}_ids if augmentation or padding changes them."
            )
            _deferred_reads.unless(
                (shares_answer.diagonal() | self._unanswered).all(), lambda: warnings.warn(message, stacklevel=2)
            )
        allowed = (images[:, None] != images) & ~shares_answer
        return partners_among(allowed if side == "image" else allowed & (questions[:, None] != questions), generator)
