"""Every family's taps and masks, against tensors obtained without the adapter."""

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.backbones import adapter_for

from . import families as f
from .families import attach, build, received

TAPS = [(family, tap) for family in f.FAMILIES for tap in ("embedding", "final")]
TAPS += [("lxmert", "unimodal"), ("vilbert", "unimodal")]


def tapped(family, tap, **options):
    model, batch = build(family, **options)
    handle = attach(model, tap=tap)
    tokens, _ = received(handle, model, batch)
    handle.remove()
    batch.pop("labels")
    torch.manual_seed(1)
    return model, batch, tokens


@pytest.mark.parametrize(("family", "tap"), TAPS)
def test_masks_count_the_real_tokens_and_the_loss_gains_the_regulariser(family, tap):
    model, batch = build(family)
    plain = model(**batch).loss
    handle = attach(model, beta=0.1, tap=tap, normalize=False)
    (t_v, t_l, mask_v, mask_l), _ = received(handle, model, batch)
    visual = {"vilt": [5, 3, 5, 5], "blip": [5] * 4, "idefics3": [8, 4, 4, 4], "smolvlm": [8, 4, 4, 4]}
    visual = visual.get(family, [4] * 4 if family in f.DECODERS else f.REGION_COUNTS)
    text = f.QUESTION_LENGTHS if family in f.DECODERS else [n + 4 * (family == "vlbert") for n in f.TEXT_LENGTHS]
    assert ([t_v.shape[1]] * 4 if mask_v is None else mask_v.sum(1).tolist()) == visual
    assert mask_l.sum(1).tolist() == text
    assert_close(handle.output.upper_l, cibext.reference.club(t_l, mask=mask_l))
    assert_close(handle.output.upper_v, cibext.reference.club(t_v, mask=mask_v))
    assert_close(model(**batch).loss, plain + handle.output.loss)
    grads = f.gradients(model, handle.output.loss)
    assert any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("tap", ["embedding", "unimodal", "final"])
def test_lxmert(tap):
    model, batch, (t_v, t_l, *_) = tapped("lxmert", tap)
    core = model.lxmert
    out = core(**batch, output_hidden_states=True)
    expected = {
        "embedding": (
            core.encoder.visn_fc(batch["visual_feats"], batch["visual_pos"]),
            core.embeddings(batch["input_ids"], torch.zeros_like(batch["input_ids"])),
        ),
        "unimodal": (out.vision_hidden_states[0], out.language_hidden_states[1]),
        "final": (out.vision_output, out.language_output),
    }
    assert_close((t_v, t_l), expected[tap])


@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize(("family", "core"), [("visualbert", "visual_bert"), ("vilt", "vilt")])
def test_single_stream_models_split_at_the_padded_text_length(family, core, tap):
    model, batch, (t_v, t_l, *_) = tapped(family, tap)
    out = getattr(model, core)(**batch, output_hidden_states=True)
    sequence = out.hidden_states[0] if tap == "embedding" else out.last_hidden_state
    assert_close((t_l, t_v), sequence.split([6, 5], 1))


def test_vilt_masks_follow_its_sampled_patches():
    model, batch = build("vilt")
    handle = attach(model)
    model(**batch)
    before = handle.output
    batch["pixel_values"][1, :, 4:] = 50  # the padding of the short image
    model(**batch)
    assert_close(handle.output, before)


@pytest.mark.parametrize("tap", ["embedding", "final"])
def test_blip_taps_the_question_and_not_the_answer(tap):
    model, batch, (t_v, t_l, *_) = tapped("blip", tap)
    pixels, ids = batch["pixel_values"], batch["input_ids"]
    if tap == "embedding":
        expected = model.vision_model.embeddings(pixels), model.text_encoder.embeddings(ids)
    else:
        image = model.vision_model(pixels).last_hidden_state
        expected = image, model.text_encoder(ids, batch["attention_mask"], encoder_hidden_states=image)[0]
    assert_close((t_v, t_l), expected)


@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize("family", f.DECODERS)
def test_decoders_tap_what_the_language_model_sees(family, tap):
    model, batch, (t_v, t_l, mask_v, mask_l) = tapped(family, tap)
    states = model(**batch, output_hidden_states=True).hidden_states[0 if tap == "embedding" else -1]
    assert torch.equal(mask_v, batch["input_ids"] == f.IMAGE_TOKEN)
    assert_close((t_v[mask_v], t_l[mask_l]), (states[mask_v], states[mask_l]))


@pytest.mark.parametrize("tap", ["embedding", "final"])
@pytest.mark.parametrize("family", f.DECODERS)
def test_the_answer_stays_out_of_the_terms(family, tap):
    model, batch = build(family)
    handle = attach(model, tap=tap)
    model(**batch)
    before = handle.output
    batch["input_ids"][batch["labels"] != -100] = 31
    model(**batch)
    assert_close(handle.output, before)


@pytest.mark.parametrize("family", [name for name in f.FAMILIES if name not in ("lxmert", "vilbert")])
def test_a_missing_tap_is_refused_with_the_choices(family):
    with pytest.raises(ValueError, match=r"no tap 'unimodal'.*'embedding', 'final'"):
        attach(build(family)[0], tap="unimodal")


@pytest.mark.parametrize(("family", "tap"), [pair for pair in TAPS if pair[1] == "final"] + [("lxmert", "unimodal")])
def test_a_learned_density_takes_the_embedding_tap_as_input(family, tap):
    _, _, (t_v, t_l, *_) = tapped(family, "embedding")
    model, batch = build(family)
    handle = attach(model, tap=tap, density="learned", hidden_dim=8, estimator_lr=1e-3)
    start = handle.cib.density_v.p_mu[0].weight.clone()
    _, inputs = received(handle, model, batch)
    assert_close(inputs, {"x_v": t_v, "x_l": t_l})
    assert any(grad.any() for grad in f.gradients(model, handle.output.loss).values())
    assert not torch.equal(handle.cib.density_v.p_mu[0].weight, start)


@pytest.mark.parametrize(("family", "tap"), [("lxmert", "embedding"), ("vilbert", "unimodal")])
def test_a_learned_density_cannot_predict_its_own_input(family, tap):
    with pytest.raises(ValueError, match="later tap"):
        attach(build(family)[0], tap=tap, density="learned")


@pytest.mark.parametrize(("family", "core"), [("lxmert", "lxmert"), ("visualbert", "visual_bert"), ("vilt", "vilt")])
def test_a_headless_encoder_gives_the_same_terms(family, core):
    model, batch = build(family)
    handle = attach(model, terms="no_lower")
    model(**batch)
    handle.remove()
    inner = attach(getattr(model, core), terms="no_lower")
    model(**batch)
    assert_close(inner.output, handle.output)
    with pytest.raises(ValueError, match="no answer head"):
        inner.adapter.run(getattr(model, core), batch)


@pytest.mark.parametrize("family", f.CLASSIFIERS)
def test_run_gives_raw_scores_and_features_blind_to_the_other_side(family):
    model, batch = build(family)
    adapter = adapter_for(model)
    features = adapter.run(model, batch)  # with labels, VisualBERT itself returns log-probabilities
    assert_close(features.scores, model(**batch | {"labels": None})[0])
    widths = [adapter.num_answers, adapter.joint_dim, adapter.text_dim, adapter.visual_dim]
    assert [list(x.shape) for x in features[1:]] == [[4, width] for width in widths]
    assert_close(model.get_submodule(adapter.head["scores"].module)(features.joint), features.scores)

    index = torch.tensor([1, 2, 3, 0])
    other_image = adapter.run(model, adapter.recombine(batch, image=index))
    assert_close((other_image.question, other_image.vision), (features.question, features.vision[index]))
    assert not torch.allclose(other_image.scores, features.scores)
    other_question = adapter.run(model, adapter.recombine(batch, question=index))
    assert_close((other_question.question, other_question.vision), (features.question[index], features.vision))
    assert_close(
        adapter.run(model, adapter.recombine(batch, image=index, question=index)).scores, features.scores[index]
    )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_run_on_generative_models():
    model, batch = build("blip")
    features = adapter_for(model).run(model, batch)
    likelihood = torch.nn.functional.cross_entropy(features.scores[:, :-1].mT, batch["labels"][:, 1:])
    assert_close(likelihood, features.output.loss)

    model, batch = build("idefics3")
    features = adapter_for(model).run(model, batch)
    last_prompt_token = batch["attention_mask"].sum(1) - 3
    assert_close(model.lm_head(features.joint), features.output.logits[torch.arange(4), last_prompt_token])
    with pytest.raises(ValueError, match="mis-pair"):
        adapter_for(model).recombine(batch, image=torch.tensor([1, 2, 3, 0]))
