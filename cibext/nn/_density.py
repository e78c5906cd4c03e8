"""A learned diagonal Gaussian q(y | x)."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor, nn

from .. import _deferred_reads, _torch
from ._base import masked_mean, run_layers, zero_padding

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
            _deferred_reads.unless(masked_mean((place.abs() > 0.98).float().mean(-1), mask) <= 0.5, warn)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """`mu` and `logvar`, which train only what made `x`, and the fit's loss, which trains only this module."""
        mu, logvar = self._predict(x.detach(), mask, frozen=False)
        loss = negative_log_likelihood(y, mu, logvar, mask)
        if x.requires_grad or _torch.is_transformed():  # a transform does not set the flag
            return *self._predict(x, mask, frozen=True), loss
        return mu.detach(), logvar.detach(), loss


def negative_log_likelihood(y: Tensor, mu: Tensor, logvar: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over real rows, without the constant (D/2) log 2π. No gradient reaches `y`."""
    error = zero_padding(y.detach(), mask) - mu
    return 0.5 * masked_mean((error.square() * torch.exp(-logvar) + logvar).sum(-1), mask)
