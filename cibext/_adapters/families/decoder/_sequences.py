"""Re-pairing the rows of a decoder VLM's batch, where image, question and answer share one token sequence.

A new row takes its prompt from one row, its image from another, and keeps its answer. A layout that cannot be cut in
this way is refused, because the models check only the total of placeholders.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .... import _outputs
from ...._hashing import fingerprint
from ...._torch import IGNORED, unwrap, virtual_tokens
from ..._pairing import Pairing, Pairs, Scored
from ._images import ImageInputs
from ._runs import AFTER, ANSWER, BEFORE, cut, sources

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "question_mask")  # and names that end so
_UNKNOWN = ("position_ids", "shift_labels", "cu_seq_lens_q", "seq_idx", "input_features", "inputs_embeds")
_NOT_FOR_NEGATIVES = ("question_mask", "fused_lm_head", "skip_logits", "logits_to_keep", "num_items_in_batch")


class _Plan(NamedTuple):
    """New rows, with every size known to the host."""

    image: Tensor  # [B]: the row that gives each its image
    question: Tensor
    source: Tensor  # [B, S']: indices into the flattened batch
    real: Tensor  # [B, S']
    answer_length: int  # of the longest
    visual_count: int  # placeholders in all
    totals: dict[str, int]  # the length of each image input that is not by row


class SequencePairing(Pairing):
    """Each row must have one image, one question and one answer. Planning new rows waits for the device once."""

    def __init__(self, adapter: Any, batch: Mapping[str, Any], visual: Tensor, answer: Tensor) -> None:
        self.adapter, ids = adapter, batch["input_ids"]
        self.batch = {key: value for key, value in batch.items() if value is not None}
        self.batch.setdefault("attention_mask", torch.ones_like(ids))
        self.batch["labels"] = batch["labels"].masked_fill(~answer, IGNORED)
        tensors = {key: value for key, value in self.batch.items() if isinstance(value, Tensor) and value.dim()}
        for key in tensors.keys() & _UNKNOWN:
            raise refusal(f"it is unknown whether '{key}' goes with the image or the text. Leave it out")
        self._of_question = [key for key in tensors if key.startswith("qformer_")]  # InstructBLIP's second copy of it
        self._of_tokens = [key for key in tensors if key in _TOKEN_KEYS or key.endswith("_token_type_ids")]
        for key in self._of_tokens:
            if tensors[key].shape != ids.shape:
                raise refusal(f"'{key}' is {list(tensors[key].shape)}, but input_ids is {list(ids.shape)}")
        others = {key: value for key, value in tensors.items() if key not in (*self._of_question, *self._of_tokens)}
        self._images, self._visual = ImageInputs(others, visual), visual
        if self._images.pixel_key is None:
            raise refusal("the batch has no 'pixel_values' tensor")
        real = self.batch["attention_mask"] != 0
        self._runs, self._faults = cut(ids, real, visual, answer, self._images.one_per_row)
        placeholders = adapter.visual_token_ids
        self._filler = min(set(range(len(placeholders) + 1)) - set(placeholders))  # masked, so any text token will do

    def image_hashes(self) -> Tensor:
        return self._images.hashes()

    def question_hashes(self) -> Tensor:
        return fingerprint(self.batch["input_ids"], (self._runs == BEFORE) | (self._runs == AFTER))

    def recombine(self, pairs: Pairs) -> dict[str, Any]:
        """Padding goes on the right."""
        return self._inputs(self._plans([pairs])[0], with_pixels=True)

    def score(self, model: nn.Module, encoded: Mapping[str, Any], wanted: Sequence[Pairs], noisy: bool) -> list[Scored]:
        found = []
        for pairs, plan in zip(wanted, self._plans(wanted), strict=True):
            with pairs.gradient_mode():
                found.append(self._score(model, encoded, plan, noisy))
        return found

    def _score(self, model: nn.Module, encoded: Mapping[str, Any], plan: _Plan, noisy: bool) -> Scored:
        """Logits only where a token of the answer is predicted.

        The model runs on the new token ids, so that it makes its own masks and positions. It gets no pixels: its
        decoder is handed the true pass's rows instead.
        """
        split = "sequence" in encoded and encoded["sequence"].shape[:2] == self._runs.shape and not self._of_question
        inputs = self._inputs(plan, with_pixels=not split)
        labels = inputs.pop("labels")
        inputs = {key: value for key, value in inputs.items() if key not in _NOT_FOR_NEGATIVES}
        if noisy:
            inputs["question_mask"] = self._runs.flatten()[plan.source] < ANSWER
        first = (labels != IGNORED).byte().argmax(1, keepdim=True)
        steps = first + torch.arange(plan.answer_length, device=labels.device)
        answers = pad(labels, (0, plan.answer_length), value=IGNORED).gather(1, steps)
        virtual = virtual_tokens(model)
        steps = virtual + (steps - 1).clamp(0, labels.shape[1] - 1)  # each token is predicted from the one before

        def keep_answers(module: nn.Module, args: tuple, output: Any) -> Any:
            states = output[0]
            if states.shape[1] != virtual + labels.shape[1]:
                raise refusal("its decoder reads more positions than input_ids has")
            return _outputs.swap(output, states, states.take_along_dim(steps.to(states.device)[..., None], 1))

        decoder = unwrap(model).get_submodule(self.adapter.head["joint"].module)
        hooks = [decoder.register_forward_hook(keep_answers)]
        if split:
            rows = self._rows(plan, encoded)
            hooks.append(decoder.register_forward_pre_hook(lambda _, a, k: (a, k | rows), with_kwargs=True))
        try:
            logits = model(**inputs | {"use_cache": False, "return_dict": True}).logits
        finally:
            for hook in hooks:
                hook.remove()
        return Scored(logits, answers.to(logits.device))

    def _plans(self, wanted: Sequence[Pairs]) -> list[_Plan]:
        own, counts = torch.arange(len(self._runs), device=self._runs.device), self._images.counts
        givers = [[own if rows is None else rows.to(own) for rows in pairs] for pairs in wanted]
        layouts = [sources(self._runs, image, question) for image, question in givers]
        asked = [own.where(rows, len(own)).min() for rows in self._faults.values()]
        asked += [count.sum() for count in counts.values()]
        asked.append((self.batch["labels"] != IGNORED).sum(1).max().clamp(min=1))
        for (image, _), (_, real) in zip(givers, layouts, strict=True):
            asked += [real.sum(1).max(), self._visual[image].sum(), *(count[image].sum() for count in counts.values())]

        told = iter(torch.stack(asked).tolist())
        for fault in self._faults:
            if (row := next(told)) < len(own):
                raise refusal(f"row {row} {fault}")
        for key in counts:
            if next(told) != (found := self._images.length(key)):
                raise refusal(f"'{key}' has {found} images for {len(own)} rows, and they do not fit the placeholders")
        # A batch is padded to a multiple so that few shapes occur. The new rows bring no other.
        answer_length, plans, length = next(told), [], self._runs.shape[1]
        for (image, question), (source, real) in zip(givers, layouts, strict=True):
            width, placeholders, totals = next(told), next(told), {key: next(told) for key in counts}
            width = max(width + -width % math.gcd(length, 256), length)
            plans.append(
                _Plan(image, question, source[:, :width], real[:, :width], answer_length, placeholders, totals)
            )
        return plans

    def _inputs(self, plan: _Plan, *, with_pixels: bool) -> dict[str, Any]:
        mixed, fillers = dict(self.batch), {"input_ids": self._filler, "labels": IGNORED}
        for key in self._of_tokens:
            mixed[key] = mixed[key].flatten()[plan.source].masked_fill(~plan.real, fillers.get(key, 0))
        for key in self._of_question:
            mixed[key] = mixed[key][plan.question]
        for key, value in self._images.inputs.items():
            if with_pixels or not (value.is_floating_point() or "pixel" in key):  # sizes may set the positions
                mixed[key] = self._images.select(key, plan.image, plan.totals.get(key))
            else:
                del mixed[key]
        return mixed

    def _rows(self, plan: _Plan, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """The decoder's inputs that hold the image."""
        sequence = encoded["sequence"]
        rows = {"inputs_embeds": sequence.flatten(0, 1)[plan.source.to(sequence.device)]}
        if "deepstack" in encoded:  # more features for each placeholder, in the order of the batch
            visual = self._visual.flatten()
            now = visual[plan.source] & plan.real
            order = (~now).flatten().byte().argsort(stable=True)[: plan.visual_count]
            picks = (visual.cumsum(0) - 1)[plan.source].flatten()[order]
            rows["deepstack_visual_embeds"] = [level[picks.to(level.device)] for level in encoded["deepstack"]]
            rows["visual_pos_masks"] = now
        return rows


def refusal(reason: str) -> ValueError:
    return ValueError(f"Cannot build negatives for this decoder VLM: {reason}.")
