"""Turns a Spec into a differentiable function, with two ways to the same kernels.

Eager calls on plain tensors go straight to one autograd node. All others, such as those of the compiler, of export, of
a mode or on a tensor subclass, go through `torch.ops.cibext.<name>` and `<name>_backward`. Those are registered by
hand, because `torch.library.custom_op` costs twice the host time, and answers a forward-mode derivative with zeros.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cibext import _torch
from cibext.ops import _derivatives
from cibext.ops._native import is_native
from cibext.ops._plans import Backward, Direction, Forward
from cibext.ops._spec import Spec, gradient_names

_library = torch.library.Library("cibext", "DEF")
_USE_FUNCTIONS = "Call cibext's functions and modules, not the raw op or a program exported from them."


def _refuse_tangents(name: str, args: Sequence[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args):
        raise NotImplementedError(f"torch.ops.cibext.{name} has no forward-mode derivative. {_USE_FUNCTIONS}")


def _declarations(spec: Spec) -> list[str]:
    inputs = [f"Tensor{'?' * name.endswith('?')} {name.rstrip('?')}" for name in spec.inputs]
    return [*inputs, *[f"Tensor? {name}" for name in spec.masks], *spec.options]


def _forward_schema(spec: Spec) -> str:
    arguments = [
        f"{declaration}={spec.defaults[name]}" if name in spec.defaults else declaration
        for name, declaration in zip(spec.argument_names, _declarations(spec), strict=True)
    ]
    returns = ", ".join("Tensor" for _ in spec.output_names)
    return f"{spec.name}({', '.join(arguments)}) -> {f'({returns})' if len(spec.output_names) > 1 else returns}"


def _backward_schema(spec: Spec) -> str:
    # Where there are several results, the gradient of one that went unused is None.
    grads = [f"Tensor{'?' * (len(spec.results) > 1)} {name}" for name in gradient_names(spec.results)]
    arguments = [*grads, *_declarations(spec), *[f"Tensor {name}" for name in spec.state], "bool[] needed"]
    return f"{spec.name}_backward({', '.join(arguments)}) -> Tensor[]"


def _register(schema: str, direction: Direction, with_autograd: Callable[..., Any]) -> Any:
    """Defines one direction as an op. `with_autograd` takes its arguments when any of them requires a gradient."""
    spec = direction.spec
    op = getattr(torch.ops.cibext, _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))).default

    def complete(args: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out trailing arguments that have their defaults, and passes `needed` as a list."""
        left_out = [spec.defaults[name] for name in direction.names[len(args) :]]
        return [tuple(x) if isinstance(x, list) else x for x in args] + left_out

    def kernel(*given: Any) -> Any:
        args = complete(given)
        return direction.outputs(direction.run(direction.cached_plan(args) or direction.plan(args), args))

    def autograd(*args: Any) -> Any:
        if _torch.in_forward_mode():
            _refuse_tangents(spec.name, args)
        if not (torch.is_grad_enabled() and _torch.any_requires_grad(*args)):
            with _torch.below_autograd():
                return op(*args)
        if _torch.in_transform():
            raise NotImplementedError(f"torch.func cannot differentiate torch.ops.cibext.{spec.name}. {_USE_FUNCTIONS}")
        return with_autograd(*complete(args))

    _library.impl(op, kernel, "CompositeExplicitAutograd")
    _library.impl(op, autograd, "Autograd")
    torch.library.register_fake(op, lambda *args: direction.fake(complete(args)), lib=_library)
    return op


def _function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """The name is what a profile and `grad_fn` show."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def define(spec: Spec) -> Callable[..., Any]:
    """Registers the op and its backward op. The function takes all arguments, and returns the results and flags."""
    forward, backward = Forward(spec), Backward(spec)
    input_count, tensor_count, argument_count = map(len, (spec.inputs, spec.tensor_names, spec.argument_names))
    result_count, public_count = len(spec.results), len(spec.results + spec.flags)
    argument_names, public_values = spec.argument_names, itemgetter(*spec.results, *spec.flags)

    def direct_forward(ctx: Any, *args: Any) -> Any:
        """The last argument is the plan."""
        values = forward.run(args[-1], args)
        ctx.options = args[tensor_count:argument_count]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:tensor_count], *map(values.__getitem__, spec.state))
        return public_values(values)

    def dispatched_forward(ctx: Any, *args: Any) -> Any:
        with _torch.below_autograd():
            outputs = forward_op(*args)
        ctx.options = args[tensor_count:]
        ctx.set_materialize_grads(False)
        if isinstance(outputs, Tensor):
            ctx.save_for_backward(*args[:tensor_count])
        else:
            ctx.save_for_backward(*args[:tensor_count], *outputs[public_count:])
            ctx.mark_non_differentiable(*outputs[result_count:])
        return outputs

    def reached(needed: Sequence[bool], grads: Sequence[Tensor | None]) -> tuple[bool, ...]:
        """Leaves out the inputs on which no result with a gradient depends."""
        used = [name for name, grad in zip(spec.results, grads, strict=True) if grad is not None]
        inputs = {name for result in used for name in spec.reaches.get(result, spec.input_names)}
        return tuple([need and name in inputs for name, need in zip(spec.input_names, needed, strict=True)])

    def gradients(ctx: Any, *grads: Tensor | None) -> Any:
        wanted, saved, grads = ctx.needs_input_grad, ctx.saved_tensors, grads[:result_count]
        needed = wanted[:input_count] if grads[0] is not None else reached(wanted[:input_count], grads)
        nothing = (None,) * (len(wanted) - input_count)
        if True not in needed:
            return (None,) * len(wanted)
        args = (*grads, *saved[:tensor_count], *ctx.options, *saved[tensor_count:], needed)
        if _torch.is_unobserved() and not torch.is_grad_enabled() and (plan := backward.cached_plan(args)):
            return backward.gradients(backward.run(plan, args)) + nothing
        if _torch.in_transform() or _torch.in_forward_mode() or any(map(_torch.is_batched, grads)):
            return (*_derivatives.gradients(spec, grads, (*saved[:tensor_count], *ctx.options), needed), *nothing)
        found = iter(backward_op(*args))
        return tuple([next(found) if need else None for need in needed]) + nothing

    def dispatched_backward(ctx: Any, *args: Any) -> Any:
        ctx.others = [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in args])
        ctx.set_materialize_grads(False)
        with _torch.below_autograd():
            return tuple(backward_op(*args))

    def second_derivative(ctx: Any, *grads: Tensor | None) -> Any:
        args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return _derivatives.second_gradients(spec, grads, args, ctx.needs_input_grad)

    label = f"cibext.{spec.name}"
    direct = _torch.bare_apply(_function(label, direct_forward, gradients))
    forward_op = _register(_forward_schema(spec), forward, _function(label, dispatched_forward, gradients).apply)
    differentiable = _function(f"{label}_backward", dispatched_backward, second_derivative)
    backward_op = _register(_backward_schema(spec), backward, differentiable.apply)

    def call(*args: Any) -> Any:
        if _torch.is_unobserved() and (plan := forward.cached_plan(args)):
            return direct(*args, plan)
        spec.check(*args)
        if not is_native(args[0]) or _torch.in_forward_mode() or (_torch.in_transform() and not _torch.only_vmapping()):
            return spec.reference(**dict(zip(argument_names, args, strict=True)))
        outputs = forward_op(*args)
        return outputs if isinstance(outputs, Tensor) else outputs[0] if public_count == 1 else outputs[:public_count]

    return call
