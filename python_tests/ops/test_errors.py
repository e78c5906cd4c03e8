"""Bad input is refused by name before native code runs."""

import math

import pytest
import torch

import cibext
from cibext.ops import _native

from .cases import ALL, BOUNDS, GAUSSIAN, MASKED, evaluate, floats, make, native, twin

SPOILERS = {
    "a list": (TypeError, lambda x: x.tolist()),
    "complex": (TypeError, lambda x: x.to(torch.complex64)),
    "sparse": (TypeError, lambda x: x.to_sparse()),
    "too many axes": (ValueError, lambda x: x.expand(2, 2, *x.shape)),
}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize("implementation", [native, twin])
def test_each_bad_argument_is_named(name, fault, implementation):
    error, spoil = SPOILERS[fault]
    arguments = make(name, masked=True)
    implementation(name)(**arguments)  # a cached plan must not spare later calls their checks
    for key, x in arguments.items():
        with pytest.raises(error, match=f"^{key} "):
            implementation(name)(**arguments | {key: spoil(x)})


@pytest.mark.parametrize("name", ALL)
def test_mismatched_devices_and_sizes(name):
    arguments = make(name, masked=True)
    for key, x in list(arguments.items())[1:]:
        with pytest.raises(ValueError, match=f"^{key} is on meta"):
            native(name)(**arguments | {key: x.to("meta")})
        if (name, key) != ("critic_scores", "b"):
            with pytest.raises(ValueError, match=f"^{key} "):
                native(name)(**arguments | {key: torch.cat([x, x])})


@pytest.mark.parametrize("name", MASKED)
def test_float_masks_are_refused(name):
    arguments = make(name, masked=True)
    key = list(arguments)[-1]
    with pytest.raises(TypeError, match=f"^{key} must be bool or integer"):
        native(name)(**arguments | {key: arguments[key].float()})


@pytest.mark.parametrize("name", GAUSSIAN)
@pytest.mark.parametrize("reduction", ["sum", None])
def test_unknown_reductions(name, reduction):
    with pytest.raises(ValueError, match=r"^reduction"):
        native(name)(**make(name), reduction=reduction)


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.parametrize("cap", [0, -1.0, math.inf, math.nan, 1e300, "10", True])
def test_meaningless_caps(name, cap):
    native(name)(**make(name), score_cap=1)  # which equals True
    with pytest.raises((TypeError, ValueError), match=r"^score_cap"):
        native(name)(**make(name), score_cap=cap)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("offset", [False, True])
def test_freed_storage(name, offset):
    for key in make(name, masked=True):
        arguments = make(name, masked=True)
        if offset:  # as in FSDP's flat parameters
            arguments[key] = torch.stack([arguments[key]] * 2)[1]
        evaluate(native(name), arguments)  # both plans are now cached
        leaves = [x.requires_grad_() for x in floats(arguments).values()]
        output = native(name)(**arguments)
        arguments[key].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"^{key} has no memory"):
            torch.autograd.grad((output[2] if name == "token_terms" else output).sum(), leaves)
        with pytest.raises(ValueError, match=f"^{key} has no memory"):
            native(name)(**arguments)


def test_the_registered_ops_check_their_arguments_too():
    t, grad = torch.randn(2, 4, 3), torch.ones(())
    with pytest.raises(ValueError, match=r"^mu must have the shape of t"):
        torch.ops.cibext.club(t, t[:1], None, None, "mean")
    _, scale, stats = torch.ops.cibext.club(t, None, None, None, "mean")
    assert torch.ops.cibext.club_backward(grad, t, None, None, None, "mean", scale, stats, [True, False, False])[
        0
    ].any()
    with pytest.raises(ValueError, match=r"^stats"):
        torch.ops.cibext.club_backward(grad, t, None, None, None, "mean", scale, stats[:1], [True, False, False])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which the CUDA kernels cannot run")
def test_unusable_cuda_kernels_give_the_rebuild_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    for archs in {"", " ".join(cibext.build_info()["cuda_archs"])}:
        monkeypatch.setattr(_native._C, "cuda_archs", archs)
        with pytest.raises(RuntimeError, match=r'CIBEXT_CUDA=1 TORCH_CUDA_ARCH_LIST="8\.9" .*pip install'):
            _native.cuda_kernels(0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    with pytest.raises(RuntimeError, match=r"need compute capability 7\.0 .* has 6\.1"):
        _native.cuda_kernels(0)
