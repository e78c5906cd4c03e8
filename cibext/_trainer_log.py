"""Loss terms in the logs of transformers' Trainer. Imported on demand, as transformers is slow to load."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback


class MeanLog(TrainerCallback):
    """Adds to each training log the mean of every term since the last one. Put it ahead of the callbacks that report.

    The terms go through a callback because an extra key in the model's output would end up in `predictions`.
    `reduce` averages a tensor over the processes; without it, the means are this process's.
    """

    def __init__(self, prefix: str = "", reduce: Callable[[Tensor], Tensor] | None = None) -> None:
        self._prefix, self._reduce = prefix, reduce
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def add(self, terms: Mapping[str, Tensor]) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0) + term.detach().float()
        self._counts.update(terms.keys())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs and self._sums:
            means = torch.stack([total / self._counts[name] for name, total in self._sums.items()])
            values = (means if self._reduce is None else self._reduce(means)).tolist()
            named = {self._prefix + name: value for name, value in zip(self._sums, values, strict=True)}
            logs.update(named)
            state.log_history[-1].update(named)  # the Trainer stored its copy before calling back
            self._sums.clear()
            self._counts.clear()
