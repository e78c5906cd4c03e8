"""A two-layer critic's scores, and the lower bounds on mutual information built on them.

The critic's first layer splits into one projection per side, so a pair's score is
S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias. No [N, N, H] tensor is ever made.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._registry import Layout, Spec, define, is_native, kept

_INPUTS = ("a", "b", "weight", "bias?")
_BOUNDS = ("nwj", "infonce", "mine", "jsd")  # in the order of the Bound enum of csrc/common/kernels.h


def _scores_layout(dtype: torch.dtype, a: Tensor, b: Tensor, *others: Any) -> Layout:
    return [((a.shape[0], b.shape[0]), dtype)]


def _bound_layout(dtype: torch.dtype, a: Tensor, *others: Any) -> Layout:
    rows = a.shape[0]
    return [((), dtype), ((3, rows + 1), dtype), kept((rows, rows), dtype)]


def _define_bound(name: str) -> Callable[..., Tensor]:
    code, twin = _BOUNDS.index(name), getattr(reference, name)

    def options(score_cap: float | None) -> tuple[int, float]:
        return code, score_cap or 0.0

    op = define(
        Spec(
            name=name,
            kernel="bound",
            inputs=_INPUTS,
            masks=("mask",),
            option="float? score_cap",
            check=_checks.critic_bound,
            layout=_bound_layout,
            state=("stats", "scores"),
            forward_options=options,
            backward_options=options,
            may_drop_state=True,
        )
    )

    def bound(a: Tensor, b: Tensor, weight: Tensor, bias: Any, mask: Any, score_cap: float | None) -> Tensor:
        _checks.critic_bound(a, b, weight, bias, mask, score_cap)
        if not is_native(a):
            return twin(a, b, weight, bias, mask, score_cap=score_cap)
        return op(a, b, weight, bias, mask, score_cap)[0]

    return bound


_nwj, _infonce, _mine, _jsd = map(_define_bound, _BOUNDS)
_scores = define(
    Spec(
        name="critic_scores",
        kernel="scores",
        inputs=_INPUTS,
        masks=(),
        option=None,
        check=_checks.critic_scores,
        layout=_scores_layout,
        state=(),
    )
)


def critic_scores(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The scores S_ij = Σ_h weight_h · relu(a_ih + b_jh) + bias, [N, M], for a bound of your own.

    `a` is [N, H], `b` is [M, H], `weight` is [H] and `bias` has one element.

    >>> critic_scores(torch.tensor([[1.0], [-3.0]]), torch.tensor([[2.0]]), torch.ones(1)).tolist()
    [[3.0], [0.0]]
    """
    _checks.critic_scores(a, b, weight, bias)
    if not is_native(a):
        return reference.critic_scores(a, b, weight, bias)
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
