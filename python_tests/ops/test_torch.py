"""The ops inside torch: autograd, the dispatcher's checks, the compiler and autocast."""

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import cibext

from .cases import ALL, BOUNDS, assert_close, assert_identical, evaluate, exact, floats, make, moved, native


def of_floats(name, arguments):
    """The op as a function of its floating inputs alone, and those inputs."""
    inputs = floats(arguments)
    return lambda *values: native(name)(**arguments | dict(zip(inputs, values, strict=True))), tuple(inputs.values())


def first_output(function):
    return lambda *inputs: (lambda out: out[2] if isinstance(out, tuple) else out.sum())(function(*inputs))


@pytest.mark.parametrize("name", ALL)
def test_gradcheck(device, name):
    arguments = moved(make(name, 2, 5, 3, masked=True), device, torch.float64)
    function, inputs = of_floats(name, arguments | ({"score_cap": 2.0} if name in BOUNDS else {}))
    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cibext":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ALL)
def test_opcheck(device, name):
    with Calls() as mode:
        evaluate(native(name), moved(make(name, masked=True), device))
    (forward, inputs), (backward, saved) = mode.calls
    assert forward.name().endswith(name)
    torch.library.opcheck(forward, inputs)
    torch.library.opcheck(backward, tuple(x.detach() if torch.is_tensor(x) else x for x in saved))


@pytest.mark.parametrize("name", ALL)
def test_compiled_equals_eager_as_sizes_and_masks_change(device, name):
    torch.compiler.reset()
    compiled = torch.compile(native(name), fullgraph=True, backend="aot_eager")
    for size in [(3, 7), (4, 9), (5, 6)]:
        arguments = moved(make(name, *size, masked=True), device) | (
            {"score_cap": size[0] / 2} if name == "nwj" else {}
        )
        assert_identical(evaluate(compiled, arguments), evaluate(native(name), arguments))


def test_inductor_equals_eager(device):
    def loss(t_v, t_l, mask_v, mask_l):
        upper_v, _, skl, mean_v, mean_l, paired = cibext.ops.token_terms(t_v, t_l.mT.contiguous().mT, mask_v, mask_l)
        lower = cibext.nwj(mean_v, mean_l, t_v[0, 0], mask=paired, score_cap=3.0)
        return upper_v + skl - lower + cibext.l1out(t_l, mask=mask_l)

    torch.compiler.reset()
    arguments = moved(make("token_terms", 6, masked=True), device)
    torch.testing.assert_close(evaluate(torch.compile(loss, fullgraph=True), arguments), evaluate(loss, arguments))


@pytest.mark.parametrize("name", ALL)
def test_higher_and_forward_mode_derivatives_raise(name):
    function, inputs = of_floats(name, make(name))
    function = first_output(function)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, inputs, inputs)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(inputs[0], inputs[0]), *inputs[1:])
    with pytest.raises(NotImplementedError, match=r"cibext\.reference"):
        torch.func.grad(function)(*inputs)
    x = inputs[0].requires_grad_()
    (gradient,) = torch.autograd.grad(function(*inputs) + x.pow(3).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


def test_vmap_maps_values_and_gradients():
    t = torch.randn(3, 2, 5, 4, requires_grad=True)
    mapped, looped = torch.vmap(cibext.club)(t), torch.stack([cibext.club(x) for x in t])
    assert torch.equal(mapped, looped)
    assert torch.equal(torch.autograd.grad(mapped.sum(), t)[0], torch.autograd.grad(looped.sum(), t)[0])


@pytest.mark.parametrize("name", ALL)
def test_autocast_changes_nothing(device, name):
    arguments = make(name, masked=True)
    with torch.autocast(device, torch.bfloat16):
        assert_close(name, evaluate(native(name), moved(arguments, device)), exact(name, arguments))


def test_changing_an_input_before_backward_is_noticed():
    t = torch.randn(4, 3, requires_grad=True).clone()
    value = cibext.club(t)
    t += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_inference_mode_and_checkpointing():
    t = torch.randn(2, 4, 3, requires_grad=True)
    with torch.inference_mode():
        value = cibext.club(t)
    again = torch.utils.checkpoint.checkpoint(cibext.club, t, use_reentrant=False)
    assert value == again
    assert torch.equal(torch.autograd.grad(again, t)[0], torch.autograd.grad(cibext.club(t), t)[0])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_a_bias_of_any_one_element_shape(shape):
    arguments = make("nwj")
    arguments["bias"] = arguments["bias"].view(shape)
    assert_close("nwj", evaluate(cibext.nwj, arguments), exact("nwj", arguments))
