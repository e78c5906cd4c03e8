"""Fitting the critic, and any learned density, inside each training forward pass.

The critic runs on detached rows, and one backward pass gives the gradients of both its weights and those rows. Adam
takes the first at once. The second is handed to the user's graph, which therefore never holds a weight of the critic.
Beta plays no part in the fit, and a batch is scored before the critic has learned from it.
"""

from collections.abc import Callable
from functools import cache, partial, partialmethod
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .. import _processes, _torch, ops
from .._stateful import Stateful
from ..nn import CIBLoss, Critic, Queue
from . import _adam
from ._known import known_bound, score, score_shallow

_LR, _FULL_LR_WIDTH = 1e-3, 128
QUEUE, SMALL_BATCH = 64, 16  # a batch of fewer samples gets a queue of that length
_SHALLOW = [
    f"critic.{name}"
    for name in ("hidden_v.weight", "hidden_v.bias", "hidden_l.weight", "readout.weight", "readout.bias")
]


class Fitter(Stateful, nn.Module):
    """`cib.fitter`. Its buffers are Adam's state, and it holds the queue even while that is off."""

    cib: CIBLoss

    def __init__(self, cib: CIBLoss, lr: float | None, *, chooses_queue: bool) -> None:
        super().__init__()
        self.lr = lr  # None for the default
        self.chooses_queue = chooses_queue and hasattr(cib, "critic") and cib.pairing == "pooled"
        self.queue = (
            Queue(QUEUE, self._text_width(cib)) if self.chooses_queue else cib.critic.queue if cib.queue else None
        )
        self.in_step = False  # whether all processes are known to have the same weights
        self.spare: dict[str, nn.Parameter] = {}  # see `listed`
        self._again: Callable[..., Tensor] | None = None  # from a fit to its node
        for name, _ in cib.named_children():
            self.register_buffer(f"{name}_step", torch.zeros((), dtype=torch.int64))
        vars(self)["cib"], vars(cib)["fitter"] = cib, self  # neither is the other's child

    @staticmethod
    def _text_width(cib: CIBLoss) -> int:
        return min(cib.text_dim, cib.critic_dim or cib.text_dim)

    @property
    def rate(self) -> float:
        """Adam moves every weight by about this much, which changes a wider layer's output by more."""
        width = max(self.cib.visual_dim, self.cib.text_dim)
        width = min(width, self.cib.critic_dim or width) if self.cib.density == "unit" else width
        return _LR * min(1, _FULL_LR_WIDTH / width) if self.lr is None else self.lr

    def moments(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Adam's two averages for a weight. They are made on demand, as LoRA or `spectral_norm` may add a weight."""
        (mean, square), buffers = moment_names(name), _torch.buffers(self)
        if mean not in buffers:
            with torch.inference_mode(False):  # `state_dict` may be called in that mode
                self.register_buffer(mean, torch.zeros_like(weight))
                self.register_buffer(square, torch.zeros_like(weight))
        return buffers[mean], buffers[square]

    def listed(self) -> dict[str, nn.Parameter]:
        """The weights that `param_groups` lists. Stored optimiser states count them, so `spare` ones keep the places
        of the embedding layers that `attach` left out, and that loading a state may bring back."""
        weights = {name: x for name, x in (self.spare | dict(self.cib.named_parameters())).items() if x.requires_grad}
        return dict(sorted(weights.items(), key=lambda each: each[0].startswith("critic.")))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_again": None}

    def take_critic(self, other: CIBLoss) -> None:
        """Replace the critic by that loss's, whose shape differs. The weights stay the same objects."""
        self.spare = known = self.listed()
        for name, weight in other.critic.named_parameters("critic"):
            path, _, leaf = name.rpartition(".")
            known.get(name, weight).data = weight.data
            setattr(other.get_submodule(path), leaf, known.get(name, weight))
        for buffer in {buffer for name in known for buffer in moment_names(name)} & dict(self.named_buffers()).keys():
            delattr(self, buffer)
        self.cib.critic, self.queue = other.critic.train(self.cib.training), other.fitter.queue
        vars(self.cib).update(critic_embed=other.critic_embed, critic_dim=other.critic_dim, hidden_dim=other.hidden_dim)

    def follow(self, like: Tensor) -> None:
        """Move to that tensor's device, and to float64 with it. Half precision would round the updates away."""
        weight = next(self.cib.parameters(), self.cib.format_version)
        widen = like.dtype == torch.float64 and weight.dtype == torch.float32
        if not like.is_meta and (widen or not like.device == weight.device == next(self.buffers(), weight).device):
            nn.ModuleList([self.cib, self]).to(like.device, torch.float64 if widen else None)

    def choose_queue(self, samples: Tensor | int) -> None:
        """By the number of samples in this process's first batch, or by an integer that no batch exceeds."""
        small = samples * (_processes.count() if self.cib.gather else 1) < SMALL_BATCH
        if self.chooses_queue and small is not False:
            self.use_queue(QUEUE * (_processes.in_any(small) if isinstance(small, Tensor) else 1))

    def use_queue(self, size: int) -> None:
        if size and (self.queue is None or len(self.queue.rows) != size):
            self.queue = Queue(size, self._text_width(self.cib)).to(self.cib.format_version.device)
        if hasattr(self.cib, "critic"):
            self.cib.critic.queue = self.queue if size else None
        self.chooses_queue, vars(self.cib)["queue"] = False, size

    def run(self, name: str, *inputs: Any) -> Any:
        """What the network `cib.<name>` returns, as if its weights were constants. In training, it is then fitted."""
        network, first, compiling = getattr(self.cib, name), inputs[0], torch.compiler.is_compiling()
        if not ((compiling or _torch.is_plain(first)) and self.cib.training and torch.is_grad_enabled()):
            weights = {key: weight.detach().to(first.device) for key, weight in network.named_parameters()}
            return functional_call(network, weights, inputs)
        if name != "critic":  # a density has a result for each token, so it runs again, on its weights before the fit
            weights, method = dict(network.named_parameters()), f"_fit_{name}"
            before = self.opaquely(method, inputs, [*weights.values()]) if compiling else getattr(self, method)(*inputs)
            return functional_call(network, dict(zip(weights, before, strict=True)), inputs)

        rows = inputs[:2]
        if compiling:
            like = [first.new_empty(()), *(rows[:1] if self.cib.detach_text else rows)]
            value, *grads = self.opaquely("_fit_critic", inputs, like, once=True)
            return value + sum(((x - x.detach()) * grad).sum() for x, grad in zip(rows, grads, strict=False))
        return self._scored(inputs)

    def run_into_loss(self, inputs: tuple[Tensor, ...], beta: Any, *terms: Tensor) -> tuple[Tensor, Tensor] | None:
        """The critic's bound and the default loss from one node, or None if `run` is needed."""
        is_fitted = type(beta) is float and _torch.is_plain(inputs[0]) and self.cib.training and torch.is_grad_enabled()
        return self._scored(inputs, beta, *terms) if is_fitted else None

    def _scored(self, inputs: tuple[Tensor, ...], *rest: Any) -> Any:
        known = self.once("_fit_critic", inputs)
        again, vars(self)["_again"] = self._again, None
        return known_bound(*inputs[:2], known, again, *rest)

    def _fit_critic(self, rows_v: Tensor, rows_l: Tensor, mask: Tensor) -> list[Tensor]:
        """Returns the bound before the fit, and its gradient for each side that is not a constant."""
        critic, sides = _torch.children(self.cib)["critic"], 1 if self.cib.detach_text else 2
        is_steady = self.in_step and not self.chooses_queue
        if is_steady and (known := self._fit_by_kernels(critic, rows_v, rows_l, mask)):
            return known
        self._prepare(rows_v)
        if self.chooses_queue:
            self.choose_queue(mask.sum())
        if not is_steady and (known := self._fit_by_kernels(critic, rows_v, rows_l, mask)):
            return known
        own = chain(critic.named_parameters(), critic.named_buffers())
        before = {key: x.detach().clone() for key, x in own if not key.startswith("queue.")}  # which can replay a call
        vars(self)["_again"] = partial(score, critic, before, mask)
        rows = [x.detach().requires_grad_(side < sides) for side, x in enumerate((rows_v, rows_l))]
        return self._fit("critic", lambda critic: critic(*rows, mask), rows[:sides])

    def _fit_by_kernels(self, critic: Any, *means: Tensor) -> list[Tensor] | None:
        """None unless the critic is two plain layers that all train."""
        found = type(critic) is Critic and critic.fusable_parameters(torch.float32, means[0].device)
        weights = [x for x in found or () if x is not None and x.requires_grad]
        if not (found and found[0] is None and len(weights) == len(_SHALLOW) and (rate := self.rate)):
            return None
        moments = [moment for each in zip(_SHALLOW, weights, strict=True) for moment in self.moments(*each)]
        queue = (
            [None] * 3 if (own := _torch.children(critic).get("queue")) is None else [own.rows, own.calls, own.drift]
        )
        options = critic.lower, critic.score_cap, not self.cib.detach_text
        values = ops.fit(
            (*means, *weights, *moments, self.critic_step, *queue, *options), rate, _processes.average_in_place
        )
        if values is None:
            return None
        _processes.copy_from_first(x for x in queue if x is not None)
        parts = values["gradients"], values["rows_l"], values["mask"]
        vars(self)["_again"] = partial(score_shallow, weights, *parts, *options[:2])
        return [x for name in ("value", "grad_mean_v", "grad_mean_l") if (x := values[name]) is not None]

    def _fit_density(self, name: str, x: Tensor, y: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Returns the weights before the fit."""
        self._prepare(y)
        before = [weight.detach().clone() for weight in getattr(self.cib, name).parameters()]
        if not (self.recomputes and _torch.in_backward()):
            self._fit(name, lambda density: -density(x.detach(), y.detach(), mask)[2], [])
        return before

    _fit_density_v, _fit_density_l = partialmethod(_fit_density, "density_v"), partialmethod(_fit_density, "density_l")

    def compare_scales(self, *tokens: Any) -> list[Tensor]:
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
        network = getattr(self.cib, name)
        weights = {key: x for key, x in network.named_parameters(name) if x.requires_grad and self.rate}
        with _torch.own_graph():
            value, wanted = objective(network), [*inputs, *weights.values()]
            grads = torch.autograd.grad(value, wanted, materialize_grads=True) if wanted else ()
        if weights:
            step, own = getattr(self, f"{name}_step"), [grad.contiguous() for grad in grads[len(inputs) :]]
            if _processes.count() > 1:  # with the ending of the kernels' gradient, since another process may use them
                own = _processes.average([*own, (value.detach() * 0 + (value != 0)).to(own[0]), step.to(own[0])])[:-2]
            moments = [self.moments(*each) for each in weights.items()]
            _adam.ascend(list(weights.values()), own, moments, step, self.rate)
        if _processes.count() > 1:  # as DDP does, so that one process's state resumes them all
            fixed = {*weights, f"{name}.queue.format_version"}
            _processes.copy_from_first(
                x for key, x in network.state_dict(prefix=f"{name}.").items() if key not in fixed
            )
        return [value.detach(), *grads[: len(inputs)]]


@cache
def moment_names(weight: str) -> tuple[str, str]:
    stem = weight.replace(".", "_")
    return f"{stem}_exp_avg", f"{stem}_exp_avg_sq"
