"""Checkpointing, autocast, torch.compile and LoRA, each against a plain run."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.testing import assert_close

import cibext

from . import families as f
from .families import assert_same, attach, build, gradients


def regulariser_gradients(model, handle, batch):
    """On the regulariser alone, where the task's larger gradient cannot hide a lost one."""
    torch.manual_seed(1)
    model(**batch)
    return gradients(model, handle.output.loss)


def enable_checkpointing(model, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize("family", ["visualbert", "vilt", "blip", "idefics3", "uniter", "vilbert", "vlbert"])
def test_checkpointing_keeps_the_gradient(family, tap, reentrant):
    model, batch = build(family)
    handle = attach(model, tap=tap)
    expected = regulariser_gradients(model, handle, batch)
    enable_checkpointing(model, reentrant)
    assert any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    assert_same(regulariser_gradients(model, handle, batch), expected)


def test_torchs_checkpoint_wrapper_around_a_tapped_layer():
    model, batch = build("lxmert")
    layers = model.lxmert.encoder.layer
    layer = layers[1]
    handle = attach(model, tap="unimodal")
    expected = list(regulariser_gradients(model, handle, batch).values())
    layers[1] = checkpoint_wrapper(layer, CheckpointImpl.NO_REENTRANT)
    assert_close(list(regulariser_gradients(model, handle, batch).values()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tap_inside_a_checkpointed_layer_is_exact_or_refused(reentrant):
    model, batch = build("vilbert")
    sites = {"visual": "bert.encoder.v_layer.0.attention", "text": "bert.encoder.layer.1.attention"}
    handle = attach(model, adapter=cibext.backbones.ModuleAdapter(**sites, visual_dim=12, text_dim=16))
    expected = regulariser_gradients(model, handle, batch)
    enable_checkpointing(model, reentrant)
    if reentrant:
        with pytest.raises(RuntimeError, match="re-entrant"):
            model(**batch)
    else:
        assert_same(regulariser_gradients(model, handle, batch), expected)


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("family", ["lxmert", "idefics3", "vlbert"])
def test_bfloat16_gradients_follow_float32(family, half_weights):
    model, batch = build(family)
    handle = attach(model)
    expected = regulariser_gradients(model, handle, batch)
    if half_weights:
        handle.remove()
        state, handle = handle.cib.state_dict(), attach(model.bfloat16())
        handle.cib.load_state_dict(state)
        batch = {key: value.bfloat16() if value.is_floating_point() else value for key, value in batch.items()}
    with torch.autocast("cpu", torch.bfloat16, enabled=not half_weights):
        model(**batch)
    actual = gradients(model, handle.output.loss)
    assert {handle.output.loss.dtype, *(p.dtype for p in handle.cib.parameters())} == {torch.float32}
    actual, expected = (torch.cat([g.flatten().float() for g in grads.values()]) for grads in (actual, expected))
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.fixture
def graphs():
    """A list that gains each compiled graph; its `backend` compiles with aot_eager."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    yield Graphs()
    torch.compiler.reset()


@pytest.mark.parametrize(("family", "fullgraph"), [("lxmert", True), ("uniter", True), ("llava", False)])
def test_compile_gives_eagers_gradients_without_recompiling(family, fullgraph, graphs):
    model, batch = build(family)
    cibext.attach(model, beta=0.1)
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend=graphs.backend, fullgraph=fullgraph)
    counts = []
    for _ in range(3):
        batch["input_ids"][:, 0] += 1
        actual, expected = gradients(model, compiled(**batch).loss), gradients(twin, twin(**batch).loss)
        # Across a graph break, a parameter that eager leaves without a gradient gets zeros.
        assert_same({name: grad for name, grad in actual.items() if name in expected or grad.any()}, expected)
        counts.append(len(graphs))
    assert counts[0] == counts[2] > 0
    assert_close(cibext.backbones.find_handle(model).output, cibext.backbones.find_handle(twin).output)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)  # the critic is fitted alike


def test_attaching_pausing_and_removing_after_the_first_compiled_call(graphs):
    from .test_attach import Toy, toy_adapter

    model, inputs = Toy(), (torch.randn(4, 5, 3), f.ids() % 10)
    step = torch.compile(lambda: model(*inputs)["loss"], backend=graphs.backend, fullgraph=True)
    plain = step()
    handle = attach(model, beta=0.1, adapter=toy_adapter())
    assert_close(step(), plain + handle.output.loss)
    with cibext.backbones.paused(model):
        assert_close(step(), plain)
    handle.remove()
    assert_close(step(), plain)


def lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=r".*text_model.*\.[qv]_proj", **options))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_given_tap_that_lora_leaves_frozen_is_reported_with_the_remedy(checkpointing):
    model, batch = build("idefics3")
    if checkpointing:
        enable_checkpointing(model, False)
    model = lora(model)
    attach(model, tap="embedding")
    with pytest.raises(RuntimeError, match=r"no trainable backbone parameter.*modules_to_save"):
        model(**batch)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("tap", "options", "trained"),
    [("embedding", {"modules_to_save": ["connector"]}, "connector"), ("final", {}, "lora_B")],
)
def test_the_tap_is_the_first_that_lora_can_train(tap, options, trained, reentrant):
    model, batch = build("idefics3")
    enable_checkpointing(model, reentrant)
    model = lora(model, **options)
    grads = regulariser_gradients(model, handle := attach(model), batch)
    assert any(grad.any() for name, grad in grads.items() if trained in name)
    assert handle.tap == tap


def test_a_text_only_first_batch_raises_no_false_alarm():
    model, batch = build("idefics3")
    model = lora(model, modules_to_save=["connector"])
    handle = attach(model)
    model(**f.conversation((0, 0, 0, 0))).loss.backward()
    assert handle.output.upper_v == 0 < handle.output.upper_l
    model(**batch).loss.backward()


def test_lora_with_a_saved_connector_gets_the_full_models_gradient():
    model, batch = build("idefics3")
    wrapped = lora(copy.deepcopy(model), modules_to_save=["connector"])
    found = []
    for each in (model, wrapped):
        torch.manual_seed(2)
        grads = regulariser_gradients(each, attach(each), batch)
        found.append([grad for name, grad in grads.items() if "connector" in name])
    assert len(found[0]) == 1
    assert_close(*found, rtol=1e-4, atol=1e-10)


def test_get_peft_model_after_attach_leaves_the_critic_alone_and_moves_the_tap():
    model, batch = build("idefics3")
    handle = attach(model)
    lora(model)(**batch).loss.backward()
    assert all(weight.requires_grad for weight in handle.cib.parameters())
    assert handle.tap == "final" and handle.gradient_ratio > 0


def test_a_wrapper_that_passes_the_hooks_by_is_reported_though_the_tap_is_frozen():
    model, batch = build("idefics3")
    attach(model)
    lora(model)  # as a PEFT model that calls `forward` itself
    with pytest.warns(UserWarning, match="attach after get_peft_model"):
        for _ in range(5):
            model.forward(**batch).loss.backward()
