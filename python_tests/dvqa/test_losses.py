import math

import pytest
import torch

from cibext.dvqa import contrastive_loss, sample_loss, sequence_sample_loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "answers"), [(1, 2), (7, 3), (33, 50)])
def test_sample_loss_equals_a_float64_loop(dtype, rows, answers):
    logits = (3 * torch.randn(rows, answers)).to(dtype)
    targets = torch.randint(3, (rows, answers)) * 0.3  # many ties, and some rows of zeros
    valid = torch.rand(rows) < 0.8
    picked = [
        math.exp(z[t.index(max(t))]) / sum(map(math.exp, z))
        for z, t, counted in zip(logits.tolist(), targets.tolist(), valid, strict=True)
        if counted and max(t) > 0
    ]
    loss = sample_loss(logits, targets, valid)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert loss.item() == pytest.approx(sum(picked) / max(len(picked), 1), rel=1e-6)


def test_rows_left_out_may_hold_nan_and_get_no_gradient():
    logits = torch.tensor([[0.0, 0.0], [math.nan, math.inf], [math.nan, 1.0]], requires_grad=True)
    loss = sample_loss(logits, torch.tensor([[1.0, 0], [1, 0], [0, 0]]), torch.tensor([2, 0, 1]))
    loss.backward()
    assert loss == 0.5
    assert logits.grad.tolist() == [[0.25, -0.25], [0, 0], [0, 0]]


def test_no_counted_row_gives_zero_with_a_zero_gradient():
    logits = torch.randn(2, 3, requires_grad=True)
    loss = sample_loss(logits, torch.ones(2, 3), torch.zeros(2, dtype=torch.bool))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_nan_in_a_counted_row_reaches_the_result():
    good, bad = torch.ones(1, 2), torch.tensor([[1.0, math.nan]])
    assert sample_loss(bad, good).isnan() and sample_loss(good, bad).isnan()
    assert contrastive_loss(good, good, bad).isnan()


def test_sequence_loss_is_the_product_of_the_answers_probabilities():
    logits = torch.randn(4, 5, 6, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([[-100, -100, 2, 3, -100], [-100, 1, -100, -100, -100], [-100] * 5, [-100, 1, 1, 1, 1]])
    valid = torch.tensor([True, True, True, False])
    p = logits.softmax(2)
    expected = (p[0, 1, 2] * p[0, 2, 3] + p[1, 0, 1]) / 2
    loss = sequence_sample_loss(logits, labels, valid)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))
    nothing = sequence_sample_loss(logits, labels, torch.zeros(4))
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()


@pytest.mark.parametrize("temperature", [1.0, 0.1, 1e-3])
def test_contrastive_loss_and_gradients_equal_the_softmax_form_in_float64(temperature):
    inputs = [torch.randn(9, 5, requires_grad=True) for _ in range(3)]
    joint, debiased, bias = (x.double() for x in inputs)
    cosines = torch.stack([torch.cosine_similarity(joint, debiased), torch.cosine_similarity(joint, bias)])
    expected = -(cosines / temperature).log_softmax(0)[0].mean().float()
    loss = contrastive_loss(*inputs, temperature)
    torch.testing.assert_close(loss, expected)
    got, want = (torch.stack(torch.autograd.grad(value, inputs)) * temperature for value in (loss, expected))
    torch.testing.assert_close(got, want)


def test_a_dead_feature_passes_no_gradient_in_float16():
    joint, debiased = torch.zeros(2, 4).half().requires_grad_(), torch.rand(2, 4).half().requires_grad_()
    loss = contrastive_loss(joint, debiased, torch.rand(2, 4).half())
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert not joint.grad.any() and not debiased.grad.any()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: sample_loss(x, x[:, 0]), "targets"),
        (lambda x: sample_loss(x, x, x), "valid"),
        (lambda x: sequence_sample_loss(x, x), "negative_logits"),
        (lambda x: contrastive_loss(x, x[:1], x), "debiased"),
        (lambda x: contrastive_loss(x, x, x, 0), "temperature"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(ValueError, match=named):
        call(torch.ones(3, 2))
