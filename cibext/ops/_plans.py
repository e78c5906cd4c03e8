"""Runs one direction of an op. Arguments are checked and outputs laid out once for each new kind of call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like

from cibext import _checks, _torch
from cibext.ops import _derivatives, _trial
from cibext.ops._native import is_native, signature
from cibext.ops._shrinking import drawn, shrunk
from cibext.ops._spec import Arguments, Kernel, Layout, Slot, Spec, Values, gradient_names

MOST_PLANS = 512  # of one op and direction; more start the cache afresh
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_ALIGNMENT = 64  # bytes
_MOST_AXES = 3  # that a kernel takes

Change = tuple[str, Callable[[Any], Any]]  # a value's name, and what to make of it


@dataclass(slots=True)
class Plan:
    """All of a call that does not depend on its tensors' contents or addresses."""

    device: torch.device
    constants: Values
    by_reference: bool = False  # because the kernels failed their trial
    before: list[Change] = field(default_factory=list)
    outputs: list[tuple[str, Tensor]] = field(default_factory=list)  # a name, and a `empty_model`
    gradients: list[tuple[str, str]] = field(default_factory=list)  # a name, and that of its input
    after: list[Change] = field(default_factory=list)


def _readable(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels read it: adjacent features, and float64 if any input is."""
    if dtype is torch.float64:
        x = x.double()
    if x.dim() > _MOST_AXES:  # a one-element bias
        return x.reshape(1)
    return x if x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


def empty_model(slot: Slot, device: torch.device) -> Tensor:
    """A tensor without memory, from which `empty_like` makes a contiguous one in half the time of `empty`.

    It never has its full size: a plan that settled in the freed space would keep the heap from using that again.
    """
    model = torch.empty(slot.shape if math.prod(slot.shape) <= 1 else (), dtype=slot.dtype, device=device)
    model = model.expand(slot.shape)
    model.untyped_storage().resize_(0)
    return model


def _stand_in(dtype: torch.dtype, device: torch.device, _: None = None) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Direction(ABC):
    """The forward or the backward op, which takes the arguments `names`."""

    def __init__(self, spec: Spec, names: tuple[str, ...], kernel: Kernel) -> None:
        self.spec, self.names, self._kernel = spec, names, kernel
        checked = [name for name in names if name not in spec.unchecked]
        self._checked = itemgetter(*map(names.index, checked))
        self._free_axes = bytes((1 if name in spec.masks else 2) * (name in spec.any_length) for name in checked)
        self._any_length = frozenset(spec.any_length + gradient_names(spec.any_length))
        self._first_input = names.index(spec.input_names[0])
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def cached_plan(self, args: Sequence[Any]) -> Plan | None:
        """None for arguments that need the dispatcher, or that are not even tensors and options."""
        try:
            key = signature(self._checked(args), PLAIN_TENSORS, self._free_axes)
            plan = self._plans.get(key)
        except (RuntimeError, TypeError):  # a tensor without strides or storage; an option without a hash
            return None
        if plan is None and key is not None:
            first = args[self._first_input]
            if not (isinstance(first, Tensor) and is_native(first)):
                return None
            plan = self.plan(args)
            _trial.plan_caches[id(self)] = self._plans
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            if not (plan.by_reference and _trial.is_capturing(plan.device)):
                self._plans[key] = plan
        return plan

    def plan(self, args: Sequence[Any]) -> Plan:
        given = self._by_name(args)
        layout, regions = self._layout(given)
        for name, x in vars(given).items():
            if isinstance(x, Tensor) and x.untyped_storage().nbytes() == 0 and x.numel():
                raise ValueError(
                    f"{name} has no memory: its storage was freed, as FSDP does outside a module's forward"
                )
        plan = Plan(given.device, self.spec.constants(given) | {"layouts": {}, "any_length": self._any_length})
        if _trial.is_due(given.device) and getattr(given, self.spec.input_names[0]).numel():
            kind = shrunk(self.spec, given)
            plan.by_reference = not _trial.trusted(
                self.spec.name, plan.device, kind, partial(_trial_of, self.spec, kind)
            )
        for name, (offset, slot) in regions.items():
            plan.constants[name] = (
                None if slot is None else (offset, torch.empty(slot.shape, dtype=slot.dtype, device="meta"))
            )
        for name in self.spec.input_names + gradient_names(self.spec.results):
            x = getattr(given, name, None)
            if x is not None and (
                x.dim() > _MOST_AXES
                or not (x.is_contiguous() or x.stride(-1) == 1)
                or (given.dtype is torch.float64 and x.dtype is not torch.float64)
            ):
                plan.before.append((name, partial(_readable, dtype=given.dtype)))
        self._complete(plan, given, layout)
        return plan

    def run(self, plan: Plan, args: Sequence[Any]) -> Values:
        values = dict(zip(self.names, args))  # noqa: B905 (the arguments may end with the plan)
        values.update(plan.constants)
        for name, change in plan.before:
            values[name] = change(values[name])
        for name, model in plan.outputs:
            values[name] = empty_like(model)
        for name, of_input in plan.gradients:
            values[name] = empty_like(values[of_input], memory_format=contiguous_format)
        if plan.by_reference:
            self._by_reference(values)
        else:
            self._kernel(values, plan.device)
        for name, change in plan.after:
            values[name] = change(values[name])
        return values

    def _by_name(self, args: Sequence[Any]) -> Arguments:
        return Arguments(**dict(zip(self.names, args, strict=True)))

    def _layout(self, given: Arguments) -> tuple[Layout, dict[str, tuple[int, Slot | None]]]:
        """The outputs, and where each tensor starts in the workspace.

        Checks the forward arguments, and adds `dtype` and `device` to them.
        """
        self.spec.check(*[getattr(given, name) for name in self.spec.argument_names])
        inputs = [getattr(given, name) for name in self.spec.input_names]
        given.dtype, given.device = _checks.result_dtype(*inputs), inputs[0].device
        layout, regions, end = self.spec.layout(given), {}, 0
        for name in self.spec.in_workspace:
            regions[name] = end, (slot := layout.pop(name))
            if slot is not None:
                end += (math.prod(slot.shape) * slot.dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        if regions:
            layout["workspace"] = Slot((end,), torch.uint8)
        return layout, regions

    @abstractmethod
    def _complete(self, plan: Plan, given: Arguments, layout: Layout) -> None: ...

    @abstractmethod
    def _by_reference(self, values: Values) -> None:
        """In place of the kernel. It needs no state, and leaves that uninitialised."""

    @abstractmethod
    def outputs(self, values: Values) -> Any:
        """What the registered op returns."""

    @abstractmethod
    def fake(self, args: Sequence[Any]) -> Any:
        """The same, uninitialised."""


class Forward(Direction):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, spec.argument_names, spec.forward)
        self._outputs = itemgetter(*spec.output_names)

    def _complete(self, plan: Plan, given: Arguments, layout: Layout) -> None:
        for name, slot in layout.items():
            if slot is None:
                plan.constants[name] = None
                plan.after.append((name, partial(_stand_in, given.dtype, given.device)))
            elif plan.by_reference or name not in self.spec.made_by_kernels:
                plan.outputs.append((name, empty_model(slot, given.device)))

    def _by_reference(self, values: Values) -> None:
        with _torch.without_autocast():
            found = self.spec.reference(**{name: values[name] for name in self.names})
        for name, x in zip(self.spec.output_names, [found] if isinstance(found, Tensor) else found, strict=False):
            values[name].copy_(x)

    def outputs(self, values: Values) -> Any:
        return self._outputs(values)

    def fake(self, args: Sequence[Any]) -> Any:
        given = self._by_name(args)
        slots = {name: slot or Slot((0,), given.dtype) for name, slot in self._layout(given)[0].items()}
        return self._outputs({name: args[0].new_empty(shape, dtype=dtype) for name, (shape, dtype) in slots.items()})


class Backward(Direction):
    """Takes the results' gradients, the forward arguments, the state, and which inputs are `needed`."""

    def __init__(self, spec: Spec) -> None:
        names = (*gradient_names(spec.results), *spec.argument_names, *spec.state, "needed")
        super().__init__(spec, names, spec.backward)
        several = itemgetter(*gradient_names(spec.input_names))
        self.gradients = several if len(spec.inputs) > 1 else lambda values: (several(values),)

    def _complete(self, plan: Plan, given: Arguments, layout: Layout) -> None:
        spec = self.spec
        for name, output in zip(gradient_names(spec.results) + spec.state, spec.results + spec.state, strict=True):
            x, slot = getattr(given, name), layout[output]
            if slot is None:
                plan.constants[name] = None
            elif x is not None and (Slot(x.shape, x.dtype) != slot or x.device != given.device):
                raise ValueError(
                    f"{name} must be {slot.dtype} of shape {list(slot.shape)} on {given.device}, as forward made it"
                )
            elif name == output and not x.is_contiguous():
                plan.before.append((name, Tensor.contiguous))
        for name, gradient, needed in zip(
            spec.input_names, gradient_names(spec.input_names), given.needed, strict=True
        ):
            x = getattr(given, name)
            if not needed:
                plan.constants[gradient] = None
            elif gradient in spec.made_by_kernels:
                plan.constants[gradient] = True  # wanted
            else:
                plan.gradients.append((gradient, name))  # like the input as `_readable` leaves it
                if given.dtype is torch.float64 and x.dtype is not torch.float64:
                    plan.after.append((gradient, methodcaller("to", x.dtype)))
                if x.dim() > _MOST_AXES:
                    plan.after.append((gradient, methodcaller("view", x.shape)))

    def _by_reference(self, values: Values) -> None:
        found = _reference_gradients(self.spec, [values[name] for name in self.names])
        values.update(zip(gradient_names(self.spec.input_names), found, strict=True))

    def outputs(self, values: Values) -> list[Tensor]:
        return [gradient for gradient in self.gradients(values) if gradient is not None]

    def fake(self, args: Sequence[Any]) -> list[Tensor]:
        given = self._by_name(args)
        inputs = [getattr(given, name) for name, need in zip(self.spec.input_names, given.needed, strict=True) if need]
        return [torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs]


def _reference_gradients(spec: Spec, args: Sequence[Any]) -> list[Any]:
    """From the backward op's arguments."""
    grads, given = args[: len(spec.results)], args[len(spec.results) :][: len(spec.argument_names)]
    with _torch.own_graph():
        leaves = [x.detach().requires_grad_() if isinstance(x, Tensor) and x.is_floating_point() else x for x in given]
        with torch.no_grad():
            return [x if x is None else x.contiguous() for x in _derivatives.gradients(spec, grads, leaves, args[-1])]


def _trial_of(spec: Spec, kind: tuple[Any, ...], generator: torch.Generator) -> Any:
    """The results and the inputs' gradients, by the kernels and by the reference in float64."""
    args = drawn(spec, kind, generator)
    needed = tuple(x is not None for x in args[: len(spec.inputs)])
    exact = [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    results = spec.reference(**dict(zip(spec.argument_names, exact, strict=True)))
    results = [results] if isinstance(results, Tensor) else list(results[: len(spec.results)])
    upstream = [1 + torch.rand(x.shape, generator=generator) for x in results]

    def run(device: torch.device) -> list[Tensor]:
        forward, backward = Forward(spec), Backward(spec)
        given = [x.to(device) if isinstance(x, Tensor) else x for x in args]
        values = forward.run(forward.plan(given), given)
        grads = [x.to(values[name]) for name, x in zip(spec.results, upstream, strict=True)]
        more = [*grads, *given, *map(values.get, spec.state), needed]
        return [*map(values.__getitem__, spec.results), *backward.outputs(backward.run(backward.plan(more), more))]

    gradients = _reference_gradients(spec, [*[x.double() for x in upstream], *exact, needed])
    return run, [*results, *[x for x in gradients if x is not None]], sum(needed)
