"""`add_sample_loss`."""

from typing import Any

from .._adapters import Adapter, adapter_for
from .._regulariser import find_handle
from ._sample import BATCH_KEYS, SampleLoss


def add_sample_loss(
    trainer: Any, *, tau: float, answer_aware: bool = False, adapter: Adapter | None = None, **options: Any
) -> None:
    """Make a `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`, add D-VQA's sample loss to its loss.

    The model must be generative: BLIP or a decoder VLM. It is not wrapped or changed, so saving and LoRA work as usual,
    with or without CIB. Each optimiser step adds the weighted sample loss, averaged over that step's batches. Each
    training log gains `dvqa/negative_image`, `dvqa/negative_question` and `dvqa/sample`, none of them multiplied by
    `sample_weight`.

    Args:
        trainer: The Trainer.
        tau: The number of epochs before the sample loss starts.
        answer_aware: If True, a sample is never paired with an image or a question that has the same answer somewhere
            in the training set. This collates the whole training set once, before the first step.
        adapter: As in `DVQA`. If CIB is attached, the default is its adapter.
        **options: `hinge`, `image_negatives`, `question_negatives`, `question_negative_weight` and `sample_weight`, as
            in `DVQA`. Leave the last at its default, which follows the answers' length: a much larger weight harms the
            model.

    Examples:
        ```python
        cibext.dvqa.add_sample_loss(trainer, tau=1, answer_aware=True)
        ```
    """
    from .._trainer import link_of  # transformers is slow to load
    from ._term import SampleTerm

    if adapter is None:
        handle = find_handle(trainer.model)
        adapter = adapter_for(trainer.model) if handle is None else handle.adapter
    if not (adapter.generative and adapter.head):
        raise ValueError("add_sample_loss is for generative models. Give the Trainer DVQA(model) for a classifier.")
    loss = SampleLoss(adapter, tau=tau, **options)
    if not loss.sides:
        raise ValueError("With neither kind of negative there is no sample loss.")
    if trainer.args.per_device_train_batch_size < 2:
        raise ValueError("Negatives come from a row's own batch: per_device_train_batch_size must be at least 2.")
    link = link_of(trainer)
    if link.find(SampleTerm) is not None:
        raise RuntimeError("This Trainer already adds the sample loss.")
    if not adapter.counts_tokens:  # or the Trainer would sum the task's loss over the batches, and average ours
        trainer.model_accepts_loss_kwargs = False
    adapter.use_processor(trainer.processing_class)
    link.keep_columns(BATCH_KEYS)
    link.add(SampleTerm(trainer, link, loss, answer_aware))
