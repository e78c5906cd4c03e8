"""Fitting an attached regulariser into transformers' `Trainer` and its subclasses."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ._attach import find_handle
from ._handle import Handle
from ._optimizer import CreateOptimizer
from ._step import Step


def prepare_trainer(trainer: Any) -> None:
    """Make a `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`, train with the attached regulariser.

    However the Trainer computes its loss, each step gains the regulariser's mean over the step's batches. If that
    fails, the first step raises. The estimators get the settings of `cibext.param_groups`, unless an optimiser was
    passed to the Trainer. Each training log gains `cib/loss`, `cib/upper_v`, `cib/upper_l`, `cib/lower_vl` and
    `cib/skl`, averaged over this process's batches since the last log, and `cib/gradient_ratio`. The logged `loss`
    includes the regulariser and `eval_loss` does not.

    Without this call, the regulariser is only in the loss that the model returns. The stock Trainer uses that loss; TRL
    does not, and the first step warns. A decoder VLM then scales it by the batch's share of the step's supervised
    tokens. For other models `attach` sets `accepts_loss_kwargs = False`, so that the Trainer divides by the number of
    batches.

    Example:
        trainer = SFTTrainer(model, train_dataset=data, peft_config=lora)
        cibext.attach(trainer.model, normalize=True)
        cibext.backbones.prepare_trainer(trainer)
        trainer.train()
    """
    handle = find_handle(trainer.model)
    if handle is None:
        raise ValueError("The Trainer's model has no CIB attached. Call cibext.attach(trainer.model) first.")
    if trainer.model_init is not None:
        raise ValueError("With model_init, train() replaces the model and its optimiser. Pass model= instead.")
    if any(link.handle is handle for link in vars(trainer).setdefault("_cib_links", [])):
        return
    root = _torch.uncompiled(trainer.model)
    if handle._model is not root and _torch.unwrap(root) is handle._model:
        _move_to_peft_wrapper(handle, root)
    handle.adapter.use_processor(trainer.processing_class)
    if handle._model is root and not handle.adapter.counts_tokens:
        trainer.model_accepts_loss_kwargs = False  # as the Trainer would have found, had `attach` come first
    trainer.create_optimizer = CreateOptimizer(trainer, handle)
    trainer._cib_links.append(_Link(trainer, handle, handle._model is root))


def _move_to_peft_wrapper(handle: Handle, wrapper: Any) -> None:
    """`peft_config=` wrapped the model after `attach`: it froze the critic, may have adapted it, and bypasses hooks."""
    parents: list[Any] = list(handle.cib.modules())
    for parent in parents:
        for name, child in list(parent.named_children()):
            if hasattr(child, "get_base_layer"):
                setattr(parent, name, child.get_base_layer())
    for config in wrapper.peft_config.values():
        if isinstance(getattr(config, "target_modules", None), set):
            config.target_modules = {name for name in config.target_modules if not name.startswith("cib.")}
    handle.cib.requires_grad_()
    handle.remove()
    handle._place(wrapper)


class _Link:
    """Stands in for one Trainer's `training_step` and `compute_loss`, around whatever its class does there."""

    def __init__(self, trainer: Any, handle: Handle, is_root: bool) -> None:
        from .. import _trainers  # imports transformers

        self.handle, self._trainer = handle, trainer
        self._is_root = is_root  # if not, a module around the backbone makes the loss, and has to add the regulariser
        self._first = True
        self._weight, self._log = _trainers.batch_weight, _trainers.MeanLog("cib/")
        _trainers.keep_columns(trainer, handle.adapter.extra_keys)
        trainer.callback_handler.callbacks.insert(0, self._log)
        self._training_step, self._compute_loss = trainer.training_step, trainer.compute_loss
        trainer.training_step, trainer.compute_loss = self.training_step, self.compute_loss

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        handle, state = self.handle, self._trainer.state
        if handle._model is None:
            return self._training_step(model, inputs, *args, **kwargs)
        named = inputs if hasattr(inputs, "get") else {}
        if self._first:
            self._check_columns(named)
        logged = state.logging_steps and (state.global_step + 1) % state.logging_steps == 0
        handle._ratio.wanted |= bool(logged and self._trainer.accelerator.sync_gradients)
        measured = handle._ratio.value
        handle._step = step = Step(named, (*handle.adapter.label_keys, *handle.adapter.extra_keys))
        try:
            loss = self._training_step(model, inputs, *args, **kwargs)
        finally:
            handle._step = None

        applied = [each.terms for each in step.passes if each.applied or each.flag]
        if self._first and not applied and (step.passes or not step.paused):
            raise RuntimeError(_NOT_ADDED if step.passes else _NOT_RUN)
        self._first = False
        for terms in applied:
            self._log.add(terms._asdict())
        if applied and (ratio := handle._ratio.value) is not None and ratio is not measured:
            self._log.add_unless_nan("gradient_ratio", ratio)
        return loss

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = self.handle._step
        if step is None or step.weight is not None:
            return self._compute_loss(model, inputs, *args, **kwargs)
        earlier = len(step.passes)
        step.weight = weight = self._weight(self._trainer, *args, **kwargs)
        step.withhold = self._is_root
        try:
            result = self._compute_loss(model, inputs, *args, **kwargs)
        finally:
            step.weight, step.withhold = None, False
        if not self._is_root:
            return result

        loss, passes = result if isinstance(result, Tensor) else result[0], step.passes[earlier:]
        for each in passes:
            each.applied = each.is_in(loss)
        if any(each.applied for each in passes):  # the user's own compute_loss added it
            if self._first and weight != 1 and not step.asked:
                warnings.warn(
                    f"compute_loss adds handle.output.loss to each of {round(1 / weight)} accumulated batches, and "
                    "this Trainer does not divide their sum. Add handle.scaled_loss() instead.",
                    stacklevel=2,
                )
        elif passes and self.handle._add_to_loss:
            loss = loss + torch.stack([each.terms.loss for each in passes]).mean().to(loss.device) * weight
            for each in passes:
                each.applied = True
        return loss if isinstance(result, Tensor) else (loss, *result[1:])

    def _check_columns(self, inputs: Any) -> None:
        data = self._trainer.train_dataset
        row = data[0] if isinstance(data, list) and isinstance(data[0], dict) else {}
        for key in self.handle.adapter.extra_keys:
            if key in (getattr(data, "column_names", None) or row) and key not in inputs:
                raise ValueError(f"The data has a column '{key}', but the collator drops it. Pad it like input_ids.")


_NOT_RUN = (
    "CIB did not run in this training step: the model that it is attached to was not called in training mode. Call "
    "model(...), not model.forward(...) or a module inside it."
)
_NOT_ADDED = (
    "CIB ran in this training step, but did not reach the loss. With add_to_loss=False, or where a module around the "
    "attached model makes the loss, add handle.scaled_loss() to that loss."
)
