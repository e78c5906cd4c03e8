"""What helps to choose beta: the gradient ratio, its warning and the noise. None may wait for the device."""

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.backbones import ModuleAdapter, paused

from ..waits import counting_waits
from . import chat
from . import families as f
from .families import build, received
from .test_decoders import pack
from .test_stacks import enable_checkpointing, lora


def ratios_by_hand(model, batch, **options):
    """For each side, from two backward passes."""
    handle = cibext.attach(model, add_to_loss=False, **options)
    seen = {}
    for name, site in handle.adapter.taps["embedding"].items():
        module = cibext._torch.unwrap(model).get_submodule(site.module)
        if site.input:
            module.register_forward_pre_hook(
                lambda m, a, k, n=name: seen.update({n: k["inputs_embeds"]}), with_kwargs=True
            )
        else:
            module.register_forward_hook(lambda m, a, out, n=name: seen.update({n: out}))
    losses = model(**batch).loss, handle.output.loss
    grads = [
        dict(zip(seen, torch.autograd.grad(x, list(seen.values()), retain_graph=True), strict=True)) for x in losses
    ]
    task, own = (handle.adapter.tokens(each, batch) for each in grads)
    return [(own[i][own[i + 2] != 0].norm() / task[i][task[i + 2] != 0].norm()).item() for i in (0, 1)]


@pytest.mark.parametrize("family", ["lxmert", "visualbert"])
def test_the_ratio_is_the_larger_sides(family):
    model, batch = build(family)
    handle = cibext.attach(model, beta=0.01)
    assert handle.gradient_ratio is None
    (64 * model(**batch).loss).backward()
    assert handle.gradient_ratio == pytest.approx(max(ratios_by_hand(*build(family), beta=0.01)), rel=1e-3)


def test_frozen_words_do_not_count():
    def start():
        model, batch = build("idefics3")
        return lora(model, modules_to_save=["connector"]), batch

    options = {"beta": 0.01, "normalize": True, "text_weight": 1000.0}
    visual, text = ratios_by_hand(*start(), **options)
    model, batch = start()
    handle = cibext.attach(model, **options)
    model(**batch).loss.backward()
    assert handle.gradient_ratio == pytest.approx(visual, rel=1e-3)
    assert text > 10 * visual


def test_the_ratio_is_the_image_sides_where_the_text_is_constant():
    model, batch = build("llava")
    handle = cibext.attach(model, beta=0.01)
    model(**batch).loss.backward()
    visual, text = ratios_by_hand(*build("llava"), beta=0.01, detach_text=False)
    assert handle.gradient_ratio == pytest.approx(visual, rel=1e-3) != pytest.approx(text, rel=0.1)


def test_at_the_final_tap_the_image_side_is_compared_with_the_tasks_whole_gradient():
    model, batch = build("llava")
    handle = cibext.attach(model, tap="final", add_to_loss=False)
    output = model(**batch, output_hidden_states=True)
    (output.loss + handle.output.loss).backward(retain_graph=True)
    losses, states = (output.loss, handle.output.loss), output.hidden_states[-1]
    task, own = (torch.autograd.grad(loss, states, retain_graph=True)[0] for loss in losses)
    image = batch["input_ids"] == f.IMAGE_TOKEN
    assert not task[image].any() and not own[~image].any()
    assert handle.gradient_ratio == pytest.approx((own.norm() / task.norm()).item(), rel=1e-3)


def test_only_a_run_in_which_cib_is_negligible_warns_and_only_once():
    def passes(betas):
        model, batch = build("lxmert")
        handle = cibext.attach(model)
        for beta in betas:
            handle.cib.beta = beta
            model(**batch).loss.backward()

    passes([1.0] * 50)
    passes([0.0] * 50)
    passes([1e-8 * step for step in range(1, 50)])  # a warm-up of beta
    with pytest.warns(UserWarning, match="negligible in this run: at beta=1e-07") as caught:
        passes([1e-7] * 100)
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["padded", "packed", "template"])
def test_no_step_after_the_first_reads_a_value(kind):
    model, batch = build("llava")
    batch |= pack(batch, 2, 1) if kind == "packed" else {}
    processor = None
    if kind == "template":
        model, processor = chat.smolvlm()
        batch = processor.tokenizer(["User: Why<end_of_utterance>\nAssistant: no"] * 2, return_tensors="pt")
        batch["labels"] = batch["input_ids"]

    def waits():
        with counting_waits() as counter:
            for _ in range(6):
                model(**batch).loss.backward()
        return counter.count

    own = waits()
    handle = cibext.attach(model, normalize=True, noise_std=0.1, processor=processor)
    model(**batch)
    assert waits() == own
    with counting_waits() as counter:
        handle.output.loss.item()
    assert counter.count == 1


@pytest.mark.parametrize("family", ["lxmert", "visualbert", "vilt", "vlbert", "blip", "llava"])
@pytest.mark.parametrize("tap", ["embedding", "final"])
def test_the_model_goes_on_with_noise_and_the_regulariser_without(family, tap):
    def start(**options):
        model, batch = build(family)
        handle = cibext.attach(model, tap=tap, **options)
        return model, batch, handle, received(handle, model, batch)[0]

    clean = start()[3]
    model, batch, handle, read = start(noise_std=(0.0, 2.0))
    assert_close(read, clean)
    torch.manual_seed(1)
    with cibext._adapters.watching(model, handle.adapter.taps[tap]) as probes:  # its hooks come later
        model(**batch)
        noisy = handle.adapter.tokens(probes.read(need_grad=False), batch)
    assert_close(
        noisy.t_v[clean[2] != 0] if clean[2] is not None else noisy.t_v,
        clean[0][clean[2] != 0] if clean[2] is not None else clean[0],
    )
    assert (noisy.t_l - clean[1])[clean[3] != 0].std().item() == pytest.approx(2, rel=0.15)
    if family == "llava":
        answer = batch["labels"] != -100
        assert torch.equal(noisy.t_l[answer], clean[1][answer])


def test_noise_is_off_outside_training_and_the_same_under_checkpointing():
    model, batch = build("idefics3")
    plain = model(**batch).loss
    cibext.attach(model, beta=0.0, noise_std=0.5)

    def grads():
        torch.manual_seed(1)
        return f.gradients(model, model(**batch).loss)

    with paused(model):
        assert torch.equal(model(**batch).loss, plain)
    with paused(model, keep_noise=True):
        assert not torch.equal(model(**batch).loss, plain)
    assert torch.equal(model.eval()(**batch).loss, plain)
    model.train()
    expected = grads()
    enable_checkpointing(model, reentrant=False)
    f.assert_same(grads(), expected)


def test_noise_that_backward_would_not_replay_is_refused():
    model, batch = build("vilbert")
    sites = {"visual": "bert.encoder.v_layer.0.attention", "text": "bert.encoder.layer.1.attention"}
    for bad in (-1.0, (1.0, 1.0, 1.0)):
        with pytest.raises(ValueError, match="noise_std"):
            cibext.attach(model, noise_std=bad)
    cibext.attach(model, adapter=ModuleAdapter(**sites, visual_dim=12, text_dim=16), noise_std=1.0)
    enable_checkpointing(model, reentrant=False)
    with pytest.raises(RuntimeError, match="without its noise"):
        model(**batch).loss.backward()
