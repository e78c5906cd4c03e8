"""Upper bounds on mutual information, and divergences, for diagonal Gaussians.

Inputs are [G, N, D] (G groups of N rows) or [N, D] (one group), and masks [G, N] or [N], nonzero for a real row.
`logvar=None` means unit variance. `reduction` is "mean", over the groups that count, or "none".
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._registry import Layout, Spec, define, is_native, kept

_Gaussian = partial(Spec, option="str reduction", forward_options=lambda reduction: (reduction == "mean",))
_UPPER_INPUTS = ("t", "mu?", "logvar?")
_DIVERGENCE_INPUTS = ("mu_p", "logvar_p?", "mu_q", "logvar_q?")


def _layout(dtype: torch.dtype, x: Tensor, reduction: str, *state: tuple[int, ...]) -> Layout:
    """The value, then each piece of state with the groups as its first axis."""
    groups = x.shape[0] if x.dim() == 3 else 1
    value = () if reduction == "mean" or x.dim() == 2 else (groups,)
    return [(value, dtype), *[((groups, *shape), dtype) for shape in state]]


def _club_layout(dtype: torch.dtype, t: Tensor, mu: Any, logvar: Any, mask: Any, reduction: str) -> Layout:
    return _layout(dtype, t, reduction, (), (5 if logvar is not None else 4 if mu is not None else 2, t.shape[-1]))


def _l1out_layout(dtype: torch.dtype, t: Tensor, *others: Any) -> Layout:
    value, scale, (rows, _) = _layout(dtype, t, others[-1], (), (t.shape[-2],))
    return [value, scale, (rows, torch.float64), kept((*rows, t.shape[-2]), dtype)]


def _skl_layout(dtype: torch.dtype, mu_p: Tensor, *others: Any) -> Layout:
    return _layout(dtype, mu_p, others[-1], ())


def _pairs_layout(dtype: torch.dtype, mu_p: Tensor, logvar_p: Any, mu_q: Any, logvar_q: Any, *others: Any) -> Layout:
    return _layout(dtype, mu_p, others[-1], (2,), (4 if logvar_p is None and logvar_q is None else 15, mu_p.shape[-1]))


_club = define(
    _Gaussian(
        name="club",
        kernel="club",
        inputs=_UPPER_INPUTS,
        masks=("mask",),
        check=_checks.upper_bound,
        layout=_club_layout,
        state=("scale", "stats"),
    )
)
_l1out = define(
    _Gaussian(
        name="l1out",
        kernel="l1out",
        inputs=_UPPER_INPUTS,
        masks=("mask",),
        check=_checks.upper_bound,
        layout=_l1out_layout,
        state=("scale", "stats", "weights"),
        may_drop_state=True,
    )
)
_skl = define(
    _Gaussian(
        name="gaussian_skl",
        kernel="skl",
        inputs=_DIVERGENCE_INPUTS,
        masks=("mask",),
        check=_checks.gaussian_skl,
        layout=_skl_layout,
        state=("scale",),
    )
)
_skl_pairs = define(
    _Gaussian(
        name="gaussian_skl_pairs",
        kernel="skl_pairs",
        inputs=_DIVERGENCE_INPUTS,
        masks=("mask_p", "mask_q"),
        check=_checks.gaussian_skl_pairs,
        layout=_pairs_layout,
        state=("scale", "stats"),
    )
)


def club(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The CLUB upper bound, in nats: (1/n²) Σ_i Σ_j [log q_i(t_i) − log q_i(t_j)] over a group's n real rows.

    q_i is N(mu_i, exp(logvar_i)). `t`, `mu` and `logvar` are [G, N, D] or [N, D]; `mask` is [G, N] or [N].
    `mu=None` means mu = t, with gradient through both roles, and `logvar=None` unit variance. The result is the mean
    over the groups that have a real row or, with `reduction="none"`, one value per group.

    >>> club(torch.tensor([[0.0], [2.0]]))
    tensor(1.)
    """
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    if not is_native(t):
        return reference.club(t, mu, logvar, mask, reduction=reduction)
    return _club(t, mu, logvar, mask, reduction)[0]


def l1out(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The leave-one-out upper bound, in nats: (1/n) Σ_i [log q_i(t_i) − log((1/(n−1)) Σ_{j≠i} q_j(t_i))].

    The arguments are those of `club`. A group needs two real rows to count.

    >>> l1out(torch.tensor([[0.0], [2.0]]))
    tensor(2.)
    """
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    if not is_native(t):
        return reference.l1out(t, mu, logvar, mask, reduction=reduction)
    return _l1out(t, mu, logvar, mask, reduction)[0]


def gaussian_skl(
    mu_p: Tensor,
    logvar_p: Tensor | None,
    mu_q: Tensor,
    logvar_q: Tensor | None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The mean over real rows i of ½[KL(p_i‖q_i) + KL(q_i‖p_i)], in nats, for diagonal Gaussians.

    All four inputs are [G, N, D] or [N, D]; a `logvar` of None means unit variance. `mask` and `reduction` are as in
    `club`.

    >>> gaussian_skl(torch.zeros(1, 3), None, torch.ones(1, 3), None)
    tensor(1.5000)
    """
    _checks.gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction)
    if not is_native(mu_p):
        return reference.gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction=reduction)
    return _skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction)[0]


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
    """½[KL(p_i‖q_j) + KL(q_j‖p_i)], in nats, averaged over all pairs of a real row i of p and a real row j of q.

    p is [G, K, D] or [K, D], and q is [G, L, D] or [L, D]. A group needs a real row on each side to count.

    >>> gaussian_skl_pairs(torch.tensor([[0.0], [2.0]]), None, torch.zeros(3, 1), None)
    tensor(1.)
    """
    _checks.gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction)
    if not is_native(mu_p):
        return reference.gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction=reduction)
    return _skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction)[0]
