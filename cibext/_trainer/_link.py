"""The link between one Trainer and its list of loss terms."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ._log import MeanLog

Inputs = Mapping[str, Any]
AddTo = Callable[[Tensor], Tensor]
T = TypeVar("T", bound="Term")


class Share(NamedTuple):
    """How one call of `compute_loss` counts in its optimiser step."""

    weight: float  # the factor that a mean over the batch needs; 1 if the Trainer divides by the number of batches
    tokens: Tensor | None  # if the task's loss is a mean over the whole step's tokens: their number for each batch


class Term(TrainerCallback):
    """A part of the loss, or other work around it. It is one of the Trainer's callbacks too."""

    own_keys: tuple[str, ...] = ()  # batch keys for the term, which the Trainer's `compute_loss` does not get

    @property
    def active(self) -> bool:
        """If not, the link calls only `run`."""
        return True

    def run(self, checkpoint: str | None) -> AbstractContextManager[Any]:
        """Around `train()`."""
        return nullcontext()

    def on_optimizer(self, optimizer: Any, is_new: bool) -> None:
        """Before accelerate wraps it. `is_new` is false for one that the Trainer already had."""

    def loading_model(self, checkpoint: str) -> AbstractContextManager[Any]:
        """Around the loading of the model's weights, as a run resumes."""
        return nullcontext()

    def loading_optimizer(self, checkpoint: str) -> AbstractContextManager[Any]:
        """Around the loading of the optimiser's and the scheduler's state."""
        return nullcontext()

    def batch(self, model: Any, inputs: Inputs) -> AbstractContextManager[Any]:
        """Around the forward and backward pass of one training batch."""
        return nullcontext()

    def loss(self, inputs: Inputs, share: Share) -> AbstractContextManager[AddTo | None]:
        """Around `compute_loss` for a training batch. It may give a function, which afterwards adds to the loss."""
        return nullcontext()

    def saving(self, folder: str) -> AbstractContextManager[Any]:
        """Around `save_model`, in every process."""
        return nullcontext()


def link_of(trainer: Any) -> "Link":
    if trainer.model_init is not None:
        raise ValueError("With model_init, train() replaces the model and its optimiser. Pass model= instead.")
    of_ms_swift = getattr(getattr(trainer, "template", None), "sequence_parallel_size", 1)
    if max(trainer.get_cp_size(), trainer.get_sp_size(), of_ms_swift) > 1:
        raise ValueError(
            "Under context or sequence parallelism each process sees only a slice of every sample, but CIB and D-VQA "
            "need a sample's whole image and question. Use data or tensor parallelism."
        )
    if "_cibext_link" not in vars(trainer):
        trainer._cibext_link = Link(trainer)
    return trainer._cibext_link


class Link:
    """Stands in for a Trainer's methods where no callback serves, around whatever its class does there."""

    def __init__(self, trainer: Any) -> None:
        self.log = MeanLog()
        self._trainer = trainer
        self._terms: list[Term] = []
        self._takes_loss = False  # true inside `training_step`, but for a `compute_loss` that another one calls
        trainer.callback_handler.callbacks.insert(0, self.log)
        stand_ins: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "create_optimizer": self._create_optimizer,
            "_load_from_checkpoint": partial(self._load, "loading_model"),  # no callback learns of the checkpoint
            "_load_optimizer_and_scheduler": partial(self._load, "loading_optimizer"),
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
            "save_model": self._save_model,
        }
        for name, stand_in in stand_ins.items():
            own = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(stand_in, own), own))

    def add(self, term: Term, *, first: bool = False) -> None:
        self._terms.insert(0 if first else len(self._terms), term)
        self._trainer.callback_handler.callbacks.insert(0, term)

    def find(self, kind: type[T]) -> T | None:
        return next((term for term in self._terms if isinstance(term, kind)), None)

    def keep_columns(self, names: tuple[str, ...]) -> None:
        """Keep columns of the data that the model's signature does not name."""
        trainer = self._trainer
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *names]))

    def _active(self) -> list[Term]:
        return [term for term in self._terms if term.active]

    def _train(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self._trainer.args.output_dir)
        with ExitStack() as stack:
            for term in self._terms:
                stack.enter_context(term.run(checkpoint or None))
            return own(*args, **kwargs)

    def _create_optimizer(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._trainer.optimizer
        optimizer = own(*args, **kwargs) or self._trainer.optimizer  # a subclass's method may return nothing
        for term in self._active():
            term.on_optimizer(optimizer, is_new=optimizer is not before)
        return optimizer

    def _load(self, event: str, own: Any, checkpoint: str | None, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for term in self._active() if checkpoint is not None else ():
                stack.enter_context(getattr(term, event)(str(checkpoint)))
            own(checkpoint, *args, **kwargs)

    def _training_step(self, own: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for term in self._active():
                stack.enter_context(term.batch(model, inputs if hasattr(inputs, "get") else {}))
            stack.callback(setattr, self, "_takes_loss", False)
            self._takes_loss = True
            return own(model, inputs, *args, **kwargs)

    def _compute_loss(self, own: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        given = inputs if hasattr(inputs, "get") else {}
        if given and (own_keys := {key for term in self._terms for key in term.own_keys}):
            inputs = {key: value for key, value in given.items() if key not in own_keys}  # and it may take labels out
        if not self._takes_loss:
            return own(model, inputs, *args, **kwargs)

        share = self._share(*args, **kwargs)
        with ExitStack() as stack:
            adders = [stack.enter_context(term.loss(given, share)) for term in self._active()]
            stack.callback(setattr, self, "_takes_loss", True)
            self._takes_loss = False
            result = own(model, inputs, *args, **kwargs)
        loss = result if isinstance(result, Tensor) else result[0]
        for add_to in filter(None, adders):
            loss = add_to(loss)
        return loss if isinstance(result, Tensor) else (loss, *result[1:])

    def _share(self, return_outputs: bool = False, num_items_in_batch: Any = None, **_: Any) -> Share:
        trainer = self._trainer
        scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if scaled is None:
            counted = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
            scaled = counted or trainer.compute_loss_func is not None
        if not scaled:
            return Share(1, None)
        batches = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        if num_items_in_batch is None:
            return Share(1 / batches, None)
        processes = (
            trainer.args.world_size // trainer.get_tp_size() if trainer.args.average_tokens_across_devices else 1
        )
        return Share(1 / batches, torch.as_tensor(num_items_in_batch) / (batches * processes))

    def _save_model(self, own: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for term in self._active():
                stack.enter_context(term.saving(self._trainer.args.output_dir if output_dir is None else output_dir))
            own(output_dir, *args, **kwargs)
