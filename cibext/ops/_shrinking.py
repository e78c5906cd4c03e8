"""A small random call that takes the same kernels as a given one: its dtypes, options and, where cheap, its widths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cibext.ops._spec import Arguments, Spec

_ROWS = {1: 1, 32: 8, 128: 72, 256: 136}  # up to so many rows, between the kernels' thresholds, become so many
_MOST_ELEMENTS, _LEAST_WIDTH = 400_000, 40


class Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def shrunk(spec: Spec, given: Arguments) -> tuple[Any, ...]:
    """The op's arguments, with a `Like` for each tensor. Calls of one kind give equal tuples."""
    tensors = {name: x for name in spec.tensor_names if (x := getattr(given, name)) is not None}
    first, has_critic = tensors[spec.input_names[0]], "weight" in tensors
    all_rows = spec.input_names[0] in ("scores", "matched")  # no axis of theirs holds features

    def rows(count: int) -> int:
        if spec.any_length and count > 1:  # later calls, of any length, share this one's plan
            return 72
        return next((small for most, small in _ROWS.items() if count <= most), 72 if spec.name == "l1out" else 264)

    groups = 1 if first.dim() < 3 or len(first) == 1 else 136 if has_critic and len(first) > 128 else 2
    longest = max(rows(x.shape[-2]) if x.dim() > 1 else 1 for name, x in tensors.items() if name in spec.input_names)
    elements = groups * longest * (1 if spec.any_length else longest)
    widest = max(min(_MOST_ELEMENTS // elements, 520 if has_critic else 8192), _LEAST_WIDTH) // 8 * 8
    is_aligned = first.data_ptr() % 16 == 0 and first.stride(max(first.dim() - 2, 0)) % 8 == 0

    def width(count: int) -> int:
        return min(count, widest + count % 8) + (not is_aligned and count % 8 == 0)

    def shape(name: str, sizes: torch.Size) -> tuple[int, ...]:
        if name == "cu_seqlens":
            return (3,)
        if name.endswith(("weight", "bias")):
            return tuple(map(width, sizes))
        features = () if all_rows or name in spec.masks else (width(sizes[-1]),)
        counts = [rows(size) for size in sizes[: len(sizes) - len(features)]]
        return *([groups, *counts[1:]] if first.dim() == 3 else counts), *features

    changed = {name: Like(shape(name, x.shape), x.dtype) for name, x in tensors.items()}
    changed |= {"beta": 1.0, "columns": rows(getattr(given, "columns", 1))}  # type: ignore[dict-item]
    return tuple(changed.get(name, getattr(given, name)) for name in spec.argument_names)


def drawn(spec: Spec, kind: tuple[Any, ...], generator: torch.Generator) -> list[Any]:
    def draw(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name == "cu_seqlens":
            length = kind[0].shape[1]
            return torch.tensor([0, length // 3, length], dtype=dtype)
        if name in spec.masks:
            return (torch.rand(shape, generator=generator) < 0.8).to(dtype)
        is_small = name.endswith("weight") or spec.name == "_dot_row_terms"  # so that scores stay near 1
        return (torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if is_small else 0.5)).to(dtype)

    return [draw(name, *x) if isinstance(x, Like) else x for name, x in zip(spec.argument_names, kind, strict=True)]
