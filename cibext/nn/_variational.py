"""CLUB where one network is all of q(y | x): for class labels, and for a Gaussian of unit variance."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _deferred_reads
from .._layers import masked_mean
from ._base import Estimator, no_autocast, run_layers, zero_padding
from ._density import GaussianBound


def _network(inputs: int, hidden_size: int | None, outputs: int) -> nn.Module:
    if hidden_size is None:
        return nn.Linear(inputs, outputs)
    width = _checks.size("hidden_size", hidden_size)
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class CLUBMean(GaussianBound, Estimator):
    """`CLUB` with a density q(y | x) of unit variance, so that only its mean is learned.

    Its value equals that of the CLUB authors' class. `hidden_size` is the number of hidden units in the network for the
    mean. With None, the mean is linear in x.

    Examples:
        >>> cibext.nn.CLUBMean(6, 5, 16)(torch.randn(64, 6), torch.randn(64, 5)).shape
        torch.Size([])
    """

    def __init__(self, x_dim: int, y_dim: int, hidden_size: int | None = None) -> None:
        super().__init__()
        self.x_dim, self.y_dim = _checks.size("x_dim", x_dim), _checks.size("y_dim", y_dim)
        self.p_mu = _network(self.x_dim, hidden_size, self.y_dim)

    def _predict(self, x: Tensor, mask: Tensor | None, *, frozen: bool) -> tuple[Tensor, None]:
        return run_layers(self.p_mu, zero_padding(x, mask), frozen=frozen), None


class CLUBForCategorical(Estimator):
    """The CLUB upper bound on the mutual information between vectors x and class labels y.

    The bound is `(1/n²) Σ_i Σ_j [log q(y_i | x_i) − log q(y_j | x_i)]`, where q is a learned classifier. It takes time
    proportional to the n rows times the number of classes.

    Args:
        input_dim: The width of the vectors.
        label_num: The number of classes.
        hidden_size: The number of hidden units in the classifier. With None, it is linear.

    Examples:
        >>> club = cibext.nn.CLUBForCategorical(input_dim=6, label_num=3)
        >>> x, y = torch.randn(64, 6, requires_grad=True), torch.randint(3, (64,))
        >>> club.learning_loss(x, y).backward()  # trains only q
        >>> club(x, y).backward()  # trains only the model that produced x
    """

    def __init__(self, input_dim: int, label_num: int, hidden_size: int | None = None) -> None:
        super().__init__()
        self.input_dim, self.label_num = _checks.size("input_dim", input_dim), _checks.size("label_num", label_num)
        self.variational_net = _network(self.input_dim, hidden_size, self.label_num)

    def forward(self, inputs: Tensor, labels: Tensor, mask: Tensor | None = None, *, reduction: str = "mean") -> Tensor:
        """Compute the bound, in nats. Its gradient reaches `inputs`, but never this module's weights.

        `inputs` is `[N, input_dim]`, and `labels` is `[N]`, their integer classes. The rest is as in `CLUB.forward`.
        """
        _checks.reduction(reduction)
        labels, real = self._checked(inputs, labels, mask)
        with no_autocast(inputs):
            logits = run_layers(self.variational_net, zero_padding(inputs, real), frozen=True)
            counts = labels.new_zeros(self.label_num).scatter_add(0, labels, real.long())
            shares = counts.to(logits.dtype) / real.sum().clamp(min=1)
            # Each row's normaliser is the same for its true and its false labels, and cancels.
            rows = logits.gather(1, labels[:, None])[:, 0] - logits @ shares
            return rows.where(real, 0) if reduction == "rows" else masked_mean(rows, real)

    def loglikeli(self, inputs: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return `mean_i log q(y_i | x_i)`. Its gradient reaches this module's weights, but never `inputs`."""
        labels, real = self._checked(inputs, labels, mask)
        with no_autocast(inputs):
            logits = run_layers(self.variational_net, zero_padding(inputs.detach(), real), frozen=False)
            return -masked_mean(F.cross_entropy(logits, labels, reduction="none"), real)

    def learning_loss(self, inputs: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the negative of `loglikeli`. Minimise it to fit q(y | x)."""
        return -self.loglikeli(inputs, labels, mask)

    def _checked(self, inputs: Tensor, labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        _checks.rows("inputs", inputs, "N", self.input_dim, "input_dim")
        _checks.integers("labels", labels, len(inputs))
        _checks.same_device("labels", labels, "inputs", inputs)
        real = _checks.boolean_mask("mask", mask, inputs)
        real = torch.ones_like(labels, dtype=torch.bool) if real is None else real
        labels = labels.long().where(real, 0)
        known = labels.clamp(0, self.label_num - 1)
        _deferred_reads.require(
            self, (labels == known).all(), f"labels must be from 0 to {self.label_num - 1}; mask out the others"
        )
        return known, real
