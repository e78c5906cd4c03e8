"""`prepare_trainer`. The work is in `cibext._trainer`, which is imported on demand as transformers is slow to load."""

from typing import Any


def prepare_trainer(trainer: Any) -> None:
    """Make a `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`, train with the attached regulariser.

    However the Trainer computes its loss, each optimiser step adds the regulariser's mean over that step's batches. The
    first steps check that the regulariser's gradient reaches a weight that the optimiser updates, and that the critic's
    weights change. If not, they raise an error.

    `model.cib` is taken out of the model's module tree, so the model's parameters, optimiser and saved files are the
    same as in a run without CIB. The critic gets its own AdamW in float32, at ten times the model's current learning
    rate, with an epsilon of 1e-12 and no weight decay or gradient clipping. If you give the Trainer an optimiser built
    from `cibext.param_groups`, the critic takes the settings of its group there instead. Its weights and optimiser
    state are saved to `cib_state.pt`, in each checkpoint and beside the output of `save_model()`.

    Each training log gains `cib/gradient_ratio`, and the terms `cib/loss`, `cib/upper_v`, `cib/upper_l`, `cib/lower_vl`
    and `cib/skl`. The terms are averaged over this process's batches since the previous log. The logged `loss` includes
    the regulariser, and `eval_loss` does not.

    Without this call, the regulariser is only part of the loss that the model returns. The stock Trainer uses that
    loss, but TRL does not, and its first step then gives a warning. Gradient accumulation is handled differently too. A
    decoder VLM scales the regulariser by the batch's share of the step's supervised tokens. For other models, `attach`
    sets `accepts_loss_kwargs = False`, so that the Trainer divides the loss by the number of batches.

    Examples:
        ```python
        trainer = SFTTrainer(model, train_dataset=data, peft_config=lora)
        cibext.attach(trainer.model, normalize=True)
        cibext.backbones.prepare_trainer(trainer)
        trainer.train()
        ```
    """
    from .._trainer import add_cib

    add_cib(trainer)
