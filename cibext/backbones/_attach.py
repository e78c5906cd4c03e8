"""`attach`: run `CIBLoss` inside a model's own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._torch import unwrap
from ..nn import CIBLoss
from . import _state
from ._adapter import Adapter
from ._handle import INPUT, Handle
from ._noise import noise_by_site
from .families import adapter_for


def attach(
    model: nn.Module,
    *,
    beta: float = 1e-4,
    tap: str = "embedding",
    adapter: Adapter | None = None,
    add_to_loss: bool = True,
    noise_std: float | tuple[float, float] = 0.0,
    processor: Any = None,
    **options: Any,
) -> Handle:
    """Add the CIB regulariser to every training forward pass of `model`, and return a `Handle` to it.

    A `CIBLoss` becomes the submodule `model.cib`. Hooks read the visual tokens `[B, K, d_v]` and the text tokens
    `[B, L, d_l]` at the *tap*, a chosen depth of the model. Then `beta * (upper_v + upper_l - lower_vl + skl)` is added
    to the loss that the model returns. A model counts as returning a loss if its output has a field named `loss`, is a
    scalar, or is a tuple that starts with a scalar.

    Attach after `get_peft_model`, and before you wrap the model in DDP or FSDP. In a loop of your own, build the
    optimiser after attaching.

    The regulariser runs only in training mode with gradients enabled, so evaluation and `generate` are unchanged.
    Attaching does not advance the global random generator, so runs with and without the default loss see the same
    shuffling and dropout.

    The first training step checks that the regulariser's gradient reaches a trainable weight, which needs host
    synchronisation. Later steps do not synchronise, so on a GPU an error in a later batch is raised a step or two after
    that batch. The exceptions are `gather=True`, and packed samples under an option that unpacks them (see
    `CIBLoss.forward`). You get a warning if a term stays at 0 or collapses.

    Args:
        model: A model of a supported family, or any module if you pass `adapter`.
        beta: The weight of the regulariser.
        tap: Where the tokens are read: `"embedding"` (after the embedding layers), `"unimodal"` (after the separate
            image and text encoders) or `"final"` (after the last layer).
        adapter: Says where the model's taps and masks are. The default is `adapter_for(model)`.
        add_to_loss: Whether to add the regulariser to the model's loss. If it is False, or if the model returns no
            loss, add `handle.output.loss` to your own loss.
        noise_std: The standard deviation of Gaussian noise that is added to the tapped tokens in training, as one
            number or as a pair `(visual, text)`. The rest of the model gets the noisy tokens, and the regulariser reads
            the clean ones. It is in the units of the raw tokens, even with `normalize=True`. A decoder's answer tokens
            get no noise.
        processor: The model's processor. If the labels cover the prompt as well as the answer, its chat template is
            used to find the question. `prepare_trainer` passes the Trainer's processor for you.
        **options: Further arguments of `CIBLoss`, such as `normalize` or `queue`. With `density="learned"`, the
            density's input is read at the embedding tap.

    Examples:
        ```python
        handle = cibext.attach(model, beta=1e-4)
        optimizer = torch.optim.AdamW(cibext.param_groups(model, lr=2e-5))
        model.train()(**batch).loss.backward()
        print(handle.output.lower_vl)
        ```
    """
    model = _root(model)
    if adapter is None:
        adapter = adapter_for(model)
    elif not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must be an Adapter instance, not {adapter!r}.")
    if tap not in adapter.taps:
        has = ", ".join(repr(name) for name in adapter.taps)
        reason = " Its two sides have no separate encoders." if tap == "unimodal" else ""
        raise ValueError(f"{type(unwrap(model)).__name__} has no tap {tap!r}.{reason} Choose from {has}.")
    sites = dict(adapter.taps[tap])
    noise = noise_by_site(noise_std, sites)
    adapter.use_processor(processor)
    if options.get("density") == "learned":
        inputs = adapter.taps.get("embedding", sites)
        if any(site in sites.values() for name, site in inputs.items() if name != "mask"):
            raise ValueError(
                f'density="learned" predicts the tap from the embeddings, so both sides of the tap must come after '
                f'them; those of {tap!r} do not. Use a later tap such as tap="final".'
            )
        sites.update({INPUT + name: site for name, site in inputs.items()})

    # Runs with and without CIB then see the same shuffling and dropout under one seed.
    with torch.random.fork_rng(devices=[]):
        cib = CIBLoss(adapter.visual_dim, adapter.text_dim, beta=beta, **options)
    weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weight is not None:  # never half precision: the critic's small updates would round away
        cib.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    return Handle(model, adapter, cib.train(model.training), tap, sites, add_to_loss, noise, "scope" not in options)


def find_handle(model: nn.Module) -> Handle | None:
    """Return the handle of the regulariser attached to `model` or to a module inside it, or None if there is none.

    A deep copy of a model has its own handle, so `find_handle(copy.deepcopy(model)).remove()` changes only the copy.
    """
    return next(_handles(model), None)


@contextmanager
def paused(model: nn.Module, *, keep_noise: bool = False) -> Iterator[None]:
    """Switch CIB off inside a `with` block. Forward passes add no regulariser, and leave `handle.output` unchanged.

    Args:
        model: The model. If nothing is attached to it, the block has no effect.
        keep_noise: Whether these passes still get the noise that `attach(noise_std=...)` adds.

    Examples:
        ```python
        with paused(model):
            negative = model(**mismatched_batch)
        ```
    """
    before = [(handle, handle._paused, handle._noise_paused) for handle in _handles(model)]
    for handle, _, quiet in before:
        handle._paused, handle._noise_paused = True, quiet or not keep_noise
    try:
        yield
    finally:
        for handle, was_paused, quiet in before:
            handle._paused, handle._noise_paused = was_paused, quiet


def _handles(model: nn.Module) -> Iterator[Handle]:
    return (vars(module)["_cib_handle"] for module in model.modules() if "_cib_handle" in vars(module))


def _root(model: nn.Module) -> nn.Module:
    """The module that gets the child and the root hooks. A PEFT wrapper stays, as it may bypass the inner hooks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    model = _torch.uncompiled(model)
    wrappers = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}
    if wrappers & {cls.__name__ for cls in type(model).__mro__}:
        raise ValueError("Call attach() before DDP or FSDP wraps the model, or the ranks' critics would drift apart.")
    if find_handle(model) is not None:
        raise RuntimeError("CIB is already attached to this model. Call remove() on its handle first.")
    if hasattr(model, _state.CHILD):
        raise ValueError(f"The model already has an attribute '{_state.CHILD}', the name that attach() gives the loss.")
    if isinstance(model, nn.Sequential):
        raise TypeError("nn.Sequential would run the loss as its last layer. Put it inside a module of your own.")
    return model
