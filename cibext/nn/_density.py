"""A learned diagonal Gaussian q(y | x), and the upper bounds that stand on one."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks, _deferred_reads, _torch, ops
from .._layers import masked_mean
from ._base import check_pairs, no_autocast, run_layers, zero_padding

_WATCH_EVERY = 50  # fitting calls


class Density(nn.Module):
    """Two small networks, for the mean and the log-variance. Their names are those of the CLUB authors' classes."""

    _fits = 0
    _warned = False

    def __init__(self, x_dim: int, y_dim: int, width: int, logvar_range: tuple[float, float]) -> None:
        super().__init__()
        self.logvar_range = logvar_range
        self.p_mu = nn.Sequential(nn.Linear(x_dim, width), nn.ReLU(), nn.Linear(width, y_dim))
        self.p_logvar = nn.Sequential(nn.Linear(x_dim, width), nn.ReLU(), nn.Linear(width, y_dim))

    def _predict(self, x: Tensor, mask: Tensor | None, *, frozen: bool) -> tuple[Tensor, Tensor]:
        """Mean and log-variance for each row of `x`. With `frozen`, a gradient reaches `x` but not the weights."""
        x = zero_padding(x, mask)
        low, high = self.logvar_range
        centre, reach = (low + high) / 2, (high - low) / 2
        # The slope at the centre is 1 for any range, so a wide range does not make the fit unstable.
        place = torch.tanh(run_layers(self.p_logvar, x, frozen=frozen) / reach)
        if not frozen and _torch.is_unobserved():
            self._watch(place.detach(), mask)
        logvar = centre + reach * place
        mu = run_layers(self.p_mu, x, frozen=frozen)
        if not low <= 0 <= high:
            # Such targets are far from unit scale. A mean that started there would drive logvar into its limit.
            mu = mu * math.exp((high if high < 0 else low) / 2)
        return mu, logvar

    def _watch(self, place: Tensor, mask: Tensor | None) -> None:
        """Warn, once, if most log-variances sit at a limit. `place` runs from −1 to 1 between the limits."""

        def warn() -> None:
            self._warned = True
            warnings.warn(
                f"Most of {type(self).__name__}'s log-variances sit at a limit of logvar_range={self.logvar_range}, so "
                "q(y | x) does not fit and the value is no upper bound. Standardise the targets, or centre the range "
                "on 2·log(their standard deviation).",
                stacklevel=2,
            )

        self._fits += 1
        if not self._warned and self._fits % _WATCH_EVERY == 0:
            _deferred_reads.unless(self, masked_mean((place.abs() > 0.98).float().mean(-1), mask) <= 0.5, warn)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """`mu` and `logvar`, which train only what made `x`, and the fit's loss, which trains only this module."""
        mu, logvar = self._predict(x.detach(), mask, frozen=False)
        loss = negative_log_likelihood(y, mu, logvar, mask)
        if x.requires_grad or _torch.is_transformed():  # a transform does not set the flag
            return *self._predict(x, mask, frozen=True), loss
        return mu.detach(), logvar.detach(), loss


def negative_log_likelihood(y: Tensor, mu: Tensor, logvar: Tensor | None, mask: Tensor | None) -> Tensor:
    """The mean over real rows, without the constant (D/2) log 2π. No gradient reaches `y`."""
    squares = (zero_padding(y.detach(), mask) - mu).square()
    return 0.5 * masked_mean((squares if logvar is None else squares * torch.exp(-logvar) + logvar).sum(-1), mask)


class GaussianBound(nn.Module):
    """An upper bound from the density that its `_predict` gives, as `Density`'s does."""

    x_dim: int
    y_dim: int
    _predict: Callable[..., tuple[Tensor, Any]]
    _bound = staticmethod(ops.club)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None, *, reduction: str = "mean") -> Tensor:
        """Compute the bound, in nats. Its gradient reaches `x` and `y`, but never this module's weights.

        Args:
            x: Samples of the first variable, `[N, x_dim]`.
            y: The corresponding samples of the second, `[N, y_dim]`.
            mask: `[N]`, nonzero for a real row and 0 for padding.
            reduction: `"mean"` returns the bound. `"rows"` returns each row's contribution, `[N]`, whose mean over the
                real rows is the bound.
        """
        _checks.reduction(reduction)
        mask = check_pairs(x, y, mask, self.x_dim, self.y_dim)
        with no_autocast(x):
            return self._bound(y, *self._predict(x, mask, frozen=True), mask, reduction=reduction)

    def loglikeli(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return twice the mean log-likelihood of `y` under q(y | x), without its constant term.

        That is `mean_i Σ_d [−(y − mu)² / exp(logvar) − logvar]`, where `CLUBMean` has a logvar of 0. Its gradient
        reaches this module's weights, but never `x` or `y`.
        """
        mask = check_pairs(x, y, mask, self.x_dim, self.y_dim)
        with no_autocast(x):
            return -2 * negative_log_likelihood(y, *self._predict(x.detach(), mask, frozen=False), mask)

    def learning_loss(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the negative of `loglikeli`. Minimise it to fit q(y | x)."""
        return -self.loglikeli(x, y, mask)
