"""The critic's linear layers on a CPU, each by the fastest of three ways.

A few rows take csrc/cpu/linear.cpp. More take oneDNN on AMD processors, where it beats the MKL that torch would use.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext import _torch
from cibext.ops import _native

_USE_ONEDNN = _native.AMD and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_MOST_ONEDNN_ROWS = 2**63 if "avx512" in _native.CPU_ISAS else 63  # without AVX-512, MKL catches up there
_LEAST_WORK = 2**22  # multiply-adds; below this, oneDNN's extra call costs more than it saves
_FEW_ROWS, _LEAST_WEIGHT = 16, 2**17


def _has_memory(*tensors: Tensor) -> bool:
    """Not a subclass, a sharded or freed weight, or a wrapper of torch.func."""
    try:
        return _native.signature(tensors, (Tensor, torch.nn.Parameter), bytes(len(tensors))) is not None
    except RuntimeError:
        return False


def _launch(name: str, **tensors: Tensor | None) -> None:
    getattr(_native._cpu, name)(
        tensors | {"layouts": {}, "any_length": frozenset()}, torch.get_num_threads(), 0, 0, None
    )


def _is_plain(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cpu and rows.dtype is weight.dtype is torch.float32 and weight.is_contiguous()


def _suits_kernel(rows: Tensor, weight: Tensor) -> bool:
    return (
        weight.numel() >= _LEAST_WEIGHT
        and not _native.REFERENCE
        and 0 < rows.shape[0] <= _FEW_ROWS
        and _is_plain(rows, weight)
        and weight.is_cpu
        and rows.shape[1:] == weight.shape[1:]
        and _has_memory(rows, weight)
    )


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        _USE_ONEDNN
        and rows.shape[0] * weight.numel() >= _LEAST_WORK
        and rows.shape[0] <= _MOST_ONEDNN_ROWS
        and _is_plain(rows, weight)
    )


def product(rows: Tensor, weight: Tensor, bias: Tensor | None, kernel: bool = True) -> Tensor:
    """`F.linear` of [N, D] rows, where no gradient is recorded. Without `kernel`, it uses only torch's own ops."""
    if kernel and _suits_kernel(rows, weight):
        output = rows.new_empty(len(rows), len(weight))
        _launch("linear_forward", rows=rows.contiguous(), weight=weight, output=output)
        return output if bias is None else output.add_(bias)
    if _suits_onednn(rows, weight) and (bias is None or bias.is_contiguous()):
        return _torch.onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def gradients(
    grad: Tensor, rows: Tensor, weight: Tensor, needed: Sequence[Any], kernel: bool = True
) -> tuple[Any, Any, Any]:
    """Those of `product`'s rows, weight and bias that are needed."""
    for_rows, for_weight, for_bias = needed
    grad_bias = grad.sum(0) if for_bias else None
    kernel = kernel and _suits_kernel(rows, weight) and _has_memory(grad)
    # Neither of the two has a derivative, or takes a batch of gradients.
    if (kernel or _suits_onednn(rows, weight)) and not (
        torch.is_grad_enabled() or _torch.in_transform() or _torch.in_forward_mode() or _torch.is_batched(grad)
    ):
        if kernel:
            rows = rows.contiguous()
            found = {
                "grad_rows": torch.empty_like(rows),
                "grad_weight": torch.empty_like(weight) if for_weight else None,
            }
            _launch("linear_backward", grad_output=grad.contiguous(), rows=rows, weight=weight, **found)
            return found["grad_rows"] if for_rows else None, found["grad_weight"], grad_bias
        # On an operand with gaps between its rows, oneDNN is a hundred times slower.
        grad_rows = _torch.onednn_linear(grad, weight.T, None) if for_rows else None
        return grad_rows, _torch.onednn_linear(grad.T, rows.contiguous().T, None) if for_weight else None, grad_bias
    return grad.mm(weight) if for_rows else None, grad.T.mm(rows) if for_weight else None, grad_bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, kernel: bool) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.kernel = kernel
        return product(rows, weight, bias, kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, weight = ctx.saved_tensors
        return *gradients(grad, rows, weight, ctx.needs_input_grad[:3], ctx.kernel), None


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, *, kernel: bool = True) -> Tensor:
    """`F.linear`."""
    if _torch.is_unobserved() and rows.dim() == 2 and (_suits_onednn(rows, weight) or _suits_kernel(rows, weight)):
        return _Linear.apply(rows, weight, bias, kernel)
    return F.linear(rows, weight, bias)
