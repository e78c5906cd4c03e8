"""`consistency_loss` against torch's own KL divergence in float64."""

import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from cibext import consistency_loss


def expected(a, b):
    p, q = Categorical(logits=a), Categorical(logits=b)
    return ((kl_divergence(p, q) + kl_divergence(q, p)) / 2).mean()


def assert_same(loss, wanted, inputs, wide):
    assert loss.dtype == torch.promote_types(inputs[0].dtype, torch.float32)
    assert_close(loss, wanted.to(loss.dtype))
    for found, true in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(wanted, wide), strict=True):
        assert true.any()
        assert_close(found, true.to(found.dtype))


def leaves(dtype, *shapes):
    inputs = [(3 * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]
    return inputs, [x.detach().double().requires_grad_() for x in inputs]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_a_classifiers_value_and_both_gradients(dtype, seed):
    torch.manual_seed(seed)
    inputs, wide = leaves(dtype, *[(1 + 3 * seed, 2 + 50 * seed)] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = consistency_loss(*inputs)
    assert_same(loss, expected(*wide), inputs, wide)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_a_generative_models_views_meet_at_the_answers_tokens_wherever_they_are(dtype, seed):
    torch.manual_seed(seed)
    inputs, wide = leaves(dtype, (4, 9, 7), (4, 12, 7))
    answers = [torch.randint(7, (length,)) for length in (3, 0, 1, 4)]
    labels, picked = [torch.full(x.shape[:2], -100) for x in inputs], ([], [])
    for view, x in enumerate(wide):
        for row, answer in enumerate(answers):
            start = int(torch.randint(1, x.shape[1] - 3, ()))
            labels[view][row, start : start + len(answer)] = answer
            picked[view].append(x[row, start - 1 : start - 1 + len(answer)])
        inputs[view].data[labels[view].roll(-1, 1) == -100] = math.nan  # what predicts no answer token is never read
    assert_same(consistency_loss(*inputs, *labels), expected(*map(torch.cat, picked)), inputs, wide)


def test_answers_that_both_views_rule_out_count_for_nothing():
    inputs, wide = leaves(torch.float32, (3, 5), (3, 5))
    masked = [x + torch.tensor([0, 0, 0, -math.inf, -math.inf]) for x in inputs]
    assert_same(consistency_loss(*masked), expected(*(x[:, :3] for x in wide)), inputs, wide)


def test_without_an_answer_it_is_zero_and_can_be_differentiated():
    logits, labels = torch.randn(2, 3, 4, requires_grad=True), torch.full((2, 3), -100)
    (loss := consistency_loss(logits, logits * 2, labels, labels)).backward()
    assert loss == 0 and not logits.grad.any()


LOGITS, LABELS = torch.zeros(2, 3, 4), torch.tensor([[-100, 1, 2], [-100, -100, 3]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOGITS, LOGITS), "need both labels"),
        ((LOGITS, LOGITS, LABELS), "need both labels"),
        ((LOGITS[0], LOGITS[0, :1]), r"\[3, 4\] and \[1, 4\]"),
        ((LOGITS, LOGITS[:, :2], LABELS, LABELS), "labels_b"),
        ((LOGITS, LOGITS, LABELS, LABELS.flip(0)), "same answer in each row"),
        ((LOGITS, LOGITS, LABELS, torch.tensor([[-100, -100, 1], [-100, 2, 3]])), "same answer in each row"),
    ],
)
def test_views_that_do_not_match_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        consistency_loss(*arguments)
