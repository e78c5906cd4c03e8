import copy

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

import cibext

from .cases import every_option, make_batch, make_loss, run


def layout(module):
    return {key: tuple(value.shape) for key, value in module.state_dict().items()}


def two_layers(prefix, inputs, hidden, outputs):
    shapes = {"0.weight": (hidden, inputs), "0.bias": (hidden,), "2.weight": (outputs, hidden), "2.bias": (outputs,)}
    return {f"{prefix}.{key}": shape for key, shape in shapes.items()}


def test_version_1_layout_of_the_loss():
    """Stored checkpoints have these keys: a change needs a new version and a way to read the old one."""
    options = {"text_dim": 6, "lower": "mine", "density": "learned", "visual_input_dim": 5, "text_input_dim": 3}
    scorer = {"critic.hidden_v.bias": (12,), "critic.readout.weight": (1, 12), "critic.readout.bias": (1,)}
    assert layout(make_loss(options)) == {
        "format_version": (),
        "critic.embed_v.weight": (8, 8),
        "critic.embed_v.bias": (8,),
        "critic.embed_l.weight": (6, 6),
        "critic.embed_l.bias": (6,),
        "critic.hidden_v.weight": (12, 8),
        "critic.hidden_l.weight": (12, 6),
        **scorer,
        "critic.average.log_mean": (),
        "critic.average.batches": (),
        **two_layers("density_v.p_mu", 5, 12, 8),
        **two_layers("density_v.p_logvar", 5, 12, 8),
        **two_layers("density_l.p_mu", 3, 12, 6),
        **two_layers("density_l.p_logvar", 3, 12, 6),
    }
    halves = {"critic.hidden_v.weight": (12, 4), "critic.hidden_l.weight": (12, 4)}
    assert layout(make_loss({"pairing": "matched"})) == {"format_version": (), **halves, **scorer}
    whole = {"critic.hidden_v.weight": (12, 8), "critic.hidden_l.weight": (12, 8)}
    assert layout(make_loss({"critic_embed": False})) == {"format_version": (), **whole, **scorer}
    assert make_loss({"terms": "compression"}).state_dict() == {"format_version": 1}


def test_version_1_layout_of_the_estimators():
    density = two_layers("p_mu", 3, 4, 2) | two_layers("p_logvar", 3, 4, 2)
    critic = two_layers("F_func", 5, 8, 1)
    mine = two_layers("T_func", 5, 8, 1) | {"average.log_mean": (), "average.batches": ()}
    expected = {"CLUB": density, "L1Out": density, "NWJ": critic, "InfoNCE": critic, "JSD": critic, "MINE": mine}
    for kind, shapes in expected.items():
        assert layout(getattr(cibext.nn, kind)(3, 2, 8)) == {"format_version": (), **shapes}


@every_option
def test_a_run_resumes_exactly_from_safetensors(options):
    cib = make_loss(options)
    run(cib, make_batch(cib, seed=2))
    state = load(save(cib.state_dict()))
    assert not any("beta" in key or "gamma" in key for key in state)  # some loaders rename such keys
    with torch.device("meta"):
        resumed = make_loss(options, seed=5)
    resumed.to_empty(device="cpu").load_state_dict(state)
    assert_close(run(resumed, make_batch(cib)), run(cib, make_batch(cib)), rtol=0, atol=0)


def test_a_newer_format_is_refused_before_anything_loads():
    model = torch.nn.Sequential(make_loss({}))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"format version 2.*upgrade cibext"):
        model.load_state_dict({key: value + 1 for key, value in before.items()}, strict=False)
    assert_close(model.state_dict(), before)


def test_an_uninitialised_version_buffer_is_not_saved():
    cib = make_loss({})
    cib.format_version.fill_(77)
    assert cib.bfloat16().state_dict()["format_version"] == 1


def test_mine_loads_weights_that_have_no_average():
    source, target = cibext.nn.MINE(3, 2, 8), cibext.nn.MINE(3, 2, 8)
    target(torch.randn(4, 3), torch.randn(4, 2))
    target.load_state_dict(dict(source.named_parameters()))
    assert_close(target.state_dict(), source.state_dict())
