"""The papers' formulas as written: float64 double sums over the selected rows, sharing no algebra with the package."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


def _real(mask, *tensors):
    return [x if x is None or mask is None else x[mask != 0] for x in tensors]


def _over_groups(one_group, arguments, reduction):
    """one_group returns None for a group that does not count."""
    zero = sum(x.flatten()[:0].sum() for x in arguments if x is not None and x.is_floating_point())
    single = arguments[0].dim() == 2
    groups = (
        [arguments] if single else [[x if x is None else x[g] for x in arguments] for g in range(len(arguments[0]))]
    )
    values = [one_group(*group) for group in groups]
    if reduction == "none" and not single:
        return torch.stack([zero if value is None else value + zero for value in values]) if values else zero.expand(0)
    counted = [value for value in values if value is not None]
    return zero + sum(counted) / max(len(counted), 1)


def _log_q(t, mu, logvar):
    """[i, j] holds log q_i(t_j)."""
    mu = t if mu is None else mu
    logvar = torch.zeros_like(mu) if logvar is None else logvar
    return -0.5 * ((t[None] - mu[:, None]) ** 2 / logvar.exp()[:, None] + logvar[:, None]).sum(-1)


def _off_diagonal(x):
    return x[~torch.eye(len(x), dtype=torch.bool)].view(len(x), -1)


def club(t, mu=None, logvar=None, mask=None, reduction="mean"):
    def one_group(t, mu, logvar, mask):
        log_q = _log_q(*_real(mask, t, mu, logvar))
        return (log_q.diagonal()[:, None] - log_q).mean() if len(log_q) else None

    return _over_groups(one_group, [t, mu, logvar, mask], reduction)


def l1out(t, mu=None, logvar=None, mask=None, reduction="mean"):
    def one_group(t, mu, logvar, mask):
        log_q = _log_q(*_real(mask, t, mu, logvar))
        if len(log_q) < 2:
            return None
        return (log_q.diagonal() - _off_diagonal(log_q.T).logsumexp(1) + math.log(len(log_q) - 1)).mean()

    return _over_groups(one_group, [t, mu, logvar, mask], reduction)


def _symmetric_kl(mu_p, logvar_p, mu_q, logvar_q):
    def kl(mu_a, logvar_a, mu_b, logvar_b):
        return 0.5 * (logvar_b - logvar_a + (logvar_a.exp() + (mu_a - mu_b) ** 2) / logvar_b.exp() - 1).sum(-1)

    logvar_p = torch.zeros_like(mu_p) if logvar_p is None else logvar_p
    logvar_q = torch.zeros_like(mu_q) if logvar_q is None else logvar_q
    both = (kl(mu_p, logvar_p, mu_q, logvar_q) + kl(mu_q, logvar_q, mu_p, logvar_p)) / 2
    return both.mean() if both.numel() else None


def gaussian_skl(mu_p, logvar_p, mu_q, logvar_q, mask=None, reduction="mean"):
    arguments = [mu_p, logvar_p, mu_q, logvar_q, mask]
    return _over_groups(lambda *group: _symmetric_kl(*_real(group[4], *group[:4])), arguments, reduction)


def gaussian_skl_pairs(mu_p, logvar_p, mu_q, logvar_q, mask_p=None, mask_q=None, reduction="mean"):
    def one_group(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q):
        p = [x if x is None else x[:, None] for x in _real(mask_p, mu_p, logvar_p)]
        return _symmetric_kl(*p, *_real(mask_q, mu_q, logvar_q))

    return _over_groups(one_group, [mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q], reduction)


def _normalised(t, mask):
    def one(x):
        centred = x - x.mean()
        return centred / (centred.square().mean() + 1e-5).sqrt()

    real = torch.ones(t.shape[:2], dtype=torch.bool) if mask is None else mask != 0
    return t.index_put((real,), torch.vmap(one)(t[real])) if real.any() else t


def _padded(t, mask, cu_seqlens):
    """One row for each packed sample, and its mask."""
    real = torch.ones(t.shape[1], dtype=torch.bool) if mask is None else mask[0] != 0
    spans = [slice(*pair) for pair in pairwise(cu_seqlens.tolist())]
    return (pad_sequence([x[span] for span in spans], batch_first=True) for x in (t[0], real))


def token_terms(t_v, t_l, mask_v=None, mask_l=None, cu_seqlens=None, normalize=False):
    t_l = t_v if t_l is None else t_l
    if cu_seqlens is not None:
        (t_v, mask_v), (t_l, mask_l) = _padded(t_v, mask_v, cu_seqlens), _padded(t_l, mask_l, cu_seqlens)
    if normalize:
        t_v, t_l = _normalised(t_v, mask_v), _normalised(t_l, mask_l)

    def means(t, mask):
        rows = [_real(mask if mask is None else mask[b], t[b])[0] for b in range(len(t))]
        return torch.stack([x.sum(0) / max(len(x), 1) for x in rows]) if rows else t.sum(1)

    comparable = t_v.shape[-1] == t_l.shape[-1]
    skl = gaussian_skl_pairs(t_v, None, t_l, None, mask_v, mask_l) if comparable else t_v[:0].sum()
    return club(t_v, mask=mask_v), club(t_l, mask=mask_l), skl, means(t_v, mask_v), means(t_l, mask_l)


def critic_scores(a, b, weight, bias=None):
    return torch.relu(a[:, None] + b[None]) @ weight + (0 if bias is None else bias.reshape(()))


def _bound(formula):
    def bound(a, b, weight, bias=None, mask=None, score_cap=None):
        scores = critic_scores(*_real(mask, a, b), weight, bias)
        if len(scores) < 2:
            return sum(x.flatten()[:0].sum() for x in (a, b, weight, bias) if x is not None)
        if score_cap is not None:
            scores = score_cap * torch.tanh(scores / score_cap)
        return formula(scores.diagonal(), _off_diagonal(scores), scores)

    return bound


nwj = _bound(lambda true, off, scores: true.mean() - (off - 1).exp().mean())
infonce = _bound(lambda true, off, scores: (true - scores.logsumexp(1)).mean() + math.log(len(true)))
mine = _bound(lambda true, off, scores: true.mean() - off.logsumexp((0, 1)) + math.log(off.numel()))
jsd = _bound(lambda true, off, scores: math.log(4) + F.logsigmoid(true).mean() + F.logsigmoid(-off).mean())
