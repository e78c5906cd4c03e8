"""Finding and changing a field of whatever a module returns: a tensor, a mapping, a tuple or a dataclass."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _fields(output: Any) -> dict[Any, Any]:
    if isinstance(output, Tensor):
        return {0: output}
    if isinstance(output, Mapping):
        return dict(output.items())
    if isinstance(output, (tuple, list)):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return dict(getattr(output, "__dict__", {}))


def _replace(output: Any, key: Any, value: Tensor) -> Any:
    if isinstance(output, Tensor):
        return value
    if isinstance(output, dict):
        output[key] = value
        return output
    if isinstance(output, Mapping):
        return {**output, key: value}
    if hasattr(output, "_replace"):
        return type(output)(*[value if name == key else x for name, x in zip(output._fields, output, strict=True)])
    if isinstance(output, (tuple, list)):
        return type(output)([*output[:key], value, *output[key + 1 :]])
    output = copy.copy(output)
    object.__setattr__(output, key, value)  # a dataclass may be frozen
    return output


def swap(output: Any, old: Tensor, new: Tensor) -> Any:
    """`output` with `new` in place of its field `old`."""
    return _replace(output, next(key for key, value in _fields(output).items() if value is old), new)


def find_loss(output: Any) -> tuple[Any, Tensor | None]:
    """The key and value of the field named "loss", or of a leading scalar where the fields have no names."""
    fields = _fields(output)
    if isinstance(fields.get("loss"), Tensor):
        return "loss", fields["loss"]
    first = fields.get(0)
    return 0, first if isinstance(first, Tensor) and first.dim() == 0 and first.is_floating_point() else None


def add_loss(output: Any, extra: Tensor) -> Any:
    """`output` with `extra` added to its loss, which `find_loss` must have found."""
    key, loss = find_loss(output)
    assert loss is not None
    if loss.numel() != 1:
        raise ValueError(
            f"The model's loss has shape {list(loss.shape)}, so the regulariser's weight would depend on how it is "
            "reduced. Attach with add_to_loss=False and add handle.output.loss to the reduced loss."
        )
    return _replace(output, key, loss + extra.to(loss.device))


def first_with_grad(output: Any) -> tuple[Any, Tensor | None]:
    """The key and value of the first field that requires a gradient."""
    fields = _fields(output).items()
    return next(((key, value) for key, value in fields if isinstance(value, Tensor) and value.requires_grad), (0, None))


def link(output: Any, extra: Tensor) -> Any:
    """`output` with the same values, but with `extra` in its autograd graph at zero weight.

    DDP and FSDP look for the parameters in use by walking back from the output. Without the link they count those that
    only the regulariser uses as unused, and fail when their gradient arrives.
    """
    key, value = first_with_grad(output)
    return output if value is None else _replace(output, key, _Link.apply(value, extra.to(value.device)))


class _Link(torch.autograd.Function):
    """The identity, without a copy: the field may be the logits."""

    @staticmethod
    def forward(value: Tensor, extra: Tensor) -> Tensor:
        # Not a view, which could not be changed in place. The compiler takes an alias for one, and elides a copy.
        return value.clone() if torch.compiler.is_compiling() else value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.dtype = inputs[1].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_zeros((), dtype=ctx.dtype)
