"""Loss terms in the Trainer's log."""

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
        self._waiting: dict[tuple[Any, ...], list[Tensor]] = {}  # by `skip_nan` and the terms' names
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Any] = {}

    @classmethod
    def over_processes(cls, trainer: Any) -> "MeanLog":
        """A log of the means over all of that Trainer's processes, put first among its callbacks."""
        log = cls(reduce=lambda means: trainer.accelerator.reduce(means, "mean"))
        trainer.callback_handler.callbacks.insert(0, log)
        return log

    def add(self, terms: Mapping[str, Tensor], *, skip_nan: bool = False) -> None:
        """It takes one op: the terms are summed a hundred batches at a time."""
        if values := [term.detach() for term in terms.values()]:
            waiting = self._waiting.setdefault((skip_nan, *terms), [])
            waiting.append(torch.stack([value.to(values[0].device) for value in values]))
            if len(waiting) == 100:
                self._sum_up()

    def _sum_up(self) -> None:
        while self._waiting:
            skip_nan, *names = key = next(iter(self._waiting))
            for name, values in zip(names, torch.stack(self._waiting.pop(key)).float().unbind(1), strict=True):
                self._sums[name] = self._sums.get(name, 0) + (values.nansum() if skip_nan else values.sum())
                self._counts[name] = self._counts.get(name, 0) + ((~values.isnan()).sum() if skip_nan else len(values))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self._sum_up()
        if "loss" in logs and self._sums:
            means = {name: total / self._counts[name] for name, total in self._sums.items() if self._counts[name]}
            values = torch.stack([mean.to(args.device) for mean in means.values()]) if means else torch.zeros(0)
            values = values if self._reduce is None else self._reduce(values)
            named = {self._prefix + name: value for name, value in zip(means, values.tolist(), strict=True)}
            logs.update(named)
            state.log_history[-1].update(named)  # the Trainer stored its copy before calling back
            self._sums, self._counts = {}, {}
