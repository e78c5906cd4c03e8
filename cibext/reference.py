"""Plain PyTorch twins of the ops: the same signatures, values and rules, on any device and to any derivative order.

They are written for accuracy and clarity. `l1out` and the critic functions build the pair-by-feature tensor that the
native kernels avoid. The formulas are in the docstrings of the ops of the same names.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext import _checks

__all__ = ["club", "critic_scores", "gaussian_skl", "gaussian_skl_pairs", "infonce", "jsd", "l1out", "mine", "nwj"]


class _Rows:
    """Which rows of [..., N, D] tensors are real, and means over those rows."""

    def __init__(self, like: Tensor, mask: Tensor | None, dtype: torch.dtype) -> None:
        self.real = like.new_ones(like.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
        self.count = self.real.sum(-1)
        self.dtype = dtype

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
        return self.read((x - rough) - self.mean(on - rough))

    def total(self, x: Tensor) -> Tensor:
        return self.mean(x).sum((-2, -1))


def _counted(mask: Tensor | None, like: Tensor, valid: Tensor) -> Tensor:
    """The mask without the rows of groups that do not count."""
    real = valid[..., None].expand(like.shape[:-1])
    return real if mask is None else real & (mask != 0)


def _paired_rows(like: Tensor, mask: Tensor | None, dtype: torch.dtype) -> _Rows:
    return _Rows(like, _counted(mask, like, _Rows(like, mask, dtype).count > 1), dtype)


def _reduce(values: Tensor, valid: Tensor, reduction: str) -> Tensor:
    values = torch.where(valid, values, 0)
    return values if reduction == "none" else values.sum() / valid.sum().clamp(min=1)


def _other_rows(rows: _Rows) -> Tensor:
    """[..., N, N]: the pairs of two different real rows."""
    different = ~torch.eye(rows.real.shape[-1], dtype=torch.bool, device=rows.real.device)
    return rows.real[..., :, None] & rows.real[..., None, :] & different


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
    """The twin of `cibext.club`."""
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    rows = _Rows(t, mask, _checks.result_dtype(t, mu, logvar))
    t = rows.read(t)
    mu = t if mu is None else rows.read(mu)
    c = rows.centre(t, t)
    if logvar is None:
        values = rows.total(c * rows.centre(mu, mu))
    else:
        e = rows.centre(mu, t)
        values = rows.total(torch.exp(-rows.read(logvar)) * (rows.mean(c * c) + c * (2 * e - c))) / 2
    return _reduce(values, rows.count > 0, reduction)


def l1out(
    t: Tensor,
    mu: Tensor | None = None,
    logvar: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The twin of `cibext.l1out`."""
    _checks.upper_bound(t, mu, logvar, mask, reduction)
    rows = _paired_rows(t, mask, _checks.result_dtype(t, mu, logvar))
    t = rows.read(t)
    mu = t if mu is None else rows.read(mu)
    logvar = rows.read_logvar(logvar, mu)[..., None, :, :]
    difference = t[..., :, None, :] - mu[..., None, :, :]
    log_q = -(difference.square() * torch.exp(-logvar) + logvar).sum(-1) / 2  # log q_j(t_i) at [..., i, j]
    gaps = log_q.diagonal(dim1=-2, dim2=-1) - _logsumexp(log_q, _other_rows(rows))
    values = rows.total(gaps[..., None]) + (rows.count - 1).clamp(min=1).to(t.dtype).log()
    return _reduce(values, rows.count > 0, reduction)


def gaussian_skl(
    mu_p: Tensor,
    logvar_p: Tensor | None,
    mu_q: Tensor,
    logvar_q: Tensor | None,
    mask: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The twin of `cibext.gaussian_skl`."""
    _checks.gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask, reduction)
    rows = _Rows(mu_p, mask, _checks.result_dtype(mu_p, logvar_p, mu_q, logvar_q))
    gap = rows.read(mu_p) - rows.read(mu_q)
    lp, lq = rows.read_logvar(logvar_p, gap), rows.read_logvar(logvar_q, gap)
    values = rows.total(torch.sinh((lp - lq) / 2).square() + gap.square() * (torch.exp(-lp) + torch.exp(-lq)) / 4)
    return _reduce(values, rows.count > 0, reduction)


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
    """The twin of `cibext.gaussian_skl_pairs`."""
    _checks.gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, reduction)
    dtype = _checks.result_dtype(mu_p, logvar_p, mu_q, logvar_q)
    valid = (_Rows(mu_p, mask_p, dtype).count > 0) & (_Rows(mu_q, mask_q, dtype).count > 0)
    p, q = _Rows(mu_p, _counted(mask_p, mu_p, valid), dtype), _Rows(mu_q, _counted(mask_q, mu_q, valid), dtype)
    mu_p, mu_q = p.read(mu_p), q.read(mu_q)
    lp, lq = p.read_logvar(logvar_p, mu_p), q.read_logvar(logvar_q, mu_q)

    def half(own: _Rows, mu: Tensor, logvar: Tensor, other: _Rows, other_mu: Tensor) -> Tensor:
        rough = other.mean(other_mu).detach()
        gap = (mu - rough) - other.mean(other_mu - rough)
        return own.total(torch.exp(-logvar) * (other.mean(other.centre(other_mu, other_mu).square()) + gap.square()))

    # E e^lp E e^-lq + E e^lq E e^-lp - 2, expanded around a common shift so that near-equal variances do not cancel.
    shift = p.mean(lp).detach()
    x, y = p.read(lp - shift), q.read(lq - shift)
    ratios = 4 * (p.mean(torch.sinh(x / 2).square()) + q.mean(torch.sinh(y / 2).square()))
    ratios = ratios + p.mean(x.expm1()) * q.mean((-y).expm1()) + q.mean(y.expm1()) * p.mean((-x).expm1())
    values = (ratios.sum((-2, -1)) + half(p, mu_p, lp, q, mu_q) + half(q, mu_q, lq, p, mu_p)) / 4
    return _reduce(values, valid, reduction)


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
    """The twin of `cibext.critic_scores`."""
    _checks.critic_scores(a, b, weight, bias)
    dtype = _checks.result_dtype(a, b, weight, bias)
    # A product and a sum rather than a matrix product, which autocast would lower.
    scores = (torch.relu(a.to(dtype)[:, None] + b.to(dtype)) * weight.to(dtype)).sum(-1)
    return scores if bias is None else scores + bias.to(dtype).reshape(())


class _Pairs:
    """A critic's capped scores, and means over its true and its mismatched pairs."""

    def __init__(
        self, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, cap: float | None
    ) -> None:
        _checks.critic_bound(a, b, weight, bias, mask, cap)
        self.rows = _paired_rows(a, mask, _checks.result_dtype(a, b, weight, bias))
        self.both = self.rows.real[:, None] & self.rows.real
        scores = torch.where(self.both, critic_scores(self.rows.read(a), self.rows.read(b), weight, bias), 0)
        self.scores = scores if cap is None else cap * torch.tanh(scores / cap)
        self.true = self.scores.diagonal()
        self.off = _other_rows(self.rows)
        self.n = self.rows.count.clamp(min=2).to(scores.dtype)

    def mean(self, x: Tensor) -> Tensor:
        return self.rows.total(x[:, None])

    def off_mean(self, x: Tensor) -> Tensor:
        return torch.where(self.off, x, 0).sum() / (self.n * (self.n - 1))

    def result(self, value: Tensor) -> Tensor:
        return torch.where(self.rows.count > 0, value, 0)


def nwj(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The twin of `cibext.nwj`."""
    s = _Pairs(a, b, weight, bias, mask, score_cap)
    return s.result(s.mean(s.true) - s.off_mean(torch.exp(torch.where(s.off, s.scores, 0) - 1)))


def infonce(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The twin of `cibext.infonce`."""
    s = _Pairs(a, b, weight, bias, mask, score_cap)
    return s.result(s.mean(s.true - _logsumexp(s.scores, s.both)) + s.n.log())


def mine(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The twin of `cibext.mine`."""
    s = _Pairs(a, b, weight, bias, mask, score_cap)
    return s.result(s.mean(s.true) - _logsumexp(s.scores.flatten(), s.off.flatten()) + (s.n * (s.n - 1)).log())


def jsd(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The twin of `cibext.jsd`."""
    s = _Pairs(a, b, weight, bias, mask, score_cap)
    return s.result(math.log(4) + s.mean(F.logsigmoid(s.true)) + s.off_mean(F.logsigmoid(-s.scores)))
