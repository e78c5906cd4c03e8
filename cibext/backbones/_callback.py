"""The Trainer callback that logs the regulariser's terms."""

from typing import Any

import torch
from transformers import TrainerCallback

from ..nn import CIBOutput
from ._attach import Handle


class TermsCallback(TrainerCallback):
    """The terms go through a callback because an extra key in the model's output would end up in `predictions`."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._sum: Any = 0
        self._count = 0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._handle.output is not None:
            self._sum = self._sum + torch.stack([term.detach() for term in self._handle.output])
            self._count += 1

    on_substep_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._count and "loss" in kwargs["logs"]:
            means = (self._sum / self._count).tolist()
            terms = {f"cib/{name}": mean for name, mean in zip(CIBOutput._fields, means, strict=True)}
            kwargs["logs"].update(terms)
            state.log_history[-1].update(terms)  # the Trainer stored its copy before calling back
            self._sum, self._count = 0, 0
