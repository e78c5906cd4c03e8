"""The rules that every kernel keeps: masks, empty groups, strides, NaN and repeatability."""

import math

import pytest
import torch

from cibext import ops

from .cases import (
    ALL,
    BOUNDS,
    GAUSSIAN,
    MASKED,
    assert_identical,
    assert_same_at_any_thread_count,
    check,
    evaluate,
    floats,
    make,
    moved,
    native,
    row_inputs,
)

pytestmark = pytest.mark.kernel


def masks(arguments):
    return {key: x for key, x in arguments.items() if key.startswith("mask")}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_padding_reaches_nothing(backend, name, filler):
    arguments = moved(make(name, rows=12, masked=True), backend)
    clean = evaluate(native(name), arguments)
    for key, mask in row_inputs(arguments):
        arguments[key][~arguments[mask]] = filler
    dirty = evaluate(native(name), arguments)
    assert_identical(clean, dirty)
    for key, mask in row_inputs(arguments):
        assert (dirty[key][~arguments[mask]] == 0).all()


@pytest.mark.parametrize("name", MASKED)
def test_masks_of_any_integer_dtype_and_stride(backend, name):
    arguments = moved(make(name, masked=True), backend)
    expected = evaluate(native(name), arguments)
    for dtype, real in [(torch.uint8, 2), (torch.int16, 256), (torch.int32, -(2**16)), (torch.int64, 2**32)]:
        integers = {key: (x.to(dtype) * real).repeat_interleave(2, -1)[..., ::2] for key, x in masks(arguments).items()}
        assert_identical(expected, evaluate(native(name), arguments | integers))


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("real", [0, 1, 2])
def test_few_real_rows(backend, name, real):
    arguments = make(name, masked=True)
    for mask in masks(arguments).values():
        mask[:] = False
        mask[..., 1 : 1 + real] = True
    result = check(name, arguments, backend)
    if real == 0 or (real == 1 and name in ["l1out", *BOUNDS]):
        assert not any(x.any() for x in result.values())


@pytest.mark.parametrize("name", [*GAUSSIAN, "token_terms"])
def test_a_group_that_does_not_count_is_left_out(backend, name):
    arguments = make(name, groups=4, masked=True)
    for index, mask in enumerate(masks(arguments).values()):
        mask[:, :2] = True
        mask[index] = False
    if name == "l1out":
        arguments["mask"][0, 3] = True
    if name != "token_terms":
        for x in floats(arguments).values():
            x[0] = math.nan
        check(name, arguments | {"reduction": "none"}, backend)
    check(name, arguments, backend)


def test_token_terms_says_which_samples_have_both_sides(backend):
    mask_v, mask_l = torch.tensor([[[0, 1], [0, 0], [1, 0], [0, 0]], [[1, 0], [1, 1], [0, 0], [0, 0]]], device=backend)
    tokens = torch.randn(4, 2, 5, device=backend)
    assert ops.token_terms(tokens, tokens, mask_v, mask_l)[5].tolist() == [True, False, False, False]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("size", [(0, 4), (3, 0), (1, 1)], ids=str)
def test_empty_and_single_inputs(backend, name, size):
    check(name, make(name, *size, masked=True), backend)


VIEWS = {
    "every other feature": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "every other row": lambda x: x.repeat_interleave(2, -2)[..., ::2, :] if x.dim() > 1 else x,
    "part of each row": lambda x: torch.cat([x[..., :1], x, x], -1)[..., 1 : 1 + x.shape[-1]],
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "groups inside rows": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() == 3 else x,
    "negated lazily": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_give_the_same_result_and_are_not_written(backend, name, dtype):
    arguments = moved(make(name, width=32, masked=True), backend, dtype)
    for label, view in VIEWS.items():
        views = {key: view(x) for key, x in floats(arguments).items()}
        check(name, arguments | views, backend)
        assert all(torch.equal(x, arguments[key]) for key, x in views.items()), label


@pytest.mark.parametrize("name", ALL)
def test_expanded_inputs(backend, name):
    arguments = moved(make(name), backend)
    key, x = list(floats(arguments).items())[1]
    for axis in range(x.dim()):
        if (name, axis) not in [("club", 1), ("infonce", 0)]:  # these make a gradient a pure cancellation
            check(name, arguments | {key: x.narrow(axis, 0, 1).expand_as(x)}, backend)


@pytest.mark.parametrize("name", ["gaussian_skl", "critic_scores", "token_terms"])
def test_an_expanded_upstream_gradient(backend, name):
    arguments = moved(make(name), backend) | ({"reduction": "none"} if name == "gaussian_skl" else {})
    first = next(iter(arguments.values())).requires_grad_()
    output = native(name)(**arguments)
    output = output[3] if name == "token_terms" else output
    (expanded,) = torch.autograd.grad(output.sum(), first, retain_graph=True)
    assert expanded.any()
    assert torch.equal(expanded, torch.autograd.grad(output, first, torch.ones_like(output))[0])


@pytest.mark.parametrize("name", ALL)
def test_offsets_beyond_32_bits(backend, name):
    arguments = moved(make(name, groups=2, rows=2, width=16), backend, torch.bfloat16)
    key, x = next(iter(arguments.items()))
    stride = 2**31 + 8
    # Memory that is never touched is never committed.
    storage = torch.UntypedStorage(2 * (stride + 64), device=backend)
    for strides in [(stride, 16, 1), (16, stride, 1)][3 - x.dim() :]:
        far = x.new_empty(0).set_(storage, 0, x.shape, strides[-x.dim() :]).copy_(x)
        check(name, arguments | {key: far}, backend)


@pytest.mark.parametrize(("name", "rows"), [*[(name, 9) for name in ALL], ("nwj", 70)])
def test_nan_in_any_real_input_reaches_the_value(backend, name, rows):
    arguments = moved(make(name, rows=rows), backend)
    for options in [{}, {"score_cap": 5.0}] if name in BOUNDS else [{}]:
        for key, x in floats(arguments).items():
            for position in (0, -1):
                spoilt = x.clone()
                spoilt.view(-1)[position] = math.nan
                output = native(name)(**arguments | options | {key: spoilt})
                assert (output[2] if name == "token_terms" else output).isnan().any(), (key, position)


def test_overflow_is_not_clamped(backend):
    assert ops.nwj(**moved(make("nwj") | {"bias": torch.tensor([200.0])}, backend)) == -math.inf
    arguments = moved(make("gaussian_skl"), backend)
    assert ops.gaussian_skl(**arguments | {"logvar_p": arguments["logvar_p"] - 200}).isfinite().logical_not()


@pytest.mark.parametrize("name", ALL)
def test_each_gradient_can_be_asked_for_alone(backend, name):
    arguments = moved(make(name, masked=True), backend)
    together = evaluate(native(name), arguments)
    for key in floats(arguments):
        others = {other: x for other, x in arguments.items() if other != key}
        alone = evaluate(lambda others=others, **one: native(name)(**others, **one), {key: arguments[key]})
        torch.testing.assert_close(alone[key], together[key], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "rows"), [*[(name, 130) for name in ALL], ("nwj", 60)])
def test_the_same_bits_at_any_thread_count(backend, name, rows):
    assert_same_at_any_thread_count(name, moved(make(name, groups=2, rows=rows, width=200, masked=True), backend))
