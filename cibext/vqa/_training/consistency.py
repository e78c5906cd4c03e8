"""Consistency training: the loss between the clean and the augmented half of each batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from cibext._adapters import adapter_for, recording
from cibext._torch import IGNORED
from cibext._trainer import MeanLog, Term
from cibext.nn import consistency_loss

_RAMP = 0.25  # the share of a run over which the weight rises from 0: early answers are not worth agreeing with


class Consistency(Term):
    """Reads the scores of `backbone`'s first pass, which is over the true pairs, and logs the unweighted loss."""

    def __init__(self, trainer: Any, backbone: nn.Module, weight: float) -> None:
        self._trainer, self._backbone, self._weight = trainer, backbone, weight
        self._adapter = adapter_for(backbone)
        self._log = MeanLog.over_processes(trainer)

    @contextmanager
    def loss(self, inputs: Any, share: Any) -> Iterator[Any]:
        with recording(self._backbone, {"scores": self._adapter.head["scores"]}) as seen:
            yield partial(self._add_to, inputs, seen, share)

    def _add_to(self, inputs: Any, seen: dict[str, Tensor], share: Any, loss: Tensor) -> Tensor:
        state, part = self._trainer.state, share.weight
        if self._adapter.generative:
            labels = self._adapter.answer_labels(inputs)
            term = consistency_loss(*seen["scores"].chunk(2), *labels.chunk(2))
            if share.tokens is not None:  # like the task's loss, a mean over the whole step's tokens
                part = part * (labels[:, 1:] != IGNORED).sum() / share.tokens
        else:
            term = consistency_loss(*seen["scores"].flatten(1).chunk(2))
        self._log.add({"consistency": term})
        return loss + self._weight * min(1, (state.global_step + 1) / (_RAMP * state.max_steps)) * part * term
