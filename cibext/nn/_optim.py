"""Optimiser groups that let estimators learn."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _checks
from ._base import Estimator

_HIGHEST_ADAM_LR = 0.01


def param_groups(
    model: nn.Module | Iterable[nn.Module], lr: float, *, estimator_lr: float | None = None
) -> list[dict[str, Any]]:
    """Build groups for an Adam-like optimiser, in which a `CIBLoss` or an estimator that you call yourself can learn.

    A critic starts untrained, and beta scales its gradients down to about Adam's usual epsilon. With the model's
    settings it would hardly move. So every `CIBLoss` and `cibext.nn` estimator in `model` goes into a second group, at
    ten times `lr`, with an epsilon of 1e-12 and no weight decay. The first group has all other trainable parameters, at
    `lr` and the optimiser's defaults. No parameter appears twice, and an empty group is left out.

    `cibext.attach` does not need this: its critic is listed in the second group, but gets no gradient there.

    Args:
        model: A module, or several, such as `[model, cib]`.
        lr: The first group's learning rate.
        estimator_lr: The second group's learning rate, in place of `10 * lr`. Under SGD, divide it by beta. A value of
            up to 0.01 also becomes the `estimator_lr` of an attached regulariser.

    Examples:
        >>> model, cib = torch.nn.Linear(8, 8), cibext.CIBLoss(8)
        >>> optimizer = torch.optim.AdamW(cibext.param_groups([model, cib], lr=2e-5), weight_decay=0.01)
        >>> [group["weight_decay"] for group in optimizer.param_groups]
        [0.01, 0.0]
    """
    modules = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module or a list of them, got {type(module).__name__}")
    lr = _checks.number("lr", lr, allow_zero=True)
    own_lr = 10 * lr if estimator_lr is None else _checks.number("estimator_lr", estimator_lr, allow_zero=True)

    root = nn.ModuleList(modules)  # type: ignore[arg-type]
    inside = (each for module in root.modules() for each in (module, *vars(module).values()))  # `model.cib` is no child
    estimators = nn.ModuleList(each for each in inside if isinstance(each, Estimator))
    own: dict[nn.Parameter, None] = {}
    for each in estimators:
        fitter = getattr(each, "fitter", None)
        if estimator_lr is not None and own_lr <= _HIGHEST_ADAM_LR and fitter is not None:
            fitter.lr = own_lr
        weights = each.parameters() if fitter is None else fitter.listed().values()
        own |= dict.fromkeys(weight for weight in weights if weight.requires_grad)
    backbone = [weight for weight in root.parameters() if weight.requires_grad and weight not in own]
    groups: list[dict[str, Any]] = [
        {"params": backbone, "lr": lr},
        {"params": list(own), "lr": own_lr, "eps": 1e-12, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
