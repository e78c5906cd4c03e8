"""`add_sample_loss`."""

from typing import Any

from .._adapters import Adapter, adapter_for
from .._regulariser import find_handle
from ._sample import SampleLoss


def add_sample_loss(
    trainer: Any,
    *,
    tau: float,
    answer_aware: bool = False,
    hinge: bool = False,
    image_negatives: bool = True,
    question_negatives: bool = True,
    sample_weight: float | None = None,
    question_negative_weight: float = 0.7,
    adapter: Adapter | None = None,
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
        hinge: As in `DVQA`.
        image_negatives: As in `DVQA`.
        question_negatives: As in `DVQA`.
        sample_weight: The weight of the sample loss. The default is 1 over the mean number of supervised tokens per
            sample, at which a right answer stays likely. A much larger weight harms the model.
        question_negative_weight: As in `DVQA`.
        adapter: As in `DVQA`. If CIB is attached, the default is its adapter.

    Examples:
        ```python
        cibext.dvqa.add_sample_loss(trainer, tau=1, answer_aware=True)
        ```
    """
    from ._term import add_sample  # transformers is slow to load

    if adapter is None:
        handle = find_handle(trainer.model)
        adapter = adapter_for(trainer.model) if handle is None else handle.adapter
    if not (adapter.generative and adapter.head):
        raise ValueError("add_sample_loss is for generative models. Give the Trainer DVQA(model) for a classifier.")
    if not (image_negatives or question_negatives):
        raise ValueError("With neither kind of negative there is no sample loss.")
    loss = SampleLoss(
        adapter,
        tau=tau,
        image_negatives=image_negatives,
        question_negatives=question_negatives,
        sample_weight=sample_weight,
        question_negative_weight=question_negative_weight,
        hinge=hinge,
    )
    add_sample(trainer, loss, answer_aware)
