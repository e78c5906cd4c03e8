"""Noticing a regulariser that does nothing, or does harm. Only the first passes wait for the device."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _deferred_reads, _outputs, _torch
from ..._adapters import SIDES, Adapter, Batch, Seen, Tokens, side_masks
from ...nn import CIBLoss, CIBOutput
from ._effect import EffectCheck, frozen_tap
from ._gradient_paths import GradientPaths
from ._gradient_ratio import GradientRatio, Groups
from ._terms import TermCheck

_STRAY_CALLS = 100  # in a row, once the regulariser has been seen to run
_FROZEN_STRAY_CALLS = 4

_OUTSIDE_FORWARD = (
    "CIB did not run: the modules that it reads were called in training, but not through the model that it is "
    "attached to. Call model(...), not model.forward(...) or its parts, and attach after get_peft_model. If your "
    "towers run separately, attach to a module whose forward calls both."
)
_IN_EVAL = (
    "backward() ran on a model in evaluation mode, where CIB is off. from_pretrained and a validation loop leave a "
    "model in that mode: call model.train(). If you meant it, run the forward pass inside "
    "cibext.backbones.paused(model)."
)
_LEFT_OUT = (
    "backward() ran on a loss without CIB's regulariser. Under a Trainer, call cibext.attach(trainer) in place of "
    "attach(model). Where your own code computes the task loss, add handle.output.loss to it."
)


class Diagnostics:
    """All the checks on one handle. Each fault is reported once in a run."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        _deferred_reads.discard(adapter)  # what it may hold is another model's
        self.effect, self.terms, self.ratio = EffectCheck(), TermCheck(adapter), GradientRatio(adapter)
        self._paths: GradientPaths | None = None  # from `watch` to `record`, in a pass that is checked
        self._first = False
        self._strays = 0
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Diagnostics, (self._adapter,)  # a copy has other weights, and is checked anew

    def restart(self) -> None:
        """For a new run. The last gradient ratio stays readable."""
        self.effect.close()
        ratio = self.ratio.value
        vars(self).update(vars(Diagnostics(self._adapter)))
        self.ratio.value = ratio

    def close(self) -> None:
        self.effect.close()
        _deferred_reads.discard(self._adapter)

    def finish(self) -> None:
        """As a run ends, however short."""
        self.terms.flush()
        _deferred_reads.settle(self._adapter, wait=True)
        self.ratio.finish()

    def watch(
        self, model: nn.Module, tap: str, cib: CIBLoss, seen: Seen, batch: Batch, split: Callable[[Seen], Tokens]
    ) -> Tokens:
        """The tokens for the loss to read. In a pass that is checked or measured, they are views with hooks."""
        tokens = split(seen)
        if not self._adapter.has_image(batch):  # a text-only batch says nothing of what the tap can reach
            return tokens
        if torch.compiler.is_compiling():  # there is no autograd graph to watch while tracing
            if not (tokens.t_v.requires_grad or tokens.t_l.requires_grad):
                raise RuntimeError(frozen_tap(tap))
            return tokens
        self._first, self._paths = self.effect.trains is None, None
        if self.effect.is_due(cib.beta):
            self._paths = self._trace(model, tap, seen, tokens)
        is_whole = tokens.t_v is tokens.t_l is seen.get("sequence")  # so the masks are already over its rows
        masks = (lambda: tokens[2:]) if is_whole else partial(side_masks, self._adapter, seen, batch)
        if (views := self.ratio.watch(seen, partial(self._groups, cib, seen, masks), cib.beta, tap)) is not seen:
            tokens = Tokens(views["sequence"], views["sequence"], *tokens[2:]) if is_whole else split(views)
        return tokens if self._paths is None else self.effect.watch(tokens)

    def record(self, cib: CIBLoss, terms: CIBOutput, has_image: bool, seen: Seen, must_be_used: bool) -> None:
        if self._paths is not None:
            self._paths.watch_loss(terms.loss, cib.beta)
        if self._first and must_be_used and terms.loss.requires_grad:
            used: list[bool] = []
            terms.loss.register_hook(lambda _: used.append(True))
            for tensor in seen.values():
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: None if used else self._warn(_LEFT_OUT))
        self._paths, self._first, self._strays = None, False, 0
        self.terms.add(cib, terms, has_image)

    def ran_outside_forward(self, tensor: Tensor, *, ever_inside: bool) -> None:
        self._strays += 1
        if tensor.grad_fn is None:  # frozen, so no backward pass will tell whether this is training
            if self._strays > _FROZEN_STRAY_CALLS and not ever_inside:
                self._warn(_OUTSIDE_FORWARD)
        elif self._strays > _STRAY_CALLS or not ever_inside:
            self._warn_if_trained(tensor, _OUTSIDE_FORWARD, lambda: self._strays > 0)  # or CIB has run since

    def ran_in_eval(self, output: Any) -> None:
        if (result := _outputs.first_with_grad(output)[1]) is not None:
            self._warn_if_trained(result, _IN_EVAL)

    def _warn_if_trained(self, tensor: Tensor, message: str, holds: Callable[[], bool] = lambda: True) -> None:
        if message not in self._warned and tensor.grad_fn is not None:
            # `autograd.grad`, as for a saliency map or an attack, trains nothing.
            tensor.register_hook(lambda _: self._warn(message) if _torch.in_whole_backward() and holds() else None)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _trace(self, model: nn.Module, tap: str, seen: Seen, tokens: Tokens) -> GradientPaths:
        backbone, words, virtual = _torch.unwrap(model), None, set()
        _deferred_reads.settle(self._adapter, wait=True)
        for name, site in self._adapter.taps[tap].items():
            trainable = any(weight.requires_grad for weight in backbone.get_submodule(site.module).parameters())
            if trainable and not (site.input or name == "mask" or seen[name].requires_grad):
                raise RuntimeError(
                    f"The tap at '{site.module}' is detached: the module is trainable, but its output has no gradient."
                )
        if tap == "embedding":  # no row has read another yet
            virtual = set(model.parameters()) - set(backbone.parameters())
            if tokens.t_v is tokens.t_l and self._adapter.word_embeddings is not None:
                words = set(backbone.get_submodule(self._adapter.word_embeddings).parameters())
        paths = GradientPaths(model, tokens, words, virtual)
        self.effect.begin(tap, paths, one_sequence=words is not None)
        return paths

    def _groups(self, cib: CIBLoss, seen: Seen, masks: Callable[[], Any]) -> Groups:
        """The rows whose gradients are compared: those of each side that is compressed and can train."""
        trains = self.effect.trains or (True, True)
        sides = [side for side, on in zip(SIDES, (trains[0], trains[1] and not cib.detach_text), strict=True) if on]
        sides = [side for side in sides if getattr(cib, f"{side}_weight")] or sides
        if "sequence" in seen:
            return {"sequence": {side: mask for side, mask in zip(SIDES, masks(), strict=True) if side in sides}}
        if all(side in seen for side in SIDES):
            return {side: {side: None} if side in sides else {} for side in SIDES}
        return {name: {"all": None} for name in seen}
