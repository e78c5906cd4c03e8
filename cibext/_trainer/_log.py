"""Loss terms in the Trainer's log."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback


class MeanLog(TrainerCallback):
    """Adds to each training log the mean of every term since the last one. Put it ahead of the callbacks that report.

    The terms go through a callback because an extra key in the model's output would end up in `predictions`.
    The means are this process's, or with an `accelerator` those over all of its processes.
    """

    def __init__(self, prefix: str = "", accelerator: Any = None) -> None:
        self._prefix, self._accelerator = prefix, accelerator
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Any] = {}

    def add(self, terms: Mapping[str, Tensor], count: Tensor | int = 1) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0) + term.detach().float()
            self._counts[name] = self._counts.get(name, 0) + count

    def add_unless_nan(self, name: str, term: Tensor) -> None:
        self.add({name: term.where(~term.isnan(), 0)}, ~term.isnan())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs and self._sums:
            means = {name: total / self._counts[name] for name, total in self._sums.items() if self._counts[name]}
            values = torch.stack([mean.to(args.device) for mean in means.values()]) if means else torch.zeros(0)
            values = values if self._accelerator is None else self._accelerator.reduce(values, "mean")
            named = {self._prefix + name: value for name, value in zip(means, values.tolist(), strict=True)}
            logs.update(named)
            state.log_history[-1].update(named)  # the Trainer stored its copy before calling back
            self._sums, self._counts = {}, {}
