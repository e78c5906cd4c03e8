"""Giving the estimators their own settings, and a place in checkpoints, in the optimiser that a Trainer builds."""

import warnings
from typing import Any

from ..nn import param_groups
from ._handle import Handle

_STATE_KEY = "cibext.cib"  # in the optimiser's state dict


class CreateOptimizer:
    """Stands in for `trainer.create_optimizer`, which DeepSpeed and FSDP call only once training starts."""

    def __init__(self, trainer: Any, handle: Handle) -> None:
        self._trainer, self._handle, self._create = trainer, handle, trainer.create_optimizer
        if trainer.is_deepspeed_enabled:
            config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
            if "scheduler" in config and list(handle.cib.parameters()):
                warnings.warn(
                    "DeepSpeed's own scheduler gives every parameter one learning rate, at which CIB's critic hardly "
                    'learns. Take "scheduler" out of the DeepSpeed config, and set lr_scheduler_type instead.',
                    stacklevel=3,
                )
        elif trainer.optimizer is not None:
            self._keep_critic(trainer.optimizer)
        elif not trainer.is_fsdp_enabled:
            self()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._trainer.optimizer
        optimizer = self._create(*args, **kwargs)
        if given is None:
            optimizer = optimizer or self._trainer.optimizer  # a subclass's method may return nothing
            if group := self._take_estimators(optimizer.param_groups):
                if not isinstance(optimizer.param_groups[0].get("eps"), float):  # SGD has none, Adafactor a pair
                    del group["eps"]
                optimizer.add_param_group(group)
            self._keep_critic(optimizer)
        elif type(given).__name__ == "DummyOptim" and not isinstance(given.params[0], dict):
            groups = [{"params": given.params}]  # what DeepSpeed builds the optimiser of its own config from
            given.params = [each for each in (*groups, self._take_estimators(groups)) if each]
        return optimizer

    def _take_estimators(self, groups: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Removes them from `groups`, and returns a group of their own."""
        rate = float(groups[0].get("lr") or self._trainer.args.learning_rate)
        own = next((group for group in param_groups(self._trainer.model, rate) if "eps" in group), None)
        moved = set(own["params"] if own else ())
        for group in groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in moved]
        return own

    def _keep_critic(self, optimizer: Any) -> None:
        """A PEFT checkpoint holds adapters only, and no callback is told which checkpoint a run resumes from."""
        if not hasattr(self._trainer.model, "peft_config") or self._trainer.is_deepspeed_enabled:
            return  # the model's own checkpoint has the critic, as DeepSpeed's has every trainable weight
        cib = self._handle.cib

        def save(_: Any, state: dict[str, Any]) -> None:
            state[_STATE_KEY] = cib.state_dict()

        def load(_: Any, state: dict[str, Any]) -> None:
            if _STATE_KEY in state:
                cib.load_state_dict(state.pop(_STATE_KEY))

        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        optimizer.register_state_dict_post_hook(save)
        optimizer.register_load_state_dict_pre_hook(load)
