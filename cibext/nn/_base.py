"""What every estimator shares: the state-dict version, its precision and the handling of padding."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _torch
from .._formats import version_state
from .._layers import widen


def _meant(cast: Any) -> Any:
    """`cast`, for a call on the estimator itself, which may lower its precision."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        estimators = [module for module in self.modules() if isinstance(module, Estimator)]
        try:
            for estimator in estimators:
                estimator._may_narrow = True
            return cast(self, *args, **kwargs)
        finally:
            for estimator in estimators:
                del estimator._may_narrow

    return method


class Estimator(_torch.AuxiliaryModule):
    """A module whose parameters serve an estimate, not the task. `param_groups` looks for this class."""

    format_version: Tensor
    to, half, bfloat16, type = map(_meant, (nn.Module.to, nn.Module.half, nn.Module.bfloat16, nn.Module.type))

    def __init__(self) -> None:
        super().__init__()
        version_state(self)


def check_pairs(x: Tensor, y: Tensor, mask: Tensor | None, x_dim: int, y_dim: int) -> Tensor | None:
    _checks.rows("x", x, "N", x_dim, "x_dim")
    _checks.rows("y", y, "N", y_dim, "y_dim")
    _checks.same_rows("y", y, "x", x)
    return _checks.boolean_mask("mask", mask, x)


def whole(weight: Tensor) -> Tensor:
    """A weight that is read outside its own layer's forward, where FSDP may not have gathered it."""
    if hasattr(weight, "full_tensor"):
        raise RuntimeError(
            "This estimator's weights are still FSDP shards. Call fully_shard on the whole estimator, not on the "
            "layers inside it. Before calling another method than forward, register it: "
            'torch.distributed.fsdp.register_fsdp_forward_method(estimator, "learning_loss").'
        )
    return weight


def run_layers(network: nn.Module, x: Tensor, *, frozen: bool) -> Tensor:
    """A linear layer, or a stack with ReLUs. With `frozen`, a gradient reaches `x` but not the weights."""
    layers: Any = network if isinstance(network, nn.Sequential) else [network]
    for layer in layers:
        if isinstance(layer, nn.ReLU):
            x = x.relu()
            continue
        if not _torch.is_plain_linear(layer):  # a hook, or a wrapper such as LoRA's
            weights = {name: weight.detach() if frozen else weight for name, weight in layer.named_parameters()}
            x = x.to(next(iter(weights.values())).dtype)
            x = torch.func.functional_call(layer, weights, x) if frozen else layer(x)
            continue
        weight = whole(layer.weight)
        _checks.same_device("the input", x, "the module", weight)
        x = x.to(weight.dtype)
        x = F.linear(x, weight.detach(), layer.bias.detach()) if frozen else layer(x)
    return widen(x)


def zero_padding(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Padding may hold NaN, and a layer's backward pass would multiply it by its zero gradient."""
    return rows if mask is None else torch.where(mask.unsqueeze(-1), rows, 0)


def no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Keep small layers in their own dtype: gradients scaled by beta underflow float16, and casts cost launches."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
