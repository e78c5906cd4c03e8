"""Which weights the regulariser's gradient reaches, observed in the backward pass that runs anyway.

A second backward pass on the regulariser alone would be simpler, but DDP, FSDP, DeepSpeed and re-entrant checkpoints
each allow only one. So the graph before the tap is listed, and hooks record the gradients that arrive in it. A node
written in Python may run a backward pass of its own, as every re-entrant checkpointing function does. Its weights are
in no graph yet, so a weight counts as well if its gradient arrives while such a node runs.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_hook

from ... import _torch
from ..._adapters import Tokens

Weights = set[nn.Parameter]


class Outcome(NamedTuple):
    """Of one backward pass."""

    upstream: tuple[Weights, Weights]  # for each side, the weights before the tap that got a gradient
    changed: Weights  # those with a nonzero gradient, on a side where the regulariser's own was nonzero
    weighted: bool  # whether `loss` had a nonzero factor, beta included
    complete: bool  # whether both sides had tokens


class GradientPaths:
    """One forward pass and its backward pass. It holds no node or activation, since their hooks hold it.

    Args:
        words: if one sequence holds both sides, the weights that only its text rows come from.
        neither: weights of rows that belong to neither side.
    """

    def __init__(self, model: nn.Module, tokens: Tokens, words: Weights | None, neither: Weights) -> None:
        self._model, self._words, self._neither = model, words, neither
        self._listed: tuple[Weights, Weights] = set(), set()
        self._hidden = [False, False]  # whether a Python node lies before the side
        self._running: list[int] = []  # the sides of the Python nodes that are running
        self._upstream: tuple[Weights, Weights] = set(), set()
        self._nonzero: dict[nn.Parameter, Any] = {}
        self._active: list[Any] = [False, False]
        self._weighted: Any = False
        self._masks = tokens.mask_v, tokens.mask_l
        self._placed: dict[Any, Any] = {}
        self._done: Callable[[Outcome], None] | None = None
        for side, tensor in enumerate(tokens[:2]):
            self._list(side, tensor)

    def possible(self) -> tuple[bool, bool]:
        """For each side, false if it is already certain to reach no weight."""
        visual, text = (
            self._hidden[side] or any(self._counts(side, weight) for weight in self._listed[side]) for side in (0, 1)
        )
        return visual, text if self._words is None else any(weight.requires_grad for weight in self._words)

    def watch(self, tokens: Tokens, done: Callable[[Outcome], None]) -> Tokens:
        """Views for the regulariser to read, which get its gradient alone. `done` is called as backward ends."""
        self._done = done
        visual = tokens.t_v.view_as(tokens.t_v)
        text = visual if tokens.t_l is tokens.t_v else tokens.t_l.view_as(tokens.t_l)
        for side, view in enumerate((visual, text)):
            if view.requires_grad:
                view.register_hook(partial(self._on_tokens, side))
        return tokens._replace(t_v=visual, t_l=text)

    def watch_loss(self, loss: Tensor, beta: float | Tensor) -> None:
        def on_loss(grad: Tensor | None) -> None:
            self._weighted = grad is not None and grad * beta != 0

        if loss.requires_grad:
            loss.register_hook(on_loss)

    def close(self) -> None:
        self._done = None
        while self._placed:
            self._placed.popitem()[1].remove()

    def _list(self, side: int, tensor: Tensor) -> None:
        stack: list[Any] = [torch.autograd.graph.get_gradient_edge(tensor).node] if tensor.requires_grad else []
        visited = set()
        while stack:
            node = stack.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            # Not any leaf: for checkpointing, transformers makes the output of frozen embeddings require a gradient.
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                self._listed[side].add(leaf)
            elif isinstance(node, BackwardCFunction):
                self._hidden[side] = True
                node.register_prehook(partial(self._enter, side))  # type: ignore[attr-defined]
                node.register_hook(partial(self._leave, side))  # type: ignore[attr-defined]
            stack.extend(parent for parent, _ in node.next_functions)

    def _counts(self, side: int, weight: nn.Parameter) -> bool:
        return weight not in self._neither and (self._words is None or (weight in self._words) == (side == 1))

    def _on_tokens(self, side: int, grad: Tensor | None) -> None:
        if type(grad) is not Tensor or grad.is_meta or self._done is None or not _torch.in_whole_backward():
            return
        rows, mask = grad.any(-1), self._masks[side]
        self._active[side] = (rows if mask is None else rows & (mask != 0)).any()
        if not self._placed:
            self._placed["modules"] = register_module_forward_hook(self._on_module)
            self._hook_weights([*self._model.parameters(), *self._listed[0], *self._listed[1]])
            _torch.after_backward(finish := partial(self._finish))
            weakref.finalize(finish, self.close)  # a backward pass that fails drops it uncalled

    def _enter(self, side: int, *_: Any) -> None:
        self._running.append(side)

    def _leave(self, side: int, *_: Any) -> None:
        self._running.remove(side)

    def _on_module(self, module: nn.Module, *_: Any) -> None:
        """FSDP lends a module its whole weights only while it runs."""
        if not torch.compiler.is_compiling() and self._running:
            self._hook_weights(module.parameters())

    def _hook_weights(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            if weight.requires_grad and weight not in self._placed:
                self._placed[weight] = weight.register_hook(partial(self._on_weight, weight))

    def _on_weight(self, weight: nn.Parameter, grad: Any) -> None:
        for side in (0, 1):
            if grad is not None and (side in self._running or weight in self._listed[side]):
                local = grad.to_local() if hasattr(grad, "to_local") else grad
                self._nonzero[weight] = (local.is_sparse or local.any()) | self._nonzero.get(weight, False)
                if self._counts(side, weight):
                    self._upstream[side].add(weight)

    def _finish(self) -> None:
        done = self._done
        self.close()
        if done is None:
            return
        filled = [mask is None or mask.any() for mask in self._masks]
        weighted, *flags = _read([self._weighted, *filled, *self._active, *self._nonzero.values()])
        complete, active, nonzero = all(flags[:2]), flags[2:4], dict(zip(self._nonzero, flags[4:], strict=True))
        changed = {weight for side in (0, 1) for weight in self._upstream[side] if active[side] and nonzero[weight]}
        done(Outcome(self._upstream, changed, weighted, complete))


def _read(flags: list[Any]) -> list[bool]:
    """Booleans and tensors on any devices, with one wait."""
    device = next(flag.device for flag in flags if isinstance(flag, Tensor))
    joined = torch.stack([torch.as_tensor(flag, device=device).reshape(()) for flag in flags])
    return joined.cpu().numpy().tolist()
