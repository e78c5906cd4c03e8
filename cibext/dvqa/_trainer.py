"""The callback that ties `DVQA` to transformers' Trainer. Imported on demand, as transformers is slow to load."""

from collections import defaultdict
from typing import Any

from transformers import TrainerCallback, TrainerState

from ._algorithm import DVQA, DVQAOutput


class DVQACallback(TrainerCallback):
    """Passes on Trainer's epoch, which its checkpoints hold, and logs this process's mean terms since the last log."""

    def __init__(self, dvqa: DVQA) -> None:
        self._dvqa = dvqa
        self._sums: dict[str, Any] = defaultdict(float)
        self._passes = 0
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if args.remove_unused_columns:
            raise ValueError("DVQA takes any input, so Trainer would drop them all: set remove_unused_columns=False.")
        if self._hook is None:
            self._hook = self._dvqa.register_forward_hook(self._record)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._dvqa.set_epoch(state.epoch or 0)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs and self._passes:
            means = {f"dvqa/{name}": float(total) / self._passes for name, total in self._sums.items()}
            logs.update(means)
            state.log_history[-1].update(means)  # Trainer has already stored a copy of the logs
            self._sums.clear()
            self._passes = 0

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._hook.remove()
        self._hook = None

    def _record(self, module: DVQA, args: tuple, output: DVQAOutput) -> None:
        if "terms" in output:
            self._passes += 1
            for name, term in output.terms.items():
                self._sums[name] += term.detach()
