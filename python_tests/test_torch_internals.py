"""The private names of torch that the package leans on. Run this first on a new torch."""

import ast
import re
from functools import cache
from pathlib import PurePosixPath

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from cibext import _deferred_reads, _torch

from .ops.cases import Dispatched
from .test_layout import SOURCES

# Private names of other libraries: named tuples, argparse and transformers.
OF_OTHERS = {"_asdict", "_fields", "_replace", "_actions", "_init_weights", "_save_checkpoint", "_load_from_checkpoint"}
OF_OTHERS |= {"_signature_columns", "_set_signature_columns_if_needed", "_get_collator_with_removed_columns"}
OF_OTHERS |= {"_prepare_inputs"}


def private(names):
    return {name for name in names if re.fullmatch(r"_(?!_)\w+", name)}


@cache
def torchs_names():
    """The private attributes of the classes that cibext's inherit from, and of those and torch's other objects."""
    module = torch.nn.BatchNorm1d(1)
    optimizer = torch.optim.Adam(module.parameters())
    scheduler, node = torch.optim.lr_scheduler.StepLR(optimizer, 1), module.weight.exp().grad_fn
    inherited = private([*dir(module), *dir(torch.autograd.Function)])
    others = private(name for each in (module.weight, node, optimizer, scheduler) for name in dir(each))
    return inherited, inherited | others | {"_orig_mod", "_is_replica", "_dynamo_marked_constant"}


@cache
def own_names():
    """All that the package defines or assigns, but for attributes that it sets on another object than `self`."""
    found = {PurePosixPath(file).stem for file in SOURCES}
    for node in (node for source in SOURCES.values() for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(ast.unparse(node).removeprefix("self."))
    return found | {"_cibext_link"}


def private_uses(source):
    """Without types, an attribute counts as torch's if torch's objects have it, or if nobody else is known to."""
    nodes, (inherited, torchs) = list(ast.walk(ast.parse(source))), torchs_names()
    found, from_torch = set(), {"torch"}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            if next(filter(None, path)) == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                found |= private(path)

    def attributes(owner, names):
        if re.match(r"\w*", owner)[0] in from_torch:
            return private(names)
        if owner == "self":
            return inherited & set(names)
        return {name for name in private(names) if name in torchs or name not in own_names() | OF_OTHERS}

    for node in nodes:
        if isinstance(node, ast.Attribute):
            found |= attributes(owner := ast.unparse(node.value), [node.attr])
            found |= {f"ops.{node.attr}"} if owner == "torch.ops" and node.attr != "cibext" else set()
        elif isinstance(node, ast.ClassDef):  # an override
            found |= inherited & {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
        elif isinstance(node, ast.Call) and re.search(
            r"(get|set|has|del)attr$|attrgetter$|methodcaller$", ast.unparse(node.func)
        ):
            names = [
                name for each in node.args[:2] if isinstance(each, ast.Constant) for name in str(each.value).split(".")
            ]
            found |= attributes(ast.unparse(node.args[0]), names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):  # a key, or a module's name
            path = str(node.value).split(".")
            found |= private(path) if path[0] == "torch" else torchs & {path[0]}
    return found


def test_no_other_file_uses_a_private_name():
    uses = {file: found for file, source in SOURCES.items() if (found := private_uses(source))}
    assert uses.pop("_torch.py") and uses == {}


@pytest.mark.parametrize(
    "planted",
    [
        "torch._assert_async(x)",
        "import torch._dynamo",
        "import torch.nn.functional as F\nF._hooks",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "from torch.autograd import forward_ad as mode\nmode._current_level",
        "importlib.import_module('torch._inductor')",
        "torch.ops.mkldnn.linear",
        "module._forward_hooks.clear()",
        "self._parameters",
        "tensor._version",
        "x.grad_fn._saved_mat1",
        "x._new_in_a_later_torch = 1",
        "getattr(x, '_version', 0)",
        "getattr(torch.cuda, '_hooks')",
        "hasattr(x.grad_fn, '_saved_other')",
        "attrgetter('grad_fn._saved_other')",
        "vars(module)['_modules']",
        "state.get('_last_lr')",
        "class A(nn.Module):\n def _apply(self, fn): ...",
    ],
)
def test_a_planted_private_name_is_found(planted):
    assert private_uses(planted)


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


def test_a_change_in_place_raises_a_tensors_version():
    before = _torch.version(x := torch.ones(2))
    assert _torch.version(x.add_(1)) > before


def test_the_keys_of_a_pickled_module_and_a_saved_scheduler():
    module = torch.nn.Sequential(layer := torch.nn.Linear(1, 1))
    module.register_buffer("scratch", None, persistent=False)
    state = module.__getstate__()
    assert [state[key] for key in (_torch.CHILDREN, _torch.BUFFERS)] == [{"0": layer}, {"scratch": None}]
    assert state[_torch.UNSAVED_BUFFERS] == {"scratch"}
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(layer.parameters(), 0.5), 1)
    assert scheduler.state_dict()[_torch.LAST_RATES] == [0.5]


def test_an_auxiliary_module_keeps_its_precision_and_completes_a_state():
    class Counter(_torch.AuxiliaryModule):
        def complete_state(self, state, prefix):
            state[f"{prefix}count"] = torch.ones(())

    outer = torch.nn.Sequential(inner := Counter())
    inner.register_buffer("count", torch.zeros(()))
    outer.half().load_state_dict({})
    assert inner.count == 1 and inner.count.dtype is torch.float32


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
