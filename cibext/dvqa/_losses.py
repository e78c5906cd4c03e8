"""D-VQA's losses, as plain functions of logits and features. All are computed in float32 or wider."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._layers import masked_mean, widen
from .._torch import IGNORED


def sample_loss(
    negative_logits: Tensor,
    targets: Tensor,
    valid: Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    true_logits: Tensor | None = None,
) -> Tensor:
    """The mean probability that mismatched image-question pairs still get the original answer (D-VQA's Eq. 8).

    A row's original answer is the one with the highest target, or the first of those on a tie. The loss is the softmax
    probability of that answer, averaged over the rows that are valid and have a positive target. It is 0 if there is no
    such row. The other rows may hold NaN, and their gradient is 0.

    Args:
        negative_logits: The logits of the A answers for the mismatched pairs, `[B, A]`.
        targets: The soft targets of the original pairs, `[B, A]`.
        valid: `[B]`, nonzero where a mismatched pair could be made for the row.
        candidates: `[B, A]`. If given, a row's softmax covers only its nonzero entries and the original answer.
        true_logits: The logits for the original pairs, `[B, A]`. If given, the loss is a hinge: the mean of
            `relu(p_mismatched − p_true)`, with no gradient through `p_true`.

    Examples:
        >>> sample_loss(torch.zeros(1, 4), torch.tensor([[0.0, 1.0, 0.3, 0.0]]))
        tensor(0.2500)
    """
    _check_same_shape(negative_logits=negative_logits, targets=targets)
    top, answer = targets.max(dim=1, keepdim=True)
    counted = _restrict(~(top[:, 0] <= 0), valid)  # not `top > 0`, which would hide a NaN target
    allowed = None
    if candidates is not None:
        _check_same_shape(candidates=candidates, targets=targets)
        allowed = (candidates != 0).scatter(1, answer, True)

    def probability(logits: Tensor) -> Tensor:
        logits = widen(logits).where(counted[:, None], 0)
        return (logits if allowed is None else logits.where(allowed, -math.inf)).softmax(dim=1).gather(1, answer)

    values = probability(negative_logits)
    if true_logits is not None:
        _check_same_shape(true_logits=true_logits, targets=targets)
        values = (values - probability(true_logits.detach())).relu()
    return masked_mean(values.masked_fill(top.isnan(), math.nan)[:, 0], counted)


def sequence_sample_loss(
    negative_logits: Tensor, labels: Tensor, valid: Tensor | None = None, *, true_logits: Tensor | None = None
) -> Tensor:
    """The sample loss of a generative model: the mean likelihood of the original answer under mismatched pairs.

    This goes beyond the D-VQA paper. An answer's likelihood is the product of its tokens' probabilities, where the
    logits at position t − 1 predict the label at position t. The loss averages this over the rows that are valid and
    have an answer, and is 0 if there is no such row. For one-token answers it equals `sample_loss`.

    Args:
        negative_logits: The token logits for the mismatched pairs, `[B, S, V]`.
        labels: `[B, S]`, masked with -100 outside the answer and not yet shifted, as in transformers.
        valid: `[B]`, nonzero where a mismatched pair could be made for the row.
        true_logits: As in `sample_loss`, of the shape of `negative_logits` and for the same labels.

    Examples:
        >>> sequence_sample_loss(torch.zeros(1, 3, 4), torch.tensor([[-100, 2, 1]]))
        tensor(0.0625)
    """
    if negative_logits.dim() != 3 or labels.shape != negative_logits.shape[:2]:
        raise ValueError(
            "negative_logits must be [B, S, V] and labels [B, S], "
            f"got {list(negative_logits.shape)} and {list(labels.shape)}"
        )
    if true_logits is not None and true_logits.shape != negative_logits.shape:
        raise ValueError(f"true_logits must be {list(negative_logits.shape)}, got {list(true_logits.shape)}")
    # Only the answer's positions are kept: a float32 copy of all [B, S, V] logits would take gigabytes.
    answer = labels[:, 1:] != IGNORED
    steps = (~answer).byte().argsort(dim=1, stable=True)[:, : int(answer.sum(dim=1).max()) if len(answer) else 0]
    negative = negative_logits.take_along_dim(steps[..., None], 1)
    true = None if true_logits is None else true_logits.take_along_dim(steps[..., None], 1)
    return likelihood_loss(negative, labels.gather(1, steps + 1), valid, true)


def likelihood_loss(logits: Tensor, labels: Tensor, valid: Tensor | None, true_logits: Tensor | None) -> Tensor:
    """`sequence_sample_loss` where step t predicts `labels[:, t]`. It does not wait for the device."""
    answer = labels != IGNORED
    counted = _restrict(answer.any(dim=1), valid)
    used = answer & counted[:, None]

    def likelihood(scores: Tensor) -> Tensor:
        scores = widen(scores.where(used[..., None], 0)).flatten(0, 1)
        surprise = F.cross_entropy(scores, labels.long().where(used, IGNORED).flatten(), reduction="none")
        return (-surprise.view_as(labels).sum(dim=1)).exp()

    values = likelihood(logits)
    return masked_mean(values if true_logits is None else (values - likelihood(true_logits.detach())).relu(), counted)


def contrastive_loss(joint: Tensor, debiased: Tensor, bias: Tensor, temperature: float = 1.0) -> Tensor:
    """Pull the joint feature towards the debiased feature, and push it away from the bias feature (D-VQA's Eq. 7).

    All three features are `[B, d]`, and none is detached. The loss is the batch mean of
    `softplus((cos(joint, bias) − cos(joint, debiased)) / temperature)`. A row of zeros, which a ReLU can produce, has a
    cosine of 0 with everything and passes no gradient.

    Examples:
        >>> x, y = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]])
        >>> contrastive_loss(x, x, y)
        tensor(0.3133)
    """
    _check_same_shape(joint=joint, debiased=debiased, bias=bias)
    _checks.number("temperature", temperature)
    gap = (_direction(joint) * (_direction(bias) - _direction(debiased))).sum(dim=1)
    return F.softplus(gap / temperature).mean()


def answer_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy with soft targets [B, A], summed over answers and averaged over the batch."""
    _check_same_shape(logits=logits, targets=targets)
    logits = widen(logits)
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="sum") / len(logits)


def _direction(x: Tensor) -> Tensor:
    # An epsilon in the denominator would hand a zero row a gradient of 1/epsilon, which overflows float16.
    x = widen(x)
    norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return x / norm.masked_fill(norm == 0, math.inf)


def _restrict(rows: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return rows
    if valid.shape != rows.shape:
        raise ValueError(f"valid must be {list(rows.shape)}, one entry per row, got {list(valid.shape)}")
    return rows & (valid != 0)


def _check_same_shape(**tensors: Tensor) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    first, *others = shapes.values()
    if len(first) != 2 or any(shape != first for shape in others):
        raise ValueError(f"{' and '.join(shapes)} must be matrices of one shape, one row per sample, got {shapes}")
