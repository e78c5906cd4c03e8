"""The private names of torch that the package leans on. Run this first on a new torch."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from cibext import _deferred_reads, _torch

from .conftest import ROOT
from .ops.cases import Dispatched


def test_no_other_file_uses_a_private_name():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*\._(?!_)\w|torch\.ops\.(?!cibext)|\._(modules|parameters|\w*hooks)\[|(_orig_mod|_is_replica)\""
    )
    files = [path for path in (ROOT / "cibext").rglob("*.py") if private.search(path.read_text(encoding="utf-8"))]
    assert files == [ROOT / "cibext" / "_torch.py"]


def test_every_observer_is_noticed():
    assert _torch.is_unobserved()
    for observer in (Dispatched, FakeTensorMode, lambda: torch.device("meta"), forward_ad.dual_level):
        with observer():
            assert not _torch.is_unobserved(), observer
    seen = []

    def probe(x):
        seen.append(_torch.is_unobserved())
        return x + 1

    torch.vmap(probe)(torch.ones(2))
    torch.compile(probe, backend="eager", fullgraph=True)(torch.ones(2))
    assert seen == [False, False]


def test_compiling_is_told_from_exporting():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + int(_torch.is_compiled())

    x = torch.zeros(1)
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 1
    assert Probe()(x) == 0
    assert all(torch.export.export(Probe(), (x,), strict=strict).module()(x) == 0 for strict in (False, True))


def test_transforms_and_batches_of_gradients_are_told_apart():
    seen, x = [], torch.ones(2, requires_grad=True)

    def probe(x):
        seen.append((_torch.only_vmapping(), _torch.is_batched(x)))
        return x

    torch.vmap(probe)(x)
    torch.vmap(torch.func.grad(probe))(x)
    (y := 2 * x).register_hook(probe)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(True, False), (False, False), (True, True)]


def test_autograd_and_autocast_can_be_stepped_around():
    x = torch.ones(2, 2, requires_grad=True)
    assert _torch.any_requires_grad(None, 3, x) and not _torch.any_requires_grad(x.detach(), "mean")
    with _torch.below_autograd():
        assert not (x + 1).requires_grad
    assert not _torch.any_autocast()
    with torch.autocast("cpu"):
        assert _torch.any_autocast()
        with _torch.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_a_bare_apply_records_the_node():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: 7 * grad)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_torch.bare_apply(Triple)(x), x) == (7,)


def test_the_insides_of_a_module():
    outer = torch.nn.Sequential(layer := torch.nn.Linear(2, 2, bias=False))
    assert _torch.children(outer) == {"0": layer}
    assert _torch.parameters(layer) == {"weight": layer.weight, "bias": None}
    assert _torch.is_untouched(layer, torch.nn.Linear) and not _torch.has_global_hooks()
    assert _torch.uncompiled(torch.compile(outer)) is _torch.uncompiled(outer) is outer
    assert _torch.compiler_is_loaded()
    assert _torch.is_replica(outer._replicate_for_data_parallel()) and not _torch.is_replica(outer)


def test_an_asynchronous_assertion_fails():
    with pytest.raises(RuntimeError, match="planted"):
        _torch.assert_async(torch.tensor(False), "planted")
    assert _torch.holds(torch.tensor(True)) and not _torch.holds(torch.tensor(False))


def test_a_flag_on_a_device_is_acted_on(device):
    acted = []
    for flag in (True, False):
        _deferred_reads.unless(torch, torch.tensor(flag, device=device), lambda flag=flag: acted.append(flag))
    _deferred_reads.settle(torch, wait=True)
    assert acted == [False]


def test_the_insides_of_autograd():
    first = torch.ones((), requires_grad=True) + 1
    second, seen = first * 2, [_torch.in_backward()]
    assert _torch.age(second.grad_fn) > _torch.age(first.grad_fn)
    first.register_hook(lambda grad: seen.append(_torch.in_backward()))
    second.backward()
    assert seen == [False, True]


def test_a_hook_knows_a_whole_backward_pass_and_can_act_as_it_ends():
    x, seen = torch.ones((), requires_grad=True), []
    y = x + 1
    y.register_hook(lambda grad: seen.append(_torch.in_whole_backward()))
    y.register_hook(lambda grad: _torch.after_backward(lambda: seen.append(x.grad is not None)))
    torch.autograd.grad(y, x)
    y.backward()
    assert seen == [False, False, True, True]


def test_the_processors_bfloat16():
    assert type(_torch.cpu_has_bfloat16()) is bool


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_the_raw_cuda_stream():
    assert callable(torch._C._cuda_getCurrentRawStream)
    if torch.cuda.is_available():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            assert _torch.cuda_stream(side.device.index) == side.cuda_stream
