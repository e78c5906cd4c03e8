"""How an op is described to the registry."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

# Pair-by-pair matrices are kept for backward up to this size, and recomputed in tiles beyond it.
KEEP_BYTES = 256 * 2**20


class Slot(NamedTuple):
    """An output's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype


Arguments = SimpleNamespace  # an op's, by name, and `dtype`: that of its sums and results
Layout = dict[str, Slot | None]  # None is state that this call does without: the op returns an empty tensor
Values = dict[str, Any]  # what a kernel reads and writes, by the names in csrc/common/kernels.h
Kernel = Callable[[Values, torch.device], None]


def kept(shape: tuple[int, ...], dtype: torch.dtype) -> Slot | None:
    return Slot(shape, dtype) if math.prod(shape) * dtype.itemsize <= KEEP_BYTES else None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """An op takes its inputs, masks and options, and returns its results, flags and state, each in the order given.

    The backward kernel also gets `grad_<result>` for each result, and writes `grad_<input>` for each input.
    """

    name: str
    inputs: tuple[str, ...]  # floating tensors; a trailing "?" marks an optional one
    masks: tuple[str, ...] = ()  # optional integer tensors
    options: tuple[str, ...] = ()  # as in a schema: "str reduction"
    results: tuple[str, ...] = ("value",)
    flags: tuple[str, ...] = ()  # results without a gradient
    state: tuple[str, ...] = ()  # for the backward kernel
    check: Callable[..., None]  # takes the op's arguments
    reference: Callable[..., Any]  # takes them by name, on devices without kernels and for higher derivatives
    layout: Callable[[Arguments], Layout]
    forward: Kernel
    backward: Kernel
    constants: Callable[[Arguments], Values] = lambda arguments: {}  # what else the kernels read

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of trailing arguments that stored programs lack
    unchecked: tuple[str, ...] = ()  # options that only the kernels read, whose every value shares one plan
    # Inputs and masks whose number of rows no output's shape follows but a gradient's, and that `check` only compares
    # with each other's. Batches of every length then share one plan.
    any_length: tuple[str, ...] = ()
    in_workspace: tuple[str, ...] = ()  # tensors that only native code touches, all in the state "workspace"
    made_by_kernels: frozenset[str] = frozenset()  # outputs and gradients that need not be allocated for them
    reaches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for a result of only some inputs: those

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name.rstrip("?") for name in self.inputs)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return self.input_names + self.masks

    @property
    def argument_names(self) -> tuple[str, ...]:
        return self.tensor_names + tuple(option.split()[1] for option in self.options)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.results + self.flags + self.state


def gradient_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"grad_{name}" for name in names)
