import math

import pytest
import torch

import cibext

from .cases import every_option, gradients, make_batch, make_loss


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"visual_dim": 0}, ValueError, "visual_dim"),
        ({"text_dim": 1e-4}, TypeError, "text_dim"),
        ({"beta": -1}, ValueError, "beta"),
        ({"beta": math.nan}, ValueError, "beta"),
        ({"beta": "1e-4"}, TypeError, "beta"),
        ({"upper": "CLUB"}, ValueError, "upper must be one of 'club', 'l1out'"),
        ({"lower": None}, ValueError, "lower must be"),
        ({"terms": "all"}, ValueError, "terms must be"),
        ({"scope": "token"}, ValueError, "scope must be"),
        ({"pairing": "mean"}, ValueError, "pairing must be"),
        ({"density": "fixed"}, ValueError, "density must be"),
        ({"normalize": "false"}, ValueError, "normalize must be"),
        ({"hidden_dim": 0}, ValueError, "hidden_dim"),
        ({"score_cap": 0}, ValueError, "score_cap"),
        ({"score_cap": 1e13}, ValueError, "score_cap"),
        ({"text_weight": -1}, ValueError, "text_weight"),
        ({"terms": "alignment", "visual_weight": 2}, ValueError, "visual_weight=2.0 has no effect"),
        ({"min_std": 0}, ValueError, "min_std"),
        ({"logvar_range": (1, -1)}, ValueError, "logvar_range"),
        ({"logvar_range": 3}, TypeError, "logvar_range"),
        ({"pairing": "matched", "text_dim": 6}, ValueError, "equal, even"),
        ({"pairing": "cib-vqa"}, ValueError, "needs scope='batch', score_cap=None"),
        ({"pairing": "matched", "visual_dim": 7}, ValueError, "equal, even"),
        ({"pairing": "matched", "density": "learned"}, ValueError, "density='unit'"),
        ({"terms": "compression", "pairing": "matched"}, ValueError, "pairing='matched' has no effect"),
        ({"terms": "no_lower", "lower": "mine"}, ValueError, "lower='mine' has no effect"),
        ({"terms": "no_lower", "gather": True}, ValueError, "gather=True has no effect"),
        ({"critic_embed": "no"}, ValueError, "critic_embed must be"),
        ({"terms": "no_lower", "critic_embed": False}, ValueError, "critic_embed=False has no effect"),
        ({"pairing": "matched", "critic_embed": False}, ValueError, "critic_embed=False has no effect"),
        ({"terms": "alignment", "upper": "l1out"}, ValueError, "upper='l1out' has no effect"),
        ({"terms": "alignment", "scope": "batch"}, ValueError, "scope='batch' has no effect"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        make_loss(options)


@every_option
def test_bad_inputs_are_named(options):
    cib = make_loss(options)
    batch = make_batch(cib)
    faults = [
        ("t_v", batch["t_v"][..., 1:], ValueError),
        ("t_v", batch["t_v"][0], ValueError),
        ("t_l", batch["t_l"][1:], ValueError),
        ("t_l", batch["t_l"].long(), TypeError),
        ("t_l", None, TypeError),
        ("t_l", batch["t_l"].to("meta"), ValueError),
        ("mask_v", batch["mask_v"].float(), TypeError),
        ("mask_l", batch["mask_l"][:1], ValueError),
        ("mask_l", batch["mask_l"].tolist(), TypeError),
    ]
    if cib.density == "learned":
        faults += [("x_v", None, ValueError), ("x_l", batch["x_l"][:, :1], ValueError)]
        faults += [("x_v", batch["x_v"][..., 1:], ValueError), ("x_l", batch["x_l"].long(), TypeError)]
    else:
        faults += [("x_v", batch["t_v"], ValueError)]
    for key, value, error in faults:
        with pytest.raises(error, match=key):
            cib(**batch | {key: value})


def test_a_module_left_on_another_device_is_named():
    cib = make_loss({})
    with pytest.raises(ValueError, match="CIBLoss module is on meta"):
        cib.to("meta")(**make_batch(cib))


@pytest.mark.parametrize("kind", [cibext.nn.CLUB, cibext.nn.NWJ])
def test_estimators_name_bad_inputs(kind):
    estimator, x, y = kind(3, 4, 8), torch.randn(5, 3), torch.randn(5, 4)
    for call in (estimator, estimator.learning_loss):
        with pytest.raises(ValueError, match="x_dim=3"):
            call(y, x)
        with pytest.raises(ValueError, match="one row for each"):
            call(x, y[:1])
        with pytest.raises(TypeError, match="mask"):
            call(x, y, torch.ones(5))
    with pytest.raises(ValueError, match="hidden_size"):
        kind(3, 4, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"upper": "l1out"},
        {"lower": "jsd"},
        {"normalize": True},
        {"scope": "batch"},
        {"terms": "no_lower"},
        {"score_cap": 0.01},
        {"text_weight": 0},
    ],
    ids=str,
)
def test_an_option_set_later_acts_as_if_it_had_been_passed(change):
    cib, expected = make_loss({}), make_loss(change)
    batch = make_batch(cib)
    before = cib(**batch).loss
    setattr(cib, *next(iter(change.items())))
    torch.testing.assert_close(cib(**batch), expected(**batch))
    assert cib(**batch).loss != before


def test_an_option_that_cannot_change_raises_and_stays():
    cib = make_loss({"terms": "full"})
    before = repr(cib)
    for name, value in {"lower": "mine", "density": "learned", "critic_embed": False, "hidden_dim": 3}.items():
        with pytest.raises(AttributeError, match="build a new CIBLoss"):
            setattr(cib, name, value)
    with pytest.raises(ValueError, match="upper must be"):
        cib.upper = "CLUB"
    with pytest.raises(AttributeError, match="build a new CIBLoss"):
        make_loss({"terms": "compression"}).terms = "full"
    assert repr(cib) == before


@pytest.mark.parametrize("options", [{}, {"upper": "l1out"}, {"terms": "compression"}], ids=str)
def test_each_side_has_its_weight_in_the_loss_and_its_gradient(options):
    plain, weighted = make_loss(options), make_loss(options | {"visual_weight": 3.0, "text_weight": 0.0})
    batch = make_batch(plain)
    terms, out = plain(**batch), weighted(**batch)
    expected = terms.loss + plain.beta * (1.5 if "terms" in options else 1) * (2 * terms.upper_v - terms.upper_l)
    torch.testing.assert_close(out, terms._replace(loss=expected))
    torch.testing.assert_close(gradients(out.loss, weighted, batch), gradients(expected, plain, batch))
