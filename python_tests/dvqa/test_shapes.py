from collections import Counter

import pytest
import torch

from cibext.vqa import shapes


def test_every_answer_follows_from_the_scene_and_from_its_features():
    data = shapes.generate(50, noise=0)
    for question in data.questions:
        words = question.text.rstrip("?").split()
        ((color, shape, size, dots),) = [one for one in data.objects[question.scene] if {*one[:2]} & {*words}]
        truth = {
            "what color": color,
            "what shape": shape,
            "is the": "yes" if size == "large" else "no",
            "how many": dots,
        }
        assert question.text.startswith(question.question_type) and question.answer == truth[question.question_type]
    objects, features = [set(one) for row in data.objects for one in row], data.features.flatten(0, 1)
    shared = torch.tensor([[float(len(a & b)) for b in objects] for a in objects])
    torch.testing.assert_close(features @ features.T, shared)


def test_priors_change_between_training_and_test():
    def shares(part, changing=True):
        questions = shapes.generate(1000, part=part, changing_priors=changing).questions
        return {answer: count / 1000 for answer, count in Counter(q.answer for q in questions).items()}

    favoured = {"train": ["red", "circle", "no", "0"], "test": ["pink", "sun", "yes", "3"]}
    for part, answers in (favoured | {"test_same_priors": favoured["train"]}).items():
        found = shares(part)
        assert [found[answer] for answer in answers] == pytest.approx([0.65] * 4, abs=0.06)
    for found in (shares("validation"), shares("train", changing=False)):
        assert [found[answer] for answer in favoured["train"]] == pytest.approx([1 / 8, 1 / 8, 1 / 2, 1 / 4], abs=0.06)


def test_the_seed_decides_everything_and_parts_are_disjoint():
    first, again, other = (shapes.generate(5, seed=seed) for seed in (1, 1, 2))
    test = shapes.generate(5, part="test", seed=1)
    torch.testing.assert_close(first.tensors(), again.tensors(), atol=0, rtol=0)
    assert first.objects not in (other.objects, test.objects)
    assert len({q.question_id for q in first.questions + test.questions}) == 40
    assert not set(first.image_ids) & set(test.image_ids)


def test_tensors_spell_out_the_questions():
    data = shapes.generate(3)
    batch = data.tensors()
    for row, question in enumerate(data.questions):
        words = [shapes.VOCABULARY[i] for i in batch["input_ids"][row][batch["attention_mask"][row] == 1]]
        assert " ".join(words) == f"[CLS] {question.text[:-1]} ? [SEP]"
        assert shapes.ANSWERS[batch["targets"][row].argmax()] == question.answer
        assert batch["visual_feats"][row].equal(data.features[question.scene])


def test_a_picture_has_each_colour_inside_its_box():
    pytest.importorskip("PIL")
    data = shapes.generate(4)
    for scene in range(4):
        picture = data.draw(scene, size=120)
        for (color, *_), box in zip(data.objects[scene], (data.boxes[scene] * 120).tolist(), strict=True):
            assert shapes._RGB[color] in [rgb for _, rgb in picture.crop(box).getcolors(120 * 120)]


@pytest.mark.parametrize("bad", [{"part": "val"}, {"scenes": 0}, {"scenes": 10**9}, {"noise": -1}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        shapes.generate(**{"scenes": 1} | bad)
