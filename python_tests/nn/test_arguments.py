import math

import pytest
import torch

import cibext

from .cases import every_option, make_batch, make_loss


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
        ({"min_std": 0}, ValueError, "min_std"),
        ({"logvar_range": (1, -1)}, ValueError, "logvar_range"),
        ({"logvar_range": 3}, TypeError, "logvar_range"),
        ({"pairing": "matched", "text_dim": 6}, ValueError, "equal, even"),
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
