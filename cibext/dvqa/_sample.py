"""The sample perspective: mismatched pairs, and the loss on them (Eq. 8)."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import _checks
from .._adapters import Adapter, Pairs, recording
from .._processes import has_group
from .._regulariser import find_handle, paused
from .._torch import IGNORED
from ._known import KnownAnswers
from ._losses import likelihood_loss, sample_loss
from ._negatives import draw_partners

BATCH_KEYS = ("image_ids", "question_ids", "candidates")  # for the sample loss; the model must not receive them
_PAPERS_WEIGHT = 3.0


class SampleLoss:
    """Its settings, and whether it has started. It has no weights.

    `weight` is None by default for a generative model: the rows' likelihoods are then summed and divided by the same
    count of tokens as the task's loss. docs/dvqa.md has the reason.
    """

    def __init__(
        self,
        adapter: Adapter,
        *,
        tau: float,
        image_negatives: bool = True,
        question_negatives: bool = True,
        sample_weight: float | None = None,
        question_negative_weight: float = 0.7,
        known_answers: KnownAnswers | None = None,
        hinge: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.tau = _checks.number("tau", tau, allow_zero=True)
        self.weight = None if adapter.generative else _PAPERS_WEIGHT
        if sample_weight is not None:
            self.weight = _checks.number("sample_weight", sample_weight, allow_zero=True)
        question_weight = _checks.number("question_negative_weight", question_negative_weight, allow_zero=True)
        if known_answers is not None and not isinstance(known_answers, KnownAnswers):
            raise TypeError(f"known_answers must be a KnownAnswers, not {type(known_answers).__name__}.")
        self.sides = {"image": 1.0} if image_negatives else {}
        self.sides |= {"question": question_weight} if question_negatives else {}
        self.started: bool | None = True if tau == 0 else None  # not the epoch, or compiled code would follow it
        self.known_answers = known_answers
        self.adapter, self._hinge, self._generator = adapter, hinge, generator
        self._checked = self._weight_checked = False

    def set_epoch(self, epoch: float) -> None:
        self.started = _checks.number("epoch", float(epoch), allow_zero=True) >= self.tau

    @contextmanager
    def true_pass(self, model: nn.Module, trains: bool) -> Iterator[dict[str, Any]]:
        """Around the pass over the original batch. It records what the mismatched passes can reuse."""
        is_on = bool(trains and self.started and self.sides)
        with recording(model, self.adapter.encodings if is_on else {}) as encoded, _one_backward(model, is_on):
            yield encoded

    def __call__(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        given: Mapping[str, Tensor | None],
        targets: Tensor,
        encoded: Mapping[str, Any],
        true_scores: Tensor | None = None,
        *,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted loss, and the unweighted terms `negative_image`, `negative_question` and `sample`.

        `given` has the `BATCH_KEYS`. `tokens` is what a generative task's loss is divided by, if not the batch's own
        count of supervised tokens.
        """
        candidates, generative = given.get("candidates"), self.adapter.generative
        if generative:
            tokens = (targets[:, 1:] != IGNORED).sum() if tokens is None else tokens
            self._check_weight(tokens / len(targets))
        if generative and candidates is not None:
            raise ValueError("candidates restrict a classifier's answers. A generative model has no list of answers.")
        if self.started or not self._checked:
            pairing, sides = self.adapter.pairing(batch), self.sides if self.started else ()
            draws = draw_partners(self.adapter, pairing, given, self.known_answers, targets, sides, self._generator)
        if not self.started:
            if not self._checked:  # so that a batch that cannot be re-paired fails on the first step, not hours later
                pairing.recombine(Pairs())
                self._checked = True
            zero = torch.zeros((), device=targets.device)
            return zero, {**{f"negative_{side}": zero for side in self.sides}, "sample": zero}

        wanted = [Pairs(**{side: partner}) for side, (partner, _) in draws.items()]
        # A generative model's true pass may have made no logits, so the hinge scores the true pairs with the others.
        wanted += [Pairs()] if self._hinge and generative else []
        handle = find_handle(model)
        # The passes run even if no row is valid: asking would synchronise, and ranks must make the same calls.
        with paused(model, keep_noise=True), _one_backward(model):  # a lack of noise would give a negative away
            scored = pairing.score(model, encoded, wanted, handle is not None and handle.adds_noise)

        terms, shares = {}, {}
        for (side, (_, valid)), (scores, labels) in zip(draws.items(), scored, strict=False):
            there = partial(_on_device_of, scores)  # a model that is spread over devices leaves them on its last
            if labels is None:
                true = there(true_scores) if self._hinge else None
                term = sample_loss(scores, there(targets), there(valid), candidates=there(candidates), true_logits=true)
            else:
                true = scored[-1].scores if self._hinge else None
                term = likelihood_loss(scores, there(labels), there(valid), true)
                rows = (there(valid) & there(labels != IGNORED).any(1)).sum()  # that the term is a mean of
                shares[side] = (rows / there(tokens).clamp(min=1)).to(targets.device)
            terms[side] = term.to(targets.device)
        sample = sum(self.sides[side] * term for side, term in terms.items())
        if self.weight is None:
            weighted = sum(self.sides[side] * shares[side] * term for side, term in terms.items())
        else:
            weighted = self.weight * sample
        return weighted, {**{f"negative_{side}": term for side, term in terms.items()}, "sample": sample}  # type: ignore

    def _check_weight(self, length: Tensor) -> None:
        """Once, so only the first step waits for the device."""
        if self.weight and not (self._weight_checked or torch.compiler.is_compiling()):
            self._weight_checked = True
            if (product := self.weight * float(length)) > 2:
                warnings.warn(
                    f"With sample_weight={self.weight:g} and {float(length):.3g} supervised tokens a row, the loss is "
                    f"least where a right answer has a likelihood of only {1 / product:.2g}, if a mismatched pair "
                    "keeps that answer. This ruins a generative model. Leave sample_weight out, so that it follows the "
                    "length.",
                    stacklevel=2,
                )


@contextmanager
def _one_backward(model: nn.Module, wanted: bool = True) -> Iterator[None]:
    """Makes transformers' checkpoints non-re-entrant, if there is a process group.

    A re-entrant one delivers a weight's gradient once for each pass, and DDP and ZeRO take the first for the whole.
    """
    name, is_needed = "_gradient_checkpointing_func", wanted and has_group()
    own = {module: vars(module)[name] for module in (model.modules() if is_needed else ()) if name in vars(module)}
    own = {module: x for module, x in own.items() if getattr(x, "keywords", {}).get("use_reentrant") is not False}
    try:
        for module in own:
            vars(module)[name] = partial(checkpoint, use_reentrant=False, determinism_check="none")
        yield
    finally:
        for module, function in own.items():
            vars(module)[name] = function


def _on_device_of(other: Tensor, tensor: Any) -> Any:
    return None if tensor is None else tensor.to(other.device)
