"""Optimiser groups that let estimators learn."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _checks
from ._base import Estimator


def estimator_settings(lr: float) -> dict[str, float]:
    """The optimiser settings of estimators beside a backbone trained at `lr`.

    Their gradients are scaled by beta and would vanish next to Adam's usual epsilon, and they start untrained.
    """
    return {"lr": 10 * lr, "eps": 1e-12, "weight_decay": 0.0}


def estimator_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters of every estimator inside `model`, each once.

    That includes one that is an attribute and not a child, as `model.cib` is after `prepare_trainer`.
    """
    found = (each for module in model.modules() for each in (module, *vars(module).values()))
    estimators = nn.ModuleList(each for each in found if isinstance(each, Estimator))
    return [parameter for parameter in estimators.parameters() if parameter.requires_grad]


def param_groups(
    model: nn.Module | Iterable[nn.Module], lr: float, *, estimator_lr: float | None = None
) -> list[dict[str, Any]]:
    """Build parameter groups for an Adam-like optimiser, with settings under which CIB's critic can learn.

    The critic starts untrained, and its gradients are scaled by beta, which brings them down to about Adam's usual
    epsilon. With the rest of the model's settings it would hardly move, so it gets a group of its own:

    1. The first group is the backbone (all that is not in the second), at `lr` and with the optimiser's other defaults.
    2. The second is every `CIBLoss` and `cibext.nn` estimator inside `model`, at ten times `lr`, with an epsilon of
    1e-12 and no weight decay.

    Every trainable parameter appears exactly once, and an empty group is left out. These settings rely on the optimiser
    ignoring a gradient's scale, as Adam and its relatives do. Under SGD, divide `estimator_lr` by beta.

    Args:
        model: A module, or several, such as `[model, cib]`. After `attach`, the model already contains the loss.
        lr: The backbone's learning rate.
        estimator_lr: The learning rate of the second group, in place of `10 * lr`.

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
    settings = estimator_settings(lr)
    if estimator_lr is not None:
        settings["lr"] = _checks.number("estimator_lr", estimator_lr, allow_zero=True)

    root = nn.ModuleList(modules)  # type: ignore[arg-type]
    estimators = estimator_parameters(root)
    taken = set(estimators)
    backbone = [parameter for parameter in root.parameters() if parameter.requires_grad and parameter not in taken]
    groups: list[dict[str, Any]] = [{"params": backbone, "lr": lr}, {"params": estimators, **settings}]
    return [group for group in groups if group["params"]]
