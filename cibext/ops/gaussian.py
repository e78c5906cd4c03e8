"""Upper bounds on mutual information, and divergences, for diagonal Gaussians.

Inputs are [G, N, D] (G groups of N rows) or [N, D] (one group), and masks [G, N] or [N], nonzero for a real row.
`logvar=None` means unit variance. `reduction` is "mean", over the groups that count, "none" or "rows".
The kernels keep no value for each row, so "rows" runs the reference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._native import kernel
from cibext.ops._registry import define
from cibext.ops._spec import Arguments, Layout, Slot, Spec, kept

# How many rows of `stats` hold each struct of csrc/common/gaussian.h.
MEAN_ROWS = 2
_CLUB_ROWS = MEAN_ROWS + 3
_PAIR_SIDE_ROWS = MEAN_ROWS + 5


def _groups(x: Tensor) -> int:
    return x.shape[0] if x.dim() == 3 else 1


def _value_and_scale(given: Arguments, x: Tensor, sides: tuple[int, ...] = ()) -> Layout:
    _checks.reduction(given.reduction, ("mean", "none"))
    one_value = given.reduction == "mean" or x.dim() == 2
    return {
        "value": Slot(() if one_value else (_groups(x),), given.dtype),
        "scale": Slot((_groups(x), *sides), given.dtype),
    }


def _feature_stats(given: Arguments, x: Tensor, rows: int) -> Layout:
    return {"stats": Slot((_groups(x), rows, x.shape[-1]), given.dtype)}


def _club_layout(given: Arguments) -> Layout:
    means = 1 if given.mu is None else 2
    rows = means * MEAN_ROWS if given.logvar is None else _CLUB_ROWS
    return _value_and_scale(given, given.t) | _feature_stats(given, given.t, rows)


def _l1out_layout(given: Arguments) -> Layout:
    groups, rows = _groups(given.t), given.t.shape[-2]
    state = {"stats": Slot((groups, rows), torch.float64), "weights": kept((groups, rows, rows), given.dtype)}
    return _value_and_scale(given, given.t) | state


def _pairs_layout(given: Arguments) -> Layout:
    unit = given.logvar_p is None and given.logvar_q is None
    rows = 2 * MEAN_ROWS if unit else 2 * _PAIR_SIDE_ROWS + 1  # and the shift of the log-variances
    return _value_and_scale(given, given.mu_p, sides=(2,)) | _feature_stats(given, given.mu_p, rows)


def _define(name: str, kernels: str, **fields: Any) -> Callable[..., Tensor]:
    return define(
        Spec(
            name=name,
            options=("str reduction",),
            reference=getattr(reference, name),
            forward=kernel(f"{kernels}_forward"),
            backward=kernel(f"{kernels}_backward"),
            constants=lambda given: {"mean": given.reduction == "mean"},
            **fields,
        )
    )


_UPPER_BOUND: dict[str, Any] = {"inputs": ("t", "mu?", "logvar?"), "masks": ("mask",), "check": _checks.upper_bound}
_DIVERGENCE_INPUTS = ("mu_p", "logvar_p?", "mu_q", "logvar_q?")
_DIVERGENCE_NAMES = tuple(name.rstrip("?") for name in _DIVERGENCE_INPUTS)

_club = _define(
    "club",
    kernels="club",
    layout=_club_layout,
    state=("scale", "stats"),
    any_length=("t", "mu", "logvar", "mask"),
    **_UPPER_BOUND,
)
_l1out = _define("l1out", kernels="l1out", layout=_l1out_layout, state=("scale", "stats", "weights"), **_UPPER_BOUND)
_skl = _define(
    "gaussian_skl",
    kernels="skl",
    inputs=_DIVERGENCE_INPUTS,
    masks=("mask",),
    any_length=(*_DIVERGENCE_NAMES, "mask"),
    check=_checks.gaussian_skl,
    layout=lambda given: _value_and_scale(given, given.mu_p),
    state=("scale",),
)
_skl_pairs = _define(
    "gaussian_skl_pairs",
    kernels="skl_pairs",
    inputs=_DIVERGENCE_INPUTS,
    masks=("mask_p", "mask_q"),
    any_length=(*_DIVERGENCE_NAMES, "mask_p", "mask_q"),
    check=_checks.gaussian_skl_pairs,
    layout=_pairs_layout,
    state=("scale", "stats"),
)


def club(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The CLUB upper bound on mutual information, in nats: `(1/n²) Σ_i Σ_j [log q_i(t_i) − log q_i(t_j)]`.

    The density q_i is the diagonal Gaussian with mean `mu_i` and variance `exp(logvar_i)`. The sums run over the n real
    (unpadded) rows of one group, such as the tokens of one sample.

    Args:
        t: `[G, N, D]` for G groups of N rows, or `[N, D]` for one group.
        mu: The means, shaped like `t`. None uses `t` itself, which then gets a gradient in both roles.
        logvar: The log-variances, shaped like `t`. None means unit variance.
        mask: `[G, N]` or `[N]`, nonzero for a real row and 0 for padding.
        reduction: `"mean"` averages over the groups that have a real row, and `"none"` returns one value per group.
            `"rows"` returns each row's contribution, `[G, N]` or `[N]`, whose mean over a group's real rows is that
            group's value. Padding gets 0. Only `"rows"` is not fused.

    Examples:
        >>> club(torch.tensor([[0.0], [2.0]]))
        tensor(1.)
    """
    if reduction == "rows":
        return reference.club(t, mu, logvar, mask, reduction=reduction)
    return _club(t, mu, logvar, mask, reduction)


def l1out(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The leave-one-out upper bound on mutual information, in nats.

    For one group it is `(1/n) Σ_i [log q_i(t_i) − log((1/(n−1)) Σ_{j≠i} q_j(t_i))]`. The densities q and the arguments
    are as in `club`. A group with fewer than two real rows is 0, and is left out of the mean.

    Examples:
        >>> l1out(torch.tensor([[0.0], [2.0]]))
        tensor(2.)
    """
    if reduction == "rows":
        return reference.l1out(t, mu, logvar, mask, reduction=reduction)
    return _l1out(t, mu, logvar, mask, reduction)


def gaussian_skl(
    mu_p: Tensor,
    logvar_p: Tensor | None,
    mu_q: Tensor,
    logvar_q: Tensor | None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The symmetric KL divergence between corresponding rows of two sets of diagonal Gaussians, in nats.

    A group's value is the mean of `½[KL(p_i‖q_i) + KL(q_i‖p_i)]` over its real rows i.

    Args:
        mu_p: The means of p, `[G, N, D]` for G groups of N rows, or `[N, D]` for one group.
        logvar_p: The log-variances of p, of the same shape. None means unit variance.
        mu_q: The means of q, of the same shape.
        logvar_q: The log-variances of q, of the same shape. None means unit variance.
        mask: As in `club`.
        reduction: As in `club`.

    Examples:
        >>> gaussian_skl(torch.zeros(1, 3), None, torch.ones(1, 3), None)
        tensor(1.5000)
    """
    if reduction == "rows":
        return reference.gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction=reduction)
    return _skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction)


def gaussian_skl_pairs(
    mu_p: Tensor,
    logvar_p: Tensor | None,
    mu_q: Tensor,
    logvar_q: Tensor | None,
    mask_p: Tensor | None = None,
    mask_q: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The symmetric KL divergence between all pairs of rows from two sets of diagonal Gaussians, in nats.

    A group's value is the mean of `½[KL(p_i‖q_j) + KL(q_j‖p_i)]` over every real row i of p and every real row j of q.
    A group that lacks a real row in p or in q is 0, and is left out of the mean.

    Args:
        mu_p: The means of p, `[G, K, D]` for G groups, or `[K, D]` for one group.
        logvar_p: The log-variances of p, shaped like `mu_p`. None means unit variance.
        mu_q: The means of q, `[G, L, D]` or `[L, D]`.
        logvar_q: The log-variances of q, shaped like `mu_q`. None means unit variance.
        mask_p: `[G, K]` or `[K]`, nonzero for a real row of p and 0 for padding.
        mask_q: `[G, L]` or `[L]`, likewise for q.
        reduction: As in `club`. `"rows"` returns one value for each row of p.

    Examples:
        >>> gaussian_skl_pairs(torch.tensor([[0.0], [2.0]]), None, torch.zeros(3, 1), None)
        tensor(1.)
    """
    if reduction == "rows":
        return reference.gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction=reduction)
    return _skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction)
