"""Streams, graphs, several devices and the loss at a model's size: what the emulator cannot show."""

import copy

import pytest
import torch

import cibext

from .cases import ALL, assert_identical, check, evaluate, floats, make, moved, native

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ALL)
def test_launches_follow_the_current_stream(name):
    arguments = moved(make(name, masked=True), "cuda")
    expected = evaluate(native(name), arguments)
    late = {key: torch.zeros_like(x) for key, x in floats(arguments).items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would now read the zeros
        for key, x in late.items():
            x.copy_(arguments[key])
        actual = evaluate(native(name), arguments | late)
    torch.cuda.synchronize()
    assert_identical(expected, actual)


@pytest.mark.parametrize("name", ALL)
def test_a_captured_graph_replays_on_new_data(name):
    arguments, later = (moved(make(name, masked=True), "cuda") for _ in range(2))
    expected = evaluate(native(name), later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture also fails on any host synchronisation
        actual = evaluate(native(name), arguments)
    for key, x in arguments.items():
        x.copy_(later[key])
    graph.replay()
    assert_identical(expected, actual)


def decoder_batch(samples, width, length=200):
    """bfloat16 tokens whose mean differs by sample, as a model's do, and the masks of the image and the question."""
    tokens = (torch.randn(samples, length, width) + torch.randn(samples, 1, width)).bfloat16()
    position = torch.arange(length).repeat(samples, 1)
    return tokens, position < 150, (position >= 150) & (position < torch.randint(160, 190, (samples, 1)))


def loss_step(cib, tokens, image, question):
    tokens = tokens.detach().requires_grad_()
    out = cib(tokens, tokens, image, question)
    return torch.stack(out).detach(), *torch.autograd.grad(
        out.loss, [tokens, *cib.parameters()], materialize_grads=True
    )


@pytest.mark.parametrize("queue", [0, 64])
@pytest.mark.parametrize(("samples", "width"), [(1, 576), (8, 576), (3, 2048), (2, 4096)])
def test_the_decoder_recipe_matches_float64_step_after_step(samples, width, queue):
    cib = cibext.CIBLoss(width, beta=1.0, normalize=True, queue=queue)
    exact, cib = copy.deepcopy(cib).double(), cib.cuda()
    for _ in range(3):
        tokens, *masks = batch = decoder_batch(samples, width)
        actual, expected = loss_step(cib, *[x.cuda() for x in batch]), loss_step(exact, tokens.double(), *masks)
        for got, wanted in zip(actual, expected, strict=True):
            tolerance = 2**-8 if got.dtype is torch.bfloat16 else 2e-5
            assert (got.cpu() - wanted).norm() <= tolerance * wanted.norm().clamp(min=float(wanted.numel() == 1))


def test_a_captured_graph_fills_the_queue_as_eager_steps_do():
    eager = cibext.CIBLoss(576, beta=1.0, normalize=True, queue=4).cuda()
    captured, inputs = copy.deepcopy(eager), [x.cuda() for x in decoder_batch(1, 576)]
    loss_step(copy.deepcopy(eager), *inputs)  # cuBLAS cannot start during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = loss_step(captured, *inputs)
    for _ in range(7):
        for x, new in zip(inputs, decoder_batch(1, 576), strict=True):
            x.copy_(new)
        graph.replay()
        torch.testing.assert_close(actual, loss_step(eager, *inputs), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ALL)
def test_launches_go_to_the_tensors_device(name):
    check(name, make(name, masked=True), "cuda:1")
    assert torch.cuda.current_device() == 0
