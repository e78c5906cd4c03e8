"""The loss written out from its definition, with loops and torch.distributions. It uses no cibext op."""

import math

import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence


def mean(values):
    return torch.stack(values).mean() if values else torch.zeros((), dtype=torch.float64)


def upper_bound(kind, t, mu, std):
    log_q = Normal(mu[None], std[None]).log_prob(t[:, None]).sum(-1)  # log q_j(t_i) at [i, j]
    n = len(t)
    if kind == "club":
        return log_q.diagonal().mean() - log_q.mean()
    others = log_q[~torch.eye(n, dtype=torch.bool)].view(n, n - 1)
    return (log_q.diagonal() - others.logsumexp(1)).mean() + math.log(n - 1)


def lower_bound(kind, scores):
    n = len(scores)
    true, false = scores.diagonal(), scores[~torch.eye(n, dtype=torch.bool)]
    return {
        "nwj": lambda: true.mean() - (false - 1).exp().mean(),
        "infonce": lambda: (true - scores.logsumexp(1)).mean() + math.log(n),
        "mine": lambda: true.mean() - false.exp().mean().log(),
        "jsd": lambda: math.log(4) - F.softplus(-true).mean() - F.softplus(false).mean(),
    }[kind]()


def divergence(p, q):
    return ((kl_divergence(p, q) + kl_divergence(q, p)) / 2).sum(-1).mean()


def fold_matrix(wide, narrow):
    matrix = (torch.arange(wide)[None] % narrow == torch.arange(narrow)[:, None]).double()
    return F.normalize(matrix, dim=1)


def _side(cib, key, batch, logvar_range):
    """Per sample, the real tokens with their means and standard deviations; and the density's loss."""
    samples, fits = [], []
    for index, real in enumerate(batch[f"mask_{key}"] != 0):
        t = batch[f"t_{key}"][index, real]
        if cib.normalize:
            t = (t - t.mean(-1, keepdim=True)) / (t.sub(t.mean(-1, keepdim=True)).square().mean(-1, True) + 1e-5).sqrt()
        mu, std = t, torch.ones_like(t)
        if cib.density == "learned":
            x, density = batch[f"x_{key}"][index, real], getattr(cib, f"density_{key}")
            fitted = _gaussian(density, x.detach(), logvar_range, lambda p: p)
            fits.extend(-(Normal(*fitted).log_prob(t.detach()) + math.log(2 * math.pi) / 2).sum(-1))
            mu, std = _gaussian(density, x, logvar_range, torch.Tensor.detach)
        samples.append((t, mu, std))
    return samples, mean(fits)


def _gaussian(density, x, reach, use):
    mu, raw = (
        torch.func.functional_call(network, {key: use(p) for key, p in network.named_parameters()}, x)
        for network in (density.p_mu, density.p_logvar)
    )
    return mu, (reach * torch.tanh(raw / reach) / 2).exp()


def _upper(cib, samples):
    groups = samples if cib.scope == "sample" else [[torch.cat(part) for part in zip(*samples, strict=True)]]
    return mean([upper_bound(cib.upper, *g) for g in groups if len(g[0]) > (cib.upper == "l1out")])


def _pooled(cib, pairs):
    width = min(cib.visual_dim, cib.text_dim)
    fold_v, fold_l = fold_matrix(cib.visual_dim, width), fold_matrix(cib.text_dim, width)
    divergences = []
    for (t_v, _, std_v), (t_l, _, std_l) in pairs:
        p = Normal((t_v @ fold_v.T)[:, None], (std_v.square() @ fold_v.T.square()).sqrt()[:, None])
        divergences.append(divergence(p, Normal(t_l @ fold_l.T, (std_l.square() @ fold_l.T.square()).sqrt())))
    if cib.terms == "no_lower":
        return None, None, mean(divergences)
    rows_v, rows_l = (torch.stack([pair[side][0].mean(0) for pair in pairs]) for side in (0, 1))
    if cib.critic_embed:
        rows_v, rows_l = cib.critic.embed_v(rows_v), cib.critic.embed_l(rows_l)
    return rows_v, rows_l, mean(divergences)


def _matched(cib, pairs, batch):
    rows_v, rows_l = [], []
    for (t_v, _, _), (t_l, _, _) in pairs:
        cosine = F.cosine_similarity(t_v[:, None], t_l, dim=-1)
        rows_v += [t_v, t_v[cosine.argmax(0)]]
        rows_l += [t_l[cosine.argmax(1)], t_l]
    half = cib.visual_dim // 2
    p, q = (Normal(r[:, :half], F.softplus(r[:, half:]) + cib.min_std) for r in (torch.cat(rows_v), torch.cat(rows_l)))
    # The module draws noise for every slot, padded ones too.
    mask_v, mask_l = batch["mask_v"] != 0, batch["mask_l"] != 0
    real = (torch.cat([mask_v, mask_l], 1) & (mask_v.any(1) & mask_l.any(1))[:, None]).flatten()
    noise_v, noise_l = (torch.randn(len(real), half, dtype=torch.float64)[real] for _ in range(2))
    skl = divergence(p, q) / (len(noise_v) if cib.pairing == "cib-vqa" else 1)
    return p.loc + p.scale * noise_v, q.loc + q.scale * noise_l, skl


def cib_loss(cib, batch, score_cap):
    """(loss, upper_v, upper_l, lower_vl, skl) for a float64 module with the default log-variance range."""
    (visual, fit_v), (text, fit_l) = _side(cib, "v", batch, 4.0), _side(cib, "l", batch, 4.0)
    upper_v = upper_l = lower_vl = skl = mean([])
    if cib.terms != "alignment":
        upper_v, upper_l = _upper(cib, visual), _upper(cib, text)
    if cib.terms != "compression":
        pairs = [(v, w) for v, w in zip(visual, text, strict=True) if len(v[0]) and len(w[0])]
        rows_v, rows_l, skl = _pooled(cib, pairs) if cib.pairing == "pooled" else _matched(cib, pairs, batch)
    if cib.terms in ("full", "alignment"):
        critic, n = cib.critic, len(rows_v)
        joined = torch.cat([rows_v[:, None].expand(n, n, -1), rows_l[None].expand(n, n, -1)], -1)
        first = torch.cat([critic.hidden_v.weight, critic.hidden_l.weight], 1)
        scores = critic.readout(F.linear(joined, first, critic.hidden_v.bias).relu()).squeeze(-1)
        lower_vl = lower_bound(cib.lower, scores if score_cap is None else score_cap * torch.tanh(scores / score_cap))
        if cib.pairing == "cib-vqa":
            lower_vl = scores.diagonal().mean() - (scores - 1).exp().mean()
    total = (1.5 if cib.terms == "compression" else 1) * (upper_v + upper_l) - lower_vl + skl
    return cib.beta * (total + fit_v + fit_l), upper_v, upper_l, lower_vl, skl
