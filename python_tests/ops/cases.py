"""Inputs for each op, and the comparison of an implementation with the literal float64 sums."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cibext import ops, reference

from . import literal

UPPER = ["club", "l1out"]
DIVERGENCES = ["gaussian_skl", "gaussian_skl_pairs"]
GAUSSIAN = UPPER + DIVERGENCES
BOUNDS = ["nwj", "infonce", "mine", "jsd"]
MASKED = [*GAUSSIAN, "token_terms", *BOUNDS]
ALL = [*MASKED, "critic_scores"]
TOLERANCE = 2e-5


def native(name):
    return (lambda **arguments: ops.token_terms(**arguments)[:5]) if name == "token_terms" else getattr(ops, name)


def twin(name):
    if name == "token_terms":
        return lambda **arguments: reference._token_terms(**arguments)[:5]
    return getattr(reference, name)


def make(name, groups=3, rows=7, width=21, *, masked=False, without=()):
    """Random float32 arguments. Where an op has two sides, the second has a different number of rows."""
    first, second = (groups, rows), (groups, rows // 2 + 2)
    if name in UPPER:
        shapes, masks = dict.fromkeys(("t", "mu", "logvar"), first), {"mask": first}
    elif name == "gaussian_skl":
        shapes, masks = dict.fromkeys(("mu_p", "logvar_p", "mu_q", "logvar_q"), first), {"mask": first}
    elif name == "gaussian_skl_pairs":
        shapes = {"mu_p": first, "logvar_p": first, "mu_q": second, "logvar_q": second}
        masks = {"mask_p": first, "mask_q": second}
    elif name == "token_terms":
        shapes, masks = {"t_v": first, "t_l": second}, {"mask_v": first, "mask_l": second}
    elif name == "critic_scores":
        shapes, masks = {"a": first[1:], "b": second[1:], "weight": ()}, {}
    else:
        shapes, masks = {"a": first[1:], "b": first[1:], "weight": ()}, {"mask": first[1:]}
    arguments = {key: torch.randn(*shape, width) * (0.5 if "logvar" in key else 1) for key, shape in shapes.items()}
    if "weight" in arguments:
        arguments |= {"weight": arguments["weight"] / width**0.5, "bias": torch.randn(1) / 2}
    if masked:
        arguments |= {key: torch.rand(shape) < 0.7 for key, shape in masks.items()}
    return arguments | dict.fromkeys(without)


def floats(arguments):
    return {key: x for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}


def row_inputs(arguments):
    """Each input that has rows, with the name of its mask."""
    for key in floats(arguments):
        if key not in ("weight", "bias"):
            yield key, f"mask{key[-2:]}" if f"mask{key[-2:]}" in arguments else "mask"


def moved(arguments, device=None, dtype=None):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return {key: move(x) for key, x in arguments.items()}


def evaluate(function, arguments):
    """The outputs, and the gradients of a fixed combination of them, by name."""
    leaves = {key: x.detach().requires_grad_() for key, x in floats(arguments).items()}
    outputs = function(**arguments | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    total = 0
    for index, output in enumerate(outputs):
        # Multiples of 1/8, so that the weights are the same in every dtype.
        weights = (torch.arange(output.numel(), device=output.device) * 5 + index) % 13 / 8 - 0.375
        total = total + (output * weights.view(output.shape).to(output.dtype)).sum()
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return results | dict(zip(leaves, gradients, strict=True))


def exact(name, arguments):
    return evaluate(getattr(literal, name), moved(arguments, "cpu", torch.float64))


def largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_close(name, actual, expected, tolerance=TOLERANCE):
    """Within `tolerance` of each tensor's largest entry, plus the rounding of a half-precision gradient."""
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        got = actual[key].cpu()
        assert got.shape == wanted.shape, key
        # A bound, and its derivative by the bias, are differences of terms of order 1 and may be exactly 0.
        is_difference = name in [*BOUNDS, "l1out"] and key in ("output 0", "bias")
        allowed = tolerance * max(largest(wanted), 1.0 if is_difference else 1e-9)
        if got.dtype.itemsize == 2:
            limits = torch.finfo(got.dtype)
            allowed = allowed + limits.eps / 2 * wanted.abs().clamp(min=limits.tiny)
        error = (got.double() - wanted).abs()
        assert (error <= allowed).all(), f"{name}: {key} is off by {largest(error):.3g} of {largest(wanted):.3g}"


def check(name, arguments, device, tolerance=TOLERANCE):
    actual = evaluate(native(name), moved(arguments, device))
    assert_close(name, actual, exact(name, arguments), tolerance)
    return actual


def assert_identical(first, second):
    for key in first:
        assert torch.equal(first[key], second[key]), key


def assert_same_at_any_thread_count(name, arguments):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(evaluate(native(name), arguments))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


class Dispatched(TorchDispatchMode):
    """Records each op that crosses the dispatcher, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})

    def ours(self):
        return [call for call in self.calls if call[0].namespace == "cibext"]
