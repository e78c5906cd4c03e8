"""The callback that ties `DVQA` to transformers' Trainer. Imported on demand, as transformers is slow to load."""

from typing import Any

from .._trainers import MeanLog


class DVQACallback(MeanLog):
    """Passes on Trainer's epoch, which its checkpoints hold, and logs this process's mean terms since the last log."""

    def __init__(self, dvqa: Any) -> None:
        super().__init__("dvqa/")
        self._dvqa = dvqa
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.remove_unused_columns:
            raise ValueError("DVQA takes any input, so Trainer would drop them all: set remove_unused_columns=False.")
        if self._hook is None:
            self._hook = self._dvqa.register_forward_hook(lambda module, args, out: self.add(out.get("terms", {})))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._dvqa.set_epoch(state.epoch or 0)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hook.remove()
        self._hook = None
