"""Fitting the critic, and any learned density, inside each training forward pass.

The critic runs on detached rows, and one backward pass gives the gradients of both its weights and those rows. Adam
takes the first at once. The second is handed to the user's graph, which therefore never holds a weight of the critic.
Beta plays no part in the fit, and a batch is scored before the critic has learned from it.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim.adam import adam

from .. import _torch
from ..nn import CIBLoss, Queue
from . import _opaque, _processes

_LR, _FULL_LR_WIDTH = 1e-3, 128
_QUEUE, _SMALL_BATCH = 64, 16  # a batch of fewer samples gets a queue of that length
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}


class Fitter(nn.Module):
    """`cib.fitter`. Its buffers are Adam's state, and it holds the queue even while that is off."""

    cib: CIBLoss

    def __init__(self, cib: CIBLoss, lr: float | None, *, chooses_queue: bool) -> None:
        super().__init__()
        self.lr = lr  # None for the default
        self.chooses_queue = chooses_queue and hasattr(cib, "critic") and cib.pairing == "pooled"
        self.queue = Queue(_QUEUE, cib.text_dim) if self.chooses_queue else cib.critic.queue if cib.queue else None
        self.in_step = False  # whether all processes are known to have the same weights
        self.replays = True  # whether a forward pass inside a backward pass repeats one that was fitted on
        for name, _ in cib.named_children():
            self.register_buffer(f"{name}_step", torch.zeros((), dtype=torch.int64))
        vars(self)["cib"], vars(cib)["fitter"] = cib, self  # neither is the other's child
        self.key = _opaque.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.key = _opaque.register(self)

    @property
    def rate(self) -> float:
        """Adam moves every weight by about this much, which changes a wider layer's output by more."""
        width = max(self.cib.visual_dim, self.cib.text_dim)
        return _LR * min(1, _FULL_LR_WIDTH / width) if self.lr is None else self.lr

    def moments(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Adam's two averages for a weight. They are made on demand, as LoRA or `spectral_norm` may add a weight."""
        mean, square = moment_names(name)
        if not hasattr(self, mean):
            with torch.inference_mode(False):  # `state_dict` may be called in that mode
                self.register_buffer(mean, torch.zeros_like(weight))
                self.register_buffer(square, torch.zeros_like(weight))
        return getattr(self, mean), getattr(self, square)

    def follow(self, like: Tensor) -> None:
        """Move to that tensor's device, and to float64 with it. Half precision would round the updates away."""
        weight = next(self.cib.parameters(), self.cib.format_version)
        widen = like.dtype == torch.float64 and weight.dtype == torch.float32
        if not like.is_meta and (widen or not like.device == weight.device == next(self.buffers(), weight).device):
            nn.ModuleList([self.cib, self]).to(like.device, torch.float64 if widen else None)

    def choose_queue(self, samples: Tensor | int) -> None:
        """By the number of samples in this process's first batch, or by an integer that no batch exceeds."""
        small = samples * (_processes.count() if self.cib.gather else 1) < _SMALL_BATCH
        if self.chooses_queue and small is not False:
            self.use_queue(_QUEUE * (_processes.in_any(small) if isinstance(small, Tensor) else 1))

    def use_queue(self, size: int) -> None:
        if size and (self.queue is None or len(self.queue.rows) != size):
            self.queue = Queue(size, self.cib.text_dim).to(self.cib.format_version.device)
        if hasattr(self.cib, "critic"):
            self.cib.critic.queue = self.queue if size else None
        self.chooses_queue, vars(self.cib)["queue"] = False, size

    def run(self, name: str, *inputs: Any) -> Any:
        """What the network `cib.<name>` returns, as if its weights were constants. In training, it is then fitted."""
        network, first, compiling = getattr(self.cib, name), inputs[0], torch.compiler.is_compiling()
        is_plain = compiling or (type(first) is Tensor and not first.is_meta and not _torch.is_transformed())
        if not (is_plain and self.cib.training and torch.is_grad_enabled()):
            weights = {key: weight.detach().to(first.device) for key, weight in network.named_parameters()}
            return functional_call(network, weights, inputs)
        if name != "critic":  # a density has a result for each token, so it runs again, on its weights before the fit
            weights = dict(network.named_parameters())
            if compiling:
                before = _opaque.call(self.key, "fit_density", name, inputs, list(weights.values()))
            else:
                before = self.fit_density(name, *inputs)
            return functional_call(network, dict(zip(weights, before, strict=True)), inputs)

        rows_v, rows_l, mask = inputs
        if compiling:
            like = [first.new_empty(()), rows_v, rows_l]
            value, grad_v, grad_l = _opaque.call(self.key, "fit_critic", name, inputs, like)
            return value + ((rows_v - rows_v.detach()) * grad_v).sum() + ((rows_l - rows_l.detach()) * grad_l).sum()
        self._prepare(rows_v)
        own = chain(network.named_parameters(), network.named_buffers())
        state = {key: x.detach().clone() for key, x in own if not key.startswith("queue.")}  # which can replay a call
        return _Known.apply(rows_v, rows_l, self.fit_critic(name, *inputs), partial(_score, network, state, mask))

    def fit_critic(self, name: str, rows_v: Tensor, rows_l: Tensor, mask: Tensor) -> list[Tensor]:
        """Returns the bound before the fit, and its gradients."""
        self._prepare(rows_v)
        if self.chooses_queue:
            self.choose_queue(mask.sum())
        rows = [x.detach().requires_grad_() for x in (rows_v, rows_l)]
        return self._fit(name, lambda critic: critic(*rows, mask), rows)

    def fit_density(self, name: str, x: Tensor, y: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Returns the weights before the fit."""
        self._prepare(y)
        before = [weight.detach().clone() for weight in getattr(self.cib, name).parameters()]
        self._fit(name, lambda density: -density(x.detach(), y.detach(), mask)[2], [])
        return before

    def compare_scales(self, name: str, *tokens: Any) -> list[Tensor]:
        """`Options.compare_scales`, for a compiled graph to call."""
        self.cib.options.compare_scales(self.cib, *tokens)
        return [tokens[0].new_zeros(())]

    def _prepare(self, like: Tensor) -> None:
        self.follow(like)
        if not self.in_step:
            self.in_step = True
            _processes.copy_from_first(self.cib.parameters())

    def _fit(self, name: str, objective: Callable[[nn.Module], Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """One step up `objective`. Returns its value, and its gradients for `inputs`."""
        network, fits = getattr(self.cib, name), not (self.replays and _torch.in_backward())
        weights = {key: x for key, x in network.named_parameters(name) if x.requires_grad and fits and self.rate}
        # This graph is not the user's: activation checkpointing or offloading around the model must not see it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            value, wanted = objective(network), [*inputs, *weights.values()]
            grads = torch.autograd.grad(value, wanted, materialize_grads=True) if wanted else ()
        if weights:
            self._step(name, weights, _processes.average([grad.contiguous() for grad in grads[len(inputs) :]]))
        if fits and _processes.count() > 1:  # as DDP does, so that one process's state resumes them all
            _processes.copy_from_first(x for key, x in network.state_dict().items() if f"{name}.{key}" not in weights)
        return [value.detach(), *grads[: len(inputs)]]

    @torch.no_grad()
    def _step(self, name: str, weights: dict[str, nn.Parameter], grads: list[Tensor]) -> None:
        norm, step = nn.utils.get_total_norm(grads), getattr(self, f"{name}_step")
        taken = (norm > 0) & (norm < math.inf)  # not after an overflow, or without a pair to learn from
        means, squares = zip(*[self.moments(*each) for each in weights.items()], strict=True)
        steps = list(step.float().repeat(len(grads)))
        options = {"lr": self.rate, "maximize": True, "fused": True, "found_inf": (~taken).float(), **_ADAM}
        adam(list(weights.values()), grads, list(means), list(squares), [], steps, **options)
        step += taken


def moment_names(weight: str) -> tuple[str, str]:
    stem = weight.replace(".", "_")
    return f"{stem}_exp_avg", f"{stem}_exp_avg_sq"


class _Known(torch.autograd.Function):
    """A bound whose value and gradients are known. A higher derivative computes it again, from the same weights."""

    @staticmethod
    def forward(ctx: Any, rows_v: Tensor, rows_l: Tensor, known: list[Tensor], again: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(rows_v, rows_l)
        ctx.grads, ctx.again = known[1:], again
        return known[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        if torch.is_grad_enabled():
            rows = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in ctx.saved_tensors]
            grads = torch.autograd.grad(ctx.again(*rows), rows, create_graph=True, materialize_grads=True)
        visual, text = (grad * x if needed else None for x, needed in zip(grads, ctx.needs_input_grad, strict=False))
        return visual, text, None, None


def _score(critic: nn.Module, state: dict[str, Tensor], mask: Tensor, rows_v: Tensor, rows_l: Tensor) -> Tensor:
    return functional_call(critic, {key: x.clone() for key, x in state.items()}, (rows_v, rows_l, mask))
