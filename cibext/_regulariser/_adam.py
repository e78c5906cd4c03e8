"""Adam's step for the critic, in plain PyTorch. `Adam` of csrc/common/fitting.h does the same."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
_CLIP, _LEAST_LIMIT = 10, 1e-3


@torch.no_grad()
def ascend(
    weights: list[Any], grads: list[Tensor], moments: list[tuple[Tensor, Tensor]], step: Tensor, lr: float
) -> None:
    norm = nn.utils.get_total_norm(grads)
    taken = (norm > 0) & (norm < math.inf)  # not after an overflow, or without a pair to learn from
    means, squares = map(list, zip(*moments, strict=True))
    clipped, steps = _clip(grads, squares, step), list(step.float().repeat(len(grads)))
    options = {"lr": lr, "maximize": True, "fused": True, "found_inf": (~taken).float(), **_OPTIONS}
    adam(weights, clipped, means, squares, [], steps, **options)
    step += taken


def _clip(grads: list[Tensor], squares: list[Tensor], step: Tensor) -> list[Tensor]:
    """To ten times their usual size. One outlying batch would otherwise stall Adam for thousands of steps."""
    factor = _CLIP * (1 - _OPTIONS["beta2"] ** step.clamp(min=1).to(grads[0].dtype)).rsqrt()
    limits = (square.sqrt().mul_(factor).add_(_LEAST_LIMIT) for square in squares)
    return [grad.clamp(-limit, limit) for grad, limit in zip(grads, limits, strict=True)]
