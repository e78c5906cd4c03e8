"""The derivatives that the kernels lack, taken through an op's plain PyTorch reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cibext.ops._spec import Spec


def gradients(spec: Spec, grads: Sequence[Tensor | None], args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    """What the backward kernel gives: for each input its gradient, or None if it is not `needed`."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        args = _own_nodes(args)
        results = spec.reference(**dict(zip(spec.argument_names, args, strict=True)))
    results = [results] if isinstance(results, Tensor) else results[: len(grads)]
    return _pulled_back(results, grads, args[: len(needed)], needed, differentiable)


def second_gradients(
    spec: Spec, upstream: Sequence[Tensor | None], args: Sequence[Any], wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """The gradients of the backward op, which took `args`, for the gradients `upstream` of its results."""
    differentiable, needed, count = torch.is_grad_enabled(), args[-1], len(spec.results)
    with torch.enable_grad():
        args = _own_nodes(args)
        first = gradients(spec, args[:count], args[count : count + len(spec.argument_names)], needed)
    first = [gradient for gradient, need in zip(first, needed, strict=True) if need]
    return tuple(_pulled_back(first, upstream, args, wanted, differentiable))


def _own_nodes(args: Sequence[Any]) -> list[Any]:
    """So that each argument gets its own gradient alone, also if another is the same tensor or was made from it."""
    return [x.view_as(x) if isinstance(x, Tensor) and x.requires_grad else x for x in args]


def _pulled_back(
    outputs: Sequence[Tensor], grads: Sequence[Any], inputs: Sequence[Any], needed: Sequence[bool], differentiable: bool
) -> list[Any]:
    used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and y.requires_grad]
    asked = [x for x, need in zip(inputs, needed, strict=True) if need]
    found: Any = [None] * len(asked)
    if used:
        ys, upstream = zip(*used, strict=True)
        found = torch.autograd.grad(ys, asked, upstream, create_graph=differentiable, allow_unused=True)
    found = iter([torch.zeros_like(x) if grad is None else grad for x, grad in zip(asked, found, strict=True)])
    return [next(found) if need else None for need in needed]
