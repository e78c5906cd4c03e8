"""Argument checks, shared by the native ops, their reference implementations and the modules."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ._bounds import BOUNDS

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MASKS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MASKS += (torch.uint16, torch.uint32, torch.uint64)  # type: ignore[assignment]
_OF_GROUPS = ("mean", "none", "rows")  # the reductions of the Gaussian ops


def size(name: str, value: int, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def sizes(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None:
            size(name, value)


def number(name: str, value: float, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'at least' if allow_zero else 'above'} 0, got {value}")
    return float(value)


def interval(name: str, value: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(value, (tuple, list)) or len(value) != 2 or not all(isinstance(v, Real) for v in value):
        raise TypeError(f"{name} must be a pair of numbers (low, high), got {value!r}")
    low, high = value
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be finite with low < high, got {value!r}")
    return float(low), float(high)


def same_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise ValueError(f"{name} is on {x.device}, but {other_name} is on {other.device}")


def rows(name: str, x: Any, axes: str, width: int, width_name: str) -> None:
    """Check that `x` is a floating-point tensor with one axis for each letter of `axes`, then `width` features."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.dim() != len(axes) + 1 or x.shape[-1] != width:
        raise ValueError(
            f"{name} must have shape [{', '.join(axes)}, {width}] ({width_name}={width}), got {list(x.shape)}"
        )


def same_rows(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.shape[:-1] != other.shape[:-1]:
        raise ValueError(
            f"{name} must have one row for each row of {other_name}, got shapes {list(x.shape)} and {list(other.shape)}"
        )
    same_device(name, x, other_name, other)


def integers(name: str, x: Any, count: int | None = None) -> None:
    if not isinstance(x, Tensor) or x.dtype not in MASKS:
        raise TypeError(f"{name} must be an integer tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.dim() != 1 or count not in (None, len(x)):
        raise ValueError(f"{name} must be [{count or 'B'}], one per row, got {list(x.shape)}")


def boolean_mask(name: str, mask: Any, x: Tensor) -> Tensor | None:
    _mask(name, mask, x)
    return None if mask is None else mask.bool()


def _dense(name: str, x: Any, first: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'nested' if x.is_nested else x.layout}")
    same_device(name, x, "the first argument", first)


def _floating(name: str, x: Any, first: Any) -> None:
    _dense(name, x, first)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")


def _rows(name: str, x: Any, first: Any, ranks: tuple[int, ...], layout: str) -> None:
    _floating(name, x, first)
    if x.dim() not in ranks or x.shape[-1] == 0:
        raise ValueError(f"{name} must have shape {layout} with at least one feature, not {list(x.shape)}")


def _groups(name: str, x: Any, first: Any) -> None:
    _rows(name, x, first, (2, 3), "[G, N, D] or [N, D]")


def _like(name: str, x: Any, other_name: str, other: Tensor) -> None:
    if x is None:
        return
    _floating(name, x, other)
    if x.shape != other.shape:
        raise ValueError(f"{name} must have the shape of {other_name}, {list(other.shape)}, not {list(x.shape)}")


def _mask(name: str, mask: Any, rows: Tensor) -> None:
    if mask is None:
        return
    _dense(name, mask, rows)
    if mask.dtype not in MASKS:
        raise TypeError(f"{name} must be bool or integer (nonzero = real), not {mask.dtype}")
    if mask.shape != rows.shape[:-1]:
        raise ValueError(f"{name} must have shape {list(rows.shape[:-1])}, one entry a row, not {list(mask.shape)}")


def reduction(given: Any, choices: tuple[str, ...] = ("mean", "rows")) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, choices))}, not {given!r}")


def upper_bound(t: Any, mu: Any, logvar: Any, mask: Any, reduce: Any) -> None:
    _groups("t", t, t)
    _like("mu", mu, "t", t)
    _like("logvar", logvar, "t", t)
    _mask("mask", mask, t)
    reduction(reduce, _OF_GROUPS)


def gaussian_skl(mu_p: Any, logvar_p: Any, mu_q: Any, logvar_q: Any, mask: Any, reduce: Any) -> None:
    gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, None, None, reduce)
    _like("mu_q", mu_q, "mu_p", mu_p)
    _mask("mask", mask, mu_p)


def gaussian_skl_pairs(
    mu_p: Any, logvar_p: Any, mu_q: Any, logvar_q: Any, mask_p: Any, mask_q: Any, reduce: Any
) -> None:
    _groups("mu_p", mu_p, mu_p)
    _groups("mu_q", mu_q, mu_p)
    if mu_q.shape[:-2] != mu_p.shape[:-2] or mu_q.shape[-1] != mu_p.shape[-1]:
        raise ValueError(f"mu_q must have the groups and width of mu_p, {list(mu_p.shape)}, not {list(mu_q.shape)}")
    _like("logvar_p", logvar_p, "mu_p", mu_p)
    _like("logvar_q", logvar_q, "mu_q", mu_q)
    _mask("mask_p", mask_p, mu_p)
    _mask("mask_q", mask_q, mu_q)
    reduction(reduce, _OF_GROUPS)


def cu_seqlens(boundaries: Any, first: Tensor) -> None:
    _dense("cu_seqlens", boundaries, first)
    if boundaries.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, not {boundaries.dtype}")
    if boundaries.dim() != 1 or boundaries.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have shape [samples + 1], with a sample, not {list(boundaries.shape)}")


def token_terms(t_v: Any, t_l: Any, mask_v: Any, mask_l: Any, boundaries: Any, normalize: Any) -> None:
    _rows("t_v", t_v, t_v, (3,), "[B, K, d]")
    if t_l is None:
        t_l = t_v
    _rows("t_l", t_l, t_v, (3,), "[B, L, d]")
    if t_l.shape[0] != t_v.shape[0]:
        raise ValueError(f"t_l must have the batch size of t_v, {t_v.shape[0]}, not {t_l.shape[0]}")
    _mask("mask_v", mask_v, t_v)
    _mask("mask_l", mask_l, t_l)
    if boundaries is not None:
        cu_seqlens(boundaries, t_v)
        if t_v.shape[0] != 1 or t_l.shape[1] != t_v.shape[1]:
            raise ValueError(
                f"cu_seqlens needs t_v and t_l to be the same positions of one row, not {list(t_v.shape)} and "
                f"{list(t_l.shape)}"
            )


def layer(name: str, weight: Any, bias_name: str, bias: Any, width: int, dtype: torch.dtype, first: Tensor) -> int:
    """Checks a linear layer for rows of this width and dtype, and returns the width of its output."""
    _rows(name, weight, first, (2,), f"[outputs, {width}]")
    if weight.shape[1] != width or weight.shape[0] == 0 or weight.dtype is not dtype:
        raise ValueError(f"{name} must be {dtype} of shape [outputs, {width}], not {weight.dtype} {list(weight.shape)}")
    if bias is not None:
        _floating(bias_name, bias, first)
        if bias.shape != weight.shape[:1] or bias.dtype is not dtype:
            raise ValueError(f"{bias_name} must be {dtype} of shape [{weight.shape[0]}], to fit {name}")
    return weight.shape[0]


def critic_scores(a: Any, b: Any, weight: Any, bias: Any) -> None:
    _rows("a", a, a, (2,), "[N, H]")
    _floating("b", b, a)
    _floating("weight", weight, a)
    hidden = a.shape[1]
    if b.dim() != 2 or b.shape[1] != hidden:
        raise ValueError(f"b must have shape [rows, {hidden}], as wide as a, not {list(b.shape)}")
    if weight.shape != (hidden,):
        raise ValueError(f"weight must have shape [{hidden}], not {list(weight.shape)}")
    if bias is not None:
        _floating("bias", bias, a)
        if bias.numel() != 1:
            raise ValueError(f"bias must have one element, not shape {list(bias.shape)}")


def critic_bound(a: Any, b: Any, weight: Any, bias: Any, mask: Any, cap: Any) -> None:
    critic_scores(a, b, weight, bias)
    _columns(a, b, mask)
    score_cap(cap)


def _columns(a: Tensor, b: Tensor, mask: Any) -> None:
    if b.shape[0] < a.shape[0]:
        raise ValueError(f"b must have a row for each of the {a.shape[0]} rows of a, not only {b.shape[0]}")
    if isinstance(mask, Tensor) and mask.shape == a.shape[:1] != b.shape[:1]:
        raise ValueError(f"b has {b.shape[0]} rows, so mask must have as many entries, not the {a.shape[0]} of a")
    _mask("mask", mask, b)


def score_bound(scores: Any, bound: Any, mask: Any, cap: Any, reduce: Any) -> None:
    _floating("scores", scores, scores)
    if scores.dim() != 2 or scores.shape[1] < scores.shape[0]:
        raise ValueError(f"scores must have shape [N, M] with M ≥ N, not {list(scores.shape)}")
    if not isinstance(bound, str) or bound not in BOUNDS:
        raise ValueError(f"bound must be one of {', '.join(map(repr, BOUNDS))}, not {bound!r}")
    _mask("mask", mask, scores if isinstance(mask, Tensor) and mask.shape == scores.shape[:1] else scores.T)
    score_cap(cap)
    reduction(reduce)


def row_terms(scores: Any, mask: Any, softplus: Any, cap: Any) -> None:
    score_bound(scores, "nwj", None, cap, "mean")
    _mask("mask", mask, scores.T)
    if scores.dtype != result_dtype(scores):
        raise TypeError(f"scores must be float32 or float64, not {scores.dtype}")


def row_bound(matched: Any, others: Any, mask: Any, columns: Any, bound: Any, reduce: Any) -> None:
    _like("others", others, "matched", matched)
    if matched.dim() != 1 or len(matched) > columns or not matched.dtype == others.dtype == result_dtype(matched):
        raise ValueError(f"matched and others must be float32 or float64, of one axis with at most {columns} entries")
    if mask is not None:
        integers("mask", mask, columns)
        _dense("mask", mask, matched)


def dot_row_terms(a: Any, b: Any, mask: Any, softplus: Any, cap: Any) -> None:
    _rows("a", a, a, (2,), "[N, H]")
    _rows("b", b, a, (2,), "[M, H]")
    if b.shape[1] != a.shape[1]:
        raise ValueError(f"The critic's two sides must be equally wide, not {a.shape[1]} and {b.shape[1]}")
    if not a.dtype == b.dtype == result_dtype(a):
        raise TypeError(f"a and b must both be float32 or both float64, not {a.dtype} and {b.dtype}")
    _columns(a, b, mask)
    score_cap(cap)


def score_cap(cap: Any) -> None:
    if cap is None:
        return
    if isinstance(cap, bool) or not isinstance(cap, (int, float, Real)):
        raise TypeError(f"score_cap must be a number or None, not {type(cap).__name__}")
    if not 1e-12 <= float(cap) <= 1e12:  # well inside float32's range, with S / cap
        raise ValueError(f"score_cap must be positive (from 1e-12 to 1e12), or None for no cap, not {cap}")


def result_dtype(*inputs: Tensor | None) -> torch.dtype:
    """float64 if any input is, else float32: the dtype of every sum and result."""
    for x in inputs:
        if x is not None and x.dtype == torch.float64:
            return torch.float64
    return torch.float32
