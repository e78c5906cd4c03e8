"""The sample loss under a Trainer, for a generative model as it is."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..backbones import Adapter, adapter_for, find_handle, recording
from ._known import KnownAnswers
from ._sample import BATCH_KEYS, SampleLoss


def add_sample_loss(
    trainer: Any,
    *,
    tau: float,
    answer_aware: bool = False,
    hinge: bool = False,
    image_negatives: bool = True,
    question_negatives: bool = True,
    sample_weight: float = 3.0,
    question_negative_weight: float = 0.7,
    adapter: Adapter | None = None,
) -> None:
    """Make a `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`, add D-VQA's sample loss to its own.

    The model, BLIP or a decoder VLM, stays as it is, so saving and LoRA work as usual, with or without CIB. Each step
    gains `sample_weight` times the mean of `sample` over its batches. Each training log gains `dvqa/negative_image`,
    `dvqa/negative_question` and `dvqa/sample`. The other arguments are those of `DVQA`.

    Args:
        tau: the number of epochs before the sample loss starts.
        answer_aware: never pair a row with an image or a question that has its answer in the training set. This
            collates the training set once, before the first step.

    Example: `cibext.dvqa.add_sample_loss(trainer, tau=1, answer_aware=True)`.
    """
    if trainer.model_init is not None:
        raise ValueError("With model_init, train() replaces the model. Pass model= instead.")
    if "_dvqa_link" in vars(trainer):
        raise RuntimeError("This Trainer already adds the sample loss.")
    if adapter is None:
        handle = find_handle(trainer.model)
        adapter = adapter_for(trainer.model) if handle is None else handle.adapter
    if not (adapter.generative and adapter.head):
        raise ValueError("add_sample_loss is for generative models. Give the Trainer DVQA(model) for a classifier.")
    if not (image_negatives or question_negatives):
        raise ValueError("With neither kind of negative there is no sample loss.")
    if trainer.args.per_device_train_batch_size < 2:
        raise ValueError("Negatives come from a row's own batch: per_device_train_batch_size must be at least 2.")
    loss = SampleLoss(
        adapter,
        tau=tau,
        image_negatives=image_negatives,
        question_negatives=question_negatives,
        sample_weight=sample_weight,
        question_negative_weight=question_negative_weight,
        hinge=hinge,
    )
    if not adapter.counts_tokens:  # or the Trainer would sum the task's loss over the batches, and average this one
        trainer.model_accepts_loss_kwargs = False
    adapter.use_processor(trainer.processing_class)
    trainer._dvqa_link = _Link(trainer, adapter, loss, answer_aware)


class _Link:
    """Stands in for one Trainer's `training_step` and `compute_loss`, around whatever its class does there."""

    def __init__(self, trainer: Any, adapter: Adapter, loss: SampleLoss, answer_aware: bool) -> None:
        from .. import _trainers  # imports transformers

        self._trainer, self._adapter, self._loss, self._answer_aware = trainer, adapter, loss, answer_aware
        self._weight = _trainers.batch_weight
        self._log = _trainers.MeanLog("dvqa/")
        self._owed = False  # whether the present training step has yet to get the loss
        trainer.callback_handler.callbacks.insert(0, self._log)
        _trainers.keep_columns(trainer, BATCH_KEYS)
        self._training_step, self._compute_loss = trainer.training_step, trainer.compute_loss
        trainer.training_step, trainer.compute_loss = self.training_step, self.compute_loss

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._answer_aware and self._loss.known_answers is None:
            self._loss.known_answers = self._read_training_set()
        self._loss.set_epoch(self._trainer.state.epoch or 0)
        self._owed = True
        try:
            loss = self._training_step(*args, **kwargs)
            if self._owed:
                raise RuntimeError(
                    "This Trainer's training_step does not call compute_loss, where the sample loss joins."
                )
        finally:
            self._owed = False
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        given = {key: inputs.get(key) for key in BATCH_KEYS}
        batch = {key: value for key, value in inputs.items() if key not in BATCH_KEYS}
        owed, self._owed = self._owed, False
        if not owed:
            return self._compute_loss(model, batch, *args, **kwargs)

        # Not through DDP's wrapper, which would take a second call for the step's only one.
        root = _torch.uncompiled(self._trainer.model)
        with recording(root, self._loss.sites) as encoded:
            result = self._compute_loss(model, dict(batch), *args, **kwargs)  # a copy, since it may take the labels out
        if batch.get("labels") is None:
            raise ValueError("The sample loss needs a batch with labels.")
        with self._trainer.accelerator.autocast():
            terms = self._loss.terms(root, batch, given, batch["labels"], encoded, None)
        self._log.add(terms)
        weight = self._loss.weight * self._weight(self._trainer, *args, **kwargs)
        loss = result if isinstance(result, Tensor) else result[0]
        loss = loss + weight * terms["sample"].to(loss.device)
        return loss if isinstance(result, Tensor) else (loss, *result[1:])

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
            return KnownAnswers.from_batches(trainer.model, batches, adapter=self._adapter)
