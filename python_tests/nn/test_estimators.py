import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from cibext.nn import CLUB, JSD, MINE, NWJ, CLUBForCategorical, CLUBMean, InfoNCE, L1Out

from . import literal

UPPER, LOWER = [CLUB, L1Out], [NWJ, InfoNCE, MINE, JSD]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pairs(size=7, dtype=torch.float64):
    return (torch.randn(size, width, dtype=dtype, requires_grad=True) for width in (3, 4))


def network(estimator):
    return estimator.T_func if isinstance(estimator, MINE) else estimator.F_func


def scores(estimator, x, y):
    n = len(x)
    return network(estimator)(torch.cat([x[:, None].expand(n, n, -1), y.expand(n, n, -1)], -1)).squeeze(-1)


@pytest.fixture
def golden(shared_data):
    """A module with the weights that the CLUB authors' class had, its inputs, and what that class returned."""
    tensors = load_file(shared_data / "golden" / "club_estimators.safetensors")

    def read(kind):
        state, inputs, outputs = (
            {
                key.split(".", 2)[2]: value
                for key, value in tensors.items()
                if key.startswith(f"{part}.{kind.__name__}.")
            }
            for part in ("state", "input", "output")
        )
        estimator = kind(6, 5, 16).double()
        estimator.load_state_dict(state)
        return estimator, inputs["x"].requires_grad_(), inputs["y"].requires_grad_(), outputs

    return read


def test_club_equals_its_authors_class(golden):
    club, x, y, expected = golden(CLUB)
    value = club(x, y)
    found = {"value": value, "learning_loss": club.learning_loss(x, y)}
    found["grad_x"], found["grad_y"] = torch.autograd.grad(value, (x, y))
    found["mu"], found["logvar"] = club.get_mu_logvar(x)
    assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert_close(club.loglikeli(x, y), -expected["learning_loss"])


def test_club_mean_equals_its_authors_class(golden):
    club, x, y, expected = golden(CLUBMean)
    value = club(x, y)
    found = {"value": value, "learning_loss": club.learning_loss(x, y), "mu": club.p_mu(x)}
    found["grad_x"], found["grad_y"] = torch.autograd.grad(value, (x, y))
    assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("hidden_size", [None, 8])
def test_club_for_labels_is_the_double_sum_and_keeps_the_two_trainings_apart(hidden_size):
    club, (x, _) = CLUBForCategorical(3, 5, hidden_size).double(), pairs()
    labels, real = torch.tensor([0, 4, 4, -100, 1, 0, 0]), torch.arange(7) != 3
    log_q = club.variational_net(x[real]).log_softmax(1)[:, labels[real]]
    expected = log_q.diagonal().mean() - log_q.mean()
    padded = x.where(real[:, None], math.nan)
    value, fit = club(padded, labels, real), club.learning_loss(padded, labels, real)
    assert_close((value, fit), (expected, -log_q.diagonal().mean()))
    own, *of_weights = torch.autograd.grad(value, [x, *club.parameters()], allow_unused=True, retain_graph=True)
    assert_close(own, torch.autograd.grad(expected, x)[0])
    assert of_weights == [None] * len(of_weights)
    assert torch.autograd.grad(fit, x, allow_unused=True) == (None,)
    with pytest.raises(ValueError, match="labels must be from 0 to 4"):
        club(x, labels)


def test_the_club_repositorys_other_names_work_or_say_what_replaces_them():
    from cibext.nn import CLUBSample, L1OutUB

    assert (CLUBSample, L1OutUB) == (CLUB, L1Out)
    with pytest.raises(ImportError, match="Use CLUB or L1Out"):
        from cibext.nn import VarUB  # noqa: F401


def test_casting_the_model_around_an_estimator_leaves_its_precision():
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2), club := CLUB(3, 4, 8)])
    before = copy.deepcopy(club.state_dict())
    assert model.to(torch.bfloat16)[0].weight.dtype == torch.bfloat16
    assert_close(club.state_dict(), before, rtol=0, atol=0)
    assert model.double()[1].p_mu[0].weight.dtype == torch.float64
    assert club.half().p_mu[0].weight.dtype == torch.float16


def test_critics_differ_from_their_authors_classes_only_as_the_manual_says(golden):
    nwj, x, y, expected = golden(NWJ)
    s, n = expected["scores"], len(x)
    true = s.diagonal()
    off = true.mean() - nwj(x, y)
    assert_close(true.mean() - ((n - 1) * off + (true - 1).exp().mean()) / n, expected["value"])

    infonce, x, y, expected = golden(InfoNCE)
    s = expected["scores"]
    assert_close(infonce(x, y), literal.lower_bound("infonce", s))
    assert_close(literal.lower_bound("infonce", torch.nn.functional.softplus(s).T), expected["value"])


@pytest.mark.parametrize("kind", UPPER + LOWER)
def test_value_and_gradients_equal_the_definition(kind):
    estimator = kind(3, 4, 8).double()
    x, y = pairs()
    if kind in UPPER:
        mu, logvar = estimator.p_mu(x), estimator.p_logvar(x).tanh()
        expected, leaves = literal.upper_bound(kind.__name__.lower(), y, mu, (logvar / 2).exp()), [x, y]
    else:
        expected = literal.lower_bound(kind.__name__.lower(), scores(estimator, x, y))
        leaves = [x, y, *estimator.parameters()]
    value = estimator(x, y)
    assert_close(value, expected)
    assert_close(torch.autograd.grad(value, leaves), torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("kind", UPPER + LOWER)
@pytest.mark.parametrize("method", ["forward", "learning_loss"])
def test_a_mask_equals_dropping_the_rows(kind, method):
    estimator = kind(3, 4, 8).double()
    twin = copy.deepcopy(estimator)
    x, y = pairs()
    mask = torch.tensor([1, 0, 1, 1, 0, 2, 1])
    x.data[1], y.data[4] = math.nan, math.inf
    results = []
    for module, args in [(estimator, (x, y, mask)), (twin, (x[mask != 0], y[mask != 0]))]:
        value = getattr(module, method)(*args)
        results.append((value, torch.autograd.grad(value, [x, y, *module.parameters()], materialize_grads=True)))
    assert_close(*results)


@pytest.mark.parametrize("kind", UPPER + LOWER)
@pytest.mark.parametrize("size", [0, 1])
def test_too_few_rows_give_zero(kind, size):
    estimator = kind(3, 4, 8)
    x, y = pairs(size, torch.bfloat16)
    assert estimator(x, y) == 0 and estimator.learning_loss(x, y).isfinite()


@pytest.mark.parametrize("kind", UPPER + LOWER)
def test_each_loss_trains_its_own_weights(kind):
    estimator = kind(3, 4, 8).double()
    x, y = pairs()
    estimator.learning_loss(x, y).backward()
    assert x.grad is None and y.grad is None
    assert all(p.grad is not None for p in estimator.parameters())
    estimator.zero_grad()
    estimator(x, y).backward()
    assert x.grad.any() and y.grad.any()
    assert all((p.grad is None) == (kind in UPPER) for p in estimator.parameters())


@pytest.mark.parametrize(("kind", "cap"), [(MINE, None), (InfoNCE, None), (JSD, None), (NWJ, 10.0)])
@pytest.mark.parametrize("level", [100.0, -100.0])
def test_scores_of_a_hundred_stay_finite(kind, cap, level):
    estimator = kind(3, 4, 8, score_cap=cap)
    x, y = pairs(dtype=torch.float32)
    for bias in (level, -level, level):
        network(estimator)[2].bias.data.fill_(bias)
        value = estimator(x, y)
        grads = torch.autograd.grad(value, [x, y, *estimator.parameters()])
        assert all(t.isfinite().all() for t in [value, *grads, *estimator.buffers()])


@pytest.mark.parametrize("cap", [None, 0.7])
@pytest.mark.parametrize("seen", [0, 500])
def test_mine_divides_its_gradient_by_the_moving_average(cap, seen):
    mine = MINE(3, 4, 8, score_cap=cap).double()
    mine.average.batches.fill_(seen)
    average = 1.0
    for step in range(3):
        x, y = pairs()
        s = scores(mine, x, y)
        s = s if cap is None else cap * torch.tanh(s / cap)
        off = s[~torch.eye(7, dtype=torch.bool)].exp().mean()
        average += (0.01 if seen else 1 / (step + 1)) * (off.item() - average)
        value, leaves = mine(x, y), [x, y, *mine.parameters()]
        assert_close(value, literal.lower_bound("mine", s))
        expected = torch.autograd.grad(s.diagonal().mean() - off / average, leaves)
        assert_close(torch.autograd.grad(value, leaves), expected)


def test_mines_average_ignores_batches_that_say_nothing():
    mine = MINE(3, 4, 8)
    x, y = pairs(dtype=torch.float32)
    mine(x, y)
    before = copy.deepcopy(mine.average.state_dict())
    assert mine(x * math.nan, y).isnan()
    assert mine(x, y, torch.arange(7) == 2) == 0
    mine.eval()(2 * x, y)
    assert_close(mine.bfloat16().average.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stale", [100.0, -1e30, math.nan])
def test_mine_restarts_a_useless_average(stale):
    mine = MINE(3, 4, 8).double()
    mine.average.log_mean.fill_(stale)
    mine.average.batches.fill_(500)
    x, y = pairs()
    assert_close(torch.autograd.grad(mine(x, y), x), torch.autograd.grad(mine.eval()(x, y), x))
