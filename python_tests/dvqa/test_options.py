"""The options against false negatives: known answers, candidates and the hinge. And the authors' detached f."""

import doctest

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext.backbones import adapter_for
from cibext.dvqa import DVQA, KnownAnswers, negative_batches, sample_loss, sequence_sample_loss
from python_tests.backbones.families import gradients

from .test_algorithm import build, seeded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def partners(model, batch, **options):
    draws = [negative_batches(model, batch, generator=torch.Generator().manual_seed(s), **options) for s in range(30)]
    return [[{int(d[side].partner[row]) for d in draws if d[side].valid[row]} for row in range(4)] for side in (0, 1)]


@pytest.mark.parametrize("by", ["ids", "content"])
def test_no_partner_is_known_to_have_the_answer(by):
    model, batch, _ = build()
    batch["labels"] = torch.tensor([0, 0, 1, 2])
    # Elsewhere in the training set, image 2 has the answer 0, and question 3 has the answers 0 and 1.
    images, questions, answers = (
        torch.tensor(x) for x in ([0, 1, 2, 3, 2, 1, 1], [0, 1, 2, 3, 0, 3, 3], [0, 0, 1, 2, 0, 0, 1])
    )
    if by == "ids":
        known, ids = (
            KnownAnswers(images, questions, answers),
            {"image_ids": torch.arange(4), "question_ids": torch.arange(4)},
        )
    else:
        rows = adapter_for(model).recombine(batch, image=images, question=questions) | {"labels": answers}
        known, ids = (
            KnownAnswers.from_batches(model, [{key: x[i : i + 4] for key, x in rows.items()} for i in (0, 4)]),
            {},
        )
    assert partners(model, batch, known_answers=known, **ids) == [
        [{3}, {3}, {0, 3}, {0, 1, 2}],
        [{2}, {2}, {0, 1}, {0, 1, 2}],
    ]

    terms = DVQA(model, tau=0, known_answers=known, generator=seeded())(**batch, **ids).terms
    targets = torch.eye(5)[batch["labels"]]
    for name, negative in zip(
        ("image", "question"),
        negative_batches(model, batch, known_answers=known, generator=seeded(), **ids),
        strict=True,
    ):
        logits = model(negative.batch["input_ids"], negative.batch["visual_feats"]).logits
        assert_close(terms[f"negative_{name}"], sample_loss(logits, targets, negative.valid))


@pytest.mark.parametrize("family", ["blip", "idefics3"])
def test_a_generated_answer_is_known_by_its_tokens(family):
    model, batch, labels = build(family)
    answer = labels != -100
    labels[1, answer[1]] = labels[0, answer[0]]
    batch["labels"] = labels
    rows = [{key: value[row, None] for key, value in batch.items()} for row in range(4)]
    if family == "idefics3":  # alone, an image has no blank tile
        rows[2]["pixel_values"] = rows[2]["pixel_values"][:, :1]
    expected = [{2, 3}, {2, 3}, {0, 1, 3}, {0, 1, 2}]
    assert partners(model, batch, known_answers=KnownAnswers.from_batches(model, rows)) == [expected] * 2


def test_a_table_that_does_not_fit_the_batches_is_reported():
    model, batch, _ = build()
    batch["labels"], ids = torch.arange(4), torch.arange(4)
    dvqa = DVQA(model, tau=0, known_answers=KnownAnswers(ids, ids, ids))
    with pytest.raises(ValueError, match="built with question_ids, and this batch lacks them"):
        dvqa(**batch, image_ids=ids)
    with pytest.warns(UserWarning, match="does not know a training row's own image"):
        dvqa(**batch, image_ids=ids + 9, question_ids=ids)
    with pytest.raises(ValueError, match=r"question_ids must be \[4\]"):
        KnownAnswers(ids, ids[:3], ids)


def test_candidates_restrict_the_softmax_and_always_hold_the_answer():
    logits = torch.tensor([[1.0, 2.0, 50.0, 0.0]] * 2, requires_grad=True)
    targets, candidates = torch.eye(4)[[0, 3]], torch.tensor([[1, 1, 0, 0]] * 2)
    loss = sample_loss(logits, targets, candidates=candidates)
    assert_close(loss, (logits[0, :2].softmax(0)[0] + logits[1, [0, 1, 3]].softmax(0)[2]) / 2)
    (grad,) = torch.autograd.grad(loss, logits)
    assert grad.isfinite().all() and not grad[:, 2].any()


def test_the_hinge_costs_only_what_exceeds_the_true_pair():
    probabilities = torch.tensor([[[0.7, 0.3], [0.2, 0.8]], [[0.5, 0.5], [0.6, 0.4]]])
    negative, true = (x.log().requires_grad_() for x in probabilities)
    steps = [x[:, None].expand(2, 2, 2) for x in (negative, true)]
    for loss in (
        sample_loss(negative, torch.eye(2)[[0, 0]], true_logits=true),
        sequence_sample_loss(steps[0], torch.tensor([[-100, 0]] * 2), true_logits=steps[1]),
    ):
        assert_close(loss, torch.tensor(0.1))
        of_negative, of_true = torch.autograd.grad(loss, [negative, true], allow_unused=True)
        assert of_true is None and of_negative[0].all() and not of_negative[1].any()


def test_dvqa_passes_candidates_and_the_hinge_on():
    model, batch, targets = build("lxmert")
    candidates = torch.tensor([[1, 0, 1, 0, 0]]).expand(4, 5)
    out = DVQA(model, tau=0, hinge=True, generator=seeded())(**batch, labels=targets, candidates=candidates)
    image, question = (
        sample_loss(model(**negative.batch)[0], targets, candidates=candidates, true_logits=out.logits)
        for negative in negative_batches(model, batch, generator=seeded())
    )
    assert image + question > 0
    assert_close(out.terms["sample"], image + 0.7 * question)
    with pytest.raises(ValueError, match="no list of answers"):
        model, batch, labels = build("llava")
        DVQA(model, tau=0)(**batch, labels=labels, candidates=candidates)


@pytest.mark.parametrize("family", ["blip", "llava"])
def test_a_generative_hinge_compares_the_answers_likelihoods(family):
    model, batch, labels = build(family)
    batch["labels"] = labels
    terms = DVQA(model, tau=0, hinge=True, generator=seeded())(**batch).terms

    def likelihoods(inputs):
        rows = [{key: value[row, None] for key, value in inputs.items()} for row in range(4)]
        return torch.stack([(-2 * model(**row).loss).exp() for row in rows])

    image, question = (
        (likelihoods(n.batch) - likelihoods(batch)).relu().mean()
        for n in negative_batches(model, batch, generator=seeded())
    )
    assert image + question > 0
    assert_close(terms["sample"], image + 0.7 * question, rtol=1e-3, atol=0)


def test_detach_joint_cuts_the_branches_only_path_to_the_model():
    model, batch, targets = build()
    dvqa = DVQA(model, tau=0, detach_joint=True)
    reached = gradients(dvqa, dvqa(**batch, labels=targets).terms["contrastive"])
    assert reached and all(name.startswith("branches.") for name in reached)


@pytest.mark.parametrize("name", sorted(set(cibext.dvqa.__all__) - {"add_sample_loss"}))
def test_docstring_examples(name):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(cibext.dvqa, name)):
        runner.run(example)
    assert runner.failures == 0 < runner.tries
