"""The roles of a decoder's tokens, against the rules written out for one position at a time."""

import random

import pytest
import torch

from cibext import ops

IMAGE, VIDEO, AUDIO, IGNORED = 1, 2, 3, -100
TO_ANSWER, TO_QUESTION, CLOSING = (4, 5), (4, 6, 7), 1


class Sample:
    def __init__(self, ids, mask, labels, template):
        self.ids, self.mask, self.labels, self.places = ids, mask, labels, range(len(ids))
        self.visual = [bool(mask[p]) and ids[p] in (IMAGE, VIDEO) for p in self.places]
        self.text = [bool(mask[p]) and ids[p] not in (IMAGE, VIDEO, AUDIO) for p in self.places]
        self.labelled = [p for p in self.places if mask[p] and labels[p] != IGNORED]
        self.lead = sum(self.text[: self.labelled[0]]) if self.labelled else 0
        self.asked, self.answered = (self.find(x) if template else [] for x in (TO_ANSWER, TO_QUESTION))

    def find(self, pattern):
        return [p for p in self.places if tuple(self.ids[p : p + len(pattern)]) == pattern]

    def covers_prompt(self, batch):
        into_image = any(self.visual[p] or (p < self.labelled[-1] and self.visual[p + 1]) for p in self.labelled)
        in_first_turn = bool(self.asked) and any(self.text[p] and p < self.asked[0] for p in self.labelled)
        only_start_tokens = all(each.lead < 2 for each in batch)
        return bool(self.labelled) and (self.lead == 0 or into_image or in_first_turn or only_start_tokens)

    def in_question_turn(self, p):
        last_question = max([-1, *(q + CLOSING for q in self.answered if q + CLOSING <= p)])
        return all(q + len(TO_ANSWER) <= last_question or q + len(TO_ANSWER) > p for q in self.asked)

    def asks(self, p, has_labels, covered):
        if not has_labels or covered:
            return self.in_question_turn(p) and (not has_labels or bool(self.asked))
        return self.labels[p] == IGNORED and (not self.labelled or p < self.labelled[-1])


def draw_sample(draw, length):
    """A conversation with labels on its answers, on everything, on all but its start, or nowhere."""
    ids, answers = [], []
    while len(ids) < length:
        words = [[draw.randrange(8, 12) for _ in range(draw.choice([0, 1, 1, 3, 9]))] for _ in range(3)]
        prompt = [*words[0], *[draw.choice([IMAGE, IMAGE, VIDEO, AUDIO])] * draw.choice([0, 2, 40]), *words[1]]
        prompt += TO_ANSWER * (draw.random() < 0.8)
        ids += [*prompt, *words[2], *TO_QUESTION]
        answers += [False] * len(prompt) + [True] * (len(words[2]) + 1) + [False] * 2
    ids, kind = [9] * length if draw.random() < 0.1 else ids[:length], draw.choice([0, 0, 1, 2, 3, 4])
    rules = lambda p: [answers[p], True, p > 0, p > 1 and ids[p] > AUDIO, False][kind]  # noqa: E731
    padding = draw.choice([0, 0, length // 3])
    mask = ([0] * padding + [draw.choice([1] * 9 + [2])] * (length - padding))[:: draw.choice([1, -1])]
    return ids, mask, [ids[p] if rules(p) else IGNORED for p in range(length)]


@pytest.mark.kernel
@pytest.mark.parametrize("packed", [False, True])
def test_random_shapes_of_conversations(backend, packed):
    draw, seen = random.Random(packed), set()
    for _ in range(120):
        template, source = draw.random() < 0.7, draw.choice(["labels", "labels", "labels", "shifted", "given", "none"])
        lengths = [draw.choice([0, 1, 4, 30, 150]) for _ in range(4)] if packed else [draw.choice([1, 12, 70, 210])] * 3
        rows = [draw_sample(draw, length) for length in lengths]
        for ids, _, labels in rows:
            labels[:] = [IGNORED] * len(ids) if source == "none" else labels
            labels[: source == "shifted"] = [IGNORED] * len(labels[: source == "shifted"])
        batch, tail = [Sample(*row, template) for row in rows], [8] * 5 * packed
        ids, mask, labels = (torch.tensor([x for row in rows for x in row[i]] + tail) for i in range(3))
        given = torch.rand(len(ids)) < 0.5
        tensors = {"ids": ids.int(), "attention_mask": mask, "question_mask": given if source == "given" else None}
        tensors["labels"] = {"none": None, "shifted": labels.roll(-1)}.get(source, labels)
        tensors = {name: x if x is None else x.view(1 if packed else 3, -1).to(backend) for name, x in tensors.items()}
        tensors["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0).to(backend) if packed else None
        known = (IMAGE, VIDEO), (AUDIO,), TO_ANSWER * template, TO_QUESTION * template

        visual, question, findings = [], [], []
        for each in batch:
            covered = source in ("labels", "shifted") and each.covers_prompt(batch)
            real = not packed or len(set(each.ids)) > 1 or any(x != IGNORED for x in each.labels)
            for p in each.places:
                asks = given[len(question)] if source == "given" else each.asks(p, source != "none", covered)
                visual.append(real and each.visual[p])
                question.append(bool(real and each.text[p] and asks))
            findings.append((2 in each.mask and not packed) + 2 * covered + 4 * bool(each.asked))
        found = [x.flatten().tolist() for x in ops.token_roles(tensors, known, CLOSING, source == "shifted")]
        assert found == [visual + [False] * len(tail), question + [False] * len(tail), findings]
        seen |= set(findings)
    assert seen >= {0, 2, 4, 6}


@pytest.mark.kernel
def test_malformed_packed_boundaries_stay_inside_the_batch(backend):
    tensors = dict.fromkeys(["attention_mask", "labels", "question_mask"])
    tensors |= {"ids": torch.arange(9, device=backend)[None], "cu_seqlens": torch.tensor([3, -5, 99], device=backend)}
    visual, question, _ = ops.token_roles(tensors, ((IMAGE,), (), (), ()), 0, False)
    assert torch.equal(visual, tensors["ids"] == IMAGE) and torch.equal(question, ~visual)
