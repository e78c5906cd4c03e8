"""Telling image, question and answer apart in one token sequence, without waiting for the device."""

import warnings
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import _deferred_reads, _torch, ops
from ...._stateful import Stateful
from ...._torch import IGNORED
from ..._adapter import Batch
from ._samples import boundaries, token_mask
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
_NO_LABELS = (
    "The batch has neither labels nor question_mask, so all its text counts as the question, including any answer."
)
_UNMARKED = (
    "Packed sequences need position_ids that restart with each sample, but attention_mask numbers the samples and "
    "there are none."
)
_NUMBERED_MASK, _LABELS_ON_PROMPT, _HAS_ASSISTANT_TURN = 1, 2, 4  # the Findings of csrc/common/roles.h


class Roles(NamedTuple):
    visual: Tensor  # [B, S]
    question: Tensor  # [B, S]


class RoleFinder(Stateful):
    """The question comes from `question_mask`, else from labels that spare it, else from the chat template."""

    def __init__(self, visual_ids: tuple[int, ...], other_ids: tuple[int, ...], owner: Any = None) -> None:
        super().__init__()
        self._visual_ids, self._other_ids = visual_ids, other_ids
        self._template: Template | None = None
        self._template_fits, self.owner = False, owner or self  # of the checks that are read later

    def use_processor(self, processor: Any) -> None:
        self._template = self._template or read_template(processor)

    def __call__(self, batch: Batch) -> Roles:
        ids, given, labels = batch.get("input_ids"), batch.get("question_mask"), batch.get("labels")
        if ids is None:
            raise ValueError("A decoder VLM needs input_ids, not inputs_embeds: the ids say where the image is.")
        shifted, kept = batch.get("shift_labels") if labels is None else None, batch.get("logits_to_keep")
        if labels is not None and isinstance(kept, int) and labels.shape[1] == kept < ids.shape[1]:
            labels = pad(labels, (ids.shape[1] - kept, 0), value=IGNORED)
        for name, x in (("question_mask", given), ("labels", labels), ("shift_labels", shifted)):
            if x is not None and x.shape != ids.shape:
                raise ValueError(f"{name} is {list(x.shape)}, but input_ids is {list(ids.shape)}.")
        is_marked = given is not None or labels is not None or shifted is not None
        if not (is_marked or self._template or torch.compiler.is_compiling()):
            warnings.warn(_NO_LABELS, stacklevel=2)
        inputs = ids, token_mask(batch), labels, shifted, given, boundaries(self.owner, batch)
        if _torch.is_plain(ids):
            return Roles(*self._find(*inputs))
        return Roles(*self.opaquely("_find", inputs, [torch.empty_like(ids, dtype=torch.bool)] * 2))

    def image_and_answer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The answer is what has labels, less any prompt that the chat template shows."""
        mask = token_mask(batch)
        visual, question = self({**batch, "question_mask": None if self._template else batch["labels"] == IGNORED})
        answer = (batch["labels"] != IGNORED) & (True if mask is None else mask != 0)
        return visual, answer if self._template is None else answer & ~visual & ~question

    def _find(self, ids: Tensor, mask: Any, labels: Any, shifted: Any, given: Any, packed: Any) -> list[Tensor]:
        if mask is not None and mask.is_floating_point():
            mask = mask.ceil().long()
        tensors = {"ids": ids, "attention_mask": mask, "labels": shifted if labels is None else labels}
        tensors |= {"question_mask": given if given is None else given.bool(), "cu_seqlens": packed}
        *turns, closing = self._template or Template([], [], 0)
        known = self._visual_ids, self._other_ids, *map(tuple, turns)
        *masks, findings = ops.token_roles(tensors, known, closing, shifted is not None)
        _deferred_reads.on_host(self.owner, findings, self._review)
        return masks

    def _review(self, findings: Tensor) -> None:
        found = reduce(or_, findings.numpy().tolist(), 0)
        # Once the template has been seen to fit, a sample without an assistant turn was only cut short.
        self._template_fits |= bool(found & _HAS_ASSISTANT_TURN)
        if found & _NUMBERED_MASK:
            raise ValueError(_UNMARKED)
        if found & _LABELS_ON_PROMPT and not self._template_fits:
            raise ValueError(_WHOLE_TEXT if self._template is None else _NO_TURN)


def expanded(roles: Roles, real_ids: Tensor | None, real_rows: Tensor, longest: int | None) -> Roles:
    """The roles of the decoder's rows, where `forward` turns each placeholder into all its image's, as LLaVA's does.

    The ids and the rows may have their padding anywhere. A sample's images share its extra rows equally. If they
    cannot, or if it was cut at `longest` rows, nothing says where its text lies, and it is left out.
    """
    lengths = torch.ones_like(roles.visual, dtype=torch.int64) if real_ids is None else (real_ids != 0).long()
    ranks, images = real_rows.cumsum(1), roles.visual.sum(1, keepdim=True)
    extra = ranks[:, -1:] - lengths.sum(1, keepdim=True)
    ends = (lengths + roles.visual * (extra // images.clamp(min=1))).cumsum(1)
    is_known = (ends[:, -1:] == ranks[:, -1:]) & (extra >= 0) & ((ranks[:, -1:] != (longest or -1)) | (images == 0))
    sources = torch.searchsorted(ends, ranks).clamp(max=ends.shape[1] - 1)
    return Roles(*[mask.gather(1, sources) & real_rows & is_known for mask in roles])
