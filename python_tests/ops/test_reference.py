"""The plain PyTorch twins keep the same contract as the kernels."""

import doctest
import inspect
import math

import pytest
import torch
from safetensors.torch import load_file

import cibext

from .cases import ALL, BOUNDS, MASKED, Dispatched, assert_close, evaluate, exact, make, moved, native, row_inputs, twin
from .test_accuracy import relocated, variants


@variants
@pytest.mark.parametrize("place", [(0, 1), (1000, 0.01)], ids=str)
def test_twins_match_the_double_sums(name, absent, place):
    arguments = relocated(make(name, rows=12, masked=True, without=absent), *place)
    arguments |= {"score_cap": 2.0} if name in BOUNDS else {}
    assert_close(name, evaluate(twin(name), arguments), exact(name, arguments))


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("real", [0, 1, 3])
def test_twins_ignore_padding_and_small_groups(name, real):
    arguments = make(name, masked=True)
    for key, mask in row_inputs(arguments):
        arguments[mask][:] = torch.arange(arguments[mask].shape[-1]) < real
        arguments[key][~arguments[mask]] = math.nan
    assert_close(name, evaluate(twin(name), arguments), exact(name, arguments))


@pytest.mark.parametrize("name", cibext.reference.__all__)
def test_twins_have_the_same_signature(name):
    assert inspect.signature(getattr(cibext.reference, name)) == inspect.signature(getattr(cibext, name))


@pytest.mark.parametrize("name", ALL)
def test_other_devices_run_the_twin(name):
    arguments = moved(make(name, masked=True), "meta")
    with Dispatched() as ours:
        native(name)(**arguments)
    with Dispatched() as twins:
        twin(name)(**arguments)
    assert [op for op, _ in ours.calls] == [op for op, _ in twins.calls]
    # Without a mode too: only the twin has a second derivative.
    first = next(iter(arguments.values())).requires_grad_()
    output = native(name)(**arguments)
    output = output[0] if name == "token_terms" else output
    (gradient,) = torch.autograd.grad(output.square().sum(), first, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), first)[0].is_meta


@pytest.mark.parametrize("name", [*cibext.reference.__all__, "build_info"])
def test_docstring_examples(name):
    (example,) = doctest.DocTestFinder().find(getattr(cibext, name), globs={"torch": torch, **vars(cibext)})
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize("estimator", ["CLUB", "CLUBMean"])
def test_club_reproduces_its_authors_recorded_outputs(shared_data, backend, estimator):
    record = load_file(shared_data / "golden" / "club_estimators.safetensors", device=backend)
    x, y = (record[f"input.{estimator}.{side}"].requires_grad_() for side in "xy")

    def network(name):
        first, second = (
            [record[f"state.{estimator}.{name}.{i}.{part}"] for part in ("weight", "bias")] for i in (0, 2)
        )
        return torch.nn.functional.linear(torch.nn.functional.linear(x, *first).relu(), *second)

    value = cibext.club(y, network("p_mu"), network("p_logvar").tanh() if estimator == "CLUB" else None)
    value.backward()
    for key, ours in {"value": value, "grad_x": x.grad, "grad_y": y.grad}.items():
        torch.testing.assert_close(ours, record[f"output.{estimator}.{key}"].view_as(ours), rtol=0, atol=1e-12)
