"""The regulariser fits its own critic, whatever the loop around it does, and gives the model the exact gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cibext
from cibext.backbones import ModuleAdapter

from .families import assert_same, gradients
from .test_trainer import weights


class Towers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.eye, self.ear, self.last_eye, self.last_ear = (nn.Linear(width, width) for _ in range(4))

    def forward(self, image, words):
        return (self.last_eye(self.eye(image)).mean(1) - self.last_ear(self.ear(words)).mean(1)).square().mean()


def towers(width=8, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = Towers(width).to(dtype)
    adapter = ModuleAdapter(visual="eye", text="ear", visual_dim=width)
    adapter.taps["final"] = {
        side: site._replace(module=f"last_{site.module}") for side, site in adapter.taps["embedding"].items()
    }
    return model, cibext.attach(model, adapter=adapter, **{"beta": 0.1, "hidden_dim": 16} | options)


def pairs(seed, rows=4, width=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shared = 2 * torch.randn(rows, 1, width, generator=generator, dtype=dtype)
    return [shared + 0.3 * torch.randn(rows, 3, width, generator=generator, dtype=dtype) for _ in range(2)]


SHALLOW = {"critic_embed": False, "critic_dim": 5}  # which the kernels fit, in float32
OPTIONS = [
    {},
    SHALLOW,
    SHALLOW | {"lower": "infonce", "detach_text": True, "queue": 0, "visual_weight": 2.0},
    {"queue": 0, "lower": "mine"},
    {"critic": "dot", "lower": "infonce", "detach_text": True, "normalize": True},
    {"density": "learned"},
    {"pairing": "matched"},
    {"upper": "l1out", "lower": "jsd", "terms": "full"},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


@every_option
def test_each_pass_has_the_value_and_derivatives_of_a_plain_loss_with_the_critic_before_its_fit(options):
    dtype = torch.float32 if "critic_dim" in options else torch.float64
    model, handle = towers(dtype=dtype, **options)
    for step in range(3):
        image, words = pairs(step, dtype=dtype)
        model(image, words)  # settles the queue
        plain = cibext.CIBLoss(8, beta=0.1, hidden_dim=16, **options | {"queue": handle.cib.queue}).to(dtype)
        plain.load_state_dict(handle.cib.state_dict())

        def by_hand(image=image, words=words, plain=plain):
            x_v, x_l = (nn.functional.linear(x, *m.parameters()) for x, m in ((image, model.eye), (words, model.ear)))
            if handle.tap == "embedding":
                return plain(x_v, x_l).loss
            t_v, t_l = (
                nn.functional.linear(x, *m.parameters()) for x, m in ((x_v, model.last_eye), (x_l, model.last_ear))
            )
            return plain(t_v, t_l, x_v=x_v, x_l=x_l).loss

        found = []
        for loss in (lambda image=image, words=words: (model(image, words), handle.output.loss)[1], by_hand):
            torch.manual_seed(step)
            value = loss()
            (first,) = torch.autograd.grad(value, model.eye.weight, retain_graph=True)
            (again,) = torch.autograd.grad(value, model.eye.weight, create_graph=True)
            found.append((value, first, again, torch.autograd.grad(again.square().sum(), model.eye.weight)))
        assert_close(*found)


@every_option
def test_several_passes_may_precede_their_backward_passes(options):
    (model, _), (other, _) = towers(**options), towers(**options)
    torch.manual_seed(1)
    losses = [model(*pairs(step)) for step in range(3)]
    torch.manual_seed(1)
    for step, loss in enumerate(losses):
        assert_same(gradients(model, loss), gradients(other, other(*pairs(step))))


def scaled(model, batch):
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=2.0**127), torch.optim.SGD(model.parameters(), lr=0)
    scaler.scale(1e3 * model(*batch)).backward()  # which overflows
    scaler.step(optimizer)


LOOPS = {
    "an overflowing loss scale": scaled,
    "clipping and zero_grad": lambda model, batch: (
        model(*batch).backward(),
        nn.utils.clip_grad_norm_(model.parameters(), 1e-9),
        model.zero_grad(),
    ),
    "autograd.grad": lambda model, batch: torch.autograd.grad(model(*batch), list(model.parameters())),
    "a checkpoint": lambda model, batch: checkpoint(model, *batch, use_reentrant=False).backward(),
    "a re-entrant checkpoint": lambda model, batch: checkpoint(
        model, batch[0].requires_grad_(), batch[1], use_reentrant=True
    ).backward(),
    "the compiler": lambda model, batch: torch.compile(model, backend="aot_eager", fullgraph=True)(*batch).backward(),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("options", [{}, {"queue": 0, "lower": "mine"}, SHALLOW], ids=str)
def test_the_critic_is_fitted_alike_in_any_loop_and_at_any_beta(loop, options):
    (model, handle), (other, expected) = towers(**options), towers(**options, beta=0.0)
    start = weights(handle.cib)
    for step in range(3):
        LOOPS[loop](model, pairs(step))
        other(*pairs(step)).backward()
    torch.compiler.reset()
    assert_close(*([each.cib.state_dict(), each.cib.fitter.state_dict()] for each in (handle, expected)))
    assert all(
        weight.grad is None and not torch.equal(weight, start[name]) for name, weight in handle.cib.named_parameters()
    )


@pytest.mark.parametrize(
    "options", [{}, SHALLOW | {"detach_text": True}, {"density": "learned", "normalize": False}], ids=str
)
def test_a_compiled_model_chooses_and_fits_as_an_eager_one(options):
    (model, handle), (other, expected) = towers(**options), towers(**options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for step in range(3):
        assert_same(gradients(model, compiled(*pairs(step))), gradients(other, other(*pairs(step))))
    torch.compiler.reset()
    assert repr(handle) == repr(expected)
    assert_close(model.state_dict(), other.state_dict())


def test_a_checkpoint_around_the_whole_model_keeps_the_gradient():
    (model, _), (other, _) = towers(), towers()
    for step in range(3):
        loss = checkpoint(model, *pairs(step), use_reentrant=False)
        assert_same(gradients(model, loss), gradients(other, other(*pairs(step))))


@pytest.mark.filterwarnings("ignore:CIB is negligible")
@pytest.mark.parametrize("rows", [32, 1])
def test_under_an_ordinary_optimiser_the_critic_finds_the_information(rows):
    model, handle = towers(64, beta=1e-4, hidden_dim=384)
    optimizer, bounds = torch.optim.AdamW(model.parameters(), lr=2e-5), []
    for step in range(200 if rows > 1 else 600):
        model(*pairs(step, rows, 64)).backward()
        optimizer.step()
        optimizer.zero_grad()
        bounds.append(handle.output.lower_vl.item())
    assert sum(bounds[-50:]) / 50 > (3 if rows > 1 else 1)


def test_a_batch_that_overflows_or_has_no_pair_leaves_the_critic_as_it_was():
    model, _ = towers(queue=0)
    model(*pairs(0)).backward()
    before = copy.deepcopy(model.state_dict())
    model(*pairs(1, rows=1))
    model(pairs(2)[0] * torch.inf, pairs(2)[1])
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_evaluation_and_torch_func_read_the_critic_without_fitting_it():
    model, handle = towers(queue=0, normalize=False)
    model(*pairs(1)).backward()
    start, batch = weights(handle.cib), pairs(0)
    with torch.no_grad():
        model(*batch)
    found = torch.func.grad(lambda own: torch.func.functional_call(model, own, tuple(batch)))(weights(model))
    assert_close(weights(handle.cib), start, rtol=0, atol=0)
    assert_same(found, gradients(model, model(*batch)))


def test_a_critic_that_shares_weights_with_the_model_is_refused():
    model, handle = towers()
    handle.remove()
    with pytest.raises(ValueError, match="shares trainable weights"):
        cibext.attach(model, adapter=handle.adapter, critic=nn.Sequential(model.last_eye))


def test_a_layer_of_the_critic_may_be_reparametrised_after_attach():
    (model, handle), (again, resumed) = towers(), towers()
    for each in (handle, resumed):
        nn.utils.parametrizations.spectral_norm(each.cib.critic.hidden_v)
    start = weights(handle.cib)
    model(*pairs(0)).backward()
    assert not any(torch.equal(weight, start[name]) for name, weight in weights(handle.cib).items())
    again.load_state_dict(model.state_dict())
    assert_close(again(*pairs(1)), model(*pairs(1)), rtol=0, atol=0)


def test_a_loss_that_is_assigned_to_a_compiled_model_is_used_and_fitted():
    model, handle = towers()
    model.cib = new = cibext.CIBLoss(8, beta=0.5, hidden_dim=4)
    torch.compile(model, backend="aot_eager")(*pairs(0)).backward()
    torch.compiler.reset()
    assert handle.cib is new and new.fitter.critic_step == 1
