"""Turning a batch into its image-negative and question-negative batches (Algorithm 1, line 13).

Partners are drawn on the device, without a host synchronisation.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks, _deferred_reads
from .._adapters import Adapter, Pairing, Pairs, adapter_for
from ._known import SIDES, KnownAnswers, take_targets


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
        question_ids: Likewise for the questions.
        generator: As in `DVQA`.
        adapter: As in `DVQA`.
        known_answers: As in `DVQA`. The batch must then include its labels.

    Examples:
        >>> from cibext.dvqa import UpDn
        >>> model = UpDn(vocab_size=9, num_answers=2, visual_dim=4, hidden_dim=4)
        >>> batch = {"input_ids": torch.tensor([[1, 2], [3, 4]]), "visual_feats": torch.randn(2, 5, 4)}
        >>> negative_batches(model, batch).question.batch["input_ids"].tolist()
        [[3, 4], [1, 2]]
    """
    adapter = adapter_for(model) if adapter is None else adapter
    targets = None if known_answers is None else take_targets(adapter, dict(batch))
    pairing, given = adapter.pairing(batch), {"image_ids": image_ids, "question_ids": question_ids}
    draws = draw_partners(adapter, pairing, given, known_answers, targets, SIDES, generator)
    return Negatives(*(Negative(pairing.recombine(Pairs(**{side: draws[side][0]})), *draws[side]) for side in SIDES))


def draw_partners(
    adapter: Adapter,
    pairing: Pairing,
    given: Mapping[str, Tensor | None],
    known: KnownAnswers | None,
    targets: Tensor | None,
    sides: Iterable[str],
    generator: torch.Generator | None,
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each of `sides`, each row's partner and whether it has one. The batch is checked even without a side."""
    keys, questions = {}, pairing.question_hashes()
    for side in SIDES:
        ids = given.get(f"{side}_ids")
        if known is not None and known.by_id[side] != (ids is not None):
            built, has = ("with", "lacks") if known.by_id[side] else ("without", "has")
            raise ValueError(f"known_answers was built {built} {side}_ids, and this batch {has} them.")
        found = ids if ids is not None else questions if side == "question" else pairing.image_hashes()
        _checks.integers(f"the {side}s" if ids is None else f"{side}_ids", found, len(questions))
        keys[side] = found.to(questions.device)
    if known is not None:
        if targets is None:
            raise ValueError("known_answers needs a batch with labels.")
        if known.of_tokens != adapter.generative:
            raise ValueError("Build known_answers with KnownAnswers.from_batches, for this model.")
        answers = pairing.answer_hashes() if adapter.generative else targets.argmax(1)
        unanswered = ~(targets >= 0 if adapter.generative else targets > 0).any(1).to(questions.device)

    def draw(side: str) -> tuple[Tensor, Tensor]:
        if known is None and side == "image":
            return negative_indices(keys["image"], generator=generator)
        allowed = keys["image"][:, None] != keys["image"]
        if side == "question":
            allowed = allowed & (keys["question"][:, None] != keys["question"])
        if known is None:
            return partners_among(allowed, generator)
        shares_answer = known.has(side, keys[side], answers)
        if not torch.compiler.is_compiling():
            message = (
                f"known_answers does not know a training row's own {side} and answer, so it cannot spare its partners. "
                f"Build it from the whole training set, with {side}_ids if augmentation or padding changes them."
            )
            knows_rows = (shares_answer.diagonal() | unanswered).all()
            _deferred_reads.unless(known, knows_rows, lambda: warnings.warn(message, stacklevel=2))
        return partners_among(allowed & ~shares_answer, generator)

    return {side: draw(side) for side in sides}


def negative_indices(keys: Tensor, *, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """For each row, draw another row that has a different key, uniformly and independently.

    It returns `index` and `valid`, both `[B]`. Wherever `valid[i]` is True, `keys[index[i]] != keys[i]`. If row i has
    no such partner, `valid[i]` is False and `index[i]` is i.

    Args:
        keys: Integers, `[B]`, such as image ids, question hashes or `arange(B)`.
        generator: The random generator, which may be on any device.

    Examples:
        >>> negative_indices(torch.tensor([7, 9]))
        (tensor([1, 0]), tensor([True, True]))
    """
    _checks.integers("keys", keys)
    keys = keys.long().contiguous()
    ordered, order = keys.sort(stable=True)
    first = torch.searchsorted(ordered, keys)
    equal = torch.searchsorted(ordered, keys, right=True) - first
    others = len(keys) - equal
    valid = others > 0
    draw = _draw_below(others, generator)
    place = draw + equal * (valid & (draw >= first))  # step over the row's own run of equal keys
    return order[place].where(valid, torch.arange(len(keys), device=keys.device)), valid


def partners_among(allowed: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """As `negative_indices`, where row i may have the partner j if `allowed[i, j]`."""
    count = allowed.sum(dim=1)
    index = (allowed.cumsum(dim=1) <= _draw_below(count, generator)[:, None]).sum(dim=1)
    return index.where(count > 0, torch.arange(len(allowed), device=allowed.device)), count > 0


def _draw_below(limits: Tensor, generator: torch.Generator | None) -> Tensor:
    device = limits.device if generator is None else generator.device
    draws = torch.randint(2**62, limits.shape, generator=generator, device=device)
    return draws.to(limits.device, non_blocking=device.type == "cpu") % limits.clamp(min=1)
