"""The kernels of a two-layer critic that fits itself: three calls for its rows, its gradients and Adam's step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like

from cibext.ops._native import is_native, launch, signature
from cibext.ops._plans import MOST_PLANS, PLAIN_TENSORS, Plan, empty_model
from cibext.ops._spec import Slot, Values
from cibext.ops.critic import bound_constants
from cibext.ops.queue import MOST_ELEMENTS

_MOST_ROWS = 1024  # kMostFittedRows of csrc/common/fitting.h
_WEIGHTS = ("weight_v", "bias_v", "weight_l", "weight", "bias")
_MOMENTS = [f"{moment}_{i}" for i in range(len(_WEIGHTS)) for moment in ("mean", "square")]
_ARGUMENTS = ("mean_v", "mean_l", "paired", *_WEIGHTS, *_MOMENTS, "step", "queue", "calls", "drift")
_ARGUMENTS += ("lower", "score_cap", "text_gradient")
_plans: dict[Any, Plan | None] = {}


def fit(args: Sequence[Any], lr: float, average: Callable[[Tensor], Any]) -> Values | None:
    """Scores the means, and then updates the weights, Adam's state and the queue. `args` are as in `_ARGUMENTS`.

    Returns the tensors of the structs in csrc/common/kernels.h, or None, with nothing changed, if the kernels cannot
    take these. `average` may change the weights' gradient in place.
    """
    if (key := signature(tuple(args), PLAIN_TENSORS, bytes(len(args)))) is None:
        return None
    values = dict(zip(_ARGUMENTS, args, strict=True))
    if key not in _plans:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = _plan(values)
    if (plan := _plans[key]) is None:
        return None
    values.update(plan.constants, lr=lr)
    for name, model in plan.outputs:
        values[name] = empty_like(model)
    launch("critic_rows", values, plan.device)
    launch("critic_gradient", values, plan.device)
    average(values["gradients"])
    launch("critic_update", values, plan.device)
    torch.autograd.graph.increment_version(args[3:8])
    return values


def _plan(given: Values) -> Plan | None:
    samples, device = len(given["mean_v"]), given["mean_v"].device
    (hidden, width_v), width_l = given["weight_v"].shape, given["weight_l"].shape[1]
    length = 0 if given["queue"] is None else len(given["queue"])
    weights = [(hidden, width_v), (hidden,), (hidden, width_l), (1, hidden), (1,)]
    shapes = [(samples, max(width, given[name].shape[1])) for name, width in (("mean_v", width_v), ("mean_l", width_l))]
    shapes += [(samples,), *weights, *[shape for shape in weights for _ in range(2)], ()]
    shapes += [(length, width_l), (length,), (width_l,)] * bool(length)
    dtypes = {"paired": torch.bool, "step": torch.int64, "calls": torch.int64, "mask": torch.bool}
    for name, shape in zip(_ARGUMENTS, shapes, strict=False):
        x = given[name]
        if (x.shape, x.dtype, x.device) != (shape, dtypes.get(name, torch.float32), device) or not x.is_contiguous():
            return None
    if not is_native(given["mean_v"]) or samples + length > _MOST_ROWS or length * width_l > MOST_ELEMENTS:
        return None
    outputs = {"rows_v": (samples, width_v), "rows_l": (samples + length, width_l), "mask": (samples + length,)}
    outputs |= {"value": (), "gradients": (sum(given[name].numel() for name in _WEIGHTS) + 2,)}
    outputs |= {"grad_mean_v": shapes[0]} | ({"grad_mean_l": shapes[1]} if given["text_gradient"] else {})
    constants: Values = {"grad_mean_l": None, "layouts": {}, "any_length": frozenset()}
    models = [(name, empty_model(Slot(x, dtypes.get(name, torch.float32)), device)) for name, x in outputs.items()]
    return Plan(device, constants | bound_constants(given["lower"], given["score_cap"]), outputs=models)
