"""Streams, graphs and several devices: what the emulator cannot show."""

import pytest
import torch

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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ALL)
def test_launches_go_to_the_tensors_device(name):
    check(name, make(name, masked=True), "cuda:1")
    assert torch.cuda.current_device() == 0
