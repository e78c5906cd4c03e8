"""UNITER, ViLBERT and VL-BERT against outputs recorded from their authors' code."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import cibext
from cibext.backbones import adapter_for, models

from . import families as f

assert_close = partial(torch.testing.assert_close, rtol=0, atol=2e-5)
COMPACT = ["uniter", "vilbert", "vlbert"]


def recorded(folder, name):
    tensors, meta = load_file(folder / f"{name}.safetensors"), json.loads((folder / f"{name}.json").read_text())
    state, batch, outputs = (
        {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        for prefix in ("state.", "input.", "output.")
    )
    if name == "uniter":
        model = models.UniterForQuestionAnswering(models.UniterConfig(**meta["config"], img_dim=20, num_labels=11))
        outputs |= {key: batch.pop(key) for key in ("text_mask", "visual_mask")}
    elif name == "vilbert":
        model = models.VilbertForQuestionAnswering(models.VilbertConfig(**meta["config"], num_labels=3129))
        outputs |= {"text_mask": batch["attention_mask"], "visual_mask": batch["image_attention_mask"]}
    else:
        tokens = {"cls_token_id": 2, "sep_token_id": 3, "mask_token_id": 4}
        config = models.VLBertConfig(**meta["config"]["NETWORK"]["VLBERT"], **tokens, num_labels=11)
        model = models.VLBertForQuestionAnswering(config)
    model.load_original(state)
    return model.eval(), batch, outputs


@pytest.mark.parametrize("name", COMPACT)
def test_scores_and_taps_match_the_original_code(shared_data, name):
    model, batch, expected = recorded(shared_data / "golden", name)
    features = adapter_for(model).run(model, batch)
    assert_close((features.scores, features.joint), (expected["scores"], expected["joint"]))

    real_v, real_l = expected["visual_mask"].bool(), expected["text_mask"].bool()
    for tap in adapter_for(model).taps:
        handle = cibext.attach(model, tap=tap)
        model.training = True  # at the root alone, so that dropout stays off
        (t_v, t_l, mask_v, mask_l), _ = f.received(handle, model, batch)
        handle.remove()
        assert torch.equal(mask_v.bool(), real_v)
        assert torch.equal(mask_l.bool(), real_l)
        if tap == "final" and name != "vilbert":
            for row, packed in enumerate(expected["sequence"]):
                rows = torch.cat([t_l[row, real_l[row]], t_v[row, real_v[row]]])
                assert_close(rows, packed[: len(rows)])
        else:
            assert_close(t_l[real_l], expected[f"text_{tap}"][real_l])
            assert_close(t_v[real_v], expected["visual_final" if tap == "final" else "visual_embedding"][real_v])


@pytest.mark.parametrize("name", COMPACT)
def test_the_loss_is_the_soft_vqa_loss_and_every_parameter_is_used(name):
    model, batch = f.build(name)
    out = model(**batch)
    p, target = out.logits.sigmoid(), batch["labels"]
    assert_close(out.loss, -(target * p.log() + (1 - target) * (1 - p).log()).sum(1).mean())
    assert f.gradients(model, out.loss).keys() == dict(model.named_parameters()).keys()
    with pytest.raises(ValueError, match="soft targets"):
        model(**batch | {"labels": torch.tensor([0, 1, 2, 3])})


@pytest.mark.parametrize("name", COMPACT)
def test_save_pretrained_round_trip(name, tmp_path):
    model, batch = f.build(name)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == f"cibext-{name}"
    assert_close(type(model).from_pretrained(tmp_path)(**batch).logits, model(**batch).logits)


def test_original_files_may_be_nested_prefixed_and_use_old_layer_norm_names():
    source, batch = f.build("vlbert")
    old = {
        "module."
        + key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value
        for key, value in source.state_dict().items()
    }
    model = models.VLBertForQuestionAnswering(source.config)
    cibext.attach(model)
    model.load_original({"state_dict": old, "epoch": 3})
    assert_close(model(**batch).logits, source(**batch).logits)


def test_a_pretrained_vlbert_starts_its_head_from_the_masked_word_head():
    source, _ = f.build("vlbert")
    state = {
        k.replace("final_mlp.0", "vlbert.mlm_head.predictions.transform"): v for k, v in source.state_dict().items()
    }
    model = models.VLBertForQuestionAnswering(source.config)
    with pytest.warns(UserWarning, match=r"final_mlp\.2\.weight, final_mlp\.2\.bias: train"):
        model.load_original({key: value for key, value in state.items() if "final_mlp" not in key})
    assert_close(model.final_mlp[0].state_dict(), source.final_mlp[0].state_dict())


@pytest.mark.parametrize("damage", ["missing", "unknown", "shape"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage):
    model, _ = f.build("uniter")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    state, key = {key: value + 1 for key, value in before.items()}, "uniter.pooler.dense.bias"
    if damage == "missing":
        del state[key]
    else:
        key = key if damage == "shape" else "uniter.encoder.layer.2.output.dense.bias"
        state[key] = torch.zeros(3)
    with pytest.raises(ValueError, match=key):
        model.load_original(state)
    assert_close(model.state_dict(), before)


def test_no_key_of_the_loss_would_be_renamed_by_the_original_loaders():
    model, _ = f.build("uniter")
    cibext.attach(model, tap="final", density="learned", lower="mine")
    assert not [key for key in model.state_dict() if "beta" in key or "gamma" in key]


def test_vilbert_task_tokens_lengthen_the_text_mask():
    model, batch = f.build("vilbert", task_specific_tokens=True)
    handle = cibext.attach(model)
    with pytest.raises(ValueError, match="task_ids"):
        model(**batch)
    (_, t_l, _, mask_l), _ = f.received(handle, model, batch | {"task_ids": torch.ones(4, 1, dtype=torch.long)})
    assert torch.equal(mask_l, f.mask([n + 1 for n in f.TEXT_LENGTHS]))
    embeddings = model.bert.embeddings
    assert_close(t_l[0, 1], embeddings.LayerNorm(embeddings.task_embeddings.weight[1]))


@pytest.mark.parametrize(("name", "value"), [("t_biattention_id", [6]), ("fusion_method", "sum")])
def test_vilbert_refuses_a_config_it_cannot_follow(name, value):
    with pytest.raises(ValueError, match=name):
        f.build("vilbert", **{name: value})


def test_vlbert_starts_blind_at_the_original_gains():
    model, batch = f.build("vlbert", gain=0.0)
    other = batch["boxes"].clone()
    other[..., 4:] += 1
    assert_close(model(**batch | {"boxes": other}).logits, model(**batch).logits)
