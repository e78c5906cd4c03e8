"""The user's graph's node for a bound whose value and gradients the critic's fit has already found."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .. import _torch, ops
from ..nn import fold


class _Known(torch.autograd.Function):
    """Takes both sides' rows, the value with its gradients, and `again`, with which a higher derivative computes it.

    Given beta and the other three terms, it also returns the loss, which spares autograd four nodes.
    """

    @staticmethod
    def forward(
        ctx: Any, rows_v: Tensor, rows_l: Tensor, known: list[Tensor], again: Callable[..., Tensor], *rest: Any
    ) -> Any:
        ctx.save_for_backward(rows_v, rows_l)
        ctx.set_materialize_grads(False)
        ctx.grads, ctx.again = known[1:], again
        if not rest:
            return known[0].clone()
        ctx.beta, upper_v, upper_l, skl = rest
        return known[0].clone(), (upper_v + upper_l).sub_(known[0]).add_(skl).mul_(ctx.beta)

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_loss: Tensor | None = None) -> tuple[Tensor | None, ...]:
        grads, needed, found = ctx.grads, ctx.needs_input_grad, [None] * len(ctx.needs_input_grad)
        if grad_loss is not None:
            found[-3:] = [pull := grad_loss * ctx.beta] * 3
            grad = -pull if grad is None else grad - pull
        if torch.is_grad_enabled():
            rows = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in ctx.saved_tensors]
            grads = torch.autograd.grad(ctx.again(*rows), rows, create_graph=True, materialize_grads=True)
        for side, x in enumerate(grads):
            found[side] = grad * x if needed[side] and grad is not None else None
        return tuple(found)


known_bound = _torch.bare_apply(_Known)


def score(critic: nn.Module, state: dict[str, Tensor], mask: Tensor, rows_v: Tensor, rows_l: Tensor) -> Tensor:
    return functional_call(critic, {key: x.clone() for key, x in state.items()}, (rows_v, rows_l, mask))


def score_shallow(
    like: list[Tensor], flat: Tensor, queued: Tensor, mask: Tensor, lower: str, cap: float | None, *rows: Tensor
) -> Tensor:
    """From what `ops.fit` left: the weights before its step, end to end, and the rows that it scored."""
    parts = flat[:-2].split([x.numel() for x in like])
    weight_v, bias_v, weight_l, weight, bias = (part.view(x.shape) for part, x in zip(parts, like, strict=True))
    visual, text = (fold(x, None, layer.shape[1])[0] for x, layer in zip(rows, (weight_v, weight_l), strict=True))
    a, b = visual @ weight_v.T + bias_v, torch.cat([text, queued[len(text) :]]) @ weight_l.T
    return ops.concat_bound(lower, a, b, weight[0], bias, mask, cap, "mean")
