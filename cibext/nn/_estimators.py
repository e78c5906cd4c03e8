"""Stand-alone estimators of I(X; Y), with the interface and weight names of the CLUB authors' `mi_estimators.py`."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _torch, ops
from ._base import Estimator, check_pairs, no_autocast, whole, zero_padding
from ._density import Density, GaussianBound
from ._mine import AveragedMine
from ._scores import Scores, lower_bound, of_pairs, read_out, scored_by, scorer_for


class _UpperBound(GaussianBound, Density, Estimator):  # type: ignore[misc]
    def __init__(
        self, x_dim: int, y_dim: int, hidden_size: int, *, logvar_range: tuple[float, float] = (-1.0, 1.0)
    ) -> None:
        x_dim, y_dim = _checks.size("x_dim", x_dim), _checks.size("y_dim", y_dim)
        width = _checks.size("hidden_size", hidden_size, minimum=2) // 2
        super().__init__(x_dim, y_dim, width, _checks.interval("logvar_range", logvar_range))
        self.x_dim, self.y_dim = x_dim, y_dim

    def get_mu_logvar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log-variance of q(y | x), both `[N, y_dim]`, for `x` of shape `[N, x_dim]`."""
        _checks.rows("x", x, "N", self.x_dim, "x_dim")
        with no_autocast(x):
            return self._predict(x, None, frozen=False)


class CLUB(_UpperBound):
    """The CLUB upper bound on the mutual information between x and y, with a learned Gaussian density q(y | x).

    The bound is `(1/n²) Σ_i Σ_j [log q(y_i | x_i) − log q(y_j | x_i)]` over the n rows of a batch. It holds only if q
    fits the data, so keep minimising `learning_loss` while you train.

    The value, `learning_loss` and the gradients of `x` and `y` equal those of the CLUB authors' class. `CLUBSample` is
    an alias: theirs samples its negative pairs, and using all pairs gives its expectation at no more cost.

    Args:
        x_dim: The width of `x`.
        y_dim: The width of `y`.
        hidden_size: The total number of hidden units. The networks for q's mean and log-variance have half each.
        logvar_range: The limits of q's log-variance, which must include the true log-variance of `y` given `x`. If they
            exclude 0, q's mean is also scaled by the standard deviation at the limit nearer to 0.

    Examples:
        >>> club = cibext.nn.CLUB(x_dim=6, y_dim=5, hidden_size=16)
        >>> x, y = torch.randn(64, 6), torch.randn(64, 5, requires_grad=True)
        >>> club.learning_loss(x, y).backward()  # trains only q
        >>> club(x, y).backward()  # trains only the model that produced x and y
    """


class L1Out(_UpperBound):
    """The leave-one-out upper bound, `mean_i [log q(y_i | x_i) − log mean_{j≠i} q(y_i | x_j)]`.

    The density q and the arguments are as in `CLUB`. `L1OutUB` is an alias. The CLUB authors' class of that name
    returns the CLUB value instead, because it adds its diagonal mask along a third axis and so leaves out no true pair.

    Examples:
        >>> cibext.nn.L1Out(6, 5, 16)(torch.randn(64, 6), torch.randn(64, 5)).shape
        torch.Size([])
    """

    _bound = staticmethod(ops.l1out)


class _LowerBound(Estimator):
    _bound: ClassVar[str]
    _network: ClassVar[str] = "F_func"

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        hidden_size: int,
        *,
        score_cap: float | None = None,
        critic: str | nn.Module = "concat",
    ) -> None:
        super().__init__()
        self.x_dim, self.y_dim = _checks.size("x_dim", x_dim), _checks.size("y_dim", y_dim)
        _checks.score_cap(score_cap)
        self.score_cap = None if score_cap is None else float(score_cap)
        width = _checks.size("hidden_size", hidden_size)
        if (scorer := scorer_for(critic, self.x_dim, self.y_dim, width)) is not None:
            self.critic = scorer
        else:
            layers = nn.Linear(self.x_dim + self.y_dim, width), nn.ReLU(), nn.Linear(width, 1)
            self.add_module(self._network, nn.Sequential(*layers))
        if self._bound == "mine":
            self.average = AveragedMine()

    def _scores(self, x: Tensor, y: Tensor) -> Scores:
        if (weight := next(self.parameters(), None)) is not None:
            _checks.same_device("x", x, "the module", weight)
        if hasattr(self, "critic"):
            return scored_by(self.critic, x, y)
        first, _, last = network = getattr(self, self._network)
        x, y = x.to(next(first.parameters()).dtype), y.to(next(first.parameters()).dtype)
        if not _torch.is_plain_linear(first):  # it must be called, on every joined pair

            def score(rows: Tensor) -> Tensor:
                return network(torch.cat([rows[:, None].expand(-1, len(y), -1), y.expand(len(rows), -1, -1)], 2))

            return of_pairs(score, x, len(y) * (first.in_features + first.out_features))
        weight_x, weight_y = whole(first.weight).split([self.x_dim, self.y_dim], dim=1)
        return read_out(F.linear(x, weight_x, first.bias), F.linear(y, weight_y), last)

    def _estimate(self, x: Tensor, y: Tensor, mask: Tensor | None, reduction: str = "mean") -> Tensor:
        with no_autocast(x):
            scores = self._scores(zero_padding(x, mask), zero_padding(y, mask))
            return lower_bound(scores, self._bound, mask, self.score_cap, getattr(self, "average", None), reduction)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None, *, reduction: str = "mean") -> Tensor:
        """Compute the bound, in nats. Its gradient reaches `x`, `y` and the critic, so maximising it trains all three.

        The arguments are as in `CLUB.forward`.
        """
        _checks.reduction(reduction)
        return self._estimate(x, y, check_pairs(x, y, mask, self.x_dim, self.y_dim), reduction)

    def learning_loss(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the negative of the bound. Its gradient reaches the critic, but never `x` or `y`."""
        mask = check_pairs(x, y, mask, self.x_dim, self.y_dim)
        return -self._estimate(x.detach(), y.detach(), mask)


class NWJ(_LowerBound):
    """The NWJ lower bound on the mutual information between x and y, `mean_i S_ii − mean_{i≠j} exp(S_ij − 1)`.

    `S_ij` is the score that the critic, a small network inside this module, gives to the pair `(x_i, y_j)`. With a
    trained critic, the value is higher than that of the CLUB authors' class, which counts the true pairs among the
    negatives (the pairs with i ≠ j).

    Args:
        x_dim: The width of `x`.
        y_dim: The width of `y`.
        hidden_size: The number of hidden units in the critic.
        score_cap: If given, scores become `score_cap * tanh(score / score_cap)`, so that their exponential cannot
            overflow.
        critic: How a pair is scored. `"concat"` is a two-layer network on the concatenated pair. `"dot"` is the dot
            product of two two-layer networks, one for each variable, and `"bilinear"` is a bilinear form; both suit
            large batches. You may also pass a module that maps `x` and `y` to the scores of all pairs, `[N, N]`.

    Examples:
        >>> nwj = cibext.nn.NWJ(x_dim=6, y_dim=5, hidden_size=16)
        >>> x, y = torch.randn(64, 6), torch.randn(64, 5)
        >>> nwj.learning_loss(x, y).backward()  # trains only the critic
        >>> estimate = nwj(x, y)
    """

    _bound = "nwj"


class InfoNCE(_LowerBound):
    """The InfoNCE lower bound, `mean_i [S_ii − logsumexp_j S_ij] + log n`, which never exceeds log n for n rows.

    S and the arguments are as in `NWJ`. The CLUB authors' class passes the scores through softplus and normalises over
    x. This class uses the raw scores and normalises over y, so refit a critic that was trained with theirs.

    Examples:
        >>> bool(cibext.nn.InfoNCE(6, 5, 16)(torch.randn(64, 6), torch.randn(64, 5)) < math.log(64))
        True
    """

    _bound = "infonce"


class MINE(_LowerBound):
    """The MINE estimate of mutual information, `mean_i S_ii − log mean_{i≠j} exp S_ij`.

    S and the arguments are as in `NWJ`. In training mode, each call updates a moving average of `mean_{i≠j} exp S_ij`
    at a rate of 0.01. The average corrects the gradient's bias, and does not change the value.

    Unlike the CLUB authors' class, this one uses all negative pairs rather than one random draw, and sums in log space.
    It is therefore less noisy, and stays finite.

    Examples:
        >>> mine = cibext.nn.MINE(6, 5, 16)
        >>> mine.learning_loss(torch.randn(64, 6), torch.randn(64, 5)).backward()
    """

    _bound, _network = "mine", "T_func"


class JSD(_LowerBound):
    """The Jensen-Shannon bound, `log 4 − mean_i softplus(−S_ii) − mean_{i≠j} softplus(S_ij)`.

    S and the arguments are as in `NWJ`. The value is a lower bound on twice the Jensen-Shannon divergence between true
    and negative pairs, so it never exceeds log 4. It rises with the mutual information, but does not estimate it.

    Examples:
        >>> bool(cibext.nn.JSD(6, 5, 16)(torch.randn(64, 6), torch.randn(64, 5)) < math.log(4))
        True
    """

    _bound = "jsd"
