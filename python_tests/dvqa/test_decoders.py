"""Negatives of decoder VLMs, against batches collated from scratch out of the re-paired samples."""

import pytest
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cibext.dvqa import DVQA, negative_batches, sequence_sample_loss
from python_tests.backbones import families

IMAGE, WRAP, WHOLE, TILE, NEWLINE = families.IMAGE_TOKEN, 30, 31, 32, 35
QUESTIONS = [[5, 6, 7], [8], [9, 10], [11, 12, 13, 14]]
ANSWERS = [[20, 2], [21, 22, 2], [23, 2], [2]]


def draw_images(family):
    """Four images of unequal sizes where the family allows it, as (tokens, pixels, grid)."""
    if family.startswith("qwen"):
        grids = [(1, 4, 4), (1, 2, 4), (1, 4, 2), (1, 6, 4)]
        return [([1] + [IMAGE] * (h * w // 4) + [WRAP], torch.randn(h * w, 24), (t, h, w)) for t, h, w in grids]
    if family in ("idefics3", "smolvlm"):
        images = []
        for tiles in (2, 0, 1, 0):
            tokens = [token for tile in range(tiles) for token in (WRAP, TILE + tile, *[IMAGE] * 4, NEWLINE)]
            pixels = torch.cat([torch.randn(tiles + 1, 3, 8, 8), torch.zeros(2 - tiles, 3, 8, 8)])
            images.append(([*tokens, WRAP, WHOLE, *[IMAGE] * 4, WRAP], pixels[None], None))
        return images
    return [([IMAGE] * 4, torch.randn(1, 3, 8, 8), None) for _ in range(4)]


def collate(family, images, questions, *, image_first=True, side="right"):
    ids, labels = [], []
    for (tokens, _, _), question, answer in zip(images, questions, ANSWERS, strict=False):
        prompt = [3, *(tokens + question if image_first else question + tokens), 4]
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    ids, labels = pad_sequence(ids, True, 0, side), pad_sequence(labels, True, -100, side)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    batch["pixel_values"] = torch.cat([pixels for _, pixels, _ in images])
    if family.startswith("qwen"):
        batch |= {
            "image_grid_thw": torch.tensor([grid for *_, grid in images]),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    if family == "paligemma":
        batch["token_type_ids"] = (labels != -100).long()
    return batch


def padded_like(batch, other):
    """Right-padded to the other's length, which may be more than a collator would take."""
    spare = other["input_ids"].shape[1] - batch["input_ids"].shape[1]
    assert spare >= 0
    return batch | {
        key: pad(x, (0, spare), value=-100 * (key == "labels"))
        for key, x in batch.items()
        if key.endswith(("_ids", "_mask", "labels"))
    }


def repaired(family, images, negatives, **layout):
    return (
        collate(family, [images[j] for j in negatives.image.partner], QUESTIONS, **layout),
        collate(family, images, [QUESTIONS[j] for j in negatives.question.partner], **layout),
    )


@pytest.mark.parametrize("family", families.DECODERS)
def test_rows_are_rebuilt_as_a_collator_would(family):
    model, _ = families.build(family)
    images = draw_images(family)
    for image_first in (True, False):
        for side in ("right", "left"):
            batch = collate(family, images, QUESTIONS, image_first=image_first, side=side)
            for _ in range(4):
                negatives = negative_batches(model, batch)
                assert negatives.image.valid.all() and negatives.question.valid.all()
                made = (negatives.image.batch, negatives.question.batch)
                expected = map(padded_like, repaired(family, images, negatives, image_first=image_first), made)
                torch.testing.assert_close(made, tuple(expected), atol=0, rtol=0)


@pytest.mark.parametrize("length", [32, 64])
def test_a_batch_that_was_padded_to_a_multiple_stays_so(length):
    model, images = families.build("idefics3")[0], draw_images("idefics3")
    batch = padded_like(collate("idefics3", images, QUESTIONS), {"input_ids": torch.empty(4, length)})
    for _ in range(4):
        negatives = negative_batches(model, batch)
        assert negatives.image.batch["input_ids"].shape == negatives.question.batch["labels"].shape == (4, length)


@pytest.mark.parametrize("family", families.DECODERS)
def test_the_sample_loss_is_the_likelihood_of_each_repaired_row(family):
    model, _ = families.build(family)
    images = draw_images(family)
    batch = collate(family, images, QUESTIONS)
    out = DVQA(model, tau=0, generator=torch.Generator().manual_seed(1))(**batch)
    assert list(out.terms) == ["vqa", "negative_image", "negative_question", "sample"]
    torch.testing.assert_close(out.loss, model(**batch).loss + out.terms["sample"] * 4 / sum(map(len, ANSWERS)))

    negatives = negative_batches(model, batch, generator=torch.Generator().manual_seed(1))
    for name, expected in zip(
        ("negative_image", "negative_question"), repaired(family, images, negatives), strict=True
    ):
        likelihoods = []
        for row, answer in enumerate(ANSWERS):
            labels = expected["labels"].masked_fill((torch.arange(4) != row)[:, None], -100)
            likelihoods.append((-len(answer) * model(**expected | {"labels": labels}).loss).exp())
        torch.testing.assert_close(out.terms[name], sum(likelihoods) / 4, rtol=1e-4, atol=0)
        assert out.terms[name].requires_grad


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen"])
def test_equal_images_and_questions_are_recognised_under_different_answers(family):
    model, _ = families.build(family)
    images = draw_images(family)
    one_image = negative_batches(model, collate(family, images[:1] * 4, QUESTIONS))
    assert not one_image.image.valid.any() and not one_image.question.valid.any()
    one_question = negative_batches(model, collate(family, images, QUESTIONS[:1] * 4, side="left"))
    assert one_question.image.valid.all() and not one_question.question.valid.any()
    assert DVQA(model, tau=0)(**collate(family, images[:1], QUESTIONS)).terms["sample"] == 0


def test_layouts_that_cannot_be_rebuilt_are_refused_on_the_first_step():
    model, _ = families.build("idefics3")
    images = draw_images("idefics3")
    batch = collate("idefics3", images, QUESTIONS)
    ids, second_turn = batch["input_ids"], batch["labels"].clone()
    second_turn[0, -4] = ids[0, -4]
    interleaved = (images[1][0] + [15] + images[1][0], *images[2][1:])
    faults = {
        "row 2 has several images": collate("idefics3", [*images[:2], interleaved], QUESTIONS),
        "row 1 has no image": collate("idefics3", [images[0], ([], *images[1][1:])], QUESTIONS),
        "5 images for 4 rows": batch | {"pixel_values": batch["pixel_values"][[0, 1, 2, 3, 3]]},
        "labels before its image ends": batch | {"labels": ids.masked_fill(ids == IMAGE, -100)},
        "several answers": batch | {"labels": second_turn},
        "'position_ids' goes with": batch | {"position_ids": torch.arange(ids.shape[1])[None]},
        "no 'labels'": batch | {"labels": None},
    }
    for message, faulty in faults.items():
        with pytest.raises(ValueError, match=message):
            negative_batches(model, faulty)
    dvqa = DVQA(model, tau=5)
    dvqa.set_epoch(0)
    with pytest.raises(ValueError, match="several answers"):
        dvqa(**faults["several answers"])
    with pytest.raises(ValueError, match="only have the sample loss"):
        DVQA(model, tau=0, question_branch=True)


def test_blip_scores_the_answer_without_its_padding():
    model, batch = families.build("blip")
    padded = batch | {"labels": torch.nn.functional.pad(batch["labels"], (0, 2))}
    plain, other = (DVQA(model, tau=0, generator=torch.Generator().manual_seed(1))(**b) for b in (batch, padded))
    torch.testing.assert_close(plain.terms["sample"], other.terms["sample"], rtol=1e-4, atol=0)

    mixed = negative_batches(model, batch, generator=torch.Generator().manual_seed(1)).image.batch
    losses = torch.stack([model(**{key: value[row, None] for key, value in mixed.items()}).loss for row in range(4)])
    torch.testing.assert_close(plain.terms["negative_image"], (-2 * losses).exp().mean(), rtol=1e-4, atol=0)


def unequal_batch(family):
    """Images of unequal sizes, where the family's tiny model takes them."""
    model, batch = families.build(family)
    if family in ("qwen3", "idefics3"):
        batch = collate(family, draw_images(family), QUESTIONS, side="left")
    return model, batch


@pytest.mark.parametrize("family", ["idefics3", "paligemma", *families.MORE_DECODERS])
def test_loss_and_gradients_equal_those_of_whole_passes_on_the_rebuilt_batches(family):
    model, batch = unequal_batch(family)
    out = DVQA(model, tau=0, generator=torch.Generator().manual_seed(1))(**batch)
    negatives = negative_batches(model, batch, generator=torch.Generator().manual_seed(1))
    image, question = (sequence_sample_loss(model(**n.batch).logits, n.batch["labels"]) for n in negatives)
    torch.testing.assert_close(out.terms["sample"], image + 0.7 * question, rtol=1e-4, atol=0)
    expected = families.gradients(model, image + 0.7 * question)
    families.assert_same(families.gradients(model, out.terms["sample"]), expected, rtol=1e-3)


def tiles(counts, between=()):
    """Four rows with that many tiles of two placeholders, and a number that names each tile."""
    images = [
        ([token for _ in range(n) for token in (*between, IMAGE, IMAGE)][len(between) :], torch.zeros(1), None)
        for n in counts
    ]
    owners = torch.arange(4).repeat_interleave(torch.tensor(counts))
    return collate("llava", images, QUESTIONS), 10.0 * owners + torch.cat([torch.arange(n) for n in counts])


@pytest.mark.parametrize("layout", ["adjacent tiles", "named tiles", "crops", "one strip"])
def test_image_inputs_move_with_their_rows_however_a_processor_stacks_them(layout):
    def inputs(counts, order):
        batch, names = tiles(counts, () if layout == "adjacent tiles" else (NEWLINE,))
        names = names % 10 + 10 * torch.tensor(order).repeat_interleave(torch.tensor(counts))
        extra = {"pixel_values": names[:, None].expand(-1, 3)}
        if layout == "named tiles":  # LFM2-VL
            extra["spatial_shapes"] = names.long()[:, None].expand(-1, 2)
        elif layout == "crops":  # Molmo 2
            extra |= {"image_num_crops": torch.tensor(counts), "image_token_pooling": names.long().repeat_interleave(2)}
        elif layout == "one strip":  # MiniCPM-V
            sizes = torch.stack([1 + names.long() // 10, torch.full_like(names, 2).long()], 1)
            extra = {
                "pixel_values": names.repeat_interleave(3 * sizes.prod(1)).view(1, 1, 1, -1),
                "target_sizes": sizes,
            }
        return batch | extra

    model, counts = families.build("llava")[0], [3, 1, 2, 1]
    for seed in range(3):
        negative = negative_batches(
            model, inputs(counts, [0, 1, 2, 3]), generator=torch.Generator().manual_seed(seed)
        ).image
        order = negative.partner.tolist()
        assert negative.valid.all()
        expected = padded_like(inputs([counts[row] for row in order], order), negative.batch)
        torch.testing.assert_close(negative.batch, expected, atol=0, rtol=0)
