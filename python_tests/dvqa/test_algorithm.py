import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save

from cibext.backbones import adapter_for
from cibext.dvqa import DVQA, UpDn, contrastive_loss, negative_batches, sample_loss
from python_tests.backbones import families
from python_tests.backbones.families import attach, gradients

CLASSIFIERS = ["updn", *families.CLASSIFIERS]


def build(family="updn"):
    """A model, its inputs and soft targets."""
    if family != "updn":
        model, batch = families.build(family)
        labels = batch.pop("labels")
        return model, batch, families.soft() if family in CLASSIFIERS else labels
    torch.manual_seed(0)
    model = UpDn(vocab_size=40, num_answers=5, visual_dim=7, hidden_dim=16, word_dim=8, dropout_scale=0)
    return model, {"input_ids": families.ids(), "visual_feats": torch.randn(4, 5, 7)}, families.soft()


def seeded():
    return torch.Generator().manual_seed(3)


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_loss_and_gradients_are_equation_9(family):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=0, generator=seeded())
    out = dvqa(**batch, labels=targets)

    adapter = adapter_for(model)
    positive = adapter.run(model, batch)
    heads = dvqa.branches(positive.question, positive.vision, positive.joint)
    logits = [positive.scores, heads.question_logits, heads.vision_logits, heads.debiased_logits]
    terms = [F.binary_cross_entropy_with_logits(z, targets) * 5 for z in logits]
    terms.append(contrastive_loss(positive.joint, heads.debiased, heads.bias))
    negatives = negative_batches(model, batch, generator=seeded())
    image, question = (sample_loss(adapter.run(model, negative.batch).scores, targets) for negative in negatives)
    total = sum(terms) + 3 * (image + 0.7 * question)

    torch.testing.assert_close(list(out.terms.values()), [*terms, image, question, image + 0.7 * question])
    torch.testing.assert_close((out.loss, out.logits), (total, positive.scores))
    torch.testing.assert_close(gradients(dvqa, out.loss), gradients(dvqa, total), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", [*CLASSIFIERS, "blip", "idefics3"])
def test_cib_is_added_once_and_from_the_positive_pass(family):
    model, batch = families.build(family) if family != "updn" else build()[:2]
    labels = batch.get("labels", families.soft())
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    generator = seeded()
    dvqa = DVQA(model, tau=0, generator=generator)
    plain = dvqa(**inputs, labels=labels)

    handle = attach(model, beta=0.1)
    model(**batch)
    alone = handle.output
    generator.manual_seed(3)
    both = dvqa(**inputs, labels=labels)
    torch.testing.assert_close(handle.output, alone)
    torch.testing.assert_close(both.terms, plain.terms | {"cib": alone.loss})
    expected = gradients(dvqa, plain.loss + alone.loss)
    torch.testing.assert_close(gradients(dvqa, both.loss), expected, atol=2e-5, rtol=1e-4)
    with torch.no_grad():  # CIB does not run here, and its last value must not be reused
        assert "cib" not in dvqa(**inputs, labels=labels).terms


def test_cib_is_left_to_the_user_who_asked_to_add_it():
    model, batch, targets = build()
    handle = attach(model, add_to_loss=False)
    assert "cib" not in DVQA(model, tau=0)(**batch, labels=targets).terms and handle.output.loss.requires_grad


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_the_question_branch_does_not_see_the_image(family):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=0)
    other_images = negative_batches(model, batch).image.batch
    own, other = (dvqa(**inputs, labels=targets).terms for inputs in (batch, other_images))
    assert own["question"] == other["question"] and own["vision"] != other["vision"]


@pytest.mark.parametrize("family", ["updn", "lxmert"])
def test_only_the_contrastive_term_leads_from_the_branches_to_the_model(family):
    model, batch, targets = build(family)
    terms = DVQA(model, tau=0)(**batch, labels=targets).terms
    assert not gradients(model, terms["question"] + terms["vision"] + terms["debiased"])
    reached = gradients(model, DVQA(model, tau=0)(**batch, labels=targets).terms["contrastive"])
    assert reached and not any(name.startswith(("classifier", "answer_head")) for name in reached)


@pytest.mark.parametrize(
    ("image", "question", "q_branch", "v_branch"), list(itertools.product([False, True], repeat=4))
)
def test_each_component_has_a_switch(image, question, q_branch, v_branch):
    model, batch, targets = build()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    switches = {"image_negatives": image, "question_negatives": question}
    switches |= {"question_branch": q_branch, "vision_branch": v_branch}
    dvqa = DVQA(model, tau=0, sample_weight=2, question_negative_weight=0.25, contrastive_weight=5, **switches)
    out = dvqa(**batch, labels=targets)
    feature = q_branch or v_branch
    weights = {"vqa": 1, "question": q_branch, "vision": v_branch, "debiased": feature, "contrastive": 5 * feature}
    weights |= {"negative_image": 2 * image, "negative_question": 0.5 * question}
    assert set(out.terms) - {"sample"} == {name for name, weight in weights.items() if weight}
    torch.testing.assert_close(out.loss, sum(weight * out.terms[name] for name, weight in weights.items() if weight))
    assert len(calls) == 1 + image + question
    assert set(gradients(dvqa, out.loss)) == {name for name, _ in dvqa.named_parameters()}


def test_the_sample_loss_starts_after_tau_epochs():
    model, batch, targets = build()
    dvqa = DVQA(model, tau=2)
    with pytest.raises(RuntimeError, match="set_epoch"):
        dvqa(**batch, labels=targets)
    for epoch, started in [(0, False), (1.99, False), (2, True), (3, True), (1, False)]:
        dvqa.set_epoch(epoch)
        before = int(model.normal.num_batches_tracked)
        assert (dvqa(**batch, labels=targets).terms["sample"] > 0) == started
        assert model.normal.num_batches_tracked - before == (3 if started else 1)


@pytest.mark.parametrize("family", ["updn", "lxmert"])
def test_one_row_or_one_image_trains_without_negatives(family):
    model, batch, targets = build(family)
    dvqa = DVQA(model, tau=0)
    one_row = dvqa(**{key: value[:1] for key, value in batch.items()}, labels=targets[:1])
    for out in (one_row, dvqa(**batch, labels=targets, image_ids=torch.zeros(4, dtype=torch.long))):
        assert out.terms["sample"] == 0
        assert all(gradient.isfinite().all() for gradient in gradients(dvqa, out.loss).values())


def test_inference_is_the_base_model_alone():
    model, batch, targets = build()
    keys = list(model.state_dict())
    dvqa = DVQA(model, tau=3).eval()
    dvqa.branches.register_forward_pre_hook(lambda *_: pytest.fail("the branches ran"))
    assert list(dvqa(**batch)) == ["logits"] and dvqa(**batch).logits.equal(model(**batch).logits)
    assert list(model.state_dict()) == keys
    out = dvqa(**batch, labels=targets)
    torch.testing.assert_close(out.loss, F.binary_cross_entropy_with_logits(out.logits, targets) * 5)
    with pytest.warns(UserWarning, match="D-VQA is off"):
        out.loss.backward()


def test_answers_may_be_indices_or_be_called_targets():
    model, batch, _ = build()
    dvqa, answers = DVQA(model, tau=0, image_negatives=False, question_negatives=False), torch.tensor([4, 0, 0, 2])
    assert dvqa(**batch, labels=answers).loss == dvqa(**batch, targets=torch.eye(5)[answers]).loss
    faults = {
        "needs labels": {},
        "twice": {"labels": answers, "targets": answers},
        r"\[B, 5\]": {"labels": torch.eye(4)},
    }
    for message, given in faults.items():
        with pytest.raises(ValueError, match=message):
            dvqa(**batch, **given)
    with pytest.raises(ValueError, match="no answer head"):
        DVQA(build("lxmert")[0].lxmert, tau=0)
    with pytest.raises(ValueError, match="sample_weight"):
        DVQA(model, tau=0, sample_weight=-1)


@pytest.mark.parametrize("family", ["updn", "lxmert"])
def test_bfloat16_autocast_and_weights_follow_float32(family):
    model, batch, targets = build(family)
    expected = DVQA(model, tau=0, generator=seeded())(**batch, labels=targets).loss
    with torch.autocast("cpu", torch.bfloat16):
        mixed = DVQA(model, tau=0, generator=seeded())(**batch, labels=targets).loss
    mixed.backward()
    half = {key: value.bfloat16() if value.is_floating_point() else value for key, value in batch.items()}
    dvqa = DVQA(model.bfloat16(), tau=0, generator=seeded())
    assert dvqa.branches.head.weight_v.dtype == torch.float32
    for loss in (mixed, dvqa(**half, labels=targets).loss):
        torch.testing.assert_close(loss, expected, rtol=2**-6, atol=0)


def test_state_layout_is_pinned_and_survives_safetensors():
    model, batch, targets = build()
    dvqa = DVQA(model, tau=0, generator=seeded())
    layers = [f"branches.{side}.{layer}" for side in ("question", "vision") for layer in ("first", "second", "head")]
    layers += [f"branches.{name}" for name in ("question.detector", "vision.detector", "mixer", "debiaser", "head")]
    layers += [f"model.gv_att_{n}.{name}.main.0" for n in (1, 2) for name in ("v_proj", "q_proj", "nonlinear")]
    layers += [f"model.{name}" for name in ("gv_att_1.linear", "gv_att_2.linear", "q_net.main.0", "gv_net.main.0")]
    layers += ["model.classifier.main.0", "model.classifier.main.3"]
    keys = {f"{layer}.{tensor}" for layer in layers for tensor in ("weight_g", "weight_v", "bias")}
    keys |= {f"model.q_emb.rnn.{tensor}_{side}_l0" for tensor in ("weight", "bias") for side in ("ih", "hh")}
    keys |= {f"model.normal.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    state = load(save(dvqa.state_dict()))
    assert set(state) == keys | {"model.w_emb.emb.weight", "format_version", "branches.format_version"}
    assert state["format_version"] == state["branches.format_version"] == 1

    fresh = DVQA(build()[0], tau=0, generator=seeded())
    for parameter in fresh.parameters():
        torch.nn.init.ones_(parameter)
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        fresh.load_state_dict(state | {"format_version": torch.tensor(2)})
    assert fresh.format_version == 1 and all((parameter == 1).all() for parameter in fresh.parameters())
    fresh.load_state_dict(state)
    copies = [dvqa, fresh, copy.deepcopy(dvqa), pickle.loads(pickle.dumps(dvqa))]
    assert len({one(**batch, labels=targets).loss.item() for one in copies}) == 1


def test_tied_weights_survive_safetensors():
    model, _ = families.build("blip")
    assert len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
    dvqa = DVQA(model, tau=0)
    torch.testing.assert_close(load(save(dvqa.state_dict())), dict(dvqa.state_dict()), atol=0, rtol=0)
