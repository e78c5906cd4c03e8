"""The kernels of the queue and of the critic that fits itself, against plain PyTorch in float64."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from cibext import ops, reference
from cibext._regulariser._adam import ascend
from cibext.nn import fold

from .cases import BOUNDS


def empty_queue(length, width):
    return [torch.zeros(length, width), torch.zeros(length, dtype=torch.int64), torch.zeros(width)]


def copies(tensors, device, dtype=torch.float32):
    return [x if x is None else x.to(device, dtype if x.is_floating_point() else None, copy=True) for x in tensors]


def assert_near(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.is_floating_point() and theirs.numel() else 0
        assert_close(ours.cpu().to(theirs.dtype), theirs, rtol=0, atol=tolerance * max(scale, 1e-3))


@pytest.mark.kernel
@pytest.mark.parametrize(("length", "width", "speed"), [(24, 5, 0.0), (24, 37, 1.0), (3, 16, 0.0), (13, 800, 0.3)])
def test_random_shapes_of_batches_through_the_queue(backend, length, width, speed):
    draw, state = random.Random(width), empty_queue(length, width)
    ours, exact = copies(state, backend), copies(state, "cpu", torch.float64)
    for step in range(30):
        new = torch.randn(draw.choice([0, 1, 1, 1, 2, 5]), width) + speed * step
        new[:1] *= {8: 1e4, 14: math.inf, 17: 0}.get(step, 1)
        real = torch.rand(len(new)) < 0.9
        found = ops.exchange(new.to(backend), real.to(backend), *ours)
        assert_near([*found, *ours], [*ops.exchange(new.double(), real, *exact), *exact], 1e-4)
    assert exact[2].any() == (length > 3)


def critic_state(hidden, width_v, width_l, length):
    weights = [torch.randn(hidden, width_v) / width_v**0.5, torch.randn(hidden) / 2]
    weights += [torch.randn(hidden, width_l) / width_l**0.5, torch.randn(1, hidden) / hidden**0.5, torch.randn(1)]
    moments = [torch.zeros_like(weight) for weight in weights for _ in range(2)]
    return [*weights, *moments, *(empty_queue(length, width_l) if length else [None] * 3)]


def by_torch(means, state, step, lower, score_cap):
    """The value, the means' gradients and the weights', after which `state` and `step` are updated."""
    leaves, mask = [x.detach().double().requires_grad_() for x in (*means[:2], *state[:5])], means[2]
    weight_v, bias_v, weight_l, weight, bias = leaves[2:]
    visual, text = (fold(leaves[i], None, layer.shape[1])[0] for i, layer in enumerate((weight_v, weight_l)))
    if state[-1] is not None:
        older, mask = ops.exchange(text.detach(), mask, *state[-3:])
        text = torch.cat([text, older])
    hidden = visual @ weight_v.T + bias_v, text @ weight_l.T
    value = getattr(reference, lower)(*hidden, weight[0], bias, mask, score_cap=score_cap)
    grads = torch.autograd.grad(value, leaves)
    ascend(state[:5], list(grads[2:]), list(zip(state[5:15:2], state[6:15:2], strict=True)), step, 0.01)
    return [value.detach(), *grads[:2], torch.cat([x.flatten() for x in grads[2:]])]


def by_kernels(means, state, step, lower, score_cap, text_gradient=True):
    kept, args = [], (*means, *state[:15], step, *state[15:], lower, score_cap, text_gradient)
    found = ops.fit(args, 0.01, lambda gradients: kept.append(gradients.clone()))
    return [found["value"], found["grad_mean_v"], found["grad_mean_l"], kept[0][:-2]], found["gradients"][:-2]


@pytest.mark.kernel
@pytest.mark.parametrize("lower", BOUNDS)
def test_random_shapes_of_a_critic_that_fits_itself(backend, lower):
    draw = random.Random(lower)
    for length in (0, 7, 20):
        wholes = draw.choice([3, 70, 150]), draw.choice([16, 33, 150])
        widths = [min(whole, draw.choice([16, 67])) for whole in wholes]
        exact, step = (
            copies(critic_state(draw.choice([3, 20, 133]), *widths, length), "cpu", torch.float64),
            torch.tensor(0),
        )
        for scale in (1, 1, 1, 3):
            samples, options = draw.choice([1, 2, 5, 11]), {"lower": lower, "score_cap": draw.choice([2.0, 10.0])}
            means = [*(scale * torch.randn(samples, whole) for whole in wholes), torch.rand(samples) < 0.8]
            *ours, own_step = copies([*exact, step], backend)
            before = torch.cat([x.flatten() for x in ours[:5]])
            found, replaced = by_kernels(copies(means, backend), ours, own_step, **options)
            expected = by_torch(means, exact, step, **options)
            assert_near(found, expected, 1e-4)
            assert torch.equal(replaced, before) and own_step == step
            assert_near(ours[5:13] + ours[15:] * bool(length), exact[5:13] + exact[15:] * bool(length), 1e-4)
            for weight, wanted, square in zip(ours[:5], exact[:5], exact[6:15:2], strict=True):
                clear = square > 1e-11  # Adam takes a whole step along a gradient that is only rounding
                assert_close(weight.cpu()[clear].double(), wanted[clear], rtol=0, atol=1e-4)


@pytest.mark.kernel
def test_packed_places_overflows_and_few_real_rows_in_a_fit(backend):
    state, step = copies(critic_state(8, 6, 6, 0), backend), torch.tensor(0, device=backend)
    exact, start = copies(state, "cpu", torch.float64), copies(state[:15], backend)
    means, options = [torch.randn(300, 9), torch.randn(300, 6)], {"lower": "nwj", "score_cap": None}
    for real, factor in ((0, 1), (1, 1), (3, math.inf)):
        given = copies([means[0] * factor, means[1], torch.arange(300) < real], backend)
        (value, grad, no_grad, _), _ = by_kernels(given, state, step, text_gradient=False, **options)
        assert no_grad is None and step == 0 and (not value.isfinite() if real > 1 else value == 0 and not grad.any())
        assert_close(state[:15], start, rtol=0, atol=0)
    paired = torch.arange(300) % 97 == 5
    given = copies([*(x.where(paired[:, None], math.nan) for x in means), paired], backend)
    assert_near(
        by_kernels(given, state, step, **options)[0], by_torch([*means, paired], exact, torch.tensor(0), **options)
    )


def test_a_fit_has_the_same_bits_at_any_thread_count():
    state, threads, results = critic_state(96, 200, 200, 16), torch.get_num_threads(), []
    means = torch.randn(8, 500), torch.randn(8, 500), torch.ones(8, dtype=torch.bool)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            own, step = copies(state, "cpu"), torch.tensor(0)
            results.append([[by_kernels(means, own, step, lower="nwj", score_cap=10.0) for _ in range(3)], own])
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_state_that_the_kernels_cannot_take_is_left_alone():
    state = [torch.randn(2, 9), torch.randn(2, 6), torch.ones(2, dtype=torch.bool), *critic_state(8, 6, 6, 4)]
    state.insert(18, torch.tensor(0))
    spoilers = [lambda x: x.double(), lambda x: torch.stack([x, x], -1)[..., 0], lambda x: torch.cat([x, x])]
    for place, x in enumerate(state):
        for spoil in spoilers[: 1 if x.numel() == 1 else 3]:
            spoilt = [*state[:place], spoil(x), *state[place + 1 :]]
            assert ops.fit((*spoilt, "nwj", 10.0, True), 0.01, None) is None
    assert ops.fit((*state, "nwj", 10.0, True), 0.01, lambda _: None) and state[18] == 1
