"""The sample perspective: mismatched pairs, and the loss on them (Eq. 8)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks
from ..backbones import Adapter, Pairs, find_handle, paused
from ._known import KnownAnswers
from ._losses import likelihood_loss, sample_loss
from ._negatives import Mixer

BATCH_KEYS = ("image_ids", "question_ids", "candidates")  # for the sample loss; the model must not receive them


class SampleLoss:
    """Its settings, and whether it has started. It has no weights."""

    def __init__(
        self,
        adapter: Adapter,
        *,
        tau: float,
        image_negatives: bool = True,
        question_negatives: bool = True,
        sample_weight: float = 3.0,
        question_negative_weight: float = 0.7,
        known_answers: KnownAnswers | None = None,
        hinge: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.tau = _checks.number("tau", tau, allow_zero=True)
        self.weight = _checks.number("sample_weight", sample_weight, allow_zero=True)
        question_weight = _checks.number("question_negative_weight", question_negative_weight, allow_zero=True)
        if known_answers is not None and not isinstance(known_answers, KnownAnswers):
            raise TypeError(f"known_answers must be a KnownAnswers, not {type(known_answers).__name__}.")
        self.sides = {"image": 1.0} if image_negatives else {}
        self.sides |= {"question": question_weight} if question_negatives else {}
        self.started: bool | None = True if tau == 0 else None  # not the epoch, or compiled code would follow it
        self.known_answers = known_answers
        self._adapter, self._hinge, self._generator = adapter, hinge, generator
        self._checked = False

    def set_epoch(self, epoch: float) -> None:
        self.started = _checks.number("epoch", float(epoch), allow_zero=True) >= self.tau

    @property
    def sites(self) -> Mapping[str, Any]:
        """What to record of the true pass."""
        return self._adapter.encodings if self.started and self.sides else {}

    def terms(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        given: Mapping[str, Tensor | None],
        targets: Tensor,
        encoded: Mapping[str, Any],
        true_scores: Tensor | None,
    ) -> dict[str, Tensor]:
        """`negative_image`, `negative_question` and `sample`. `given` has the `BATCH_KEYS`."""
        candidates = given.get("candidates")
        if self._adapter.generative and candidates is not None:
            raise ValueError("candidates restrict a classifier's answers. A generative model has no list of answers.")
        if self.started or not self._checked:
            mixer = Mixer(self._adapter, batch, given, self.known_answers, targets)
        if not self.started:
            if not self._checked:  # so that a batch that cannot be re-paired fails on the first step, not hours later
                mixer.pairing.recombine(Pairs())
                self._checked = True
            zero = torch.zeros((), device=targets.device)
            return {**{f"negative_{side}": zero for side in self.sides}, "sample": zero}

        draws = {side: mixer.draw(side, self._generator) for side in self.sides}
        wanted = [Pairs(**{side: partner}) for side, (partner, _) in draws.items()]
        # A generative model's true pass may have made no logits, so the hinge scores the true pairs with the others.
        wanted += [Pairs()] if self._hinge and self._adapter.generative else []
        handle = find_handle(model)
        # The passes run even if no row is valid: asking would synchronise, and ranks must make the same calls.
        with paused(model, keep_noise=True):  # or the lack of noise would give a negative away
            scored = mixer.pairing.score(model, encoded, wanted, handle is not None and handle.adds_noise)

        terms = {}
        for (side, (_, valid)), (scores, labels) in zip(draws.items(), scored, strict=False):
            if labels is None:
                true = true_scores if self._hinge else None
                terms[side] = sample_loss(scores, targets, valid, candidates=candidates, true_logits=true)
            else:
                true = scored[-1].scores if self._hinge else None
                terms[side] = likelihood_loss(scores, labels, valid, true)
        parts = [self.sides[side] * term for side, term in terms.items()]
        return {**{f"negative_{side}": term for side, term in terms.items()}, "sample": sum(parts[1:], parts[0])}
