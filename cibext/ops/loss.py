"""The whole default loss as one private op: the token terms, the critic's layers, a bound and their weighted sum.

`CIBLoss` calls the parts one by one instead where that could be noticed: under the compiler, with a hook, wrapper or
parametrisation on the critic or its layers, with a critic in another dtype, with a tensor for `beta`, and for
`lower="mine"`, `gather=True`, a queue, a fold or another kind of critic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext import _checks, _torch, reference
from cibext.ops import _dense, critic, tokens
from cibext.ops._native import launch
from cibext.ops._registry import define
from cibext.ops._spec import Arguments, Kernel, Layout, Slot, Spec, Values, gradient_names


class _Layer:
    """A linear layer, by the names of its values."""

    def __init__(self, name: str, rows: str, output: str) -> None:
        self.rows, self.weight, self.bias, self.output = rows, f"{name}_weight", f"{name}_bias", output
        self.grad_rows, self.grad_weight, self.grad_bias, self.grad_output = gradient_names(
            (rows, self.weight, self.bias, output)
        )

    def forward(self, values: Values) -> None:
        values[self.output] = _dense.product(values[self.rows], values[self.weight], values[self.bias])

    def backward(self, values: Values) -> None:
        grad, needed = values.pop(self.grad_output), (True, values[self.grad_weight], values[self.grad_bias])
        found = _dense.gradients(grad, values[self.rows], values[self.weight], needed)
        values[self.grad_rows], values[self.grad_weight], values[self.grad_bias] = found


_EMBEDDING = (
    _Layer("embed_v", "mean_v", "embedded_v"),
    _Layer("embed_l", "mean_l", "embedded_l"),
    _Layer("hidden_v", "embedded_v", "a"),
    _Layer("hidden_l", "embedded_l", "b"),
)
_SHALLOW = (_Layer("hidden_v", "mean_v", "a"), _Layer("hidden_l", "mean_l", "b"))
_PARAMETERS = tuple(name for layer in _EMBEDDING for name in (layer.weight, layer.bias))


def _layers(values: Values) -> tuple[_Layer, ...]:
    return _SHALLOW if values["embed_v_weight"] is None else _EMBEDDING


def _forward(values: Values, device: torch.device) -> None:
    launch("token_terms_forward", values, device)
    for layer in _layers(values):
        layer.forward(values)
    values["mask"], values["value"] = values["paired"], values["lower_vl"]
    launch("bound_forward", values, device)


def _backward(values: Values, device: torch.device) -> None:
    if values["grad_loss"] is None and values["grad_lower_vl"] is None:
        values["grad_mean_v"] = values["grad_mean_l"] = None
    else:
        values["mask"], values["grad_value"] = values["paired"], values["grad_lower_vl"]
        values["grad_a"], values["grad_b"] = torch.empty_like(values["a"]), torch.empty_like(values["b"])
        launch("bound_backward", values, device)
        for layer in reversed(_layers(values)):
            layer.backward(values)
    if values["grad_t_v"] is not None or values["grad_t_l"] is not None:
        launch("token_terms_backward", values, device)


def _in_own_dtype(kernel: Kernel) -> Kernel:
    def run(values: Values, device: torch.device) -> None:
        if not _torch.any_autocast():
            return kernel(values, device)
        with _torch.without_autocast():
            kernel(values, device)

    return run


def _layout(given: Arguments) -> Layout:
    layout = tokens.layout(given) | {"loss": Slot((), given.dtype), "embedded_v": None, "embedded_l": None}
    samples = tokens.sample_count(given)
    for layer in _layers(vars(given)):
        layout[layer.output] = Slot((samples, getattr(given, layer.weight).shape[0]), given.dtype)
    return layout | {"lower_vl": Slot((), given.dtype)} | critic.bound_state(samples, samples, given.dtype)


def _check(*args: Any) -> None:
    given = dict(zip(_SPEC.argument_names, args, strict=True))
    _checks.token_terms(*[given[name] for name in ("t_v", "t_l", *tokens.MASKS, "normalize")])
    first, text = given["t_v"], given["t_v" if given["t_l"] is None else "t_l"]
    dtype, widths = _checks.result_dtype(first, text), {"mean_v": first.shape[2], "mean_l": text.shape[2]}
    for layer in _layers(given):
        weight, bias = given[layer.weight], given[layer.bias]
        widths[layer.output] = _checks.layer(layer.weight, weight, layer.bias, bias, widths[layer.rows], dtype, first)
    for hidden in (widths["a"], widths["b"]):
        if _checks.layer("weight", given["weight"], "bias", given["bias"], hidden, dtype, first) != 1:
            raise ValueError("weight must have one row")
    _checks.score_cap(given["score_cap"])


def _reference(**given: Any) -> tuple[Tensor, ...]:
    names = ("t_v", "t_l", *tokens.MASKS, "normalize")
    upper_v, upper_l, skl, given["mean_v"], given["mean_l"], paired = reference._token_terms(*map(given.get, names))  # type: ignore[arg-type]
    with _torch.without_autocast():
        for layer in _layers(given):
            given[layer.output] = F.linear(given[layer.rows], given[layer.weight], given[layer.bias])
    scored = given["a"], given["b"], given["weight"][0], given["bias"]
    lower_vl = reference._concat_bound(given["lower"], *scored, paired, given["score_cap"])
    return (upper_v + upper_l - lower_vl + skl) * given["beta"], upper_v, upper_l, lower_vl, skl


_SPEC = Spec(
    name="_default_loss",
    inputs=("t_v", "t_l?", *[f"{name}?" for name in _PARAMETERS], "weight", "bias?"),
    masks=tokens.MASKS,
    options=("bool normalize", "str lower", "float? score_cap", "float beta"),
    unchecked=("beta",),
    any_length=tokens.ANY_LENGTH,
    results=("loss", "upper_v", "upper_l", "lower_vl", "skl"),
    state=("workspace", "mean_v", "mean_l", *[layer.output for layer in _EMBEDDING]),
    in_workspace=(*tokens.STATE, "paired", *critic.BOUND_STATE),
    made_by_kernels=frozenset([layer.output for layer in _EMBEDDING] + list(gradient_names(_PARAMETERS))),
    reaches=dict.fromkeys(tokens.TERMS, ("t_v", "t_l")),
    check=_check,
    reference=_reference,
    layout=_layout,
    forward=_in_own_dtype(_forward),
    backward=_in_own_dtype(_backward),
    constants=lambda given: critic.bound_constants(given.lower, given.score_cap),
)

# Takes the arguments above in order: the tokens as `token_terms` does, then the weight and bias of the critic's
# embed_v, embed_l, hidden_v, hidden_l and readout, in the result's dtype. Returns the fields of a CIBOutput.
default_loss = define(_SPEC)
