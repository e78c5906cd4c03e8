"""The consistency loss between a model's answers to two views of the same samples."""

import torch
from torch import Tensor

from .. import _checks
from .._torch import IGNORED


def consistency_loss(
    logits_a: Tensor, logits_b: Tensor, labels_a: Tensor | None = None, labels_b: Tensor | None = None
) -> Tensor:
    """The symmetric KL divergence between a model's answer distributions for two views of each sample.

    Add it to the task's loss to teach a model that a changed input, such as a reworded question, keeps its answer.
    With p and q the softmax of the two logits, it is ½ Σ (p − q)(log p − log q), averaged over a classifier's rows, or
    over all answer tokens of a generative model (0 if there is none). Both views get gradients. It is computed in
    float32 or wider. This loss is in neither the CIB nor the D-VQA paper.

    Args:
        logits_a: The first view's logits: `[B, A]` for a classifier, or `[B, S, V]` for a generative model.
        logits_b: The second view's logits. A generative model's may have another length S.
        labels_a: For a generative model, the first view's labels as transformers takes them: `[B, S]`, not shifted,
            and -100 everywhere but on the answer. Finding the answer's tokens synchronises with the host.
        labels_b: The second view's labels. Each row must hold the same answer as in `labels_a`, at any position.

    Examples:
        >>> cibext.consistency_loss(torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, 2.0]]))
        tensor(0.3808)
    """
    if labels_a is not None and labels_b is not None:
        (rows_a, tokens_a, logits_a), (rows_b, tokens_b, logits_b) = (
            _at_answers("a", logits_a, labels_a),
            _at_answers("b", logits_b, labels_b),
        )
        if not (len(labels_a) == len(labels_b) and rows_a.equal(rows_b) and tokens_a.equal(tokens_b)):
            raise ValueError(
                "labels_a and labels_b must hold the same answer in each row. Mask the prompt and the padding with "
                "-100, and keep the rows of both views in the same order."
            )
    elif labels_a is not None or labels_b is not None or logits_a.dim() == 3:
        raise ValueError("A generative model's logits [B, S, V] need both labels_a and labels_b, to find the answer.")
    if logits_a.dim() != 2 or logits_a.shape != logits_b.shape:
        raise ValueError(
            f"The two views' logits must be [B, A] alike, got {[*logits_a.shape]} and {[*logits_b.shape]}."
        )
    _checks.same_device("logits_b", logits_b, "logits_a", logits_a)
    dtype = _checks.result_dtype(logits_a, logits_b)
    log_p, log_q = logits_a.log_softmax(1, dtype=dtype), logits_b.log_softmax(1, dtype=dtype)
    ruled_out = log_p.isneginf() & log_q.isneginf()  # by a mask on both views; their difference would be NaN
    gap = (log_p - log_q).masked_fill(ruled_out, 0)
    return ((log_p.exp() - log_q.exp()) * gap).sum() / (2 * max(1, len(gap)))


def _at_answers(view: str, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each answer token: its row, its id, and the logits that predict it."""
    if logits.dim() != 3 or labels.shape != logits.shape[:2]:
        raise ValueError(
            f"logits_{view} must be [B, S, V] and labels_{view} [B, S], got {[*logits.shape]} and {[*labels.shape]}."
        )
    following = labels[:, 1:].to(logits.device)
    rows, steps = torch.nonzero(following != IGNORED, as_tuple=True)
    return rows, following[rows, steps].long(), logits[rows, steps]
