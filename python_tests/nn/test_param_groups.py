import pytest
import torch
from torch import nn

import cibext


def ids(parameters):
    return [id(parameter) for parameter in parameters]


def test_every_trainable_parameter_is_in_exactly_one_group():
    backbone, cib, club = nn.Linear(4, 4), cibext.CIBLoss(4), cibext.nn.CLUB(4, 4, 4)
    backbone.bias.requires_grad_(False)
    club.p_mu.requires_grad_(False)
    model = nn.Sequential(backbone, nn.ModuleDict({"cib": cib, "again": cib}), club, backbone)
    first, second = torch.optim.AdamW(cibext.param_groups(model, lr=0.5), weight_decay=0.1).param_groups
    assert ids(first["params"]) == ids([backbone.weight])
    assert ids(second["params"]) == ids([*cib.parameters(), *club.p_logvar.parameters()])
    assert (first["lr"], first["eps"], first["weight_decay"]) == (0.5, 1e-8, 0.1)
    assert (second["lr"], second["eps"], second["weight_decay"]) == (5.0, 1e-12, 0.0)


def test_several_modules_and_an_explicit_rate():
    groups = cibext.param_groups([nn.Linear(4, 4), cibext.CIBLoss(4)], lr=0.5, estimator_lr=0.25)
    assert [group["lr"] for group in groups] == [0.5, 0.25]


def test_empty_groups_are_left_out():
    assert [group["lr"] for group in cibext.param_groups(nn.Linear(4, 4), lr=0.5)] == [0.5]
    assert [group["lr"] for group in cibext.param_groups(cibext.CIBLoss(4), lr=0.5)] == [5.0]


def test_bad_arguments_are_named():
    model = nn.Linear(4, 4)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        cibext.param_groups(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match="lr"):
        cibext.param_groups(model, lr=-1)
