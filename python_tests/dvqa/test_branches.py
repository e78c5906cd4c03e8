import pytest
import torch
from safetensors.torch import load_file

from cibext.dvqa import DVQA, BiasBranches, UpDn, mean_by_group, sample_loss
from cibext.dvqa._losses import answer_loss

LAYERS = {"mixer": "q_and_v_bias_detect.0", "debiaser": "debias_only.main.0", "head": "debias_cls"}
for side in ("question", "vision"):
    names = {"first": "only.main.0", "second": "only.main.3", "head": "cls", "detector": "detect.0"}
    LAYERS |= {f"{side}.{ours}": f"{side[0]}_{theirs}" for ours, theirs in names.items()}


def authors_key(key):
    layer, _, tensor = key.rpartition(".")
    return f"{LAYERS[layer]}.{tensor}"


def assert_recorded(value, recorded):
    torch.testing.assert_close(value, recorded.reshape(value.shape), atol=2e-5, rtol=0)


def test_outputs_losses_and_gradients_match_the_authors(shared_data):
    golden = load_file(shared_data / "golden" / "dvqa_head.safetensors")
    branches = BiasBranches(question_dim=32, vision_dim=20, joint_dim=32, num_answers=11)
    for key, parameter in branches.named_parameters():
        parameter.data = golden["state." + authors_key(key)].reshape(parameter.shape)
    joint, targets = golden["input.joint"].requires_grad_(), golden["input.targets"]
    out = branches(golden["input.question"], golden["input.vision"], joint, targets)

    image, question = (sample_loss(golden[f"input.negative_{k}_logits"], targets) for k in ("image", "question"))
    vqa = answer_loss(golden["input.logits"], targets)
    warmup = vqa + sum(out.losses.values())
    total = warmup + 3 * (image + 0.7 * question)
    fields = ["q_logits", "h_q", "b_q", "v_logits", "h_v", "b_v", "bias_weight", "f_bias", "f_c", "debias_logits"]
    ours = dict(zip(fields, out[:-1], strict=True))
    ours |= dict(zip(["loss_q", "loss_v", "loss_debias", "loss_contrastive"], out.losses.values(), strict=True))
    ours |= {"loss_vqa": vqa, "loss_negative_image": image, "loss_negative_question": question}
    ours |= {"loss_sample": image + 0.7 * question, "total_warmup": warmup, "total": total}
    total.backward()
    ours["grad_contrastive_joint"] = joint.grad
    ours |= {"grad_total." + authors_key(key): parameter.grad for key, parameter in branches.named_parameters()}

    assert {"output." + name for name in ours} == {key for key in golden if key.startswith("output.")}
    for name, value in ours.items():
        assert_recorded(value, golden["output." + name])


def test_updn_loads_the_authors_state_and_matches_their_outputs(shared_data):
    golden = load_file(shared_data / "golden" / "updn.safetensors")
    model = UpDn(vocab_size=64, num_answers=11, visual_dim=20, hidden_dim=32).eval()
    model.load_state_dict({key.removeprefix("state."): golden[key] for key in golden if key.startswith("state.")})
    for name, value in model(golden["input.q"], golden["input.v"])._asdict().items():
        assert_recorded(value, golden["output." + name])
    assert_recorded(model.w_emb(golden["input.q"]), golden["output.word_embedding"])


def test_updn_ignores_masked_regions_and_trains_on_one_row():
    torch.manual_seed(0)
    model = UpDn(vocab_size=9, num_answers=3, visual_dim=4, hidden_dim=8, word_dim=4, dropout_scale=0)
    words, regions = torch.randint(8, (1, 5)), torch.randn(1, 3, 4)
    padded = torch.cat([torch.full((1, 1, 4), torch.nan), regions], dim=1)
    out = model(words, padded, torch.tensor([[0, 1, 1, 1]]))
    torch.testing.assert_close(out.logits, model(words, regions).logits)
    out.logits.sum().backward()
    assert out.attention[0, 0] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with pytest.raises(ValueError, match=r"visual_feats \[B, K, 4\]"):
        model(words, regions.transpose(1, 2))


def small(**changes):
    torch.manual_seed(0)
    branches = BiasBranches(**{"question_dim": 8, "vision_dim": 6, "joint_dim": 16, "num_answers": 5} | changes)
    widths = {"question input": 8, "vision input": 6, "joint input": 16}
    return branches, {name: torch.randn(4, width, requires_grad=True) for name, width in widths.items()}


BIAS = {f"{side}.{layer}" for side in ("question", "vision") for layer in ("first", "second", "detector")} | {"mixer"}


@pytest.mark.parametrize(
    ("loss", "reached"),
    [
        ("question", {"question.first", "question.second", "question.head"}),
        ("vision", {"vision.first", "vision.second", "vision.head"}),
        ("debiased", BIAS | {"debiaser", "head"}),
        ("contrastive", BIAS | {"debiaser", "joint input"}),
    ],
)
def test_where_gradients_stop(loss, reached):
    branches, inputs = small()
    branches(*inputs.values(), torch.rand(4, 5)).losses[loss].backward()
    tensors = inputs | {name: branches.get_submodule(name).weight_v for name in LAYERS}
    assert {name for name, tensor in tensors.items() if tensor.grad is not None and tensor.grad.any()} == reached


def test_a_lone_branch_is_the_whole_bias_and_leaves_no_parameter_unused():
    branches, inputs = small(vision_dim=None)
    out = branches(inputs["question input"], None, inputs["joint input"], torch.rand(4, 5))
    assert list(out.losses) == ["question", "debiased", "contrastive"] and out.vision_weight is None
    torch.testing.assert_close(out.bias, out.question_weight[:, None] * out.question_hidden)
    sum(out.losses.values()).backward()
    assert all(parameter.grad is not None for parameter in branches.parameters())


def test_rows_are_independent_down_to_a_batch_of_one():
    branches, inputs = small()
    alone = branches(*(x[:1] for x in inputs.values()))
    torch.testing.assert_close(alone.debiased_logits, branches(*inputs.values()).debiased_logits[:1])


def test_wrong_features_are_named():
    branches, inputs = small()
    question, vision, joint = inputs.values()
    for wrong in (None, question, vision[:1]):
        with pytest.raises(ValueError, match=r"vision must be .*\[4, 6\]"):
            branches(question, wrong, joint)
    with pytest.raises(ValueError, match="no bias branch"):
        small(question_dim=None, vision_dim=None)


def test_detection_weights_per_question_type_and_per_image():
    torch.manual_seed(0)
    dvqa = DVQA(UpDn(vocab_size=9, num_answers=3, visual_dim=4, hidden_dim=8, word_dim=4), tau=0)
    batch = {"input_ids": torch.randint(8, (3, 5)), "visual_feats": torch.randn(3, 2, 4)}
    question, vision = dvqa.detection_weights(**batch, labels=torch.rand(3, 3), image_ids=torch.arange(3))
    assert dvqa.model.training and not question.requires_grad
    features = dvqa.model.eval()(**batch)
    out = dvqa.branches(features.question, features.vision, features.joint)
    assert question.equal(out.question_weight) and vision.equal(out.vision_weight)

    q, v = question.tolist(), vision.tolist()
    assert mean_by_group(question, ["is", "how", "is"]) == pytest.approx({"is": (q[0] + q[2]) / 2, "how": q[1]})
    assert mean_by_group(vision, torch.tensor([7, 7, 2])) == pytest.approx({7: (v[0] + v[1]) / 2, 2: v[2]})
    with pytest.raises(ValueError, match="one per entry"):
        mean_by_group(question, ["is"])
