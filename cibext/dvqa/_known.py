"""The answers in a batch, and those that each image and each question has in the training set."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks, _deferred_reads, _torch
from .._adapters import Adapter, adapter_for
from .._hashing import combine
from .._stateful import Stateful

SIDES = ("image", "question")


def take_targets(adapter: Adapter, batch: dict[str, Any]) -> Tensor | None:
    """The answers, which stay in `batch` only if the model needs them: classifiers' own losses are not Eq. 9's."""
    if adapter.generative:
        return batch.get("labels")
    given = [value for key in ("labels", "targets", *adapter.label_keys) if (value := batch.pop(key, None)) is not None]
    if len(given) > 1:
        raise ValueError("The batch holds the answers twice. Pass either labels or targets.")
    if not given:
        return None
    targets, count = given[0], adapter.num_answers
    if targets.dim() == 1 and not targets.is_floating_point():
        _deferred_reads.require(
            adapter, ((targets >= 0) & (targets < count)).all(), f"Integer labels must be from 0 to {count - 1}."
        )
        return (targets[:, None] == torch.arange(count, device=targets.device)).long()
    if targets.dim() != 2 or targets.shape[1] != count:
        raise ValueError(
            f"labels must be soft targets [B, {count}] or integer answers [B], "
            f"got {targets.dtype} {list(targets.shape)}."
        )
    return targets


class KnownAnswers(Stateful):
    """The answers that each image and each question has in the training set.

    Pass it to `DVQA` as `known_answers=`, and a sample is never paired with an image or a question that is known to
    have that sample's answer. This avoids penalising mismatched pairs whose answer is still right.

    The constructor takes three integer tensors of shape `[N]`, with one entry for each answer of each training sample.
    Every batch must then include `image_ids` and `question_ids` with the same numbering. Alternatively, use
    `from_batches`, which needs no ids and is the only way for a generative model.

    Args:
        image_ids: The id of each entry's image.
        question_ids: The id of each entry's question. Give identical questions the same id.
        answers: The index of each entry's answer.

    Examples:
        >>> known = KnownAnswers(torch.tensor([0, 0, 1]), torch.tensor([5, 6, 5]), answers=torch.tensor([2, 3, 2]))
        >>> known.has("image", torch.tensor([0, 1]), torch.tensor([2, 3]))  # row: an answer; column: an image
        tensor([[ True,  True],
                [ True, False]])
    """

    def __init__(self, image_ids: Tensor, question_ids: Tensor, answers: Tensor) -> None:
        super().__init__()
        _checks.integers("answers", answers)
        if not len(answers):
            raise ValueError("KnownAnswers needs at least one answer.")
        self._tables: dict[str, Tensor] = {}
        for side, ids in zip(SIDES, (image_ids, question_ids), strict=True):
            _checks.integers(f"{side}_ids", ids, len(answers))
            self._tables[side] = combine(ids, answers).unique()
        self.by_id = dict.fromkeys(SIDES, True)  # False where a side is known by its content
        self.of_tokens = False  # whether an answer is a hash of tokens rather than an index

    @classmethod
    def from_batches(
        cls, model: nn.Module, batches: Iterable[Mapping[str, Any]], *, adapter: Adapter | None = None
    ) -> "KnownAnswers":
        """Collect the answers in one pass over the training batches, which must have labels. The model is not run.

        Images and questions are identified by their content, or by `image_ids` and `question_ids` if the batches have
        them. Include `image_ids` if augmentation or padding makes copies of one image differ. Training gives a warning
        if it meets a sample that was not in these batches.
        """
        adapter = adapter_for(model) if adapter is None else adapter
        parts, by_id = [], {}
        for given in batches:
            batch = {key: value for key, value in given.items() if key != "candidates"}
            ids = {side: batch.pop(f"{side}_ids", None) for side in SIDES}
            by_id = {side: value is not None for side, value in ids.items()}
            targets = take_targets(adapter, batch)
            if targets is None:
                raise ValueError("KnownAnswers.from_batches needs batches with labels.")
            pairing = adapter.pairing(batch)
            images = pairing.image_hashes() if ids["image"] is None else ids["image"]
            questions = pairing.question_hashes() if ids["question"] is None else ids["question"]
            if adapter.generative:
                parts.append((images.cpu(), questions.cpu(), pairing.answer_hashes().cpu()))
            else:
                rows, answers = (targets > 0).cpu().nonzero(as_tuple=True)
                parts.append((images.cpu()[rows], questions.cpu()[rows], answers))
        if not parts:
            raise ValueError("KnownAnswers.from_batches got no batch.")
        known = cls(*(torch.cat(column) for column in zip(*parts, strict=True)))
        known.by_id, known.of_tokens = by_id, adapter.generative
        return known

    def has(self, side: str, keys: Tensor, answers: Tensor) -> Tensor:
        """Return a boolean matrix whose entry `[i, j]` says whether `keys[j]` is known to have `answers[i]`.

        `side` is `"image"` or `"question"`, and says which of the two the keys identify.
        """
        pairs = combine(keys, answers.to(keys.device)[:, None])
        given = [pairs, None] if side == "image" else [None, pairs]
        # The table moves to the device once. A compiled graph must not own that copy.
        return (self.opaquely("_has", given, [pairs == 0]) if _torch.is_compiled() else self._has(*given))[0]

    def _has(self, of_images: Any, of_questions: Any) -> list[Tensor]:
        side, pairs = ("question", of_questions) if of_images is None else ("image", of_images)
        table = self._tables[side] = self._tables[side].to(pairs.device)
        return [table[torch.searchsorted(table, pairs).clamp(max=len(table) - 1)] == pairs]
