import copy
import math

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.nn._pairing import fold, match

from . import literal
from .cases import every_option, gradients, make_batch, make_loss, run


@every_option
def test_terms_and_gradients_equal_the_definition(options):
    cib = make_loss(options).double()
    batch = make_batch(cib, dtype=torch.float64)
    out, grads = run(cib, batch)
    torch.manual_seed(7)
    expected = literal.cib_loss(cib, batch, options.get("score_cap", 10.0))
    assert out._fields == ("loss", "upper_v", "upper_l", "lower_vl", "skl")
    assert_close(tuple(out), expected, rtol=1e-10, atol=1e-10)
    assert_close(grads, gradients(expected[0], cib, batch), rtol=1e-9, atol=1e-10)


def test_default_is_the_formula_in_the_manual():
    cib = make_loss({})
    t_v, t_l = torch.randn(4, 5, 8), torch.randn(4, 3, 8) + 1
    out = cib(t_v, t_l)
    variance = (t_v.var(1, correction=0) + t_l.var(1, correction=0)).sum(-1).mean()
    gap = (t_v.mean(1) - t_l.mean(1)).square().sum(-1).mean()
    assert_close(out.loss, 0.5 * (1.5 * variance + gap / 2 - out.lower_vl))
    cib.beta = 0.25
    assert_close(cib(t_v, t_l).loss, out.loss / 2)


@every_option
@pytest.mark.parametrize("padding", [math.nan, math.inf])
def test_padding_reaches_nothing(options, padding):
    cib = make_loss(options)
    clean = run(copy.deepcopy(cib), make_batch(cib))
    batch = make_batch(cib, padding=padding)
    out, grads = run(cib, batch)
    assert_close((out, grads), clean, rtol=0, atol=0)
    for key in {"t_v", "t_l", "x_v", "x_l"} & batch.keys():
        assert not grads[key][batch[f"mask_{key[-1]}"] == 0].any()


@every_option
def test_no_mask_means_all_real(options):
    cib = make_loss(options)
    batch = make_batch(cib)
    ones = run(copy.deepcopy(cib), batch | {key: torch.ones_like(batch[key]) for key in ("mask_v", "mask_l")})
    assert_close(run(cib, batch | {"mask_v": None, "mask_l": None}), ones)


@every_option
def test_nan_in_a_real_token_reaches_the_loss(options):
    cib = make_loss(options)
    batch = make_batch(cib)
    batch["t_l"].data[0, -1, 0] = math.nan
    assert cib(**batch).loss.isnan()


@every_option
@pytest.mark.parametrize("shape", [(0, 5, 4), (1, 5, 4), (2, 1, 1), (3, 0, 4), (3, 5, 0), "all padding"], ids=str)
def test_tiny_batches_give_every_parameter_a_finite_gradient(options, shape):
    cib = make_loss(options)
    batch = make_batch(cib, *(() if shape == "all padding" else shape))
    if shape == "all padding":
        batch["mask_v"][:] = batch["mask_l"][:] = 0
    out = cib(**batch)
    out.loss.backward()
    assert all(term.shape == () and term.isfinite() for term in out)
    # DDP waits for ever for a parameter that one rank leaves without a gradient.
    assert all(leaf.grad.isfinite().all() for leaf in [*cib.parameters(), batch["t_v"], batch["t_l"]])
    if shape in [(0, 5, 4), "all padding"]:
        assert not any(out) and not any(p.grad.any() for p in cib.parameters())
    if shape in [(3, 0, 4), (3, 5, 0)]:
        assert out.skl == out.lower_vl == 0
    if shape == (1, 5, 4) and cib.pairing == "pooled":
        assert out.lower_vl == 0


@every_option
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_and_mixed_dtypes_only_round_the_inputs(options, half):
    cib = make_loss(options)
    mixed = make_batch(cib)
    mixed["t_v"] = mixed["t_v"].detach().to(half).requires_grad_()
    expected, expected_grads = run(copy.deepcopy(cib), mixed | {"t_v": mixed["t_v"].detach().float().requires_grad_()})
    out, grads = run(cib, mixed, torch.autocast("cpu", dtype=half)(cib))
    assert_close(out, expected)
    visual, expected_visual = grads.pop("t_v"), expected_grads.pop("t_v")
    assert visual.dtype == half
    assert (visual - expected_visual).norm() < torch.finfo(half).eps * expected_visual.norm()
    assert_close(grads, expected_grads)


@every_option
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_module_cast_to_another_dtype_takes_float32_tokens(options, dtype):
    cib = make_loss(options).bfloat16().float()
    cast = copy.deepcopy(cib).to(dtype)
    batch = make_batch(cib)
    expected, _ = run(cib, batch)
    out, grads = run(cast, batch)
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    assert_close(out, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
    assert out.loss.element_size() >= 4 and all(grad.isfinite().all() for grad in grads.values())


@every_option
def test_forward_never_reads_a_value_back(options):
    with torch.device("meta"):
        cib = make_loss(options)
    batch = {key: value.to("meta") for key, value in make_batch(cib).items()}
    assert cib(**batch).loss.is_meta  # meta tensors have no values to read


@every_option
def test_only_the_matched_draws_use_the_global_generator(options):
    cib = make_loss(options)
    batch = make_batch(cib)
    before = torch.get_rng_state()
    cib(**batch)
    draws = cib.pairing != "pooled" and cib.terms != "no_lower"
    assert torch.equal(before, torch.get_rng_state()) != draws


@pytest.mark.parametrize("terms", ["compression", "no_lower"])
def test_a_left_out_critic_has_no_parameters(terms):
    assert not list(make_loss({"terms": terms}).parameters())


def test_learned_density_separates_the_two_trainings():
    cib = make_loss({"density": "learned"})
    batch = make_batch(cib)
    out = cib(**batch)
    bound = gradients(out.upper_v + out.upper_l - out.lower_vl + out.skl, cib, batch)
    whole = gradients(cib(**batch).loss / cib.beta, cib, batch)
    for key in whole:
        if key.startswith("density"):
            assert not bound[key].any() and whole[key].any()
        else:
            assert_close(whole[key], bound[key])
    # Inputs without a gradient take a shorter path.
    _, short = run(cib, batch | {key: batch[key].detach() for key in ("x_v", "x_l")})
    assert_close(short, {key: whole[key] * cib.beta for key in short})


@pytest.mark.parametrize(("wide", "narrow"), [(16, 12), (9, 3), (11, 2), (5, 1)])
def test_the_map_between_widths_is_orthonormal(wide, narrow):
    matrix = fold(torch.eye(wide), None, narrow)[0].T
    assert_close(matrix @ matrix.T, torch.eye(narrow))
    assert matrix.any(0).all()


def test_matching_takes_the_first_real_token_on_a_tie():
    t_v = torch.tensor([[[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [4.0, 0.0]]])
    t_l = torch.tensor([[[8.0, 0.0]]])
    rows_v, _, real = match(t_v, t_l, torch.tensor([[False, True, True, True]]), None)
    assert real.tolist() == [False, True, True, True, True]
    assert rows_v[-1].tolist() == [2.0, 0.0]


def test_min_std_bounds_the_matched_divergence():
    t_v, t_l = torch.tensor([[[0.0, -200.0]]]), torch.tensor([[[1.0, -200.0]]])
    assert_close(cibext.CIBLoss(2, pairing="matched")(t_v, t_l).skl, torch.tensor(0.5 / 0.01**2))
