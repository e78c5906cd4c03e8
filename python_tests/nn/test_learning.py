"""The estimators, trained, find answers that are known."""

import math

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.nn import CLUB, JSD, MINE, NWJ, InfoNCE, L1Out

from .cases import correlated


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fit(estimator, draw, steps, lr):
    optimizer = torch.optim.Adam(estimator.parameters(), lr, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        estimator.learning_loss(*draw()).backward()
        optimizer.step()
    return estimator.eval()


@torch.no_grad()
def estimate(estimator, draw, batches=30):
    return torch.stack([estimator(*draw()) for _ in range(batches)])


@pytest.mark.parametrize("nats", [2, 10])
def test_club_with_the_true_density_meets_its_analytic_value(nats):
    x, y, rho = correlated(50_000, 20, nats)
    value = cibext.club(y, rho * x, torch.full_like(x, math.log(1 - rho**2)))
    assert value.item() == pytest.approx(20 * rho**2 / (1 - rho**2), rel=0.01)


@pytest.mark.parametrize(("kind", "expected"), [(CLUB, 20 * math.expm1(0.2)), (L1Out, 2.0)])
def test_trained_upper_bounds_find_their_values(kind, expected):
    def draw():
        return correlated(256, 20, 2)[:2]

    assert estimate(fit(kind(20, 20, 128), draw, 300, 1e-2), draw).mean() == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("kind", [NWJ, InfoNCE, MINE, JSD])
def test_trained_lower_bounds_come_within_0_3_nats_of_2(kind):
    def draw():
        return correlated(128, 20, 2)[:2]

    estimator = fit(kind(20, 20, 128), draw, 800, 1e-2)
    if kind is JSD:  # its best critic is the log density ratio, which is NWJ's best critic less 1
        critic = estimator.F_func
        critic[2].bias.data += 1
        estimator = NWJ(20, 20, 128)
        estimator.F_func = critic
    assert 1.7 < estimate(estimator, draw, 100).mean() < 2.1


def test_infonce_stops_at_log_n():
    def draw():
        return correlated(8, 4, 20)[:2]

    values = estimate(fit(InfoNCE(4, 4, 64), draw, 300, 3e-2), draw, 200)
    assert values.median() > 0.9 * math.log(8)
    assert values.max() <= torch.tensor(8.0).log()


def test_minimising_club_lowers_the_true_information():
    angle = torch.full((4,), 1.1, requires_grad=True)  # y's correlation with x is sin(angle)

    def draw():
        x = torch.randn(256, 4)
        return x, angle.sin() * x + angle.cos() * torch.randn(256, 4)

    club = fit(CLUB(4, 4, 32, logvar_range=(-4, 2)), draw, 100, 2e-2)
    assert -angle.cos().log().sum() > 3
    optimizer = torch.optim.Adam([{"params": club.parameters()}, {"params": [angle], "lr": 5e-3}], 2e-2)
    values = []
    for _ in range(400):
        x, y = draw()
        values.append(club(x, y))
        optimizer.zero_grad()
        (values[-1] + club.learning_loss(x, y)).backward()
        optimizer.step()
    assert -angle.cos().log().sum() < 0.05
    assert min(values) > -0.2


def test_a_stale_density_makes_club_negative_and_a_refit_mends_it():
    def draw(sign):
        x, y, _ = correlated(256, 4, 1)
        return x, sign * y

    club = fit(CLUB(4, 4, 32), lambda: draw(1), 100, 2e-2)
    assert club(*draw(-1)) < -1
    assert fit(club, lambda: draw(-1), 100, 2e-2)(*draw(-1)) > 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0.01, 100])
def test_the_log_variance_range_fits_scaled_targets(scale):
    def draw():
        x, y, _ = correlated(256, 4, 1)
        return x, scale * y

    x, y = draw()
    true_logvar = 2 * math.log(scale) - 0.5
    with pytest.warns(UserWarning, match="log-variances sit at a limit") as caught:
        stuck = fit(CLUB(4, 4, 32), draw, 100, 2e-2)
    assert len(caught) == 1
    assert stuck.learning_loss(x, y).isfinite() and stuck.get_mu_logvar(x)[1].abs().max() <= 1

    centre = 2 * math.log(scale)
    club = CLUB(4, 4, 32, logvar_range=(centre - 5, centre + 5))
    fit(club, draw, 800, 1e-2)
    assert club.get_mu_logvar(x)[1].mean().item() == pytest.approx(true_logvar, abs=0.1)
    assert estimate(club, draw).mean().item() == pytest.approx(4 * math.expm1(0.5), rel=0.1)


def train_critic(make_groups, steps=150, *, half=False):
    """lower_vl over a run at beta 5e-5 and a backbone's learning rate, on tokens whose means share information."""
    torch.manual_seed(0)
    encoder, cib = torch.nn.Linear(32, 32), cibext.CIBLoss(32, beta=5e-5, hidden_dim=128)
    model = torch.nn.ModuleList([encoder, cib])
    optimizer = torch.optim.AdamW(make_groups(model), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=half)
    values = []
    for _ in range(steps):
        shared = torch.randn(32, 1, 32)
        with torch.autocast("cpu", dtype=torch.float16, enabled=half):
            out = cib(encoder(shared + torch.randn(32, 6, 32)), shared + torch.randn(32, 4, 32))
        optimizer.zero_grad()
        scaler.scale(out.loss).backward()
        scaler.step(optimizer)
        scaler.update()
        values.append(out.lower_vl.item())
    return torch.tensor(values), encoder.weight.detach()


def test_the_critic_learns_with_param_groups_and_hardly_without():
    grouped, _ = train_critic(lambda model: cibext.param_groups(model, lr=1e-4))
    plain, _ = train_critic(lambda model: model.parameters())
    assert grouped[:5].mean() < 0 and grouped[-20:].mean() > 1.5
    assert plain[-20:].mean() < 0.5


def test_float16_with_a_grad_scaler_trains_like_float32():
    (full, weight), (half, half_weight) = (
        train_critic(lambda model: cibext.param_groups(model, lr=1e-4), 60, half=half) for half in (False, True)
    )
    assert_close(half, full, rtol=0, atol=0.01)
    assert_close(half_weight, weight, rtol=0, atol=1e-4)  # one step's worth, of sixty
