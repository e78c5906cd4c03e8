"""What every estimator shares: the state-dict version, argument checks and the handling of padding."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from .._formats import version_state


class Estimator(nn.Module):
    """A module whose parameters serve an estimate, not the task. `param_groups` looks for this class."""

    format_version: Tensor

    def __init__(self) -> None:
        super().__init__()
        version_state(self)


def check_size(name: str, value: int, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_number(name: str, value: float, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'at least' if allow_zero else 'above'} 0, got {value}")
    return float(value)


def check_range(name: str, value: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(value, (tuple, list)) or len(value) != 2 or not all(isinstance(v, Real) for v in value):
        raise TypeError(f"{name} must be a pair of numbers (low, high), got {value!r}")
    low, high = value
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be finite with low < high, got {value!r}")
    return float(low), float(high)


def check_rows(name: str, rows: Tensor, axes: str, width: int, width_name: str) -> None:
    """Check that `rows` is a floating-point tensor with one axis for each letter of `axes`, then `width` features."""
    if not isinstance(rows, Tensor) or not rows.is_floating_point():
        found = rows.dtype if isinstance(rows, Tensor) else type(rows).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {found}")
    if rows.dim() != len(axes) + 1 or rows.shape[-1] != width:
        raise ValueError(
            f"{name} must have shape [{', '.join(axes)}, {width}] ({width_name}={width}), got {list(rows.shape)}"
        )


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")


def check_same_rows(name: str, rows: Tensor, other_name: str, other: Tensor) -> None:
    if rows.shape[:-1] != other.shape[:-1]:
        raise ValueError(
            f"{name} must have one row for each row of {other_name}, "
            f"got shapes {list(rows.shape)} and {list(other.shape)}"
        )
    check_device(name, rows, other_name, other)


def boolean_mask(name: str, mask: Tensor | None, rows_name: str, rows: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.is_complex():
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a bool or integer tensor (nonzero = real), got {found}")
    if mask.shape != rows.shape[:-1]:
        raise ValueError(f"{name} must have shape {list(rows.shape[:-1])} to fit {rows_name}, got {list(mask.shape)}")
    check_device(name, mask, rows_name, rows)
    return mask.bool()


def zero_padding(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Padding may hold NaN, and a layer's backward pass would multiply it by its zero gradient."""
    return rows if mask is None else torch.where(mask.unsqueeze(-1), rows, 0)


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the real entries, or 0 if there are none."""
    if mask is None:
        return values.sum() / max(values.numel(), 1)
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Keep small layers in their own dtype: gradients scaled by beta underflow float16, and casts cost launches."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
