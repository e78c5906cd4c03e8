"""Negatives from earlier batches."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cibext
from benchmarks.known_answers import found, independent

from ..waits import counting_waits
from .cases import correlated, gradients, make_batch, make_loss
from .test_critics import assert_same_with_gradients, means


def state(cib):
    return {name: x.clone() for name, x in cib.state_dict().items()}


@pytest.mark.parametrize("options", [{}, {"lower": "infonce", "text_dim": 3}, {"lower": "jsd", "critic": "bilinear"}])
def test_the_last_real_samples_are_negatives_through_todays_weights(options):
    cib, earlier = make_loss(options | {"queue": 5}), []
    for seed, size in enumerate([1, 6, 1, 2, 9]):
        batch = make_batch(cib, size, padding=torch.nan, seed=seed)
        with torch.no_grad():
            for weight in cib.parameters():
                weight.mul_(1.1)
        (visual, text), critic = means(batch), cib.critic
        columns = torch.cat([text, *earlier[-5:]])
        if critic.scorer is None:
            sides = critic.hidden_v(critic.embed_v(visual)), critic.hidden_l(critic.embed_l(columns))
            scores = cibext.reference.critic_scores(*sides, critic.readout.weight[0], critic.readout.bias)
        else:
            scores = torch.matmul(
                *(side if i == 0 else side.T for i, side in enumerate(critic.scorer(visual, columns)))
            )
        expected = cibext.reference.score_bound(scores, cib.lower, score_cap=10.0)
        assert_same_with_gradients(cib(**batch).lower_vl, expected, [batch["t_v"], batch["t_l"], *cib.parameters()])
        assert (expected != 0) == (seed > 0)
        earlier += text.detach().split(1)


def test_packed_rows_fill_it_as_padded_ones_do_and_no_call_waits():
    padded, packed = make_loss({"queue": 3}), make_loss({"queue": 3})
    boundaries = torch.tensor([0, 5, 5, 10, 10, 10])
    with counting_waits() as counter:
        for _ in range(3):
            tokens, image = torch.randn(2, 5, 8, requires_grad=True), torch.arange(5).expand(2, 5) < 2
            outputs = (
                padded(tokens, tokens, image, ~image),
                packed(tokens, tokens, image, ~image, cu_seqlens=boundaries),
            )
            outputs[0].loss.backward()
    assert counter.count == 0
    assert_close(*outputs)
    assert_close(state(padded), state(packed))


def test_evaluation_leaves_it_alone_and_a_state_dict_resumes_it():
    cib, plain = make_loss({"queue": 20, "lower": "mine"}), make_loss({"lower": "mine"})
    for seed in range(8):
        cib(**make_batch(cib, seed=seed))
    before, batch = state(cib), make_batch(cib, seed=9)
    assert_close(cib.eval()(**batch), plain.eval()(**batch))
    assert_close(state(cib), before, rtol=0, atol=0)
    again = make_loss({"queue": 20, "lower": "mine"}, seed=1)
    again.load_state_dict(before)
    for _ in range(2):
        assert_close(again(**batch), cib.train()(**batch), rtol=0, atol=0)
    assert torch.nn.ModuleList([cib]).bfloat16()[0].critic.queue.rows.dtype == torch.float32


def test_an_overflowed_batch_does_not_enter():
    cib = make_loss({"queue": 4})
    spoilt = make_batch(cib, 2)
    assert cib(**spoilt | {"t_l": spoilt["t_l"] * torch.inf}).loss.isnan()
    assert cib(**make_batch(cib, 2)).loss.isfinite()


@pytest.mark.parametrize("way", ["non-reentrant", "reentrant", "compiled", "compiled in a checkpoint"])
@pytest.mark.parametrize("options", [{"queue": 12}, {"lower": "mine"}], ids=str)
def test_recomputing_and_compiling_change_neither_the_gradient_nor_the_state(way, options):
    torch.compiler.reset()
    cib = make_loss(options)
    twin = copy.deepcopy(cib)
    module = torch.compile(cib, fullgraph=True, backend="aot_eager") if "compiled" in way else cib

    def call(batch):
        def loss(*tensors):
            return module(**dict(zip(batch, tensors, strict=True))).loss

        return (
            loss(*batch.values())
            if way == "compiled"
            else checkpoint(loss, *batch.values(), use_reentrant=way == "reentrant")
        )

    for step in range(4):  # three calls before each backward pass, two of them on equal tokens
        results = []
        for each, function in ((cib, call), (twin, lambda batch: twin(**batch).loss)):
            batches = [make_batch(cib, 2, seed=2 * step + i % 2) for i in range(3)]
            each.zero_grad()
            sum(map(function, batches)).backward()
            results.append([[batch["t_v"].grad for batch in batches], [p.grad for p in each.parameters()], state(each)])
        assert_close(*results)


def test_a_recomputation_that_it_cannot_serve_raises():
    cib = make_loss({"queue": 4})
    losses = [checkpoint(lambda i=i: cib(**make_batch(cib, 2, seed=i)).loss, use_reentrant=False) for i in range(5)]
    with pytest.raises(ValueError, match="none of its last 4 calls"):
        sum(losses).backward()


def test_inductor_equals_eager():
    torch.compiler.reset()
    cib = make_loss({"queue": 3})
    twin, compiled = copy.deepcopy(cib), torch.compile(cib, fullgraph=True)
    for seed in range(3):
        batch = make_batch(cib, 2, seed=seed)
        assert_close(gradients(compiled(**batch).loss, cib, batch), gradients(twin(**batch).loss, twin, batch))
    assert_close(state(cib), state(twin))


def learned(nats, steps=1500, encoder_rate=0.0, **options):
    """The bound's mean over the last third of a run with one sample a step."""
    torch.manual_seed(0)
    cib = cibext.CIBLoss(4, beta=1.0, terms="alignment", hidden_dim=64, critic_embed=False, **{"queue": 64} | options)
    x, y, _ = correlated(steps, 4, nats)
    shift = torch.zeros(2, 4, requires_grad=True)  # the part of each encoder that can drift
    optimizer = torch.optim.Adam(
        [{"params": cib.parameters()}, {"params": shift, "lr": encoder_rate}], lr=3e-3, fused=True
    )
    values = []
    for pair in torch.stack([x, y], 1):
        optimizer.zero_grad()
        (-(lower := cib(*(pair + shift)[:, None, None]).lower_vl)).backward()
        optimizer.step()
        values.append(lower.item())
    return torch.tensor(values[-steps // 3 :]).mean().item()


def test_one_sample_a_step_finds_most_of_a_known_information():
    assert 1.7 < learned(2.04) < 2.04


def test_a_drifting_encoder_does_not_pass_for_information(monkeypatch):
    assert learned(0.0, encoder_rate=0.03) < 0.1
    monkeypatch.setattr(cibext.ops.queue, "MOST_ELEMENTS", 0)
    monkeypatch.setattr(cibext.ops.queue, "_MOST_LEVERAGE", 0)  # the rows stay as they were stored
    assert learned(0.0, encoder_rate=0.03) > 0.3


def test_a_steady_drift_is_taken_out_exactly():
    cib, real = make_loss({"queue": 16}), torch.ones(2, dtype=torch.bool)
    for step in range(400):
        rows = torch.full((2, 8), 0.01 * step) + torch.tensor([[-1.0], [1.0]])
        negatives, _ = cib.critic.queue(rows, real)
    assert_close(negatives, rows.repeat(8, 1))


class Cosine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(576))

    def forward(self, x, y):
        return 30 * (x / x.norm(dim=1, keepdim=True) * self.scale[: x.shape[1]]) @ (y / y.norm(dim=1, keepdim=True)).T


@pytest.mark.parametrize("scene", [{}, {"questions": 12}, {"questions": 12, "drift": 3}], ids=str)
@pytest.mark.parametrize("critic", ["concat", "dot", "bilinear", Cosine])
def test_no_critic_finds_information_in_independent_rows_of_a_real_width(critic, scene):
    torch.manual_seed(0)
    options = {"critic_embed": False} if critic == "concat" else {"critic": Cosine() if critic is Cosine else critic}
    options |= {"hidden_dim": 64, "queue": 16} | ({} if critic == "concat" else {"lower": "infonce"})
    assert found(independent(576, 4, **scene), 300 if critic == "bilinear" else 900, **options) < 0.05


@pytest.mark.parametrize("options", [{"critic_embed": False}, {"lower": "mine"}], ids=str)
@pytest.mark.parametrize(("factor", "when"), [(30.0, 0), (30.0, 150), (1e6, 150), (1e30, 150)])
def test_one_outlying_batch_does_not_spoil_those_after_it(factor, when, options):
    def run(factor):
        torch.manual_seed(0)
        pairs = torch.stack(correlated(450 * 4, 4, 2.04)[:2]).view(2, 450, 4, 4)
        return found(lambda step: pairs[:, step] * (factor if step == when else 1), 450, **options)

    assert run(factor) > run(1.0) - 0.1 > 1


@pytest.mark.parametrize("images", [3, 2, 0])
def test_empty_places_and_text_only_samples_change_nothing_for_a_critic_that_divides_by_norms(images):
    torch.manual_seed(0)
    tokens = torch.randn(3, 4, 8, requires_grad=True), torch.randn(3, 5, 8, requires_grad=True)
    queued, plain = (cibext.CIBLoss(8, critic=Cosine(), lower="infonce", queue=size) for size in (64, 0))
    actual = queued(*tokens, (torch.arange(3) < images)[:, None].expand(3, 4)).lower_vl
    expected = plain(*(x[:images] for x in tokens)).lower_vl if images else 0 * sum(x.sum() for x in tokens)
    assert_close(*((value, torch.autograd.grad(value, tokens)) for value in (actual, expected)))
