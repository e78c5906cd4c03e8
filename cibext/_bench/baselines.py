"""What the ops are timed against. Both families sum in float32 and take masks, but assume finite padding.

`Literal` broadcasts every double sum, as published code does. `Eager` is the fastest plain PyTorch that we know: closed
forms, matrix products and the split critic, with none of the care for cancellation that `cibext.reference` takes.
"""

import math
from functools import partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cibext.nn._pairing import fold, match, split_gaussian
from cibext.ops._dense import linear
from cibext.ops.queue import plain_exchange


def _row_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Over the rows of [G, N, D]."""
    if mask is None:
        return x.mean(1, keepdim=True)
    return (x * (mask.to(x.dtype) / mask.sum(1, keepdim=True))[..., None]).sum(1, keepdim=True)


def _mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Over the rows, then the groups, of [G, N]."""
    return x.mean() if mask is None else ((x * mask).sum(1) / mask.sum(1)).mean()


def _leave_one_out(log_q: Tensor, mask: Tensor | None) -> Tensor:
    """log_q[g, i, j] is log q_j(t_i)."""
    rows = log_q.shape[1]
    hidden = torch.eye(rows, dtype=torch.bool, device=log_q.device)
    others = log_q.masked_fill(hidden if mask is None else hidden | ~mask[:, None], -math.inf).logsumexp(2)
    log_others = math.log(rows - 1) if mask is None else (mask.sum(1) - 1).log().mean()
    return _mean(log_q.diagonal(dim1=1, dim2=2) - others, mask) + log_others


def _divergence(mu_p: Tensor, logvar_p: Tensor, mu_q: Tensor, logvar_q: Tensor) -> Tensor:
    var_p, var_q, square = logvar_p.exp(), logvar_q.exp(), (mu_p - mu_q) ** 2
    return ((var_p + square) / var_q + (var_q + square) / var_p - 2).sum(-1) / 4


def _square_gaps(t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sum of both sides' variances, the squared distance between their means, and the two means."""
    mean_v, mean_l = _row_mean(t_v, mask_v), _row_mean(t_l, mask_l)
    variances = _mean(((t_v - mean_v) ** 2).sum(2), mask_v) + _mean(((t_l - mean_l) ** 2).sum(2), mask_l)
    return variances, ((mean_v - mean_l) ** 2).sum(2).mean(), mean_v[:, 0], mean_l[:, 0]


def _layer(layer: Any, rows: Tensor) -> Tensor:
    """By the faster of torch's own two matrix libraries."""
    return linear(rows, layer.weight, layer.bias, kernel=False)


def _folded(rows: Tensor, width: int) -> Tensor:
    """By parts. The compiler would fuse the gradient of `fold` into the loop over the tokens, and halve its speed."""
    parts = [F.pad(part, (0, width - part.shape[1])) for part in rows.split(width, 1)]
    counts = (rows.shape[1] - 1 - torch.arange(width, device=rows.device)) // width + 1
    return sum(parts) * counts.to(rows.dtype).rsqrt()


def _has_default_terms(module: Any) -> bool:
    chosen = module.upper, module.terms, module.scope, module.pairing, module.density
    return chosen == ("club", "full", "sample", "pooled", "unit") and module.visual_dim == module.text_dim


class Eager:
    def club(self, t: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
        """Here and in `l1out`, no `logvar` means unit variance around `t` itself."""
        mean = _row_mean(t, mask)
        if logvar is None:
            return _mean(((t - mean) ** 2).sum(2), mask)
        c, e = t - mean, mu - mean
        return _mean((torch.exp(-logvar) * (_row_mean(c * c, mask) + c * (2 * e - c))).sum(2), mask) / 2

    def l1out(self, t: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
        mean = _row_mean(t.detach(), mask)
        c = t - mean
        if logvar is None:
            return _leave_one_out(c @ c.mT - (c * c).sum(2)[:, None] / 2, mask)
        e, w = mu - mean, torch.exp(-logvar)
        we = w * e
        return _leave_one_out(c @ we.mT - ((c * c) @ w.mT + (we * e + logvar).sum(2)[:, None]) / 2, mask)

    def gaussian_skl(self, mu_p: Tensor, logvar_p: Tensor, mu_q: Tensor, logvar_q: Tensor, mask: Any) -> Tensor:
        return _mean(_divergence(mu_p, logvar_p, mu_q, logvar_q), mask)

    def gaussian_skl_pairs(
        self, mu_p: Tensor, logvar_p: Tensor, mu_q: Tensor, logvar_q: Tensor, mask_p: Any, mask_q: Any
    ) -> Tensor:
        def half(mu: Tensor, logvar: Tensor, mask: Any, other_mu: Tensor, other_logvar: Tensor, other: Any) -> Tensor:
            mean = _row_mean(other_mu, other)
            spread = _row_mean((other_mu - mean) ** 2 + other_logvar.exp(), other)
            return _mean((torch.exp(-logvar) * (spread + (mu - mean) ** 2)).sum(2), mask)

        p, q = (mu_p, logvar_p, mask_p), (mu_q, logvar_q, mask_q)
        return (half(*p, *q) + half(*q, *p) - 2 * mu_p.shape[2]) / 4

    def critic_scores(self, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler fuses a sum, but not a matrix product
            return (torch.relu(a[:, None] + b) * weight).sum(2) + bias
        return (a[:, None] + b).relu_() @ weight + bias

    def score_bound(self, scores: Tensor, bound: str, mask: Tensor | None) -> Tensor:
        """Of [N, M] scores, whose mask is [M]."""
        rows, columns = scores.shape
        real: Any = None if mask is None else mask.to(scores.dtype)
        n, m = (rows, columns) if mask is None else (real[:rows].sum(), real.sum())

        def matched(x: Tensor) -> Tensor:
            return x.mean() if mask is None else x @ real[:rows] / n

        def mismatched(x: Tensor) -> Tensor:
            # Masking the diagonal instead would stop the compiler from vectorising the backward pass.
            total = x.sum() if mask is None else real[:rows] @ x @ real
            return (total - n * matched(x.diagonal())) / (n * (m - 1))

        if bound == "nwj":
            return matched(scores.diagonal()) - mismatched((scores - 1).exp())
        if bound == "mine":
            return matched(scores.diagonal()) - mismatched(scores.exp()).log()
        if bound == "jsd":
            return math.log(4) - matched(F.softplus(-scores.diagonal())) - mismatched(F.softplus(scores))
        if bound != "infonce":
            raise ValueError(f"the benchmark has no plain PyTorch form of {bound}")
        if mask is None:
            return matched(scores.diagonal() - scores.logsumexp(1)) + math.log(columns)
        return matched(scores.diagonal() - scores.masked_fill(~mask, -math.inf).logsumexp(1)) + real.sum().log()

    def _critic_bound(self, bound: str, mask: Tensor | None, **critic: Tensor) -> Tensor:
        return self.score_bound(self.critic_scores(**critic), bound, mask)

    nwj, infonce = partialmethod(_critic_bound, "nwj"), partialmethod(_critic_bound, "infonce")
    mine, jsd = partialmethod(_critic_bound, "mine"), partialmethod(_critic_bound, "jsd")

    def _token_terms(self, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> tuple[Tensor, Tensor, Tensor]:
        """upper_v + upper_l + skl, and the two means."""
        variances, gap, mean_v, mean_l = _square_gaps(t_v, t_l, mask_v, mask_l)
        return 1.5 * variances + gap / 2, mean_v, mean_l

    def _pair_scores(self, critic: Any, v: Tensor, text: Tensor) -> Tensor:
        readout = critic.readout
        return self.critic_scores(
            _layer(critic.hidden_v, v), _layer(critic.hidden_l, text), readout.weight[0], readout.bias
        )

    def _sequence_terms(self, t: Tensor, mask_v: Tensor, mask_l: Tensor, detach_text: bool) -> tuple[Tensor, ...]:
        """The same where both sides are rows of `t`. Normalised rows can afford E[t²] − E[t]²."""
        weights = torch.stack([mask.to(t.dtype) / mask.sum(1, keepdim=True) for mask in (mask_v, mask_l)], 1)
        means = weights @ t
        sides = (weights * t.square().sum(2)[:, None]).sum(2) - means.square().sum(2)
        # With `unbind`, torch 2.13's compiled backward pass overwrites `means` while it still needs the two halves.
        mean_v, mean_l = means[:, 0], means[:, 1]
        variance_l, mean_l = (sides[:, 1].detach(), mean_l.detach()) if detach_text else (sides[:, 1], mean_l)
        return (1.5 * (sides[:, 0] + variance_l) + ((mean_v - mean_l) ** 2).sum(1) / 2).mean(), mean_v, mean_l

    def _lower(self, critic: Any, v: Tensor, text: Tensor, mask: Tensor | None = None) -> Tensor | float:
        if critic.widest is not None:
            v, text = (_folded(rows, min(critic.widest, rows.shape[1])) for rows in (v, text))
        if (queue := critic.queue) is not None:
            real = torch.ones_like(text[:, 0], dtype=torch.bool)
            older, mask = plain_exchange(text.detach(), real, queue.rows, queue.calls, queue.drift)
            text = torch.cat([text, older])
            alone = mask.sum() < 2  # as in the first call, which must leave the weights as they are
            mask = mask | alone
        if len(text) < 2:
            return 0.0
        if critic.scorer is not None:
            a, b = critic.scorer(v, text)
            scores = a @ b.T
        else:
            if critic.embed_v is not None:
                v, text = _layer(critic.embed_v, v), _layer(critic.embed_l, text)
            scores = self._pair_scores(critic, v, text)
        scores = critic.score_cap * torch.tanh(scores / critic.score_cap)
        value = self.score_bound(scores, critic.lower, mask)
        value = value if queue is None else value * ~alone
        return value if critic.average is None else critic.average(value, scores.diagonal(), mask, bare=True)

    def _total(self, module: Any, terms: Tensor, mean_v: Tensor, mean_l: Tensor) -> Tensor:
        return module.beta * (terms - self._lower(module.critic, mean_v, mean_l))

    def loss(self, module: Any, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> Tensor:
        """CIBLoss, with the options and parameters of `module`. A learned density's inputs are the tokens."""
        inputs = t_v, t_l = t_v, t_l.detach() if module.detach_text else t_l
        if module.normalize:
            t_v = F.layer_norm(t_v, t_v.shape[2:])
            t_l = t_v if t_l is inputs[0] else F.layer_norm(t_l, t_l.shape[2:])
        if _has_default_terms(module):
            return self._total(module, *self._token_terms(t_v, t_l, mask_v, mask_l))
        total: Any = 0.0
        logvars = []
        for side, x, t, mask in zip("vl", inputs, (t_v, t_l), (mask_v, mask_l), strict=True):
            mu, logvar, fit = (
                getattr(module, f"density_{side}")(x, t, mask) if module.density == "learned" else (t, None, 0)
            )
            logvars.append(logvar)
            parts = [t, mu, logvar, mask]
            if module.scope == "batch":
                parts = [part if part is None else part.flatten(0, 1)[None] for part in parts]
            upper = 0 if module.terms == "alignment" else getattr(self, module.upper)(*parts)
            total = total + fit + (1.5 if module.terms == "compression" else 1) * upper
        if module.terms != "compression":
            total = total + self._alignment(module, t_v, t_l, mask_v, mask_l, logvars)
        return module.beta * total

    def _alignment(self, module: Any, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any, logvars: list[Any]) -> Tensor:
        """skl − lower_vl."""
        if module.pairing == "matched":
            *rows, real = match(t_v, t_l, mask_v, mask_l)
            sides = [split_gaussian(side, module.min_std) for side in rows]
            skl = _mean(_divergence(*[x for mu, std in sides for x in (mu, 2 * std.log())])[None], real[None])
            if module.terms == "no_lower":
                return skl
            v, text = [torch.addcmul(mu, std, torch.randn_like(std)) for mu, std in sides]
            return skl - self._lower(module.critic, v, text, real)
        width = min(module.visual_dim, module.text_dim)
        (p, logvar_p), (q, logvar_q) = fold(t_v, logvars[0], width), fold(t_l, logvars[1], width)
        if logvar_p is None or logvar_q is None:
            variances, gap, *_ = _square_gaps(p, q, mask_v, mask_l)
            skl = (variances + gap) / 2
        else:
            skl = self.gaussian_skl_pairs(p, logvar_p, q, logvar_q, mask_v, mask_l)
        if module.terms == "no_lower":
            return skl
        return skl - self._lower(module.critic, _row_mean(t_v, mask_v)[:, 0], _row_mean(t_l, mask_l)[:, 0])

    def decoder(self, module: Any, sequence: Tensor, mask_v: Tensor, mask_l: Tensor) -> Tensor:
        """The same with normalize=True, where one sequence holds both sides."""
        if not _has_default_terms(module) or torch.compiler.is_compiling():  # it fuses sums, but not matrix products
            return self.loss(module, sequence, sequence, mask_v, mask_l)
        t = F.layer_norm(sequence, sequence.shape[2:])
        return self._total(module, *self._sequence_terms(t, mask_v, mask_l, module.detach_text))


class Literal(Eager):
    @staticmethod
    def _log_q(t: Tensor, mu: Tensor, logvar: Tensor | None) -> Tensor:
        """[g, i, j] holds log q_j(t_i)."""
        square = (t[:, :, None] - mu[:, None]) ** 2
        return -(square if logvar is None else square / logvar.exp()[:, None] + logvar[:, None]).sum(3) / 2

    def club(self, t: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
        log_q = self._log_q(t, mu, logvar)
        return _mean(log_q.diagonal(dim1=1, dim2=2) - _row_mean(log_q, mask)[:, 0], mask)

    def l1out(self, t: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
        return _leave_one_out(self._log_q(t, mu, logvar), mask)

    def gaussian_skl(self, mu_p: Tensor, logvar_p: Tensor, mu_q: Tensor, logvar_q: Tensor, mask: Any) -> Tensor:
        p = torch.distributions.Normal(mu_p, (logvar_p / 2).exp(), validate_args=False)
        q = torch.distributions.Normal(mu_q, (logvar_q / 2).exp(), validate_args=False)
        kl = torch.distributions.kl_divergence
        return _mean((kl(p, q) + kl(q, p)).sum(2), mask) / 2

    def gaussian_skl_pairs(
        self, mu_p: Tensor, logvar_p: Tensor, mu_q: Tensor, logvar_q: Tensor, mask_p: Any, mask_q: Any
    ) -> Tensor:
        pairs = _divergence(mu_p[:, :, None], logvar_p[:, :, None], mu_q[:, None], logvar_q[:, None])
        return _mean(_row_mean(pairs, mask_p)[:, 0], mask_q)

    def critic_scores(self, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        hidden = torch.relu(a[:, None].repeat(1, len(b), 1) + b.repeat(len(a), 1, 1))
        return F.linear(hidden, weight[None], bias)[..., 0]

    def _token_terms(self, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> tuple[Tensor, Tensor, Tensor]:
        skl = _mean(_row_mean(-self._log_q(t_v, t_l, None), mask_v)[:, 0], mask_l)
        terms = self.club(t_v, t_v, None, mask_v) + self.club(t_l, t_l, None, mask_l) + skl
        return terms, _row_mean(t_v, mask_v)[:, 0], _row_mean(t_l, mask_l)[:, 0]

    def _sequence_terms(self, t: Tensor, mask_v: Tensor, mask_l: Tensor, detach_text: bool) -> tuple[Tensor, ...]:
        """Each side's masked mean and variance: the double sums of a decoder's tokens would fit in no memory."""
        return super()._token_terms(t, t.detach() if detach_text else t, mask_v, mask_l)

    def _pair_scores(self, critic: Any, v: Tensor, text: Tensor) -> Tensor:
        joined = torch.cat([v[:, None].repeat(1, len(text), 1), text.repeat(len(v), 1, 1)], 2)
        first = torch.cat([critic.hidden_v.weight, critic.hidden_l.weight], 1)
        return critic.readout(torch.relu(F.linear(joined, first, critic.hidden_v.bias)))[..., 0]
