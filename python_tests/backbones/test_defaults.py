"""What `attach` chooses for the options that are left out, and what it then says of itself."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import cibext

from . import families as f
from .families import build
from .test_attach import Toy, toy_adapter
from .test_stacks import lora
from .test_trainer import trainer_for


def chosen(handle):
    return handle.tap, handle.cib.beta, handle.cib.normalize, handle.cib.detach_text


@pytest.mark.parametrize("family", f.CLASSIFIERS)
def test_the_papers_backbones_keep_the_papers_loss(family):
    model, batch = build(family)
    handle = cibext.attach(model)
    model(**batch)
    assert chosen(handle) == ("embedding", 1e-4, False, False)


@pytest.mark.parametrize("family", f.DECODERS)
def test_a_decoder_normalises_and_compresses_its_image_tokens_alone(family):
    model, batch = build(family)
    handle = cibext.attach(model)
    model(**batch)
    assert chosen(handle) == ("embedding", 3e-4, True, True)
    grads = f.gradients(model, handle.output.loss)
    words = f"{handle.adapter.word_embeddings}.weight"
    assert handle.output.upper_l > 0 and not grads[words].any() and any(grad.any() for grad in grads.values())


@pytest.mark.parametrize(("width", "beta"), [(576, 3e-4), (768, 3e-4), (3072, 1.5e-4)])
def test_a_decoders_beta_falls_with_its_width(width, beta):
    model = build("llava")[0]
    (adapter := cibext.backbones.adapter_for(model)).visual_dim = width
    assert cibext.attach(model, adapter=adapter, terms="compression").cib.beta == pytest.approx(beta)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"beta": 1e-4, "normalize": False, "detach_text": False}, ("embedding", 1e-4, False, False)),
        ({"normalize": False}, ("embedding", 1e-4, False, True)),  # the terms of raw tokens are far larger
        ({"text_weight": 1.0}, ("embedding", 3e-4, True, False)),
        ({"tap": "final"}, ("final", 3e-4, True, True)),
        ({"density": "learned"}, ("final", 3e-4, True, True)),
    ],
)
def test_a_given_option_keeps_its_meaning(given, expected):
    model, batch = build("llava")
    handle = cibext.attach(model, **given)
    model(**batch).loss.backward()
    assert chosen(handle) == expected


def test_a_decoder_whose_image_path_is_frozen_compresses_its_words_if_given_that_tap():
    model, batch = build("idefics3")
    handle = cibext.attach(model := lora(model, modules_to_save=["embed_tokens"]), tap="embedding")
    model(**batch)
    assert any(grad.any() for grad in f.gradients(model, handle.output.loss).values())


@pytest.mark.parametrize(
    ("family", "tap"),
    [("lxmert", "unimodal"), ("visualbert", "final"), ("vilt", "final"), ("vlbert", "final")],
)
def test_lora_on_attention_alone_gets_a_tap_that_trains(family, tap):
    model, batch = build(family)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["query", "value"]))
    handle = cibext.attach(model)
    model(**batch)
    assert handle.tap == tap and any(grad.any() for grad in f.gradients(model, handle.output.loss).values())


@pytest.mark.parametrize("beta", [None, 0.5])
def test_freezing_after_attach_moves_the_tap_and_keeps_a_beta_that_was_set(beta):
    model, batch = build("idefics3")
    handle = cibext.attach(model)
    model.requires_grad_(False).model.text_model.layers.requires_grad_()
    handle.cib.beta = beta or handle.cib.beta
    model(**batch).loss.backward()
    assert chosen(handle) == ("final", beta or 3e-4, True, True)


@pytest.mark.parametrize(("scale", "normalize"), [(1, False), (100, True), (0.01, True)])
@pytest.mark.parametrize("compiled", [False, True])
def test_another_model_normalises_if_its_sides_differ_tenfold(scale, normalize, compiled):
    torch.manual_seed(0)
    model = Toy()
    model.words.weight.data *= scale
    handle = cibext.attach(model, adapter=toy_adapter())
    assert "normalize=<by the first batch>" in repr(handle)
    (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(
        torch.randn(4, 5, 3), f.ids() % 10
    )
    torch.compiler.reset()
    assert handle.cib.normalize is normalize


@pytest.mark.parametrize(("rows", "queue"), [(1, 64), (15, 64), (16, 0)])
def test_a_small_batch_gets_a_queue(rows, queue, tmp_path):
    model = Toy()
    handle = cibext.attach(model, adapter=toy_adapter())
    for count in (rows, 2):  # the first batch decides
        model(torch.randn(count, 5, 3), torch.randint(1, 10, (count, 4)))
    assert handle.cib.queue == queue and handle.output.lower_vl != 0
    handle.cib.terms = "no_lower"  # a queue that nobody asked for is not in the way
    trainer = trainer_for(*build("llava"), tmp_path, per_device_train_batch_size=rows)
    handle = cibext.attach(trainer)
    assert handle.options["queue"] == queue
    trainer.train()
    assert handle.options["queue"] == 64  # the data has only four samples


def test_the_repr_shows_the_options(tmp_path):
    handle = cibext.attach(trainer_for(*build("llava"), tmp_path), lower="jsd", noise_std=0.5)
    assert repr(handle) == (
        "Handle(tap='embedding', beta=0.0003, normalize=True, detach_text=True, queue=64, estimator_lr=0.001, "
        "lower='jsd', hidden_dim=192, critic_embed=False, critic_dim=768, noise_std=0.5)"
    )


def test_metrics_are_plain_floats_from_the_first_step_under_the_trainers_names(tmp_path):
    model, batch = build("llava")
    task = model(**batch).loss.item()
    handle = cibext.attach(model)
    assert handle.metrics() == {}
    (loss := model(**batch).loss).backward()
    metrics = handle.metrics()
    assert json.loads(json.dumps(metrics)) == metrics and {type(value) for value in metrics.values()} == {float}
    assert metrics["cib/task_loss"] == task == pytest.approx(loss.item() - metrics["cib/loss"])

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    handle = cibext.attach(trainer := trainer_for(*build("llava"), tmp_path, **sizes))
    trainer.train()
    log = trainer.state.log_history[0]
    assert {key for key in log if key.startswith("cib/")} == metrics.keys() == handle.metrics().keys()
    assert log["cib/task_loss"] == pytest.approx(task) == pytest.approx(log["loss"] - log["cib/loss"])


def test_a_trainer_around_d_vqa_takes_the_one_call(tmp_path):
    model, batch = build("lxmert")
    dvqa = cibext.dvqa.DVQA(model, tau=0)
    trainer = trainer_for(dvqa, batch | {"labels": f.soft()}, tmp_path, remove_unused_columns=False)
    handle = cibext.attach(trainer, beta=0.1)
    trainer.train()
    log = trainer.state.log_history[0]
    assert model.cib is handle.cib and log["loss"] == pytest.approx(log["cib/task_loss"] + log["cib/loss"])
