"""`attach`, the one call that adds CIB to a model or a Trainer."""

from typing import Any

from torch import nn

from .. import _torch
from .._adapters import Adapter, adapter_for
from ._handle import Handle, find_handle
from ._options import Options
from ._saving import ATTRIBUTE


def attach(
    model: Any,
    *,
    tap: str | None = None,
    adapter: Adapter | None = None,
    add_to_loss: bool = True,
    noise_std: float | tuple[float, float] = 0.0,
    processor: Any = None,
    estimator_lr: float | None = None,
    **options: Any,
) -> Handle:
    """Add the CIB regulariser to every training forward pass of a model, and return a `Handle` to it.

    Hooks read the visual tokens `[B, K, d_v]` and the text tokens `[B, L, d_l]` at the *tap*, a chosen depth of the
    model. Then `beta * (upper_v + upper_l - lower_vl + skl)` is added to the Trainer's loss, or in a loop of your own
    to the loss that the model returns. A model counts as returning a loss if its output has a field named `loss`, is a
    scalar, or is a tuple that starts with a scalar.

    An option that you give keeps its meaning. `tap`, `beta`, `normalize`, `detach_text`, `queue` and the critic's size
    are otherwise chosen for the model, and `print(handle)` shows the choice. Loading a saved state restores the options
    that it was trained with, except those that you give.

    The regulariser fits its own critic, whatever your optimiser does. With several processes, all must make the same
    number of training forward passes. Evaluation and `generate` are unchanged, and attaching does not advance the
    global random generator.

    Only the first training steps need host synchronisation, so on a GPU an error in a later batch is raised a step or
    two after it. The exceptions are `gather=True`, and packed samples under some options (see `CIBLoss.forward`).

    Args:
        model: A `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`. Or, for a loop of your own, a model
            of a supported family, or any module if you pass `adapter`.
        tap: Where the tokens are read: `"embedding"` (after the embedding layers), `"unimodal"` (after the separate
            image and text encoders) or `"final"` (after the last layer). The default is the first of these that has a
            trainable weight before it.
        adapter: Says where the model's taps and masks are. The default is `adapter_for(model)`.
        add_to_loss: Whether to add the regulariser to the model's loss. If it is False, or if the model returns no
            loss, add `handle.output.loss` to your own loss.
        noise_std: The standard deviation of Gaussian noise that is added to the tapped tokens in training, as one
            number or as a pair `(visual, text)`. The rest of the model gets the noisy tokens, and the regulariser reads
            the clean ones. It is in the units of the raw tokens, even with `normalize=True`. A decoder's answer tokens
            get no noise.
        processor: The model's processor. If the labels cover the prompt as well as the answer, its chat template is
            used to find the question. The default is the Trainer's.
        estimator_lr: The constant learning rate of the Adam optimiser that fits the critic and any learned density.
            The default is 1e-3 if the critic reads up to 128 features, and 1e-3 × 128 / features above that.
        **options: Arguments of `CIBLoss`, such as `beta`, `normalize` or `queue`. With `density="learned"`, the
            density's input is read at the embedding tap.

    Examples:
        ```python
        handle = cibext.attach(model)
        model.train()(**batch).loss.backward()
        print(handle.metrics()["cib/upper_v"])
        ```
    """
    trainer = None if isinstance(model, nn.Module) else model
    if trainer is not None and not hasattr(trainer, "callback_handler"):
        raise TypeError(f"attach takes a torch.nn.Module or a transformers.Trainer, not {type(model).__name__}.")
    model = _root(model if trainer is None else trainer.model)
    if adapter is None:
        adapter = adapter_for(model)
    elif not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must be an Adapter instance, not {adapter!r}.")
    adapter.use_processor(processor)
    chosen = Options(adapter, tap, options)
    handle = Handle(model, chosen, chosen.build(model, estimator_lr), add_to_loss, noise_std)
    if trainer is not None:
        try:
            prepare_trainer(trainer)
        except BaseException:
            handle.remove()
            raise
    return handle


def prepare_trainer(trainer: Any) -> None:
    """Connect a Trainer to a regulariser that is already attached to its model, or to a module inside that.

    `attach(trainer)` does this for you. However the Trainer computes its loss, each optimiser step then adds the
    regulariser's mean over that step's batches. Each training log gains the means of `Handle.metrics` over this
    process's batches since the previous log. The logged `loss` includes the regulariser, and `eval_loss` does not. Each
    checkpoint, and the output of `save_model()`, gains the file `cib_state.pt`.

    Examples:
        ```python
        cibext.attach(trainer.model.backbone)
        cibext.backbones.prepare_trainer(trainer)
        ```
    """
    from ._term import add_cib  # transformers is slow to load

    add_cib(trainer)


def _root(model: nn.Module) -> nn.Module:
    """The module that gets the root hooks. A PEFT wrapper stays, as it may bypass the hooks of the model inside."""
    if isinstance(model, nn.DataParallel):
        raise ValueError("nn.DataParallel's threads would share CIB's hooks. Use DDP (torchrun) instead.")
    if find_handle(model) is not None:
        raise RuntimeError("CIB is already attached to this model. Call remove() on its handle first.")
    model = _torch.uncompiled(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _root(model.module)
    if hasattr(model, ATTRIBUTE):
        raise ValueError(f"The model already has an attribute '{ATTRIBUTE}', the name that attach() gives the loss.")
    return _root(model.model) if getattr(type(model), "wraps_model", False) else model  # type: ignore[arg-type]
