"""The kinds of critic, changes to their layers, and each row's share of an estimate."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.testing import assert_close

import cibext

from .cases import correlated, make_batch, make_loss


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, y):
        return self.scale * nn.functional.normalize(x, dim=1) @ nn.functional.normalize(y, dim=1).T


def scores_of(scorer, x, y):
    """Written out."""
    if isinstance(scorer, Cosine):
        return scorer(x, y)
    if hasattr(scorer, "map"):
        form = torch.cat([scorer.map.weight, scorer.map.bias[:, None]], 1).T
        return (
            nn.functional.pad(x, (0, 1), value=1) @ form @ nn.functional.pad(y, (0, 1), value=1).T / y.shape[1] ** 0.5
        )
    return scorer.f(x) @ scorer.g(y).T / scorer.f[0].out_features ** 0.5


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, leaves, materialize_grads=True) for value in (actual, expected)))


def means(batch):
    masks = [batch[name] != 0 for name in ("mask_v", "mask_l")]
    paired = masks[0].any(1) & masks[1].any(1)
    sides = zip((batch["t_v"], batch["t_l"]), masks, strict=True)
    return [t.where(mask[..., None], 0).sum(1)[paired] / mask.sum(1, keepdim=True)[paired] for t, mask in sides]


@pytest.mark.parametrize("critic", ["dot", "bilinear", Cosine])
@pytest.mark.parametrize("lower", ["nwj", "infonce", "mine", "jsd"])
def test_each_kind_gives_the_bound_of_its_scores(critic, lower):
    make = lambda: critic if isinstance(critic, str) else critic()  # noqa: E731
    cib = make_loss({"critic": make(), "lower": lower}).eval()
    batch = make_batch(cib, padding=torch.nan)
    expected = cibext.reference.score_bound(scores_of(cib.critic.scorer, *means(batch)), lower, score_cap=10.0)
    assert_same_with_gradients(cib(**batch).lower_vl, expected, [batch["t_v"], batch["t_l"], *cib.parameters()])
    assert cibext.param_groups(cib, 1e-3)[0]["params"] == list(cib.critic.scorer.parameters())

    kind = {"nwj": "NWJ", "infonce": "InfoNCE", "mine": "MINE", "jsd": "JSD"}[lower]
    estimator = getattr(cibext.nn, kind)(8, 8, 6, critic=make())  # MINE's first average is its batch's own mean
    x, y = (rows.detach().requires_grad_() for rows in means(batch))
    expected = cibext.reference.score_bound(scores_of(estimator.critic, x, y), lower)
    assert_same_with_gradients(estimator(x, y), expected, [x, y, *estimator.parameters()])


@pytest.mark.parametrize(
    ("kind", "critic", "least"), [("NWJ", "dot", 0.85), ("InfoNCE", "dot", 0.9), ("InfoNCE", "bilinear", 0.7)]
)
def test_they_find_a_known_mutual_information(kind, critic, least):
    torch.manual_seed(0)
    estimator = getattr(cibext.nn, kind)(4, 4, 32, critic=critic)
    optimizer = torch.optim.Adam(estimator.parameters(), lr=5e-3)
    for _ in range(300):
        optimizer.zero_grad()
        estimator.learning_loss(*correlated(128, 4, 1.0)[:2]).backward()
        optimizer.step()
    assert least < estimator(*correlated(3000, 4, 1.0)[:2]) < 1.05


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"critic": "cosine"}, ValueError, "critic must be one of 'concat', 'dot', 'bilinear' or a torch.nn.Module"),
        ({"critic": Cosine}, TypeError, "critic must be one of"),
        ({"critic": "dot", "terms": "no_lower"}, ValueError, "critic has no effect"),
        ({"critic": "dot", "critic_embed": False}, ValueError, "critic_embed=False has no effect"),
        ({"critic": nn.CosineSimilarity()}, ValueError, r"CosineSimilarity must return .*\[6, 6\].* not \[6\]"),
    ],
)
def test_a_bad_critic_is_named(options, error, message):
    with pytest.raises(error, match=message):
        cib = make_loss(options)
        cib(**make_batch(cib))


def with_lora(owner, name):
    config = LoraConfig(r=2, target_modules=[name], init_lora_weights=False)
    inject_adapter_in_model(config, owner).requires_grad_()


CHANGES = {
    "spectral_norm": lambda owner, name: spectral_norm(owner.get_submodule(name)),
    "parametrisation": lambda owner, name: parametrizations.weight_norm(owner.get_submodule(name)),
    "prune": lambda owner, name: prune.l1_unstructured(owner.get_submodule(name), "weight", 0.5),
    "hook": lambda owner, name: owner.get_submodule(name).register_forward_hook(lambda _, args, out: out.sin()),
    "lora": with_lora,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("panels", [False, True])
def test_a_changed_readout_is_called_and_trained(change, panels, monkeypatch):
    monkeypatch.setattr(cibext._panels, "PANEL_ELEMENTS", 150 if panels else 10**6)
    cib = make_loss({"critic_embed": False})
    CHANGES[change](critic := cib.critic, "readout")
    for seed in (1, 2):  # prune's weight is stale in the second step unless its hook ran
        batch = make_batch(cib, seed=seed)
        actual, (visual, text) = cib(**batch).lower_vl, means(batch)
        scores = critic.readout((critic.hidden_v(visual)[:, None] + critic.hidden_l(text)).relu())[..., 0]
        expected = cibext.reference.score_bound(scores, score_cap=10.0)
        assert_same_with_gradients(actual, expected, [batch["t_v"], *cib.parameters()])
    cib(**batch).loss.backward()
    assert all(weight.grad.any() for weight in cib.parameters())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layer", ["F_func.0", "F_func.2", "p_mu.0"])
def test_an_estimators_changed_layers_are_called_too(change, layer):
    torch.manual_seed(0)
    estimator = (cibext.nn.CLUB if layer == "p_mu.0" else cibext.nn.NWJ)(3, 2, 8)
    CHANGES[change](estimator, layer)
    x, y = torch.randn(5, 3, requires_grad=True), torch.randn(5, 2)
    actual = estimator.eval()(x, y)
    if layer == "p_mu.0":
        expected = cibext.reference.club(y, estimator.p_mu(x), estimator.p_logvar(x).tanh())
        assert not any(
            g is not None for g in torch.autograd.grad(estimator(x, y), list(estimator.parameters()), allow_unused=True)
        )
        assert_same_with_gradients(actual, expected, [x])
    else:
        pairs = torch.cat([x[:, None].expand(-1, 5, -1), y.expand(5, -1, -1)], 2)
        expected = cibext.reference.score_bound(estimator.F_func(pairs)[..., 0])
        assert_same_with_gradients(actual, expected, [x, *estimator.parameters()])


@pytest.mark.parametrize("kind", ["CLUB", "L1Out", "CLUBMean", "CLUBForCategorical", "NWJ", "InfoNCE", "MINE", "JSD"])
def test_the_rows_mean_is_the_estimate(kind):
    torch.manual_seed(0)
    estimator, mask = getattr(cibext.nn, kind)(3, 2, 8), torch.tensor([1, 1, 0, 1, 0, 1])
    x, y = torch.randn(6, 3, requires_grad=True), torch.randn(6, 2)
    y = y.argmax(1) if kind == "CLUBForCategorical" else y
    estimator(3 * x, y)  # gives MINE an average, which changes its gradient
    rows = copy.deepcopy(estimator)(x, y, mask, reduction="rows")
    assert rows.shape == (6,) and torch.equal(rows != 0, mask != 0)
    assert_same_with_gradients(rows.sum() / 4, estimator(x, y, mask), [x])
    with pytest.raises(ValueError, match="reduction must be one of 'mean', 'rows'"):
        estimator(x, y, reduction="none")


def test_a_bound_needs_only_its_line_in_the_table(monkeypatch):
    bounds = cibext._bounds
    tuba = bounds.Bound(lambda rows: 1 + rows.matched - rows.others.exp() / rows.negatives)
    monkeypatch.setitem(bounds.BOUNDS, "tuba", tuba)
    monkeypatch.setitem(cibext.nn.CHOICES, "lower", tuple(bounds.BOUNDS))  # as on import
    new, nwj = (make_loss({"lower": lower, "score_cap": None}) for lower in ("tuba", "nwj"))
    nwj.critic.readout.bias.data += 1
    assert_close(new(**make_batch(new)), nwj(**make_batch(nwj)))


def test_one_token_a_sample_warns_also_when_compiled():
    cib, pooled = cibext.CIBLoss(4), torch.randn(5, 1, 4)
    for call in (cib, torch.compile(cib, fullgraph=True, backend="eager")):
        with pytest.warns(UserWarning, match=r'upper_v is 0 whatever the input.*scope="batch"'):
            call(pooled, pooled + 1)
