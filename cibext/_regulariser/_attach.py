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
    """Add the CIB regulariser to the training of a Trainer or a model, and return a `Handle` to it.

    Each training forward pass reads the visual and the text tokens at the *tap*, a chosen depth of the model, and adds
    `beta * (upper_v + upper_l - lower_vl + skl)` to the loss. `CIBLoss` explains these terms. The regulariser fits its
    own critic, so your optimiser needs no change. Evaluation and `generate` are unchanged.

    No option is required. `tap`, `beta`, `normalize`, `detach_text`, `queue` and the critic's size are chosen for the
    model unless you give them, and `print(handle)` shows the choice. Loading a saved state restores its options, except
    those that you give. Attaching does not advance the global random generator.

    With a Trainer, each optimiser step adds the regulariser's mean over its batches. The logs gain this process's means
    of `Handle.metrics`; `loss` includes the regulariser, and `eval_loss` does not. Checkpoints and `save_model()` gain
    the file `cib_state.pt`.

    With a model, the regulariser joins the loss that it returns: a field named `loss`, a scalar, or the scalar that
    starts a tuple. If it returns none, add `handle.output.loss` to your own loss.

    All processes must make the same number of training forward passes. After the first steps nothing waits for the GPU,
    so a bad batch raises its error a step or two late. The exceptions are `gather=True`, and packed samples under some
    options (see `CIBLoss.forward`).

    Args:
        model: A `transformers.Trainer` or a subclass such as TRL's `SFTTrainer`, or the model of a loop of your own.
        tap: Where the tokens are read: `"embedding"` (after the embedding layers), `"unimodal"` (after the separate
            image and text encoders) or `"final"` (after the last layer). The default is the first of the model's taps
            that has a trainable weight before it.
        adapter: Says where the model's tokens and masks are. For a model that `adapter_for` does not know, pass a
            `ModuleAdapter`.
        add_to_loss: If False, add the regulariser yourself: `handle.output.loss`, or in a Trainer's `compute_loss`,
            `handle.scaled_loss()`.
        noise_std: The standard deviation of Gaussian noise that is added to the tapped tokens in training, as one
            number or as a pair `(visual, text)`. The rest of the model gets the noisy tokens, and the regulariser reads
            the clean ones. It is in the units of the raw tokens, even with `normalize=True`. A decoder's answer tokens
            get no noise.
        processor: The model's processor. If the labels cover the prompt as well as the answer, its chat template is
            used to find the question. The default is the Trainer's.
        estimator_lr: The constant learning rate of the Adam optimiser that fits the critic and any learned density.
            The default is 1e-3 if they read up to 128 features, and 1e-3 × 128 / features above that.
        **options: Arguments of `CIBLoss` such as `beta`, but not the tokens' widths, which the adapter gives. With
            `density="learned"`, the density's input is read at the embedding tap.

    Examples:
        ```python
        cibext.attach(trainer)
        trainer.train()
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
    """Complete `attach(trainer)` where CIB is already attached to the Trainer's model, or to a module inside it.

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
