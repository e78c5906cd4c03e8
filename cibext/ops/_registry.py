"""Turns a pair of native kernels into `torch.ops.cibext.<name>` and `<name>_backward`, with fakes and autograd.

Registration is by hand because `torch.library.custom_op` costs twice the host time per call, and answers a
forward-mode derivative with zeros.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cibext import _checks
from cibext.ops._native import launch

# Pair-by-pair matrices are kept for backward up to this size, and recomputed in tiles beyond it.
KEEP_BYTES = 256 * 2**20

Layout = list[tuple[tuple[int, ...], torch.dtype]]  # each output's shape and dtype

_library = torch.library.Library("cibext", "DEF")
_below_autograd = torch._C._AutoDispatchBelowAutograd


@dataclass(frozen=True)
class Spec:
    """An op takes floating inputs, then masks, then at most one option. It returns its results, then its state."""

    name: str
    kernel: str
    inputs: tuple[str, ...]  # a trailing "?" marks an optional one
    masks: tuple[str, ...]
    option: str | None  # as in a schema: "str reduction"
    check: Callable[..., None]  # takes the op's arguments
    layout: Callable[..., Layout]  # takes the result dtype and the op's arguments
    state: tuple[str, ...]
    results: int = 1
    differentiable: int = 1  # the first so many results
    forward_options: Callable[..., tuple[Any, ...]] = lambda *option: ()  # the option, as the kernels take it
    backward_options: Callable[..., tuple[Any, ...]] = lambda *option: ()
    may_drop_state: bool = False  # the last piece of state is empty when it would pass KEEP_BYTES


def is_native(x: Tensor) -> bool:
    return x.is_cpu or x.is_cuda


def kept(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    return shape if math.prod(shape) * dtype.itemsize <= KEEP_BYTES else (0,), dtype


def _refuse_freed(names: Sequence[str], tensors: Sequence[Any]) -> None:
    for name, x in zip(names, tensors, strict=False):
        if x is not None and x.untyped_storage().nbytes() == 0 and x.numel():
            raise ValueError(f"{name} has no memory: its storage was freed, as FSDP does outside a module's forward")


def _readable(x: Tensor | None, dtype: torch.dtype) -> Any:
    """As the kernels read it: adjacent features, and float64 if any input is."""
    if x is None:
        return None
    if dtype is torch.float64:
        x = x.double()
    if x.dim() > 3:  # a one-element bias
        return x.reshape(1)
    return x if x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _refuse_tangents(name: str, args: Sequence[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args):
        raise NotImplementedError(f"cibext.{name} has no forward-mode derivative; its twin in cibext.reference has")


def _register(op: Any, public_name: str, kernel: Callable[..., Any], fake: Callable[..., Any], function: Any) -> None:
    def autograd(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(public_name, args)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            with _below_autograd():
                return op(*args)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"torch.func cannot differentiate cibext.{public_name}: use torch.autograd or cibext.reference"
            )
        return function.apply(*args)

    _library.impl(op, kernel, "CompositeExplicitAutograd")
    _library.impl(op, autograd, "Autograd")
    torch.library.register_fake(op, fake, lib=_library)


def _define(name: str, arguments: Sequence[str], returns: str) -> Any:
    _library.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.cibext, name).default


class _Op:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.floats = len(spec.inputs)
        self.names = [name.rstrip("?") for name in spec.inputs] + list(spec.masks)
        self.tensors = len(self.names)
        self.arguments = [f"Tensor{'?' * name.endswith('?')} {name.rstrip('?')}" for name in spec.inputs]
        self.arguments += [f"Tensor? {name}" for name in spec.masks] + ([spec.option] if spec.option else [])
        self.passed_back = [f"grad_{i}" for i in range(spec.differentiable)] + list(spec.state)
        self.forward_kernel, self.backward_kernel = f"{spec.kernel}_forward", f"{spec.kernel}_backward"

    def layout(self, args: Sequence[Any]) -> Layout:
        self.spec.check(*args)
        return self.spec.layout(_checks.result_dtype(*args[: self.floats]), *args)

    def outputs(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        new = args[0].new_empty
        return tuple([new(shape, dtype=dtype) for shape, dtype in self.layout(args)])

    def state_fields(self, state: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return (*state[:-1], None) if self.spec.may_drop_state and state[-1].numel() == 0 else state

    def fake_forward(self, *args: Any) -> Any:
        outputs = self.outputs(args)
        return outputs if len(outputs) > 1 else outputs[0]

    def forward(self, *args: Any) -> Any:
        outputs = self.outputs(args)
        _refuse_freed(self.names, args)
        dtype = outputs[0].dtype
        fields = [_readable(x, dtype) for x in args[: self.floats]]
        fields += args[self.floats : self.tensors]
        fields += self.spec.forward_options(*args[self.tensors :])
        fields += self.state_fields(outputs)
        launch(self.forward_kernel, args[0].device, fields)
        return outputs if len(outputs) > 1 else outputs[0]

    def fake_backward(self, *args: Any) -> list[Tensor]:
        inputs = args[self.spec.differentiable :]
        return [_empty_like(x) for x, needed in zip(inputs, args[-1], strict=False) if needed]

    def backward(self, *args: Any) -> list[Tensor]:
        """Takes the results' gradients, the forward arguments, the state, and which inputs need a gradient."""
        start = self.spec.differentiable
        grads, inputs, state = args[:start], args[start : start + self.floats], args[start + len(self.arguments) : -1]
        layout, device = self.layout(args[start : start + len(self.arguments)]), inputs[0].device
        _refuse_freed(self.names, args[start:])
        _refuse_freed(self.passed_back, grads + state)
        expected = layout[:start] + layout[self.spec.results :]
        for name, x, (shape, dtype) in zip(self.passed_back, grads + state, expected, strict=True):
            if x is not None and (x.shape != shape or x.dtype is not dtype or x.device != device):
                raise ValueError(f"{name} must be {dtype} of shape {list(shape)} on {device}, as forward made it")
        dtype = layout[0][1]
        readable = [_readable(x, dtype) for x in inputs]
        results = [_empty_like(x) if needed else None for x, needed in zip(readable, args[-1], strict=True)]
        fields = [_readable(x, dtype) for x in grads] + readable
        fields += args[start + self.floats : start + self.tensors]
        fields += self.spec.backward_options(*args[start + self.tensors : start + len(self.arguments)])
        fields += self.state_fields([x.contiguous() for x in state])
        launch(self.backward_kernel, device, fields + results)
        pairs = zip(results, inputs, strict=True)
        return [
            g if g.dtype is x.dtype and x.dim() <= 3 else g.to(x.dtype).view(x.shape) for g, x in pairs if g is not None
        ]


def define(spec: Spec) -> Callable[..., Any]:
    """Registers the op and its backward op, and returns the former."""
    impl = _Op(spec)
    floats, tensors, differentiable = impl.floats, impl.tensors, spec.differentiable
    outputs = spec.results + len(spec.state)
    forward_op = _define(spec.name, impl.arguments, f"({', '.join(['Tensor'] * outputs)})" if outputs > 1 else "Tensor")
    # Where there are several results, the gradient of one that went unused is None.
    grads = [f"Tensor{'?' * (differentiable > 1)} {name}" for name in impl.passed_back[:differentiable]]
    state = [f"Tensor {name}" for name in spec.state]
    backward_op = _define(f"{spec.name}_backward", [*grads, *impl.arguments, *state, "bool[] needed"], "Tensor[]")

    class Forward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            with _below_autograd():
                result = forward_op(*args)
            ctx.option = args[tensors:]
            ctx.set_materialize_grads(False)
            if outputs == 1:
                ctx.save_for_backward(*args[:tensors])
            else:
                ctx.save_for_backward(*args[:tensors], *result[spec.results :])
                ctx.mark_non_differentiable(*result[differentiable:])
            return result

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            needed, saved = ctx.needs_input_grad, ctx.saved_tensors
            if all(grad is None for grad in grads):
                return (None,) * len(needed)
            args = (*grads[:differentiable], *saved[:tensors], *ctx.option, *saved[tensors:], needed[:floats])
            if torch.is_grad_enabled() or forward_ad._current_level >= 0:
                gradients = iter(backward_op(*args))
            else:
                with _below_autograd():  # saves a round trip through the dispatcher
                    gradients = iter(backward_op(*args))
            return tuple([next(gradients) if need else None for need in needed])

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            with _below_autograd():
                return tuple(backward_op(*args))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            raise NotImplementedError(f"cibext.{spec.name} has no second derivative; its twin in cibext.reference has")

    _register(forward_op, spec.name, impl.forward, impl.fake_forward, Forward)
    _register(backward_op, spec.name, impl.backward, impl.fake_backward, Backward)
    return forward_op
