"""The kernels of a two-layer critic that fits itself: three calls for its rows, its gradients and Adam's step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, empty_like

from cibext.ops import _trial
from cibext.ops._native import is_native, launch, signature
from cibext.ops._plans import MOST_PLANS, PLAIN_TENSORS, Plan, empty_model
from cibext.ops._spec import Slot, Values
from cibext.ops.critic import bound_constants

MOST_ELEMENTS = 2**22  # of a queue, which one thread or one CUDA block takes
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
        _trial.plan_caches[__name__], plan = _plans, _plan(values)
        if plan is not None and not is_trusted(plan.device, len(values["mean_v"]), values["queue"]):
            return None
        _plans[key] = plan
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


def is_trusted(device: torch.device, samples: int, queue: Tensor | None) -> bool:
    """Many rows take the tiled kernels of the bound."""
    count = 136 if samples > 128 or samples + (0 if queue is None else len(queue)) > 256 else 3
    return _trial.trusted("the critic's fit", device, count, _trial.against_cpu(_fit_once, partial(_drawn, count)))


def _drawn(samples: int, generator: torch.Generator) -> list[Any]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    weights = [normal(*shape) / shape[-1] ** 0.5 for shape in ((40, 70), (40,), (40, 800), (1, 40), (1,))]
    moments = [x for weight in weights for x in (weight / 10, 0.1 + weight.square())]
    calls = torch.arange(24)
    queue = [normal(24, 800) + calls[:, None] / 8, calls, normal(800) / 100]
    means = [normal(samples, 70), normal(samples, 1100), torch.arange(samples) != 1]
    return [*means, *weights, *moments, torch.tensor(3), *queue, "nwj", 10.0, True]


def _fit_once(*args: Any) -> list[Tensor]:
    kept: list[Tensor] = []
    values = fit(args, 0.1, lambda gradients: kept.append(gradients.clone())) or {}
    _plans.clear()
    return [*[values[name] for name in ("value", "grad_mean_v", "grad_mean_l", "rows_l", "mask")], *kept, *args[3:22]]
