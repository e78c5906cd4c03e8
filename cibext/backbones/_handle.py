"""The hooks that run an attached `CIBLoss` inside a model's forward pass."""

import inspect
import math
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _later, _torch
from .._torch import unwrap
from ..nn import CIBLoss, CIBOutput
from . import _checks, _outputs, _state
from ._adapter import VIRTUAL, Adapter, Batch, Seen, Tokens
from ._noise import add_noise
from ._outside import Outside
from ._probes import Probes, Site
from ._proof import Proof, frozen_tap
from ._ratio import GradientRatio, Groups
from ._reach import Reach
from ._sides import SIDES, side_masks
from ._step import Step
from ._vitals import Vitals

INPUT = "input:"  # marks the embedding tap's sites when they feed a learned density


class Handle:
    """What `attach` returns. Use it to read the regulariser's terms, to save or load its weights, or to remove it.

    Attributes:
        output: The `CIBOutput` of the last training forward pass, or None before the first.
        adapter: The model's `Adapter`.
    """

    _model: nn.Module | None
    _hooks: list[Any]
    _loss_kwargs: bool | None

    def __init__(
        self,
        model: nn.Module,
        adapter: Adapter,
        cib: CIBLoss,
        tap: str,
        sites: dict[str, Site],
        add_to_loss: bool,
        noise: dict[str, tuple[float, float]] | None = None,
        picks_scope: bool = False,
    ) -> None:
        self.output: Any = None
        self._cib = cib  # read only while no model has it
        self.adapter = adapter
        self._tap = tap
        self._sites = sites
        self._add_to_loss = add_to_loss
        self._noise = noise or {}
        self._picks_scope = picks_scope
        self._paused = self._noise_paused = False
        self._proof, self._vitals, self._ratio = Proof(tap), Vitals(), GradientRatio()
        self._outside: Outside | None = None  # set by a `Driver`
        self._step: Step | None = None  # likewise, for the length of a step
        self._batch: dict[str, Any] | None = None  # set only during a training forward pass
        self._place(model)

    @property
    def cib(self) -> CIBLoss:
        """The `CIBLoss`, the same object as `model.cib`. To replace it, assign another one to either attribute."""
        return self._cib if self._model is None else getattr(self._model, _state.CHILD)

    @cib.setter
    def cib(self, cib: CIBLoss) -> None:
        self._cib = cib
        if self._model is not None:
            setattr(self._model, _state.CHILD, cib)

    @property
    def gradient_ratio(self) -> float | None:
        """The norm of the regulariser's gradient at the tap, divided by that of the task loss. Use it to choose beta.

        The ratio is computed separately for the visual and the text tokens, and the larger one is returned. Tokens
        whose gradient reaches no trainable weight are left out. At the `"final"` tap, all tokens are measured together.

        It is measured in every fifth backward pass and in a Trainer's logged steps, from gradients that are computed
        anyway, but not under `torch.compile`. It is None before the first measurement. Reading it needs host
        synchronisation.
        """
        ratio = math.nan if self._ratio.value is None else float(self._ratio.value)
        return None if math.isnan(ratio) else ratio

    @property
    def adds_noise(self) -> bool:
        """Whether `attach` was given a nonzero `noise_std`."""
        return bool(self._noise)

    def scaled_loss(self) -> Tensor:
        """Return `output.loss` scaled for gradient accumulation, to add in your own `Trainer.compute_loss`.

        It needs `prepare_trainer`. The result is 0 if the regulariser did not run, as in evaluation.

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
                "scaled_loss() belongs in the compute_loss of a Trainer that went through prepare_trainer, after the "
                "forward pass. In a loop of your own, add handle.output.loss before you divide the loss."
            )
        return torch.zeros(())

    def remove(self) -> None:
        """Restore the model to what it was before `attach`. Calling it again does nothing."""
        if (model := self._model) is None:
            return
        self._take_back()
        self._cib, self._model = self.cib, None
        self._proof.close()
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
        """Write the regulariser's own weights to `cib.safetensors` in `folder`, for example beside a LoRA adapter.

        Do not write them beside a full model that vLLM will serve, because vLLM reads every safetensors file in the
        folder as the model's weights.
        """
        _state.save(self.cib, folder)

    def load_state(self, folder: str | os.PathLike) -> None:
        """Load the regulariser's own weights from `folder`.

        The folder may be a Trainer's checkpoint, or the output of `save_state`, `Trainer.save_model` or
        `save_pretrained`.

        Examples:
            ```python
            cibext.attach(Model.from_pretrained(folder)).load_state(folder)
            ```
        """
        _state.load(self.cib, folder)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": None, "_batch": None, "_step": None}  # tensors inside a graph cannot be copied

    def _place(self, model: nn.Module) -> None:
        self._positional, self._defaults = _signature(model)
        self._virtual = _torch.virtual_tokens(model)
        backbone = unwrap(model)
        self._probes = Probes(backbone, self._sites, {name: partial(self._noisy, name) for name in self._noise})
        self._model = model
        model.add_module(_state.CHILD, self._cib)
        vars(model)["_cib_handle"] = self
        self._hooks = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after),
        ]
        # Trainer takes **kwargs in forward to mean that the model scales its loss for accumulation. Most do not.
        self._loss_kwargs = vars(backbone).get("accepts_loss_kwargs")
        if not self.adapter.counts_tokens:
            vars(backbone)["accepts_loss_kwargs"] = False
        _forget_compiled_code()

    def _take_back(self) -> None:
        """Make the loss a child of the model again."""
        if self._outside is not None:
            self._outside.close()
            self._outside = None

    def _drop_graph(self) -> None:
        """A pass that never got to its backward pass would keep all its activations alive."""
        self._batch = None
        self._probes.stop()
        if self.output is not None and self.output.loss.requires_grad:
            self.output = CIBOutput(*[term.detach() for term in self.output])

    def _before(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        # `generate` runs without gradients, whichever mode the model was left in.
        training = model.training and torch.is_grad_enabled()
        if self._outside is not None and self.cib.training != model.training:
            self.cib.train(model.training)
        if training and self._paused and self._step is not None:
            self._step.paused = True
        if training and (not self._paused or (self._noise and not self._noise_paused)):
            if _torch.is_replica(model):
                raise RuntimeError("nn.DataParallel's threads would share CIB's hooks. Use DDP (torchrun) instead.")
            if not (self._paused or torch.compiler.is_compiling()):
                self._drop_graph()
                if self._step is None:
                    self._proof.check_unknown_steps(model, self.cib)
            self._batch = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
            if self._virtual:
                self._batch[VIRTUAL] = self._virtual
            self._probes.start()
        elif self._batch is not None:  # the last training pass ended in an exception
            self._batch = None
            self._probes.stop()
        return args, {key: value for key, value in kwargs.items() if key not in self.adapter.extra_keys}

    def _complete(self, batch: dict[str, Any]) -> Batch:
        return batch if self._step is None else self._step.restore(batch)

    def _noisy(self, name: str) -> Tensor:
        assert self._batch is not None
        return add_noise(self.adapter, name, self._noise[name], self._probes.so_far(), self._complete(self._batch))

    def _after(self, model: nn.Module, args: tuple, output: Any) -> Any:
        given, self._batch = self._batch, None
        compiling = torch.compiler.is_compiling()
        if given is None:
            idle = not (compiling or model.training or self._paused) and torch.is_grad_enabled()
            if idle and (result := _outputs.first_with_grad(output)[1]) is not None:
                _checks.warn_if_trained_in_eval(result)
            return output
        try:
            if self._paused:
                return output
            seen = self._probes.read(need_grad=True)
        finally:
            self._probes.stop()

        batch, cib, proof = self._complete(given), self.cib, self._proof
        if self._picks_scope and cib.scope == "sample" and cib.terms != "alignment" and self.adapter.is_pooled(seen):
            cib.scope = "batch"
        has_image = self.adapter.has_image(batch)  # a text-only batch says nothing of what the tap can reach
        first = not compiling and has_image and proof.trains is None
        reach = self._check(model, seen, batch) if not compiling and has_image and proof.is_due(cib.beta) else None
        watched: Seen = seen
        if not compiling and proof.trains is not None:
            watched = self._ratio.watch(seen, partial(self._groups, seen, batch))
        tokens = self._tokens(watched, batch)
        if reach is not None:
            tokens = proof.watch(tokens)
        elif compiling and has_image:  # there is no autograd graph to watch while tracing
            _checks.check_critic(cib)
            if not (tokens.t_v.requires_grad or tokens.t_l.requires_grad):
                raise RuntimeError(frozen_tap(self._tap))
        options = {}
        if inputs := {name.removeprefix(INPUT): value for name, value in seen.items() if name.startswith(INPUT)}:
            options["x_v"], options["x_l"], _, _ = self._tokens(inputs, batch)
        if (boundaries := self.adapter.sample_boundaries(batch)) is not None:
            options["cu_seqlens"] = boundaries.to(tokens.t_v.device)
        output = self._deliver(output, cib(*tokens, **options), given, has_image)
        if reach is not None:
            reach.watch_loss(self.output.loss, cib.beta)
        if first and self._add_to_loss and self._step is None:
            _checks.warn_if_left_out(self.output.loss, seen.values())
        if not compiling:
            by_row = boundaries is None and cib.pairing == "pooled" and not (cib.gather or cib.queue)
            self._vitals.add(cib, self.output, has_image, tokens if by_row else None)
        return output

    def _check(self, model: nn.Module, seen: Seen, batch: Batch) -> Reach:
        """Only the passes that `Proof` asks for may wait for the device."""
        backbone, tokens, first = unwrap(model), self._tokens(seen, batch), self._proof.trains is None
        _later.settle(wait=True)
        for name, site in self._sites.items():
            if not site.input and name != "mask" and not name.startswith(INPUT):
                _checks.check_attached(seen[name], backbone.get_submodule(site.module), site.module)
        _checks.check_critic(self.cib)
        words, virtual = None, set()
        if self._tap == "embedding":  # no row has read another yet
            virtual = set(model.parameters()) - set(backbone.parameters())
            if tokens.t_v is tokens.t_l and self.adapter.word_embeddings is not None:
                words = set(backbone.get_submodule(self.adapter.word_embeddings).parameters())
        reach = Reach(model, tokens, words, virtual)
        self._proof.begin(reach, one_sequence=words is not None)
        if first and not self.cib.normalize:
            _checks.warn_of_unequal_scales(tokens)
        return reach

    def _groups(self, seen: Seen, batch: Batch) -> Groups:
        """The rows whose gradients are compared. A side that trains nothing does not count."""
        assert self._proof.trains is not None
        trained = [side for side, trains in zip(SIDES, self._proof.trains, strict=True) if trains]
        if self._tap != "final":  # there, the task reads few of the rows, and both sides train the same weights
            if "sequence" in seen:
                masks = dict(zip(SIDES, side_masks(self.adapter, seen, batch), strict=True))
                return {"sequence": {side: masks[side] for side in trained}}
            if all(side in seen for side in SIDES):
                return {side: {side: None} for side in trained}
        return {name: {"all": None} for name in seen if not name.startswith(INPUT)}

    def _tokens(self, seen: Seen, batch: Batch) -> Tokens:
        t_v, t_l, *masks = self.adapter.tokens(seen, batch)
        # A model spread over devices leaves its taps on any of them. Models also accept float masks; the ops do not.
        device = next(self.cib.parameters(), t_l).device
        mask_v, mask_l = (None if m is None else (m != 0 if m.is_floating_point() else m).to(device) for m in masks)
        visual = t_v.to(device)  # a sequence that holds both sides must stay one tensor
        return Tokens(visual, visual if t_l is t_v else t_l.to(device), mask_v, mask_l)

    def _deliver(self, output: Any, terms: CIBOutput, batch: Batch, has_image: bool) -> Any:
        step = self._step
        adds = self._add_to_loss and not (step is not None and step.withhold)
        adds = adds and _outputs.find_loss(output)[1] is not None
        if not adds and torch.distributed.is_available() and torch.distributed.is_initialized():
            output = _outputs.link(output, terms.loss)
            terms = CIBOutput(*[term.clone() for term in terms])  # so that the link does not count as their use
        self.output = terms
        if step is not None:
            step.add(terms, has_image, adds or not self._add_to_loss)
        if not adds:
            return output
        share = self.adapter.loss_share(batch)
        return _outputs.add_loss(output, terms.loss if share is None else terms.loss * share.to(terms.loss.device))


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
