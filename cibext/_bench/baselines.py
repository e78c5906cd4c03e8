"""What the ops are timed against. Both families sum in float32 and take masks, but assume finite padding.

`Literal` broadcasts every double sum, as published code does. `Eager` is the fastest plain PyTorch that we know: closed
forms, matrix products and the split critic, with none of the care for cancellation that `cibext.reference` takes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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


class Eager:
    def club(self, t: Tensor, mu: Tensor, logvar: Tensor, mask: Tensor | None) -> Tensor:
        mean = _row_mean(t, mask)
        c, e = t - mean, mu - mean
        return _mean((torch.exp(-logvar) * (_row_mean(c * c, mask) + c * (2 * e - c))).sum(2), mask) / 2

    def l1out(self, t: Tensor, mu: Tensor, logvar: Tensor, mask: Tensor | None) -> Tensor:
        mean = _row_mean(t.detach(), mask)
        c, e, w = t - mean, mu - mean, torch.exp(-logvar)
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

    def _bound(self, formula: Callable[..., Tensor], scores: Tensor, mask: Tensor | None) -> Tensor:
        """formula(scores, matched, mismatched, n): the middle two average over their pairs."""
        n = scores.new_full((), len(scores)) if mask is None else mask.sum()
        real = None if mask is None else mask.to(scores.dtype)

        def matched(x: Tensor) -> Tensor:
            return x.mean() if real is None else x @ real / n

        def mismatched(x: Tensor) -> Tensor:
            # Masking the diagonal instead would stop the compiler from vectorising the backward pass.
            total = x.sum() if real is None else real @ x @ real
            return (total - n * matched(x.diagonal())) / (n * (n - 1))

        return formula(scores, matched, mismatched, n)

    @staticmethod
    def _nwj(s: Tensor, matched: Any, mismatched: Any, n: Tensor) -> Tensor:
        return matched(s.diagonal()) - mismatched((s - 1).exp())

    def nwj(self, mask: Tensor | None, **critic: Tensor) -> Tensor:
        return self._bound(self._nwj, self.critic_scores(**critic), mask)

    def infonce(self, mask: Tensor | None, **critic: Tensor) -> Tensor:
        def formula(s: Tensor, matched: Any, mismatched: Any, n: Tensor) -> Tensor:
            return (
                matched(s.diagonal() - (s if mask is None else s.masked_fill(~mask, -math.inf)).logsumexp(1)) + n.log()
            )

        return self._bound(formula, self.critic_scores(**critic), mask)

    def mine(self, mask: Tensor | None, **critic: Tensor) -> Tensor:
        def formula(s: Tensor, matched: Any, mismatched: Any, n: Tensor) -> Tensor:
            return matched(s.diagonal()) - mismatched(s.exp()).log()

        return self._bound(formula, self.critic_scores(**critic), mask)

    def jsd(self, mask: Tensor | None, **critic: Tensor) -> Tensor:
        def formula(s: Tensor, matched: Any, mismatched: Any, n: Tensor) -> Tensor:
            return math.log(4) - matched(F.softplus(-s.diagonal())) - mismatched(F.softplus(s))

        return self._bound(formula, self.critic_scores(**critic), mask)

    def _token_terms(self, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> tuple[Tensor, Tensor, Tensor]:
        """upper_v + upper_l + skl, and the two means."""
        mean_v, mean_l = _row_mean(t_v, mask_v), _row_mean(t_l, mask_l)
        variances = _mean(((t_v - mean_v) ** 2).sum(2), mask_v) + _mean(((t_l - mean_l) ** 2).sum(2), mask_l)
        return 1.5 * variances + ((mean_v - mean_l) ** 2).sum(2).mean() / 2, mean_v[:, 0], mean_l[:, 0]

    def _pair_scores(self, critic: Any, v: Tensor, text: Tensor) -> Tensor:
        readout = critic.readout
        return self.critic_scores(critic.hidden_v(v), critic.hidden_l(text), readout.weight[0], readout.bias)

    def _sequence_terms(self, t: Tensor, mask_v: Tensor, mask_l: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same where both sides are rows of `t`. Normalised rows can afford E[t²] − E[t]²."""
        weights = torch.stack([mask.to(t.dtype) / mask.sum(1, keepdim=True) for mask in (mask_v, mask_l)], 1)
        means = weights @ t
        variances = (weights.sum(1) * t.square().sum(2)).sum(1) - means.square().sum((1, 2))
        mean_v, mean_l = means.unbind(1)
        return (1.5 * variances + ((mean_v - mean_l) ** 2).sum(1) / 2).mean(), mean_v, mean_l

    def _total(self, module: Any, terms: Tensor, mean_v: Tensor, mean_l: Tensor) -> Tensor:
        critic = module.critic
        if critic.embed_v is not None:
            mean_v, mean_l = critic.embed_v(mean_v), critic.embed_l(mean_l)
        scores = critic.score_cap * torch.tanh(self._pair_scores(critic, mean_v, mean_l) / critic.score_cap)
        return module.beta * (terms - self._bound(self._nwj, scores, None))

    def loss(self, module: Any, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> Tensor:
        """The default CIBLoss, with the parameters of `module`."""
        return self._total(module, *self._token_terms(t_v, t_l, mask_v, mask_l))

    def decoder(self, module: Any, sequence: Tensor, mask_v: Tensor, mask_l: Tensor) -> Tensor:
        """The same with normalize=True, where one sequence holds both sides."""
        return self._total(module, *self._sequence_terms(F.layer_norm(sequence, sequence.shape[2:]), mask_v, mask_l))


class Literal(Eager):
    @staticmethod
    def _log_q(t: Tensor, mu: Tensor, logvar: Tensor | None) -> Tensor:
        """[g, i, j] holds log q_j(t_i)."""
        square = (t[:, :, None] - mu[:, None]) ** 2
        return -(square if logvar is None else square / logvar.exp()[:, None] + logvar[:, None]).sum(3) / 2

    def club(self, t: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
        log_q = self._log_q(t, mu, logvar)
        return _mean(log_q.diagonal(dim1=1, dim2=2) - _row_mean(log_q, mask)[:, 0], mask)

    def l1out(self, t: Tensor, mu: Tensor, logvar: Tensor, mask: Tensor | None) -> Tensor:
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

    def _sequence_terms(self, t: Tensor, mask_v: Tensor, mask_l: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each side's masked mean and variance: the double sums of a decoder's tokens would fit in no memory."""
        return super()._token_terms(t, t, mask_v, mask_l)

    def _pair_scores(self, critic: Any, v: Tensor, text: Tensor) -> Tensor:
        joined = torch.cat([v[:, None].repeat(1, len(text), 1), text.repeat(len(v), 1, 1)], 2)
        first = torch.cat([critic.hidden_v.weight, critic.hidden_l.weight], 1)
        return critic.readout(torch.relu(F.linear(joined, first, critic.hidden_v.bias)))[..., 0]
