"""`attach`: run `CIBLoss` inside a model's own forward pass."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._torch import unwrap
from ..nn import CIBLoss
from . import _checks, _outputs, _state
from ._adapter import Adapter, Batch, Seen, Tokens
from ._probes import Probes, Site
from .families import adapter_for

_INPUT = "input:"  # marks the embedding tap's sites when they feed a learned density


class Handle:
    """An attached regulariser, as `attach` returns it.

    Attributes:
        output: the `CIBLoss` terms of the last training forward pass; None before the first.
        cib: the `CIBLoss`, which is also `model.cib`.
        adapter: the model's `Adapter`.
    """

    def __init__(
        self, model: nn.Module, adapter: Adapter, cib: CIBLoss, tap: str, sites: dict[str, Site], add_to_loss: bool
    ) -> None:
        self.output: Any = None
        self.cib = cib
        self.adapter = adapter
        self._model: nn.Module | None = model
        self._tap = tap
        self._sites = sites
        self._add_to_loss = add_to_loss
        self._paused = False
        self._checked = False
        self._batch: dict[str, Any] | None = None  # set only during a training forward pass
        self._positional, self._defaults = _signature(model)

        backbone = unwrap(model)
        self._probes = Probes(backbone, sites)
        model.add_module(_state.CHILD, cib)
        vars(model)["_cib_handle"] = self
        self._hooks = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after),
        ]
        # Trainer takes **kwargs in forward to mean that the model scales its loss for accumulation. Most do not.
        self._loss_kwargs = vars(backbone).get("accepts_loss_kwargs")
        if not adapter.counts_tokens:
            vars(backbone)["accepts_loss_kwargs"] = False
        _forget_compiled_code()

    def remove(self) -> None:
        """Restore the model to what it was before `attach`. Calling it again does nothing."""
        model, self._model = self._model, None
        if model is None:
            return
        self._probes.remove()
        for hook in self._hooks:
            hook.remove()
        delattr(model, _state.CHILD)
        del vars(model)["_cib_handle"]
        attributes = vars(unwrap(model))
        if not self.adapter.counts_tokens:
            attributes.pop("accepts_loss_kwargs", None)
            if self._loss_kwargs is not None:
                attributes["accepts_loss_kwargs"] = self._loss_kwargs
        _forget_compiled_code()

    def save_state(self, folder: str | os.PathLike) -> None:
        """Write the loss's own weights to `cib.safetensors` in `folder`, for example beside a LoRA adapter."""
        _state.save(self.cib, folder)

    def load_state(self, folder: str | os.PathLike) -> None:
        """Load the loss's own weights from a folder written by `save_state`, or by `save_pretrained` while attached.

        Example: `cibext.attach(Model.from_pretrained(folder)).load_state(folder)`.
        """
        _state.load(self.cib, folder)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": None, "_batch": None}  # tensors inside a graph cannot be copied

    def _before(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        # `generate` runs without gradients, whichever mode the model was left in.
        if model.training and torch.is_grad_enabled() and not self._paused:
            if _torch.is_replica(model):
                raise RuntimeError("nn.DataParallel's threads would share CIB's hooks. Use DDP (torchrun) instead.")
            self._batch = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
            self._probes.start()
        elif self._batch is not None:  # the last training pass ended in an exception
            self._batch = None
            self._probes.stop()
        return args, {key: value for key, value in kwargs.items() if key not in self.adapter.extra_keys}

    def _after(self, model: nn.Module, args: tuple, output: Any) -> Any:
        batch, self._batch = self._batch, None
        first = not torch.compiler.is_compiling() and not self._checked
        if batch is None:
            if first and not model.training and (loss := _outputs.find_loss(output)[1]) is not None:
                _checks.warn_if_trained_in_eval(loss)
            return output
        try:
            seen = self._probes.read(need_grad=True)
        finally:
            self._probes.stop()

        tokens = self._tokens(seen, batch)
        telling = self.adapter.has_image(batch)  # a text-only batch says nothing of what the tap can reach
        first = first and telling
        if first:
            for name, site in self._sites.items():
                if not site.input and name != "mask" and not name.startswith(_INPUT):
                    _checks.check_attached(seen[name], unwrap(model).get_submodule(site.module), site.module)
        if first or (telling and torch.compiler.is_compiling()):
            _checks.check_trainable(tokens, self._tap, self.cib)
        inputs = {name.removeprefix(_INPUT): value for name, value in seen.items() if name.startswith(_INPUT)}
        if inputs:
            x_v, x_l, _, _ = self._tokens(inputs, batch)
            self.output = self.cib(*tokens, x_v=x_v, x_l=x_l)
        else:
            self.output = self.cib(*tokens)
        if first:
            self._checked = True
            if self._add_to_loss:
                _checks.warn_if_left_out(self.output.loss, seen.values())
        return self._deliver(output, self.output.loss, batch)

    def _tokens(self, seen: Seen, batch: Batch) -> Tokens:
        t_v, t_l, *masks = self.adapter.tokens(seen, batch)
        # A model spread over devices leaves its taps on any of them. Models also accept float masks; the ops do not.
        device = next(self.cib.parameters(), t_l).device
        mask_v, mask_l = (None if m is None else (m != 0 if m.is_floating_point() else m).to(device) for m in masks)
        visual = t_v.to(device)  # a sequence that holds both sides must stay one tensor
        return Tokens(visual, visual if t_l is t_v else t_l.to(device), mask_v, mask_l)

    def _deliver(self, output: Any, loss: Tensor, batch: Batch) -> Any:
        if self._add_to_loss and _outputs.find_loss(output)[1] is not None:
            share = self.adapter.loss_share(batch)
            return _outputs.add_loss(output, loss if share is None else loss * share.to(loss.device))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return _outputs.link(output, loss)
        return output


def attach(
    model: nn.Module,
    *,
    beta: float = 1e-4,
    tap: str = "embedding",
    adapter: Adapter | None = None,
    add_to_loss: bool = True,
    **options: Any,
) -> Handle:
    """Add the CIB regulariser to every training forward pass of `model`.

    A `CIBLoss` becomes the child `model.cib`. It reads visual tokens `[B, K, d_v]` and text tokens `[B, L, d_l]` at the
    tap, and beta · (upper_v + upper_l − lower_vl + skl) is added to the loss that the model returns. Attach after
    `get_peft_model`, and before building the optimiser and wrapping in DDP or FSDP.

    Args:
        model: a model of a known family, or any module if `adapter` is given.
        beta: the regulariser's weight.
        tap: `"embedding"`, `"unimodal"` (after each side's own layers) or `"final"` (after the last layer).
        adapter: where the taps and masks are; by default `adapter_for(model)`.
        add_to_loss: if False, or if the model returns no loss, add `handle.output.loss` to your own.
        **options: passed to `CIBLoss`. With `density="learned"`, the embedding tap is the density's input.

    Example:
        handle = cibext.attach(model, beta=1e-4)
        optimizer = torch.optim.AdamW(cibext.param_groups(model, lr=2e-5))
        model.train()(**batch).loss.backward()
        print(handle.output.lower_vl)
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
    if options.get("density") == "learned":
        inputs = adapter.taps.get("embedding", sites)
        if any(site in sites.values() for name, site in inputs.items() if name != "mask"):
            raise ValueError(
                f'density="learned" predicts the tap from the embeddings, so both sides of the tap must come after '
                f'them; those of {tap!r} do not. Use a later tap such as tap="final".'
            )
        sites.update({_INPUT + name: site for name, site in inputs.items()})

    # Runs with and without CIB then see the same shuffling and dropout under one seed.
    with torch.random.fork_rng(devices=[]):
        cib = CIBLoss(adapter.visual_dim, adapter.text_dim, beta=beta, **options)
    weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weight is not None:  # never half precision: the critic's small updates would round away
        cib.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    return Handle(model, adapter, cib.train(model.training), tap, sites, add_to_loss)


def find_handle(model: nn.Module) -> Handle | None:
    """The handle attached to `model` or to a module inside it, or None. A deep copy of a model has its own.

    Example: `find_handle(copy.deepcopy(model)).remove()`.
    """
    return next(_handles(model), None)


@contextmanager
def paused(model: nn.Module) -> Iterator[None]:
    """Forward passes in this context add no regulariser and leave `handle.output` alone. Nothing need be attached.

    Example:
        with paused(model):
            negative = model(**mismatched_batch)
    """
    before = [(handle, handle._paused) for handle in _handles(model)]
    for handle, _ in before:
        handle._paused = True
    try:
        yield
    finally:
        for handle, was_paused in before:
            handle._paused = was_paused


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


def _signature(model: nn.Module) -> tuple[list[str], dict[str, Any]]:
    """The names of forward's positional parameters, and the defaults of all."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    if parameters and parameters[0].kind == inspect.Parameter.VAR_POSITIONAL:  # a wrapper that passes everything on
        parameters = list(inspect.signature(unwrap(model).forward).parameters.values())
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional, {p.name: p.default for p in parameters if p.default is not p.empty}


def _forget_compiled_code() -> None:
    # Compiled code does not notice that hooks were added or removed.
    if _torch.compiler_is_loaded():
        torch.compiler.reset()
