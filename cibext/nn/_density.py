"""A learned diagonal Gaussian q(y | x)."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._base import check_device, masked_mean, widen, zero_padding


def _run(network: nn.Sequential, x: Tensor, frozen: bool) -> Tensor:
    def linear(layer: nn.Module, rows: Tensor) -> Tensor:
        return F.linear(rows, layer.weight.detach(), layer.bias.detach()) if frozen else layer(rows)  # type: ignore

    return widen(linear(network[2], linear(network[0], x).relu()))


class Density(nn.Module):
    """Two small networks, for the mean and the log-variance. Their names are those of the CLUB authors' classes."""

    def __init__(self, x_dim: int, y_dim: int, width: int, logvar_range: tuple[float, float]) -> None:
        super().__init__()
        self.logvar_range = logvar_range
        self.p_mu = nn.Sequential(nn.Linear(x_dim, width), nn.ReLU(), nn.Linear(width, y_dim))
        self.p_logvar = nn.Sequential(nn.Linear(x_dim, width), nn.ReLU(), nn.Linear(width, y_dim))

    def _predict(self, x: Tensor, mask: Tensor | None, *, frozen: bool) -> tuple[Tensor, Tensor]:
        """Mean and log-variance for each row of `x`. With `frozen`, a gradient reaches `x` but not the weights."""
        weight: Tensor = self.p_mu[0].weight  # type: ignore[assignment]
        check_device("the input", x, "the module", weight)
        x = zero_padding(x, mask).to(weight.dtype)
        low, high = self.logvar_range
        centre, reach = (low + high) / 2, (high - low) / 2
        # The slope at the centre is 1 for any range, so a wide range does not make the fit unstable.
        logvar = centre + reach * torch.tanh(_run(self.p_logvar, x, frozen) / reach)
        mu = _run(self.p_mu, x, frozen)
        if not low <= 0 <= high:
            # Such targets are far from unit scale. A mean that started there would drive logvar into its limit.
            mu = mu * math.exp((high if high < 0 else low) / 2)
        return mu, logvar

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """`mu` and `logvar`, which train only what made `x`, and the fit's loss, which trains only this module."""
        mu, logvar = self._predict(x.detach(), mask, frozen=False)
        loss = negative_log_likelihood(y, mu, logvar, mask)
        if x.requires_grad:
            return *self._predict(x, mask, frozen=True), loss
        return mu.detach(), logvar.detach(), loss


def negative_log_likelihood(y: Tensor, mu: Tensor, logvar: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over real rows, without the constant (D/2) log 2π. No gradient reaches `y`."""
    error = zero_padding(y.detach(), mask) - mu
    return 0.5 * masked_mean((error.square() * torch.exp(-logvar) + logvar).sum(-1), mask)
