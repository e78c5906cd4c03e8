"""The ops inside torch: autograd, the dispatcher's checks, the compiler and autocast."""

import pytest
import torch
import torch.utils.checkpoint

import cibext
from cibext.ops import _plans, loss

from .cases import (
    ALL,
    BOUNDS,
    Dispatched,
    assert_close,
    assert_identical,
    check,
    evaluate,
    exact,
    floats,
    make,
    moved,
    native,
)


def of_floats(name, arguments):
    """The op as a function of its floating inputs alone, and those inputs."""
    inputs = floats(arguments)
    return lambda *values: native(name)(**arguments | dict(zip(inputs, values, strict=True))), tuple(inputs.values())


@pytest.mark.parametrize("name", ALL)
def test_gradcheck(device, name):
    arguments = moved(make(name, 2, 5, 3, masked=True), device, torch.float64)
    function, inputs = of_floats(name, arguments | ({"score_cap": 2.0} if name in BOUNDS else {}))
    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize("name", ALL)
def test_opcheck(device, name):
    with Dispatched() as mode:
        evaluate(native(name), moved(make(name, masked=True), device))
    (forward, inputs), (backward, saved) = mode.ours()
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


def crossings(function):
    """The result, and the names of this package's ops that the dispatcher ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name for event in profile.events() if event.name.startswith("cibext::")}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_direct_and_the_dispatched_path_give_the_same_bits(device, name, dtype):
    arguments = moved(make(name, masked=True), device, dtype)
    direct, crossed = crossings(lambda: evaluate(native(name), arguments))
    assert not crossed
    with Dispatched() as mode:
        dispatched, crossed = crossings(lambda: evaluate(native(name), arguments))
    assert len(mode.ours()) == len(crossed) == 2
    assert_identical(direct, dispatched)


def test_a_subclass_and_each_kind_of_mode_see_the_op():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    t = torch.randn(4, 3, requires_grad=True)
    value = cibext.club(t)  # the plan is now cached
    assert cibext.club(t.as_subclass(Watched)) == value
    with Watching():
        cibext.club(t)
    assert seen.count(torch.ops.cibext.club.default) == 2
    with Dispatched() as mode:  # in the backward pass alone
        value.backward()
    assert [op for op, _ in mode.ours()] == [torch.ops.cibext.club_backward.default]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_follows_new_inputs():
    first, second = torch.randn(2, 4, 3)
    expected = cibext.club(second)
    assert torch.jit.trace(lambda t: cibext.club(t), first)(second) == expected


def test_one_plan_never_serves_a_call_that_it_does_not_fit(device):
    base = moved(make("club", 4, 4, 4, masked=True), device)
    wide = torch.randn(4, 4, 8, device=device)
    variants = [{}, {"t": base["t"].transpose(0, 1)}, {"t": base["t"].mT}, {"t": wide[..., :4]}, {"t": wide[..., 4:]}]
    variants += [{"t": base["t"].half()}, {"t": base["t"].bfloat16()}, {"mask": base["mask"].T}, {"mask": None}]
    variants += [{"mask": base["mask"].long() << 8}, {"mu": None}, {"logvar": None}, {"reduction": "none"}]
    for variant in variants * 2:
        check("club", base | variant, device)


@pytest.mark.parametrize("name", ["club", "gaussian_skl", "gaussian_skl_pairs", "token_terms"])
@pytest.mark.parametrize("sliced", [False, True])
def test_a_new_length_needs_no_new_plan(device, monkeypatch, name, sliced):
    def arguments(rows):
        made = moved(make(name, 3, rows + sliced, 8, masked=True), device)
        return {key: x[:, int(sliced) :] for key, x in made.items()}

    check(name, arguments(9), device)
    monkeypatch.setattr(_plans.Direction, "plan", None)
    for rows in (70, 5, 12):
        check(name, arguments(rows), device)


def test_the_loss_needs_no_new_plan_for_a_new_length_and_still_checks_it(monkeypatch):
    cib = cibext.CIBLoss(4)

    def step(visual, text, masked=None):
        tokens = [torch.randn(3, rows, 4, requires_grad=True) for rows in (visual, text)]
        value = cib(*tokens, torch.ones(3, masked or visual, dtype=torch.bool)).loss
        assert [gradient.shape[1] for gradient in torch.autograd.grad(value, tokens)] == [visual, text]

    step(5, 3)
    for masked in (3, 4, 6):
        with pytest.raises(ValueError, match=r"mask_v must have shape \[3, 5\]"):
            step(5, 3, masked)
    monkeypatch.setattr(_plans.Direction, "plan", None)
    step(2, 90)


def _parameters():
    return cibext.CIBLoss(4).critic.fusable_parameters(torch.float32, torch.device("cpu"))


def test_planning_allocates_nothing_of_an_outputs_size():
    t, parameters = torch.randn(8, 300, 4), _parameters()
    with torch.profiler.profile(profile_memory=True) as profile:
        _plans.Forward(loss._SPEC).plan((t, None, *parameters, None, None, None, False, "nwj", 1, 0.1))
    assert max(event.cpu_memory_usage for event in profile.events()) == t.itemsize


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(_plans, "MOST_PLANS", 3)
    direction = _plans.Forward(loss._SPEC)
    parameters = _parameters()

    def plan(samples, beta):
        return direction.cached_plan(
            (torch.ones(samples, 3, 4), None, *parameters, None, None, None, False, "nwj", 1, beta)
        )

    assert plan(1, 0.1) is plan(1, 0.2)  # a schedule for beta needs no new plans
    assert len({id(kept) for kept in [plan(samples, 0.1) for samples in range(1, 9)]}) == 8
    assert len(direction._plans) <= 3


def test_saved_tensors_that_come_back_changed_are_read_as_they_are_or_refused():
    t = torch.randn(5, 4, 3).transpose(0, 1).requires_grad_()
    (expected,) = torch.autograd.grad(cibext.club(t), t)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert torch.equal(torch.autograd.grad(cibext.club(t), t)[0], expected)
    value = cibext.club(t)
    t.data = torch.randn(4, 5, 9)
    with pytest.raises(ValueError, match=r"^stats must be"):
        value.backward()


def test_programs_exported_before_packed_rows_still_call_the_token_op():
    arguments = make("token_terms", masked=True)
    stored = evaluate(lambda **given: torch.ops.cibext._token_terms(*given.values())[:5], arguments)
    assert_identical(stored, evaluate(native("token_terms"), arguments))


def test_inductor_equals_eager(device):
    def total(t_v, t_l, mask_v, mask_l):
        upper_v, _, skl, mean_v, mean_l, paired = cibext.ops.token_terms(t_v, t_l.mT.contiguous().mT, mask_v, mask_l)
        lower = cibext.nwj(mean_v, mean_l, t_v[0, 0], mask=paired, score_cap=3.0)
        return upper_v + skl - lower + cibext.l1out(t_l, mask=mask_l)

    torch.compiler.reset()
    arguments = moved(make("token_terms", 6, masked=True), device)
    torch.testing.assert_close(evaluate(torch.compile(total, fullgraph=True), arguments), evaluate(total, arguments))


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
