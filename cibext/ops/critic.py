"""A two-layer critic's scores, and the lower bounds on mutual information built on them.

The critic's first layer splits into one projection per side, so a pair's score is
S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias. No [N, N, H] tensor is ever made.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._native import kernel
from cibext.ops._registry import define
from cibext.ops._spec import Layout, Slot, Spec, Values, kept

_INPUTS = ("a", "b", "weight", "bias?")
_BOUNDS = ("nwj", "infonce", "mine", "jsd")  # in the order of the Bound enum of csrc/common/kernels.h
_ROW_STATS = 3  # an offset, and the slopes of a row's true pair and of its others
_NO_LOSS = dict.fromkeys(("upper_v", "upper_l", "skl", "loss", "grad_loss")) | {"beta": 0.0}
BOUND_STATE = ("stats", "scores")


def bound_state(rows: int, dtype: torch.dtype) -> Layout:
    return {"stats": Slot((_ROW_STATS, rows + 1), dtype), "scores": kept((rows, rows), dtype)}


def bound_constants(name: str, score_cap: float | None) -> Values:
    return {"bound": _BOUNDS.index(name), "cap": float(score_cap or 0)}


def _define_bound(name: str) -> Callable[..., Tensor]:
    return define(
        Spec(
            name=name,
            inputs=_INPUTS,
            masks=("mask",),
            options=("float? score_cap",),
            state=BOUND_STATE,
            check=_checks.critic_bound,
            twin=getattr(reference, name),
            layout=lambda given: {"value": Slot((), given.dtype)} | bound_state(given.a.shape[0], given.dtype),
            forward=kernel("bound_forward"),
            backward=kernel("bound_backward"),
            constants=lambda given: bound_constants(name, given.score_cap) | _NO_LOSS,
        )
    )


_nwj, _infonce, _mine, _jsd = map(_define_bound, _BOUNDS)
_scores = define(
    Spec(
        name="critic_scores",
        inputs=_INPUTS,
        results=("scores",),
        check=_checks.critic_scores,
        twin=reference.critic_scores,
        layout=lambda given: {"scores": Slot((given.a.shape[0], given.b.shape[0]), given.dtype)},
        forward=kernel("scores_forward"),
        backward=kernel("scores_backward"),
    )
)


def critic_scores(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The scores S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias, [N, M], for a bound of your own.

    `a` is [N, H], `b` is [M, H], `weight` is [H] and `bias` has one element.

    >>> critic_scores(torch.tensor([[1.0], [-3.0]]), torch.tensor([[2.0]]), torch.ones(1)).tolist()
    [[3.0], [0.0]]
    """
    return _scores(a, b, weight, bias)


def nwj(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The NWJ lower bound, in nats: mean_i S_ii − mean_{i≠j} exp(S_ij − 1), with S as in `critic_scores`.

    `a` and `b` are [N, H], and their rows i are a true pair. `mask`, [N], is nonzero for a real row; with fewer than
    two the result is 0. With `score_cap`, S becomes cap · tanh(S / cap) first, so that exp cannot overflow.

    >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    >>> nwj(a, a, torch.ones(2))
    tensor(1.6321)
    """
    return _nwj(a, b, weight, bias, mask, score_cap)


def infonce(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The InfoNCE lower bound, in nats: mean_i [S_ii − logsumexp_j S_ij] + log n. It never exceeds log n.

    The arguments are those of `nwj`.

    >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    >>> infonce(a, a, torch.ones(2))
    tensor(0.5662)
    """
    return _infonce(a, b, weight, bias, mask, score_cap)


def mine(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The Donsker-Varadhan bound of MINE, in nats: mean_i S_ii − log mean_{i≠j} exp(S_ij).

    The arguments are those of `nwj`. The gradient is this formula's; `cibext.nn.MINE` adds the moving average.

    >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    >>> mine(a, a, torch.ones(2))
    tensor(2.)
    """
    return _mine(a, b, weight, bias, mask, score_cap)


def jsd(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
) -> Tensor:
    """The Jensen-Shannon bound, in nats: log 4 − mean_i softplus(−S_ii) − mean_{i≠j} softplus(S_ij).

    The arguments are those of `nwj`.

    >>> a = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    >>> jsd(a, a, torch.ones(2))
    tensor(0.5662)
    """
    return _jsd(a, b, weight, bias, mask, score_cap)
