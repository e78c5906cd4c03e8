"""The hooks that run an attached `CIBLoss` inside a model's forward pass."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _deferred_reads, _outputs, _processes, _torch
from .._adapters import VIRTUAL, Batch, Hooks, Seen, Tokens
from .._stored import states
from .._torch import unwrap
from ..nn import CIBLoss, CIBOutput
from . import _saving
from ._noise import add_noise, noise_by_site
from ._options import INPUT, Options
from ._saving import ATTRIBUTE, Saving
from ._step import LastValues, Step
from .diagnostics import Diagnostics


class Handle:
    """What `attach` returns. Use it to read, save, load or remove the regulariser, and print it to see its options.

    Attributes:
        output: The `CIBOutput` of the last training forward pass, or None before the first. Under CUDA graphs, the
            model's next call overwrites it.
        adapter: The model's `Adapter`.
        add_to_loss: As given to `attach`.
    """

    _model: nn.Module | None

    def __init__(self, model: nn.Module, options: Options, cib: CIBLoss, add_to_loss: bool, noise_std: Any) -> None:
        self.output: Any = None
        self.adapter, self.add_to_loss = options.adapter, add_to_loss
        self._cib, self._options, self._noise_std = cib.train(model.training), options, noise_std
        self._paused = self._noise_paused = False
        self._last = LastValues()  # the terms and the task's loss, for `metrics`
        self._step: Step | None = None  # set by a Trainer, for the length of a step
        self._batch: dict[str, Any] | None = None  # set only during a training forward pass
        self._place(model)

    @property
    def cib(self) -> CIBLoss:
        """The `CIBLoss`, the same object as `model.cib`. To replace it, assign another one to either attribute."""
        if self._model is not None:
            assigned = getattr(self._model, ATTRIBUTE)
            if assigned is not self._cib:
                self.cib = assigned
            elif hasattr(assigned, "unshard"):  # by FSDP, but every process fits a whole critic
                self.cib = self._options.whole_copy(assigned)
        return self._cib

    @cib.setter
    def cib(self, cib: CIBLoss) -> None:
        self._options.adopt(cib, self._cib.fitter.lr)
        self._cib = cib
        if self._model is not None:
            if _torch.children(self._model).get(ATTRIBUTE) is cib:
                delattr(self._model, ATTRIBUTE)
            vars(self._model)[ATTRIBUTE] = cib

    @property
    def tap(self) -> str:
        """The name of the tap at which the tokens are read."""
        return self._options.tap

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the options in use: `tap`, `estimator_lr` and those of `CIBLoss`, apart from `critic`."""
        return self._options.values(self.cib)

    @property
    def gradient_ratio(self) -> float | None:
        """The norm of the regulariser's gradient at the compressed tokens, divided by that of the task loss there.

        If both sides are compressed, it is the larger of their ratios. If the task's gradient does not reach a side, as
        with a decoder's image tokens at the `"final"` tap, the divisor is the task's gradient at all the tap's tokens.

        It is measured on every fifth batch that has an image, starting with the first, and in a Trainer's logged steps,
        but not in compiled passes. It is None before the first measurement. Reading it needs host synchronisation.
        """
        _deferred_reads.settle(self.adapter, wait=True)
        return self._diagnostics.ratio.value

    @property
    def adds_noise(self) -> bool:
        """Whether `attach` was given a nonzero `noise_std`."""
        return bool(self._noise)

    def metrics(self) -> dict[str, float]:
        """Return the last training forward pass's values as plain floats, under the names that a Trainer logs.

        `cib/loss` is the regulariser with its factor beta, and `cib/upper_v`, `cib/upper_l`, `cib/lower_vl` and
        `cib/skl` are its terms. `cib/task_loss` is the loss without the regulariser, if the model or the Trainer
        computed one. `cib/gradient_ratio` appears once it has been measured. Before the first forward pass the dict
        is empty. Calling it needs host synchronisation.

        Examples:
            ```python
            model(**batch).loss.backward()
            wandb.log(handle.metrics())
            ```
        """
        values = zip((*CIBOutput._fields, "task_loss"), self._last.values, strict=False)
        found = {name: x.item() for name, x in values if x is not None}
        found["gradient_ratio"] = self.gradient_ratio
        return {f"cib/{name}": value for name, value in found.items() if value is not None}

    def scaled_loss(self) -> Tensor:
        """Return `output.loss` scaled for gradient accumulation, to add in your own `Trainer.compute_loss`.

        It needs `attach(trainer)`, which then does not add the regulariser again. It is 0 in evaluation or `paused`.

        Examples:
            ```python
            def compute_loss(self, model, inputs, **kwargs):
                return my_loss(model(**inputs), inputs["labels"]) + handle.scaled_loss()
            ```
        """
        step = self._step
        if step is not None and step.weight is not None and step.passes:
            step.asked = True
            return step.passes[-1].terms.loss * step.weight
        if self.cib.training and torch.is_grad_enabled() and not (self._paused or (step and step.paused)):
            raise RuntimeError(
                "scaled_loss() belongs in the compute_loss of a Trainer that was given to attach(), after the forward "
                "pass. In a loop of your own, add handle.output.loss before you divide the loss."
            )
        return torch.zeros(())

    def remove(self) -> None:
        """Take the regulariser off the model, which keeps its trained weights. Calling it again does nothing."""
        if (model := self._model) is None:
            return
        self._cib, self._model = self.cib, None
        self._diagnostics.close()
        self._saving.close()
        self._tap_hooks.remove()
        for hook in self._root_hooks:
            hook.remove()
        del vars(model)[ATTRIBUTE], vars(model)["_cib_handle"]
        attributes = vars(unwrap(model))
        if not self.adapter.counts_tokens:
            attributes.pop("accepts_loss_kwargs", None)
            if self._loss_kwargs is not None:
                attributes["accepts_loss_kwargs"] = self._loss_kwargs
        _forget_compiled_code()

    def save_state(self, folder: str | os.PathLike) -> None:
        """Write the critic, its optimiser's state and the options to `cib_state.pt` in `folder`.

        The model's `save_pretrained` and a Trainer do this for you. Inference servers ignore the file.
        """
        _saving.save(self.cib, folder)

    def load_state(self, folder: str | os.PathLike) -> None:
        """Load the state that was last saved in `folder`, by `save_pretrained`, `save_state` or a Trainer.

        Examples:
            ```python
            cibext.attach(Model.from_pretrained(folder)).load_state(folder)
            ```
        """
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"{folder} is not a folder.")
        if (saved := states.read(folder)) is None:
            raise ValueError(f"{folder} holds no CIB state: it has no {states.FILE}, and no model saved with CIB.")
        self._restore(saved, folder)

    def __repr__(self) -> str:
        noise = f", noise_std={self._noise_std!r}" if self._noise else ""
        return f"Handle({self._options.describe(self.cib)}{noise})"

    def __getstate__(self) -> dict[str, Any]:
        # Tensors inside a graph cannot be copied.
        return vars(self) | dict.fromkeys(("output", "_batch", "_step")) | {"_last": LastValues()}

    def _place(self, model: nn.Module) -> None:
        backbone = unwrap(model)
        self._positional, self._defaults = _signature(model)
        self._virtual = _torch.virtual_tokens(model)
        self._diagnostics = Diagnostics(self.adapter)
        self._hook_tap(backbone)
        self._model = model
        # The loss is no child, so that the model's optimiser, wrappers and casts all miss it.
        vars(model).update({ATTRIBUTE: self._cib, "_cib_handle": self})
        self._saving = Saving(self, model)
        self._root_hooks = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after),
        ]
        # Trainer takes **kwargs in forward to mean that the model scales its loss for accumulation. Most do not.
        self._loss_kwargs = vars(backbone).get("accepts_loss_kwargs")
        if not self.adapter.counts_tokens:
            vars(backbone)["accepts_loss_kwargs"] = False

    def _hook_tap(self, backbone: nn.Module) -> None:
        self._sites = self._options.sites(self._cib)
        self._noise = noise_by_site(self._noise_std, self.adapter.taps[self.tap])
        changes = {name: partial(self._noisy, name) for name in self._noise}
        self._tap_hooks = Hooks(backbone, self._sites, changes, self._on_stray)
        _forget_compiled_code()

    def _review(self) -> None:
        """Settle the choice of the tap, and move the hooks if that or a saved state has changed it."""
        if self._model is not None:
            self._options.review(self._model, self.cib)
            if self._options.sites(self._cib) != self._sites:
                self._tap_hooks.remove()
                self._hook_tap(unwrap(self._model))
                self._diagnostics.restart()

    def _restore(self, saved: states.Saved, source: object, *, whole: bool = True) -> None:
        _saving.restore(self.cib, saved, source, whole=whole)
        if "tap" not in self._options.open:
            self._review()

    def _drop_graph(self) -> None:
        """A pass that never got to its backward pass would keep all its activations alive."""
        self._batch = None
        self._tap_hooks.stop()
        if self.output is not None and self._last.values:
            self.output = CIBOutput(*self._last.values[:-1])

    def _on_stray(self, tensor: Tensor) -> None:
        if not self._paused and self._step is None:
            self._diagnostics.ran_outside_forward(tensor, ever_inside=self.output is not None)

    def _before(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        # `generate` runs without gradients, whichever mode the model was left in.
        cib, training = self.cib, model.training and torch.is_grad_enabled()
        compiling = torch.compiler.is_compiling()
        if cib.training != model.training:
            cib.train(model.training)
        if not compiling and model.training and not _torch.in_backward():
            vars(cib.fitter)["recomputes"] = training  # a re-entrant checkpoint runs it without gradients first
        if training and self._paused and self._step is not None:
            self._step.paused = True
        if training and (not self._paused or (self._noise and not self._noise_paused)):
            if _torch.is_replica(model):
                raise RuntimeError("nn.DataParallel's threads would share CIB's hooks. Use DDP (torchrun) instead.")
            if not (self._paused or compiling):
                self._drop_graph()
                if "tap" in self._options.open:
                    self._review()
                if self._step is None:
                    self._diagnostics.effect.check_unknown_steps(model)
            self._batch = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
            if self._virtual:
                self._batch[VIRTUAL] = self._virtual
            self._tap_hooks.start()
        elif self._batch is not None:  # the last training pass ended in an exception
            self._batch = None
            self._tap_hooks.stop()
        return args, {key: value for key, value in kwargs.items() if key not in self.adapter.extra_keys}

    def _complete(self, batch: dict[str, Any]) -> Batch:
        return batch if self._step is None else self._step.restore(batch)

    def _noisy(self, name: str) -> Tensor:
        assert self._batch is not None
        return add_noise(self.adapter, name, self._noise[name], self._tap_hooks.so_far(), self._complete(self._batch))

    def _after(self, model: nn.Module, args: tuple, output: Any) -> Any:
        given, self._batch = self._batch, None
        if given is None:
            if not (torch.compiler.is_compiling() or model.training or self._paused) and torch.is_grad_enabled():
                self._diagnostics.ran_in_eval(output)
            return output
        try:
            if self._paused:
                return output
            seen = self._tap_hooks.read(need_grad=True)
        finally:
            self._tap_hooks.stop()

        batch, cib = self._complete(given), self._cib
        may_pool = "scope" not in self._options.given and cib.scope == "sample" and cib.terms != "alignment"
        if may_pool and self.adapter.is_pooled(seen):
            cib.scope = "batch"
        inputs = {name.removeprefix(INPUT): seen.pop(name) for name in list(seen) if name.startswith(INPUT)}
        if (boundaries := self.adapter.sample_boundaries(batch)) is not None:
            batch = {**batch, "cu_seq_lens_q": boundaries}  # so that `tokens` need not find them again
        split = partial(self._tokens, batch=batch)
        tokens = self._diagnostics.watch(model, self.tap, cib, seen, batch, split)
        zero = self._options.see_tokens(cib, tokens)
        extras = dict(zip(("x_v", "x_l"), split(inputs), strict=False)) if inputs else {}
        if boundaries is not None:
            extras["cu_seqlens"] = boundaries.to(tokens.t_v.device)
        terms, has_image = cib(*tokens, **extras), self.adapter.has_image(batch)
        if zero is not None:
            terms = CIBOutput(terms.loss + zero, *terms[1:])
        output = self._deliver(output, terms, given, has_image)
        if not torch.compiler.is_compiling():
            self._diagnostics.record(cib, self.output, has_image, seen, self.add_to_loss and self._step is None)
        return output

    def _tokens(self, seen: Seen, batch: Batch) -> Tokens:
        t_v, t_l, *masks = self.adapter.tokens(seen, batch)
        # A model spread over devices leaves its taps on any of them. Models also accept float masks; the ops do not.
        mask_v, mask_l = (None if m is None else (m != 0 if m.is_floating_point() else m).to(t_v.device) for m in masks)
        return Tokens(t_v, t_l if t_l is t_v else t_l.to(t_v.device), mask_v, mask_l)

    def _deliver(self, output: Any, terms: CIBOutput, batch: Batch, has_image: bool) -> Any:
        step, task = self._step, _outputs.find_loss(output)[1]
        share = None if task is None else self.adapter.loss_share(batch)
        alone = None if task is None or task.numel() != 1 else task.detach().reshape(()).clone()
        if alone is not None and share is not None:
            alone = alone / share.to(alone.device).clamp(min=1e-12)
        terms = self._last.keep(terms, alone)
        adds = self.add_to_loss and task is not None and not (step is not None and step.withhold)
        if not adds and _processes.has_group():  # DDP needs the link even in a group of one
            output = _outputs.link(output, terms.loss)
            terms = CIBOutput(*[term.clone() for term in terms])  # so that the link does not count as their use
        self.output = terms
        if step is not None:
            step.add(terms, alone, has_image, adds or not self.add_to_loss)
        if not adds:
            return output
        return _outputs.add_loss(output, terms.loss if share is None else terms.loss * share.to(terms.loss.device))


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
