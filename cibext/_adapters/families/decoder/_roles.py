"""Telling image, question and answer apart in one token sequence, without waiting for the device."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import _deferred_reads
from ...._torch import IGNORED
from ..._adapter import Batch
from ._samples import Samples, token_mask
from ._template import Template, read_template

_REMEDY = (
    "Set the prompt's labels to -100, or add question_mask ([B, S], nonzero on the question's tokens) to the batch"
)
_WHOLE_TEXT = (
    f"The labels supervise the prompt too, so they cannot separate question from answer. {_REMEDY}, or pass "
    "processor= to attach, so that its chat template tells."
)
_NO_TURN = (
    f"The labels do not tell question from answer, and the text has no assistant turn of the chat template. {_REMEDY}."
)


class Roles(NamedTuple):
    visual: Tensor  # [B, S]
    question: Tensor  # [B, S]


class RoleFinder:
    """The question comes from `question_mask`, else from labels that spare it, else from the chat template."""

    def __init__(self, visual_ids: tuple[int, ...], other_ids: tuple[int, ...]) -> None:
        self._visual_ids, self._other_ids = visual_ids, other_ids
        self._template: Template | None = None
        self._template_fits: Tensor | bool = False

    def use_processor(self, processor: Any) -> None:
        self._template = self._template or read_template(processor)

    def __call__(self, batch: Batch) -> Roles:
        ids, given = batch.get("input_ids"), batch.get("question_mask")
        if ids is None:
            raise ValueError("A decoder VLM needs input_ids, not inputs_embeds: the ids say where the image is.")
        labels, shifted = batch.get("labels"), batch.get("shift_labels")
        if labels is None and shifted is not None:
            labels = pad(shifted[:, :-1], (1, 0), value=IGNORED)  # each at its own token
        supervised = torch.zeros_like(ids, dtype=torch.bool) if labels is None else labels.to(ids.device) != IGNORED
        samples = Samples(batch, supervised)
        visual, supervised = _among(ids, self._visual_ids) & samples.real, supervised & samples.real
        text = samples.real & ~visual & ~_among(ids, self._other_ids)

        if given is not None:
            if given.shape != ids.shape:
                raise ValueError(f"question_mask is {list(given.shape)}, but input_ids is {list(ids.shape)}.")
            question = text & (given.to(ids.device) != 0)
        elif labels is not None:
            question = self._from_labels(ids, samples, visual, text, supervised)
        elif self._template is not None:
            question, found, _ = self._from_template(ids, samples, text)
            question = torch.where(found, question, text)
        else:
            question = text
            if not torch.compiler.is_compiling():
                warnings.warn(
                    "The batch has neither labels nor question_mask, so all its text counts as the question, "
                    "including any answer.",
                    stacklevel=2,
                )
        return Roles(visual, question)

    def image_and_answer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The answer is what has labels, less any prompt that the chat template shows."""
        ids, mask = batch["input_ids"], token_mask(batch)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        visual, answer = _among(ids, self._visual_ids) & real, (batch["labels"] != IGNORED) & real
        if self._template is not None:
            answer = answer & ~visual & ~self({**batch, "question_mask": None}).question
        return visual, answer

    def _from_labels(self, ids: Tensor, samples: Samples, visual: Tensor, text: Tensor, supervised: Tensor) -> Tensor:
        so_far, count = samples.running(supervised), samples.total(supervised)
        spared = text & ~supervised & ((so_far < count) | (count == 0))  # what follows the last answer asks nothing
        lead = samples.total(text & (so_far == 0))  # text tokens before the first label
        # No answer holds an image, or runs straight into one.
        into_image = supervised & (visual | pad(visual[:, 1:], (0, 1)) & (so_far < count))
        covered = (count > 0) & ((lead == 0) | (samples.total(into_image) > 0))
        # One spared token is a start token. Beside samples that have more, it is a sample without a question.
        covered = covered | (count > 0) & ~((count > 0) & (lead > 1)).any()
        if self._template is None:
            _deferred_reads.require(~covered.any(), _WHOLE_TEXT)
            return spared & ~covered

        question, found, first_turn = self._from_template(ids, samples, text)
        covered = covered | found & (samples.total(first_turn & supervised) > 0)
        # Once the template has been seen to fit, a sample without an assistant turn was only cut short.
        self._template_fits = found.any() | self._template_fits
        _deferred_reads.require(self._template_fits | ~covered.any(), _NO_TURN)
        return torch.where(covered, question & found, spared)

    def _from_template(self, ids: Tensor, samples: Samples, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The text outside the assistant's turns, whether a sample has such a turn, and its first question's words."""
        assert self._template is not None
        asked, answer_starts, question_starts = self._template.turn_starts(ids)
        question_starts = question_starts | (samples.running(samples.real) == 1)
        places = torch.arange(1, ids.shape[1] + 1, device=ids.device)
        last_question, last_answer = ((marks * places).cummax(1).values for marks in (question_starts, answer_starts))
        return text & (last_question >= last_answer), samples.total(asked) > 0, text & (samples.running(asked) == 0)


def _among(ids: Tensor, wanted: tuple[int, ...]) -> Tensor:
    found = torch.zeros_like(ids, dtype=torch.bool)
    for token_id in wanted:  # a tensor of them would have to be copied to the device
        found = found | (ids == token_id)
    return found
