"""Turning a batch into its image-negative and question-negative batches (Algorithm 1, line 13)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks
from ..backbones import Adapter, adapter_for
from ._pairs import fingerprint, negative_indices, partners_differing_in_both
from ._sequences import SequenceBatch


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
) -> Negatives:
    """Mismatch the images and questions of `batch`, the keyword arguments of `model`. The batch is not changed.

    Returns `.image` and `.question`, each with `batch`, `partner` [B] and `valid` [B]. In `.image`, row i has the image
    of row partner[i], drawn from the rows with another image. In `.question` it has the question of a row with another
    question and another image (a second question about its own image would be a true pair). Features, boxes and masks
    move together. Images and questions are compared by content; pass `image_ids` [B] if augmentation makes copies of
    one image differ.

    >>> from cibext.dvqa import UpDn
    >>> model = UpDn(vocab_size=9, num_answers=2, visual_dim=4, hidden_dim=4)
    >>> batch = {"input_ids": torch.tensor([[1, 2], [3, 4]]), "visual_feats": torch.randn(2, 5, 4)}
    >>> negative_batches(model, batch).question.batch["input_ids"].tolist()
    [[3, 4], [1, 2]]
    """
    mixer = Mixer(adapter_for(model) if adapter is None else adapter, batch, image_ids)
    return Negatives(mixer.image_negative(generator), mixer.question_negative(generator))


class Mixer:
    """Draws either kind of negative from one batch."""

    def __init__(self, adapter: Adapter, batch: Mapping[str, Any], image_ids: Tensor | None) -> None:
        placeholders = getattr(adapter, "visual_token_ids", None)
        self._rows = _RowBatch(batch, adapter) if placeholders is None else SequenceBatch(batch, placeholders)
        self._questions = self._rows.question_hashes()
        self._images = self._rows.image_hashes() if image_ids is None else image_ids
        _checks.integers("the images" if image_ids is None else "image_ids", self._images, len(self._questions))
        self._images = self._images.to(self._questions.device)

    def image_negative(self, generator: torch.Generator | None) -> Negative:
        index, valid = negative_indices(self._images, generator=generator)
        return Negative(self._rows.recombine(image=index), index, valid)

    def question_negative(self, generator: torch.Generator | None) -> Negative:
        index, valid = partners_differing_in_both(self._images, self._questions, generator)
        return Negative(self._rows.recombine(question=index), index, valid)


class _RowBatch:
    """A batch in which image and question are separate inputs with one row per sample."""

    def __init__(self, batch: Mapping[str, Any], adapter: Adapter) -> None:
        self._adapter = adapter
        self._batch = adapter.recombine(batch)  # moves nothing, but gives each side of a packed batch its own mask

    def image_hashes(self) -> Tensor:
        return self._hashes("image", self._adapter.image_keys)

    def question_hashes(self) -> Tensor:
        return self._hashes("question", self._adapter.question_keys)

    def recombine(self, *, image: Tensor | None = None, question: Tensor | None = None) -> dict[str, Any]:
        return self._adapter.recombine(self._batch, image=image, question=question)

    def _hashes(self, side: str, keys: tuple[str, ...]) -> Tensor:
        values = {key: self._batch[key] for key in keys if self._batch.get(key) is not None}
        if not values:
            raise ValueError(f"The batch has no {side}: expected some of {keys}, got {tuple(self._batch)}.")
        rows = max(map(len, values.values()))
        values = {key: value for key, value in values.items() if len(value) == rows}  # a single row is shared by all
        real = next((value != 0 for key, value in values.items() if "mask" in key and value.dim() == 2), None)
        hashes = [
            fingerprint(value, real if real is not None and value.shape[:2] == real.shape else None)
            for value in values.values()
        ]
        return fingerprint(torch.stack(hashes, dim=1))
