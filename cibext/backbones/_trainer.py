"""Fitting an attached regulariser into transformers' `Trainer`."""

from typing import Any

from ..nn._optim import estimator_parameters, estimator_settings
from ._attach import Handle, find_handle

_STATE_KEY = "cibext.cib"  # in the optimiser's state dict


def prepare_trainer(trainer: Any) -> None:
    """Make a `transformers.Trainer` fit the critic properly, log the terms, and resume them under PEFT.

    The Trainer builds its usual optimiser, and the estimators move to a group with the settings of
    `cibext.param_groups`. An optimiser that was passed to the Trainer is left as it is. Each training log gains
    `cib/loss`, `cib/upper_v`, `cib/upper_l`, `cib/lower_vl` and `cib/skl`, averaged over this process's batches
    since the last log.

    Example:
        cibext.attach(model)
        trainer = Trainer(model=model, args=args, train_dataset=data)
        cibext.backbones.prepare_trainer(trainer)
        trainer.train()
    """
    from ._callback import TermsCallback  # imports transformers

    handle = find_handle(trainer.model)
    if handle is None:
        raise ValueError("The Trainer's model has no CIB attached. Call cibext.attach(model) first.")
    if trainer.model_init is not None:
        raise ValueError("With model_init, train() replaces the model and its optimiser. Pass model= instead.")
    if handle._add_to_loss and (trainer.label_smoother is not None or trainer.compute_loss_func is not None):
        raise ValueError(
            "With label smoothing or compute_loss_func, the Trainer computes the loss outside the model and would "
            "leave CIB out. Attach with add_to_loss=False and add handle.output.loss in compute_loss."
        )
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(callback, TermsCallback) for callback in callbacks):
        return
    if trainer.optimizer is None:
        _separate_estimators(trainer.create_optimizer(), trainer.model)
    if hasattr(trainer.model, "peft_config"):
        _save_with_optimizer(trainer.optimizer, handle)
    callbacks.insert(0, TermsCallback(handle))  # ahead of those that print or report the logs


def _separate_estimators(optimizer: Any, model: Any) -> None:
    estimators = estimator_parameters(model)
    if not estimators:
        return
    moved = set(estimators)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in moved]
    settings = estimator_settings(optimizer.param_groups[0]["lr"])
    if not isinstance(optimizer.param_groups[0].get("eps"), float):  # SGD has none, and Adafactor's is a pair
        del settings["eps"]
    optimizer.add_param_group({"params": estimators, **settings})


def _save_with_optimizer(optimizer: Any, handle: Handle) -> None:
    """A PEFT checkpoint holds adapters only, and no callback is told which checkpoint a run resumes from."""

    def save(_: Any, state: dict[str, Any]) -> None:
        state[_STATE_KEY] = handle.cib.state_dict()

    def load(_: Any, state: dict[str, Any]) -> None:
        if _STATE_KEY in state:
            handle.cib.load_state_dict(state.pop(_STATE_KEY))

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)
