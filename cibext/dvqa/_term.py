"""D-VQA under a Trainer: the sample loss as a term of a generative model's loss, and the callback for `DVQA`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._trainer import AddTo, Inputs, Link, MeanLog, Share, Term
from ._known import KnownAnswers
from ._sample import BATCH_KEYS, SampleLoss


class SampleTerm(Term):
    own_keys = BATCH_KEYS

    def __init__(self, trainer: Any, link: Link, loss: SampleLoss, answer_aware: bool) -> None:
        self._trainer, self._link, self._loss, self._answer_aware = trainer, link, loss, answer_aware
        self._owed = False  # whether the present batch has yet to get the loss

    @contextmanager
    def batch(self, model: Any, inputs: Inputs) -> Iterator[None]:
        if self._answer_aware and self._loss.known_answers is None:
            self._loss.known_answers = self._read_training_set()
        self._loss.set_epoch(self._trainer.state.epoch or 0)
        self._owed = True
        yield
        if self._owed:
            raise RuntimeError("This Trainer's training_step does not call compute_loss, where the sample loss joins.")

    @contextmanager
    def loss(self, inputs: Inputs, share: Share) -> Iterator[AddTo | None]:
        owed, self._owed = self._owed, False
        # Not through DDP's wrapper, which would take a second call for the step's only one.
        root = _torch.uncompiled(self._trainer.model)
        with self._loss.true_pass(root, owed) as encoded:
            yield partial(self._add_to, root, inputs, encoded, share) if owed else None

    def _add_to(self, model: Any, inputs: Inputs, encoded: dict[str, Any], share: Share, loss: Tensor) -> Tensor:
        if inputs.get("labels") is None:
            raise ValueError("The sample loss needs a batch with labels.")
        given = {key: inputs.get(key) for key in BATCH_KEYS}
        batch = {key: value for key, value in inputs.items() if key not in BATCH_KEYS}
        with self._trainer.accelerator.autocast():
            weighted, terms = self._loss(model, batch, given, batch["labels"], encoded, tokens=share.tokens)
        self._link.log.add({f"dvqa/{name}": term for name, term in terms.items()})
        return loss + share.weight * weighted.to(loss.device)

    def _read_training_set(self) -> KnownAnswers:
        """All of it in each process, and without a draw that would make a resumed run differ."""
        trainer = self._trainer
        data, collate = trainer.train_dataset, trainer.data_collator
        if isinstance(data, torch.utils.data.IterableDataset):
            raise ValueError("answer_aware reads the whole training set first, so it must have a length.")
        collate = trainer._get_collator_with_removed_columns(collate)
        size = trainer.args.per_device_train_batch_size
        with torch.random.fork_rng(devices=[]):
            loader = torch.utils.data.DataLoader(
                data, size, collate_fn=collate, num_workers=trainer.args.dataloader_num_workers
            )
            batches = map(trainer._prepare_inputs, loader)  # cast as in training, since pixels are known by their bits
            return KnownAnswers.from_batches(trainer.model, batches, adapter=self._loss.adapter)


class DVQACallback(MeanLog):
    """Passes on Trainer's epoch, which its checkpoints hold, and logs this process's mean terms since the last log."""

    def __init__(self, dvqa: Any) -> None:
        super().__init__("dvqa/")
        self._dvqa = dvqa
        self._hook: Any = None
        self._terms: list[dict[str, Tensor]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.remove_unused_columns:
            raise ValueError("DVQA takes any input, so Trainer would drop them all: set remove_unused_columns=False.")
        if self._hook is None:
            self._hook = self._dvqa.register_forward_hook(
                lambda module, args, out: self._terms.append(out.get("terms", {}))
            )

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Not in the hook, where a compiled graph would own the sums."""
        while self._terms:
            self.add(self._terms.pop(0))

    on_step_end = on_substep_end

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._dvqa.set_epoch(state.epoch or 0)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hook.remove()
        self._hook = None
