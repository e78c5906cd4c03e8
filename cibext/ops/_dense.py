"""Linear layers through oneDNN on AMD processors, where it is twice as fast as the MKL that torch would use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext.ops._native import AMD

_USE_ONEDNN = AMD and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_LEAST_WORK = 2**22  # multiply-adds; below this, the extra call costs more than it saves


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # a second derivative, which the oneDNN op does not have
        return F.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight.T) if needed[0] else None,
            _product(grad.T, rows.T) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if (
        _USE_ONEDNN
        and rows.is_cpu
        and not torch.compiler.is_compiling()
        and rows.dtype is weight.dtype is torch.float32
        and rows.dim() == 2
        and rows.shape[0] * weight.numel() >= _LEAST_WORK
        and weight.is_contiguous()
        and (bias is None or bias.is_contiguous())
        and not torch._C._are_functorch_transforms_active()
    ):
        return _Linear.apply(rows, weight, bias)
    return F.linear(rows, weight, bias)
