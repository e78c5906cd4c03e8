"""Bounds with further negatives, from the concat critic, from given scores and from products, against the formulas."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cibext
from cibext import ops, reference
from cibext.ops import scores as score_ops

from ..waits import Ops
from . import cases, literal
from .cases import BOUNDS, GAUSSIAN, evaluate, make, moved

KINDS = ["concat", "given", "dot"]
every_kind, every_bound = pytest.mark.parametrize("kind", KINDS), pytest.mark.parametrize("name", BOUNDS)


def inputs(kind, rows, columns, width=9, masked=True):
    sides = {"a": torch.randn(rows, width) / 2, "b": torch.randn(columns, width) / 2}
    found = {
        "concat": sides | {"weight": torch.randn(width) / width**0.5, "bias": torch.randn(1)},
        "given": {"scores": torch.randn(rows, columns)},
        "dot": sides,
    }[kind]
    return found | {"mask": torch.rand(columns) < 0.7 if masked else None}


def ours(kind, name, package=cibext, score_cap=None, reduction="mean"):
    options = {"score_cap": score_cap, "reduction": reduction}
    if kind == "concat":
        return lambda **given: getattr(package, name)(**given, **options)
    if kind == "given":
        return lambda scores, mask: package.score_bound(scores, name, mask, **options)
    return lambda a, b, mask: ops.dot_bound(a, b, name, mask, **options)


def formula(kind, name, score_cap=None, reduction="mean"):
    def bound(mask, **given):
        scores = given["scores"] if kind == "given" else given["a"] @ given["b"].T
        scores = literal.critic_scores(**given) if kind == "concat" else scores
        mask = torch.ones(scores.shape[1], dtype=torch.bool) if mask is None else mask
        rows, shares = mask[: len(scores)], scores[:, :0].sum(1)
        scores = scores[rows][:, mask]
        if not len(scores) or mask.sum() < 2:
            return shares if reduction == "rows" else shares.sum()
        scores = scores if score_cap is None else score_cap * torch.tanh(scores / score_cap)
        true, off = scores.diagonal(), scores[~torch.eye(*scores.shape, dtype=torch.bool)].view(len(scores), -1)
        found = {
            "nwj": true - (off - 1).exp().mean(1),
            "infonce": true - scores.logsumexp(1) + math.log(scores.shape[1]),
            "mine": true - off.exp().mean().log(),
            "jsd": math.log(4) + F.logsigmoid(true) + F.logsigmoid(-off).mean(1),
        }[name]
        return shares.index_put((rows,), found) if reduction == "rows" else found.mean()

    return bound


def check(kind, name, given, device, tolerance=cases.TOLERANCE, package=cibext, **options):
    actual = evaluate(ours(kind, name, package, **options), moved(given, device))
    expected = evaluate(formula(kind, name, **options), moved(given, "cpu", torch.float64))
    cases.assert_close(name, actual, expected, tolerance)
    return actual


@pytest.mark.kernel
@every_kind
@every_bound
def test_random_shapes_with_further_negatives(backend, kind, name):
    draw = random.Random(f"{kind}{name}")
    for _ in range(4):
        rows = draw.choice([1, 1, 2, 5, 33, 70])
        given = inputs(kind, rows, rows + draw.choice([0, 1, 7, 64]), draw.choice([3, 17]), draw.random() < 0.6)
        options = {"score_cap": draw.choice([None, 0.5, 10]), "reduction": draw.choice(["mean", "mean", "rows"])}
        check(kind, name, given, backend, **options)


@pytest.mark.kernel
@every_kind
def test_float64_half_precision_and_a_long_row(backend, kind):
    check(kind, "infonce", moved(inputs(kind, 5, 11), dtype=torch.float64), backend, 1e-12, score_cap=3.0)
    check(kind, "jsd", moved(inputs(kind, 5, 11), dtype=torch.bfloat16), backend)
    check(kind, "mine", inputs(kind, 3, 1100, 4), backend)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("kind", "name", "rows"), [("concat", "nwj", 3), ("concat", "jsd", 70), ("dot", "infonce", 70)]
)
def test_recomputing_in_panels(backend, keep_nothing, monkeypatch, kind, name, rows):
    monkeypatch.setattr(score_ops, "_PANEL_BYTES", dict.fromkeys(["cpu", "cuda"], 30 * 4 * 150))
    check(kind, name, inputs(kind, rows, 150), backend, score_cap=2.0)


def test_kept_scores_are_made_in_panels_too(device, monkeypatch):
    monkeypatch.setattr(score_ops, "_PANEL_BYTES", dict.fromkeys(["cpu", "cuda"], 1))
    check("dot", "nwj", inputs("dot", 7, 9), device)


@pytest.mark.kernel
@every_kind
@pytest.mark.parametrize("real", [[], [0], [4, 5], [0, 5]], ids=["none", "one", "no pair", "one negative"])
def test_few_real_rows_and_padding_that_holds_nan(backend, kind, real):
    given = inputs(kind, 3, 6)
    given["mask"] = mask = torch.isin(torch.arange(6), torch.tensor(real))
    for name in ("infonce", "mine"):
        clean = check(kind, name, given, backend)
        assert clean["output 0"].any() == (real == [0, 5])
        if kind != "dot":  # whose callers clear their padding
            holes = {"a": ~mask[:3, None], "b": ~mask[:, None], "scores": ~(mask[:3, None] & mask)}
            dirty = {key: x.masked_fill(holes[key], math.nan) if key in holes else x for key, x in given.items()}
            cases.assert_identical(clean, evaluate(ours(kind, name), moved(dirty, backend)))


@pytest.mark.kernel
@every_kind
@pytest.mark.parametrize("size", [(0, 0), (0, 3), (1, 1)], ids=str)
def test_empty_and_single_inputs(backend, kind, size):
    check(kind, "mine", inputs(kind, *size, masked=False), backend)


@pytest.mark.kernel
def test_given_scores_may_be_views_huge_minus_infinity_or_nan(backend):
    scores = 100 * torch.randn(6, 20)
    for name in ("infonce", "mine", "jsd"):
        for view in (scores.T.contiguous().T, torch.cat([scores, scores], 1)[:, 3:23], scores[:1].expand(6, -1) / 100):
            actual = evaluate(ours("given", name), {"scores": view.to(backend), "mask": None})
            expected = evaluate(ours("given", name, reference), {"scores": view.double(), "mask": None})
            cases.assert_close(name, actual, expected, 2e-5 + 4e-7 * 400)
    hidden = (torch.rand(6, 20) < 0.5).index_fill(0, torch.tensor(2), True) & ~torch.eye(6, 20, dtype=torch.bool)
    for name in ("nwj", "infonce", "jsd"):
        check("given", name, {"scores": (scores / 100).masked_fill(hidden, -math.inf), "mask": None}, backend)
        for place in ((0, 0), (5, 19)):
            spoilt = scores.index_put(tuple(map(torch.tensor, place)), torch.tensor(math.nan))
            assert cibext.score_bound(spoilt.to(backend), name, score_cap=5.0).isnan()


@every_kind
def test_the_same_bits_at_any_thread_count(kind):
    given, threads, results = inputs(kind, 200, 300, 16), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(evaluate(ours(kind, "mine"), given))
    finally:
        torch.set_num_threads(threads)
    if kind == "dot":  # torch's matrix product makes no such promise
        assert_close(*results)
    else:
        cases.assert_identical(*results)


@pytest.mark.parametrize("kind", KINDS[:2])
@every_bound
def test_the_twins_agree(kind, name):
    for reduction in ("mean", "rows"):
        check(kind, name, inputs(kind, 6, 9), "cpu", package=reference, score_cap=2.0, reduction=reduction)


@every_bound
def test_the_reference_has_the_kernels_gradient_where_a_row_has_no_negative_left(name):
    scores = torch.randn(3, 3).index_put((torch.tensor(0), torch.tensor([1, 2])), torch.tensor(-math.inf))
    fused = evaluate(ours("given", name), {"scores": scores, "mask": None})
    assert_close(evaluate(ours("given", name, reference), {"scores": scores, "mask": None}), fused)
    assert torch.func.hessian(cibext.score_bound)(scores, name).isfinite().all()


@pytest.mark.parametrize("reduction", ["mean", "rows"])
def test_a_bound_on_given_scores_takes_no_op_of_torch(reduction):
    scores = torch.randn(8, 8, requires_grad=True)
    upstream = torch.ones(8 if reduction == "rows" else ())
    with Ops() as counted:
        torch.autograd.grad(cibext.score_bound(scores, "infonce", reduction=reduction), scores, upstream)
    assert counted.names == []


def test_infonce_is_clips_loss_and_a_short_mask_covers_the_rows():
    scores, mask = torch.randn(5, 8), torch.tensor([1, 0, 1, 1, 0])
    assert_close(cibext.score_bound(scores, "infonce"), math.log(8) - F.cross_entropy(scores, torch.arange(5)))
    assert cibext.score_bound(scores, mask=mask) == cibext.score_bound(scores, mask=F.pad(mask, (0, 3), value=1))


@every_kind
def test_compiled_equals_eager_as_sizes_change(device, kind):
    torch.compiler.reset()
    compiled = torch.compile(ours(kind, "mine"), fullgraph=True, backend="aot_eager")
    for size in [(3, 7), (4, 9), (5, 6)]:
        given = moved(inputs(kind, *size), device)
        assert_close(evaluate(compiled, given), evaluate(ours(kind, "mine"), given))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.ones(4, 3)}, ValueError, "^scores must have shape"),
        ({"scores": torch.ones(2, 3, 3)}, ValueError, "^scores must have shape"),
        ({"scores": torch.ones(3, 3).long()}, TypeError, "^scores must be float"),
        ({"bound": "nce"}, ValueError, "^bound must be one of 'nwj'"),
        ({"mask": torch.ones(4).bool()}, ValueError, "^mask must have shape"),
        ({"score_cap": 0}, ValueError, "^score_cap"),
        ({"reduction": "none"}, ValueError, "^reduction must be one of 'mean', 'rows'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cibext.score_bound(**{"scores": torch.ones(3, 5)} | change)
    with pytest.raises(ValueError, match=r"^b must have a row for each"):
        cibext.nwj(torch.ones(3, 2), torch.ones(2, 2), torch.ones(2))


def literal_shares(name, given):
    """Of the first group, whose rows are all real."""
    one = {key: x if x is None else x[0].double() for key, x in given.items() if "mask" not in key}
    if name in ("club", "l1out"):
        log_q = literal._log_q(**one)
        others = log_q.mean(1) if name == "club" else literal._off_diagonal(log_q.T).exp().mean(1).log()
        return log_q.diagonal() - others
    own = ("mu_p", "logvar_p") if name == "gaussian_skl_pairs" else tuple(one)
    rows = ({key: x[i : i + 1] if key in own and x is not None else x for key, x in one.items()} for i in range(7))
    return torch.stack([getattr(literal, name)(**row) for row in rows])


@pytest.mark.parametrize("name", GAUSSIAN)
@pytest.mark.parametrize("unit", [False, True])
def test_each_rows_share_of_a_gaussian_op(name, unit, monkeypatch):
    monkeypatch.setattr(cibext._panels, "PANEL_ELEMENTS", 1000)
    absent = [key for key in make(name) if unit and (key.startswith("logvar") or key == "mu")]
    given = make(name, masked=True, without=absent)
    for key in filter(lambda key: "mask" in key, given):
        given[key][0], given[key][2] = True, False
    mask, function = given.get("mask", given.get("mask_p")), getattr(cibext, name)
    shares = function(**given, reduction="rows")
    assert_close(shares[0].double(), literal_shares(name, given), rtol=2e-5, atol=2e-5)
    assert not shares[~mask].any()

    def means(**given):
        return function(**given, reduction="rows").sum(1) / mask.sum(1).clamp(min=1)

    cases.assert_close(name, evaluate(means, given), cases.exact(name, given | {"reduction": "none"}))
