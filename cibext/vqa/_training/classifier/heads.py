"""How answer heads start: at the answers' prior, or from an earlier run."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cibext._layers import NormedLinear
from cibext.backbones import adapter_for
from cibext.vqa._data.records import fold
from cibext.vqa._messages import some, warn


def prior(targets: Sequence[Mapping[int, float]], answers: int) -> Tensor:
    """Each answer's log-odds. A new head gives every answer probability 1/2, and unlearning that would bend the
    pretrained encoder and, in D-VQA's branches, take up all of the clipped gradient."""
    totals = [0.5] * answers  # half a vote keeps an unseen answer's log-odds finite
    for row in targets:
        for answer, value in row.items():
            totals[answer] += value
    return (torch.tensor(totals) / (len(targets) + 1)).logit()


def _last_layer(model: nn.Module) -> tuple[str, nn.Linear | NormedLinear]:
    head = adapter_for(model).head["scores"].module
    modules = model.get_submodule(head).named_modules(prefix=head)
    return [(name, module) for name, module in modules if isinstance(module, nn.Linear | NormedLinear)][-1]


@torch.no_grad()
def start_at(model: nn.Module, log_odds: Tensor, *, loaded: bool) -> None:
    """Sets the bias of a new head. In a model with `loaded` weights, that is one whose bias is all zero."""
    bias = _last_layer(model)[1].bias
    if not (loaded and bias.any()):
        bias.copy_(log_odds)


@torch.no_grad()
def inherit(
    model: nn.Module, answers: Sequence[str], log_odds: Tensor, state: Mapping[str, Tensor], before: Sequence[str]
) -> int:
    """Loads an earlier run's `state`, whose answers were `before`. Returns how many answers keep their row."""
    name, layer = _last_layer(model)
    own = {key: value for key, value in model.state_dict().items() if not key.startswith(f"{name}.")}
    fitting = {key: state[key] for key, value in own.items() if key in state and state[key].shape == value.shape}
    model.load_state_dict(fitting, strict=False)
    if unfit := [key for key in own if key not in fitting]:
        warn(f"the earlier run has no fitting weights for {some(unfit, 3)}: they are random")

    row_of = {fold(answer): row for row, answer in enumerate(before)}
    kept = [row for row, answer in enumerate(answers) if fold(answer) in row_of]
    rows = [row_of[fold(answers[row])] for row in kept]
    key = "weight_v" if isinstance(layer, NormedLinear) else "weight"
    weight, old = layer.get_parameter(key), state[f"{name}.{key}"]
    layer.bias.copy_(log_odds)
    if old.shape[1] != weight.shape[1]:
        return 0
    if isinstance(layer, NormedLinear):  # the weight is g·v/‖v‖, so other rows need another g for the same scale
        scale = state[f"{name}.weight_g"] / old.norm()
        weight.mul_(layer.weight_g / weight.norm() / scale)
    weight[kept], layer.bias[kept] = old[rows], state[f"{name}.bias"][rows]
    if isinstance(layer, NormedLinear):
        layer.weight_g.copy_(state[f"{name}.weight_g"] * (weight.norm() / old.norm()))
    return len(kept)
