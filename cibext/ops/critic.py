"""A two-layer critic's scores, and the lower bounds on mutual information built on them.

The critic's first layer splits into one projection per side, so a pair's score is
S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias. No [N, N, H] tensor is ever made.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext._bounds import BOUNDS
from cibext.ops._native import kernel
from cibext.ops._registry import define
from cibext.ops._spec import Layout, Slot, Spec, Values, kept
from cibext.ops.scores import score_bound

_INPUTS = ("a", "b", "weight", "bias?")
_ROW_STATS = 3  # an offset, and the slopes of a row's true pair and of its others
_NO_LOSS = dict.fromkeys(("upper_v", "upper_l", "skl", "loss", "grad_loss")) | {"beta": 0.0}
BOUND_STATE = ("stats", "scores")


def bound_state(rows: int, columns: int, dtype: torch.dtype) -> Layout:
    return {"stats": Slot((_ROW_STATS, rows + 1), dtype), "scores": kept((rows, columns), dtype)}


def bound_constants(name: str, score_cap: float | None) -> Values:
    return {"bound": BOUNDS[name].fused, "cap": float(score_cap or 0)}


def _define_bound(name: str) -> Callable[..., Tensor]:
    return define(
        Spec(
            name=name,
            inputs=_INPUTS,
            masks=("mask",),
            options=("float? score_cap",),
            state=BOUND_STATE,
            check=_checks.critic_bound,
            reference=partial(reference._concat_bound, name),
            layout=lambda given: (
                {"value": Slot((), given.dtype)} | bound_state(given.a.shape[0], given.b.shape[0], given.dtype)
            ),
            forward=kernel("bound_forward"),
            backward=kernel("bound_backward"),
            constants=lambda given: bound_constants(name, given.score_cap) | _NO_LOSS,
        )
    )


_FUSED = {name: _define_bound(name) for name, bound in BOUNDS.items() if bound.fused is not None}
_scores = define(
    Spec(
        name="critic_scores",
        inputs=_INPUTS,
        results=("scores",),
        check=_checks.critic_scores,
        reference=reference.critic_scores,
        layout=lambda given: {"scores": Slot((given.a.shape[0], given.b.shape[0]), given.dtype)},
        forward=kernel("scores_forward"),
        backward=kernel("scores_backward"),
    )
)


def critic_scores(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Score every pair of rows with a two-layer critic, for use in a bound of your own.

    The result is `[N, M]`, with `S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias`. This equals a two-layer network on
    the concatenated pair, whose first layer you have already applied to each input separately.

    Args:
        a: The first input after the critic's first layer, `[N, H]`.
        b: The second input after the critic's first layer, `[M, H]`.
        weight: The weight of the critic's output layer, `[H]`.
        bias: The bias of the output layer, with one element.

    Examples:
        >>> critic_scores(torch.tensor([[1.0], [-3.0]]), torch.tensor([[2.0]]), torch.ones(1)).tolist()
        [[3.0], [0.0]]
    """
    return _scores(a, b, weight, bias)


def concat_bound(
    name: str,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    score_cap: float | None,
    reduction: str,
) -> Tensor:
    """Any bound of the table, by name."""
    if reduction == "mean" and name in _FUSED:
        return _FUSED[name](a, b, weight, bias, mask, score_cap)
    _checks.critic_bound(a, b, weight, bias, mask, score_cap)
    scores = _scores(*reference._real_sides(a, b, mask), weight, bias)
    return score_bound(scores, name, mask, score_cap=score_cap, reduction=reduction)


def nwj(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The NWJ lower bound on mutual information, in nats: `mean_i S_ii − mean_{i≠j} exp(S_ij − 1)`.

    S is the matrix of `critic_scores`. Row i of `a` and row i of `b` are a true pair, and every other pair is a
    negative. The result is 0 if the mask leaves no true pair, or fewer than two rows of `b`.

    Args:
        a: The first input after the critic's first layer, `[N, H]`.
        b: The second input after the critic's first layer, `[M, H]` with M ≥ N. Rows beyond the first N are extra
            negatives for every row of `a`.
        weight: The weight of the critic's output layer, `[H]`.
        bias: The bias of the output layer, with one element.
        mask: `[M]`, nonzero for a real row and 0 for padding. Its first N entries apply to `a` too.
        score_cap: If given, each score first becomes `score_cap * tanh(score / score_cap)`, so that the exponential
            cannot overflow.
        reduction: `"mean"` returns the bound. `"rows"` returns each row's contribution, `[N]`, whose mean over the real
            rows is the bound. Padding gets 0.

    Examples:
        >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
        >>> nwj(a, a, torch.ones(2))
        tensor(1.6321)
    """
    return concat_bound("nwj", a, b, weight, bias, mask, score_cap, reduction)


def infonce(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The InfoNCE lower bound on mutual information, in nats: `mean_i [S_ii − logsumexp_j S_ij] + log m`.

    Here m is the number of real rows of `b`, and the bound never exceeds log m. S and the arguments are as in `nwj`.

    Examples:
        >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
        >>> infonce(a, a, torch.ones(2))
        tensor(0.5662)
    """
    return concat_bound("infonce", a, b, weight, bias, mask, score_cap, reduction)


def mine(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The Donsker-Varadhan bound that MINE uses, in nats: `mean_i S_ii − log mean_{i≠j} exp(S_ij)`.

    S and the arguments are as in `nwj`. The gradient is that of the formula as written. For MINE's moving average,
    which corrects that gradient's bias, use `cibext.nn.MINE`.

    Examples:
        >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
        >>> mine(a, a, torch.ones(2))
        tensor(2.)
    """
    return concat_bound("mine", a, b, weight, bias, mask, score_cap, reduction)


def jsd(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The Jensen-Shannon bound, in nats: `log 4 − mean_i softplus(−S_ii) − mean_{i≠j} softplus(S_ij)`.

    It rises with the mutual information, but does not estimate it. S and the arguments are as in `nwj`.

    Examples:
        >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
        >>> jsd(a, a, torch.ones(2))
        tensor(0.5662)
    """
    return concat_bound("jsd", a, b, weight, bias, mask, score_cap, reduction)
