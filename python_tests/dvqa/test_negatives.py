import copy

import pytest
import torch

from cibext._hashing import fingerprint
from cibext.backbones import adapter_for
from cibext.dvqa import UpDn, negative_batches, negative_indices
from cibext.dvqa._negatives import partners_among
from python_tests.backbones import families


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("rows", [0, 1, 2, 5, 64])
@pytest.mark.parametrize("distinct", [1, 2, 40])
def test_a_partner_has_another_key_wherever_one_exists(rows, distinct):
    keys = torch.randint(distinct, (rows,), generator=seeded()) * 2**40 - 3
    index, valid = negative_indices(keys, generator=seeded())
    assert valid.equal((keys[:, None] != keys).any(1))
    assert (keys[index] != keys).equal(valid)
    assert index[~valid].equal(torch.arange(rows)[~valid])


@pytest.mark.parametrize("both", [False, True])
def test_partners_are_uniform(both):
    images, questions, generator = torch.tensor([5, 1, 5, 9, 1, 5]), torch.tensor([0, 0, 1, 2, 3, 3]), seeded()
    allowed = (images[:, None] != images) & ((questions[:, None] != questions) | (not both))
    draws = [
        partners_among(allowed, generator) if both else negative_indices(images, generator=generator)
        for _ in range(1500)
    ]
    shares = torch.eye(6)[torch.stack([index for index, _ in draws])].mean(0)
    assert not shares[~allowed].any()
    torch.testing.assert_close(shares, allowed / allowed.sum(1, keepdim=True), atol=0.05, rtol=0)  # 4 deviations


def test_a_generator_decides_the_draw_and_spares_the_global_one():
    before = torch.get_rng_state()
    first, again, other = (negative_indices(torch.arange(30), generator=seeded(seed))[0] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other) and torch.get_rng_state().equal(before)


def test_keys_must_be_an_integer_vector():
    with pytest.raises(TypeError, match="keys"):
        negative_indices(torch.rand(3))
    with pytest.raises(ValueError, match="keys"):
        negative_indices(torch.ones(3, 1, dtype=torch.long))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_fingerprints_tell_apart_rows_that_differ_only_in_order_or_sign(dtype):
    bits = (torch.arange(4096)[:, None] >> torch.arange(12)) & 1
    rows = (bits if dtype == torch.bool else 2 * bits - 1).to(dtype).view(-1, 4, 3)
    for real in (None, torch.ones(4096, 4, dtype=torch.bool)):
        assert len(fingerprint(rows, real).unique()) == 4096


def updn(device="cpu"):
    torch.manual_seed(0)
    batch = {"input_ids": torch.arange(8).view(4, 2), "visual_feats": torch.randn(4, 3, 4)}
    model = UpDn(vocab_size=9, num_answers=2, visual_dim=4, hidden_dim=4, word_dim=4)
    return model, {key: value.to(device) for key, value in batch.items()}


def test_nothing_is_read_back_to_the_host():
    model, batch = updn("meta")  # reading a value of a meta tensor raises
    assert all(negative.partner.is_meta for negative in negative_batches(model, batch))


def test_copies_are_recognised_whatever_their_padding():
    model, batch = families.build("lxmert")
    batch["visual_feats"][1, :3], batch["visual_pos"][1, :3] = batch["visual_feats"][0, :3], batch["visual_pos"][0, :3]
    batch["visual_attention_mask"][1] = batch["visual_attention_mask"][0]
    for key in ("input_ids", "attention_mask"):
        batch[key][2] = batch[key][1].roll(3)  # the same question, padded on the left
    draws = [negative_batches(model, batch, generator=seeded(seed)) for seed in range(40)]
    assert [{int(d.image.partner[row]) for d in draws} for row in range(4)] == [{2, 3}, {2, 3}, {0, 1, 3}, {0, 1, 2}]
    assert [{int(d.question.partner[row]) for d in draws} for row in range(4)] == [{2, 3}, {3}, {0, 3}, {0, 1, 2}]


def test_one_row_or_one_image_gives_no_negatives():
    model, batch = updn()
    cases = [
        negative_batches(model, {key: value[:1] for key, value in batch.items()}),
        negative_batches(model, batch | {"visual_feats": batch["visual_feats"][:1].expand(4, -1, -1)}),
        negative_batches(model, batch, image_ids=torch.full((4,), 7)),
    ]
    assert not any(negative.valid.any() for case in cases for negative in case)


def test_bad_batches_are_named():
    model, batch = updn()
    with pytest.raises(ValueError, match=r"image_ids must be \[4\]"):
        negative_batches(model, batch, image_ids=torch.arange(3))
    with pytest.raises(TypeError, match="image_ids must be an integer tensor"):
        negative_batches(model, batch, image_ids=["a.jpg"] * 4)
    with pytest.raises(ValueError, match="has no image"):
        negative_batches(model, {"input_ids": batch["input_ids"]})


@pytest.mark.parametrize("family", families.CLASSIFIERS)
def test_each_side_moves_whole(family):
    """The model's own view of each side, which depends on features, boxes and masks, follows the drawn index."""
    model, batch = families.build(family)
    original, adapter = copy.deepcopy(batch), adapter_for(model)
    negatives = negative_batches(model, batch, generator=seeded())
    own, image, question = (adapter.run(model, b) for b in (batch, negatives.image.batch, negatives.question.batch))
    torch.testing.assert_close((image.vision, image.question), (own.vision[negatives.image.partner], own.question))
    torch.testing.assert_close(
        (question.vision, question.question), (own.vision, own.question[negatives.question.partner])
    )
    assert not image.vision.allclose(own.vision) and not question.question.allclose(own.question)
    assert all(negative.valid.all() and negative.batch["labels"].equal(batch["labels"]) for negative in negatives)
    torch.testing.assert_close(batch, original, atol=0, rtol=0)
