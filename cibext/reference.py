"""Reference implementations of the ops, in plain PyTorch.

Each has the same signature, value and rules as the fused op of the same name, whose docstring gives the formula. They
run on any device, and can be differentiated to any order.

They are written for accuracy and clarity rather than speed. `l1out`, `critic_scores` and the four bounds on it
allocate an entry for every pair of rows and feature, which the fused kernels avoid.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext import _bounds, _checks, _torch
from cibext._panels import by_panels

__all__ = [
    "club",
    "critic_scores",
    "gaussian_skl",
    "gaussian_skl_pairs",
    "infonce",
    "jsd",
    "l1out",
    "mine",
    "nwj",
    "score_bound",
]


class _Rows:
    """Which rows of [..., N, D] tensors are real, and means over those rows."""

    def __init__(self, like: Tensor, mask: Tensor | None, dtype: torch.dtype) -> None:
        self.real = like.new_ones(like.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
        self.count = self.real.sum(-1)
        self.dtype = dtype

    def of_groups(self, counted: Tensor) -> "_Rows":
        """Without the rows of the other groups."""
        return _Rows(self.real[..., None], self.real & counted[..., None], self.dtype)

    def read(self, x: Tensor) -> Tensor:
        """Padding becomes 0 before any arithmetic, which keeps its NaNs out of the gradients too."""
        return torch.where(self.real[..., None], x.to(self.dtype), 0)

    def read_logvar(self, logvar: Tensor | None, mu: Tensor) -> Tensor:
        return torch.zeros_like(mu) if logvar is None else self.read(logvar)

    def mean(self, x: Tensor) -> Tensor:
        return self.read(x).sum(-2, keepdim=True) / self.count.clamp(min=1)[..., None, None]

    def centre(self, x: Tensor, on: Tensor) -> Tensor:
        """x minus the mean of `on`, in two steps because the rounded mean alone leaves a remainder."""
        rough = self.mean(on).detach()
        return (x - rough) - self.mean(on - rough)

    def reduce(self, terms: Tensor, reduction: str, constant: Tensor | None = None) -> Tensor:
        """An op's result, where a row's share is the sum of its `terms` plus its group's `constant`."""
        if reduction == "rows":
            return self.read(terms if constant is None else terms + constant[..., None, None]).sum(-1)
        values, counted = self.mean(terms).sum((-2, -1)), self.count > 0
        values = torch.where(counted, values if constant is None else values + constant, 0)
        return values if reduction == "none" else values.sum() / counted.sum().clamp(min=1)


def _off_diagonal(pairs: Tensor) -> Tensor:
    return ~torch.eye(pairs.shape[-2], pairs.shape[-1], dtype=torch.bool, device=pairs.device)


def _logsumexp(x: Tensor, keep: Tensor) -> Tensor:
    """Over the kept entries of the last axis; finite, with a finite gradient, where none is kept."""
    return torch.where(keep, x, torch.where(keep.any(-1, keepdim=True), -math.inf, 0).to(x.dtype)).logsumexp(-1)


def club(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`cibext.club` in plain PyTorch."""
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    rows = _Rows(t, mask, _checks.result_dtype(t, mu, logvar))
    t = rows.read(t)
    mu = t if mu is None else rows.read(mu)
    c = rows.read(rows.centre(t, t))
    if logvar is None and reduction != "rows":
        return rows.reduce(c * rows.read(rows.centre(mu, mu)), reduction)
    e = rows.read(rows.centre(mu, t))
    terms = torch.exp(-rows.read_logvar(logvar, t)) * (rows.mean(c * c) + c * (2 * e - c)) / 2
    return rows.reduce(terms, reduction)


def l1out(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`cibext.l1out` in plain PyTorch."""
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    rows = _Rows(t, mask, _checks.result_dtype(t, mu, logvar))
    rows = rows.of_groups(rows.count > 1)
    t = rows.read(t)
    mu = t if mu is None else rows.read(mu)
    logvar = rows.read_logvar(logvar, mu)[..., None, :, :]

    def densities(t: Tensor) -> Tensor:
        """log q_j(t_i) at [..., i, j]."""
        difference = t[..., :, None, :] - mu[..., None, :, :]
        return -(difference.square() * torch.exp(-logvar) + logvar).sum(-1) / 2

    log_q = by_panels(densities, t, t.numel()) if reduction == "rows" else densities(t)
    others = rows.real[..., :, None] & rows.real[..., None, :] & _off_diagonal(log_q)
    gaps = log_q.diagonal(dim1=-2, dim2=-1) - _logsumexp(log_q, others)
    return rows.reduce(gaps[..., None], reduction, (rows.count - 1).clamp(min=1).to(t.dtype).log())


def gaussian_skl(
    mu_p: Tensor,
    logvar_p: Tensor | None,
    mu_q: Tensor,
    logvar_q: Tensor | None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`cibext.gaussian_skl` in plain PyTorch."""
    _checks.gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction)
    rows = _Rows(mu_p, mask, _checks.result_dtype(mu_p, logvar_p, mu_q, logvar_q))
    gap = rows.read(mu_p) - rows.read(mu_q)
    lp, lq = rows.read_logvar(logvar_p, gap), rows.read_logvar(logvar_q, gap)
    terms = torch.sinh((lp - lq) / 2).square() + gap.square() * (torch.exp(-lp) + torch.exp(-lq)) / 4
    return rows.reduce(terms, reduction)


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
    """`cibext.gaussian_skl_pairs` in plain PyTorch."""
    _checks.gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction)
    dtype = _checks.result_dtype(mu_p, logvar_p, mu_q, logvar_q)
    p, q = _Rows(mu_p, mask_p, dtype), _Rows(mu_q, mask_q, dtype)
    valid = (p.count > 0) & (q.count > 0)
    p, q = p.of_groups(valid), q.of_groups(valid)
    mu_p, mu_q = p.read(mu_p), q.read(mu_q)
    lp, lq = p.read_logvar(logvar_p, mu_p), q.read_logvar(logvar_q, mu_q)

    # For row i of p, the mean over j of (mu_pi - mu_qj)² (w_pi + w_qj), with w = exp(-logvar), around q's mean.
    gaps, spread, w = p.read(q.centre(mu_p, mu_q)), q.read(q.centre(mu_q, mu_q)), torch.exp(-lq)
    terms = torch.exp(-lp) * (gaps.square() + q.mean(spread.square()))
    weight = q.mean(w).where(valid[..., None, None], 1)
    weighted_mean = q.mean(w * spread) / weight
    terms = terms + weight * (gaps - weighted_mean).square() + q.mean(w * (spread - weighted_mean).square())
    # e^lp E e^-lq + e^-lp E e^lq - 2, expanded around a common shift so that near-equal variances do not cancel.
    shift = p.mean(lp).detach()
    x, y = p.read(lp - shift), q.read(lq - shift)
    ratios = 4 * (torch.sinh(x / 2).square() + q.mean(torch.sinh(y / 2).square()))
    terms = (terms + ratios + x.expm1() * q.mean((-y).expm1()) + q.mean(y.expm1()) * (-x).expm1()) / 4
    return p.reduce(terms, reduction)


def _normalised(
    t_v: Tensor, t_l: Tensor | None, mask_v: Tensor | None, mask_l: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The tokens of `_token_terms`, layer-normalised. Padding becomes 0."""
    dtype = _checks.result_dtype(t_v, t_l)

    def normalise(t: Tensor, *masks: Tensor | None) -> Tensor:
        real = torch.stack([_Rows(t, mask, dtype).real for mask in masks]).any(0)
        if cu_seqlens is not None:
            real = real & (torch.arange(t.shape[1], device=t.device) < cu_seqlens[-1])
        t = _Rows(t, real, dtype).read(t)
        return F.layer_norm(t - t.detach().mean(-1, keepdim=True), t.shape[-1:])

    return (normalise(t_v, mask_v, mask_l), None) if t_l is None else (normalise(t_v, mask_v), normalise(t_l, mask_l))


def _token_terms(
    t_v: Tensor,
    t_l: Tensor | None,
    mask_v: Tensor | None = None,
    mask_l: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    _checks.token_terms(t_v, t_l, mask_v, mask_l, cu_seqlens, normalize)
    if normalize:
        t_v, t_l = _normalised(t_v, t_l, mask_v, mask_l, cu_seqlens)
    if t_l is None:
        t_l = t_v
    if cu_seqlens is not None:  # each sample is the whole row, masked to its own positions
        positions = torch.arange(t_v.shape[1], device=t_v.device)
        own = (cu_seqlens[:-1, None] <= positions) & (positions < cu_seqlens[1:, None])
        mask_v, mask_l = (own if mask is None else own & (mask != 0) for mask in (mask_v, mask_l))
        t_v, t_l = t_v.expand(len(own), -1, -1), t_l.expand(len(own), -1, -1)
    dtype = _checks.result_dtype(t_v, t_l)
    visual, text = _Rows(t_v, mask_v, dtype), _Rows(t_l, mask_l, dtype)
    t_v, t_l = t_v.to(dtype), t_l.to(dtype)
    comparable = t_v.shape[-1] == t_l.shape[-1]
    skl = gaussian_skl_pairs(t_v, None, t_l, None, mask_v, mask_l) if comparable else t_v.new_zeros(())
    means = visual.mean(t_v).squeeze(1), text.mean(t_l).squeeze(1)
    return club(t_v, mask=mask_v), club(t_l, mask=mask_l), skl, *means, (visual.count > 0) & (text.count > 0)


def critic_scores(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`cibext.critic_scores` in plain PyTorch."""
    _checks.critic_scores(a, b, weight, bias)
    dtype = _checks.result_dtype(a, b, weight, bias)
    # A product and a sum rather than a matrix product, which autocast would lower.
    scores = (torch.relu(a.to(dtype)[:, None] + b.to(dtype)) * weight.to(dtype)).sum(-1)
    return scores if bias is None else scores + bias.to(dtype).reshape(())


def _row_terms(scores: Tensor, mask: Tensor | None, softplus: bool, score_cap: float | None) -> tuple[Tensor, Tensor]:
    """`matched` and `others` of `cibext._bounds.Rows`, for a mask of the columns."""
    rows, columns = scores.shape
    real = scores.new_ones(columns, dtype=torch.bool) if mask is None else mask != 0
    both = real[:rows, None] & real
    scores = torch.where(both, scores, 0)
    scores = scores if score_cap is None else score_cap * torch.tanh(scores / score_cap)
    off = both & _off_diagonal(scores) & (scores != -math.inf)  # a row of nothing else would have a NaN gradient
    if softplus:
        return scores.diagonal(), torch.where(off, -F.logsigmoid(-scores), 0).sum(1)
    return scores.diagonal(), _logsumexp(scores, off).where(off.any(1), -math.inf).where(real[:rows], 0)


def _dot_row_terms(
    a: Tensor, b: Tensor, mask: Tensor | None, softplus: bool, score_cap: float | None
) -> tuple[Tensor, Tensor]:
    with _torch.without_autocast():
        return _row_terms(a @ b.T, mask, softplus, score_cap)


def score_bound(
    scores: Tensor,
    bound: str = "nwj",
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cibext.score_bound` in plain PyTorch."""
    _checks.score_bound(scores, bound, mask, score_cap, reduction)
    scores, mask = scores.to(_checks.result_dtype(scores)), _bounds.over_columns(mask, scores.shape[1])
    matched, others = _row_terms(scores, mask, _bounds.BOUNDS[bound].softplus, score_cap)
    return _bounds.from_rows(matched, others, mask, scores.shape[1], bound, reduction)


def _real_sides(a: Tensor, b: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """With zeros in the rows that count for nothing, which keeps their NaNs out of the gradients."""
    real = b.new_ones(b.shape[0], dtype=torch.bool) if mask is None else mask != 0
    real = (real & (real.sum() > 1) & real[: a.shape[0]].any())[:, None]
    return a.where(real[: a.shape[0]], 0), b.where(real, 0)


def _concat_bound(
    name: str,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    score_cap: float | None,
    reduction: str = "mean",
) -> Tensor:
    _checks.critic_bound(a, b, weight, bias, mask, score_cap)
    scores = critic_scores(*_real_sides(a, b, mask), weight, bias)
    return score_bound(scores, name, mask, score_cap=score_cap, reduction=reduction)


def _named_bound(name: str) -> Callable[..., Tensor]:
    def bound(
        a: Tensor,
        b: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        score_cap: float | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        return _concat_bound(name, a, b, weight, bias, mask, score_cap, reduction)

    bound.__name__ = bound.__qualname__ = name
    bound.__doc__ = f"`cibext.{name}` in plain PyTorch."
    return bound


nwj = _named_bound("nwj")  # `cibext.nwj` in plain PyTorch.
infonce = _named_bound("infonce")  # `cibext.infonce` in plain PyTorch.
mine = _named_bound("mine")  # `cibext.mine` in plain PyTorch.
jsd = _named_bound("jsd")  # `cibext.jsd` in plain PyTorch.
