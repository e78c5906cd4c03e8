"""CIB as a term of a Trainer's loss, with its place in the logs and the checkpoints."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._stored import states
from .._stored.checkpoints import Migration
from .._trainer import AddTo, Inputs, Link, Share, Term, link_of
from ._handle import Handle, find_handle
from ._step import Step

_PATIENCE = 50  # batches in a row without the regulariser

_NOT_RUN = (
    "CIB did not run in {when}: the model that it is attached to was not called in training mode. Call model(...), "
    "not model.forward(...) or a module inside it."
)
_NOT_ADDED = (
    "CIB ran in {when}, but did not reach the loss. With add_to_loss=False, or where a module around the attached "
    "model makes the loss, add handle.scaled_loss() to that loss."
)


def add_cib(trainer: Any) -> None:
    """`prepare_trainer`."""
    if find_handle(trainer.model) is None:
        raise ValueError("The Trainer's model has no CIB attached. Call cibext.attach(trainer).")
    link = link_of(trainer)
    if (term := link.find(CibTerm)) is None:
        link.add(term := CibTerm(trainer, link), first=True)  # so that it sees the task's loss alone
    term.connect()


class CibTerm(Term):
    """Serves whichever handle the Trainer's model has when a run starts."""

    _handle: Handle

    def __init__(self, trainer: Any, link: Link) -> None:
        self._trainer, self._link = trainer, link
        self._migration: Migration | None = None
        self._first, self._missed, self._resumed = True, 0, False

    @property
    def active(self) -> bool:
        return self._handle._model is not None

    def connect(self) -> None:
        trainer, handle = self._trainer, find_handle(self._trainer.model)
        if handle is None:
            return
        self._handle, root = handle, _torch.uncompiled(trainer.model)
        if handle._model is not root and _torch.unwrap(root) is handle._model:
            handle.remove()  # PEFT wrapped the model after `attach`, and bypasses its hooks
            handle._place(root)
        self._is_root = handle._model is root  # if not, the module around makes the loss, and adds the regulariser
        if handle.cib.gather and trainer.get_tp_size() > 1:
            raise ValueError("Under tensor parallelism, gather=True would take a sample's own copies for negatives.")
        handle.adapter.use_processor(trainer.processing_class)
        self._link.keep_columns(handle.adapter.extra_keys)
        if self._is_root and not handle.adapter.counts_tokens:
            trainer.model_accepts_loss_kwargs = False  # as the Trainer would have found, had `attach` come first
        handle.cib.fitter.choose_queue(trainer.args.per_device_train_batch_size)

    @contextmanager
    def run(self, checkpoint: str | None) -> Iterator[None]:
        self.connect()
        if not self.active:
            yield
            return
        handle, saved = self._handle, None if checkpoint is None else states.read(checkpoint)
        if saved is not None:
            handle._restore(saved, checkpoint)
        self._first, self._missed, self._resumed = True, 0, saved is not None
        self._migration = None if checkpoint is None else Migration(self._trainer, checkpoint, handle._model, saved)
        handle._saving.loaded = False
        handle._diagnostics.restart()
        try:
            with handle._saving.hiding():  # checkpoints hold the regulariser in a file of its own
                yield
            handle._diagnostics.finish()
        finally:
            handle._diagnostics.restart()
            if self._migration is not None:
                self._migration.close()

    def on_optimizer(self, optimizer: Any, is_new: bool) -> None:
        """`param_groups` lists the critic. FSDP and DeepSpeed would take it for a part of the model."""
        if self._migration is not None:
            self._migration.on_optimizer(optimizer, is_new)
        groups = getattr(optimizer, "param_groups", [])
        critic = {*self._handle.cib.parameters(), *self._handle.cib.fitter.spare.values()}
        for group in list(groups):
            kept = [weight not in critic for weight in group["params"]]
            for key in {"params", "param_names"} & group.keys():
                group[key] = [each for each, keep in zip(group[key], kept, strict=True) if keep]
            if kept and not any(kept) and self._trainer.lr_scheduler is None:  # which counts groups
                groups[:] = [each for each in groups if each is not group]

    def loading_model(self, checkpoint: str) -> AbstractContextManager[Any]:
        return nullcontext() if self._migration is None else self._migration.loading_model()

    @contextmanager
    def loading_optimizer(self, checkpoint: str) -> Iterator[None]:
        migration, handle = self._migration, self._handle
        if migration is None:
            yield
            return
        with migration.loading_optimizer():
            yield
        if (saved := migration.found()) is not None:
            handle._restore(saved, checkpoint)
        elif not (self._resumed or handle._saving.loaded) and next(handle.cib.parameters(), None) is not None:
            message = f"{checkpoint} holds no critic, as when it was saved without CIB. CIB starts with a new one."
            warnings.warn(message, stacklevel=1)

    @contextmanager
    def batch(self, model: Any, inputs: Inputs) -> Iterator[None]:
        handle, trainer, state = self._handle, self._trainer, self._trainer.state
        if self._first:
            self._check_columns(inputs)
            handle._review()
        diagnostics, step = handle._diagnostics, Step(inputs, (*handle.adapter.label_keys, *handle.adapter.extra_keys))
        logged = state.logging_steps and (state.global_step + 1) % state.logging_steps == 0
        diagnostics.ratio.wanted |= bool(logged and trainer.accelerator.sync_gradients)
        with ExitStack() as stack:
            # A resumed run's first step stays compiled, as it was in the run that is continued.
            unchecked = diagnostics.effect.trains is None and not self._resumed and handle.adapter.has_image(inputs)
            if unchecked and (trainer.args.torch_compile or _torch.uncompiled(model) is not model):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph shows nothing
            handle._step = step
            stack.callback(setattr, handle, "_step", None)
            try:
                yield
            except BaseException:  # after running out of memory, the Trainer may try again with a smaller batch
                step.passes.clear()
                handle._drop_graph()
                raise
        self._review(step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """It comes before the link's log."""
        if "loss" in logs and self.active and self._handle.gradient_ratio is not None and self._missed == 0:
            if recent := self._handle._diagnostics.ratio.recent:
                self._link.log.add({"cib/gradient_ratio": torch.tensor(sum(recent) / len(recent))})
            recent.clear()

    @contextmanager
    def loss(self, inputs: Inputs, share: Share) -> Iterator[AddTo | None]:
        if (step := self._handle._step) is None:
            yield None
            return
        with step.computing_loss(share.weight, withhold=self._is_root):
            yield partial(self._add_to, step, len(step.passes), share.weight)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.active:
            self._handle._diagnostics.effect.check_step(self._trainer.model, self._trainer.optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        best = args.load_best_model_at_end and state.best_model_checkpoint
        if best and self.active and (saved := states.read(best)) is not None:
            self._handle._restore(saved, best)

    @contextmanager
    def saving(self, folder: str) -> Iterator[None]:
        with self._handle._saving.hiding():
            yield
        if self._trainer.args.should_save:
            self._handle.save_state(folder)

    def _add_to(self, step: Step, earlier: int, weight: float, loss: Tensor) -> Tensor:
        passes, task = step.passes[earlier:], loss.detach().mean() if loss.dim() else loss.detach()
        task = task / weight  # also a copy, since the Trainer may scale the loss in place
        applied = [each for each in passes if each.is_in(loss)]
        if applied:  # by the user's own compute_loss, or by a module around the attached model
            if self._first and self._is_root and weight != 1 and not step.asked:
                warnings.warn(
                    f"compute_loss adds handle.output.loss to each of {round(1 / weight)} accumulated batches, and "
                    "this Trainer does not divide their sum. Add handle.scaled_loss() instead.",
                    stacklevel=2,
                )
            if step.asked or not self._is_root:  # or its factor is not known
                step.task_loss = task - applied[-1].terms.loss.detach().to(task.device)
        elif passes and self._is_root and self._handle.add_to_loss:
            applied, step.task_loss = passes, task
            for each in passes:
                loss = loss.add(each.terms.loss.to(loss.device), alpha=weight / len(passes))
        for each in applied if self._is_root else ():
            each.applied.append(True)
        return loss

    def _review(self, step: Step) -> None:
        handle, applied = self._handle, [each.terms for each in step.passes if each.applied]
        for each in step.passes:
            if each.compiled:
                handle._diagnostics.terms.add(handle.cib, each.terms, each.has_image)
        first, self._first = self._first, False
        self._missed = 0 if applied else self._missed + 1
        if not applied and (step.passes or not step.paused):
            message = _NOT_ADDED if step.passes else _NOT_RUN
            if first:
                raise RuntimeError(message.format(when="this training step"))
            if self._missed == _PATIENCE:
                warnings.warn(message.format(when=f"the last {_PATIENCE} batches"), stacklevel=2)
        for terms in applied:
            self._link.log.add({f"cib/{name}": term for name, term in terms._asdict().items()})
        if applied and step.task_loss is not None:
            handle._last.values[-1] = step.task_loss.clone() if step.passes[-1].compiled else step.task_loss
            self._link.log.add({"cib/task_loss": step.task_loss}, skip_nan=True)  # as in a batch without labels

    def _check_columns(self, inputs: Inputs) -> None:
        data = self._trainer.train_dataset
        row = data[0] if isinstance(data, list) and isinstance(data[0], dict) else {}
        for key in self._handle.adapter.extra_keys:
            if key in (getattr(data, "column_names", None) or row) and key not in inputs:
                raise ValueError(f"The data has a column '{key}', but the collator drops it. Pad it like input_ids.")
