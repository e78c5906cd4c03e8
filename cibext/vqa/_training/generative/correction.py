"""Prior correction while a model decodes, for the commands and for any call of `generate`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor

from cibext.vqa._data.layouts import without_tag
from cibext.vqa._data.records import Question, check_answered
from cibext.vqa._families import GENERATORS
from cibext.vqa._training import priors

_PLAUSIBLE = 0.1  # of the likeliest token's probability. Without a limit, any rare answer's token could win
_Following = dict[tuple[int, ...], Counter[int]]  # how often each token follows each beginning of an answer


class AnswerPrior:
    """How often each answer is the true one for each type of question in training, for `PriorCorrection`.

    A question's type is its `question_type`, or else its first two words. Count once, and use it for every batch.

    Args:
        processor: The model's processor. Its chat template says which tokens make up an answer.
        training: The training set: pairs of a question's text and its answer, or what `read_questions` returns.

    Example:
        >>> prior = AnswerPrior(processor, [("Is it red?", "no"), ("Is it round?", "yes")])  # doctest: +SKIP
    """

    def __init__(self, processor: Any, training: Iterable[Question | tuple[str, str]]) -> None:
        if not hasattr(processor, "tokenizer"):
            raise TypeError(f"processor must be a model's processor, which has a tokenizer, not {type(processor)}")
        questions = [each if isinstance(each, Question) else _question(*each) for each in training]
        if not questions:
            raise ValueError("there are no training answers to count")
        check_answered(questions, "to count")
        family = next(family for family in GENERATORS if family.takes_processor(processor))
        self._use(priors.count_written(questions), partial(family.answer_ids, processor))

    @classmethod
    def _of(cls, counts: priors.Priors, spell: Callable[[str], list[int]]) -> "AnswerPrior":
        """From the counts that a run stored."""
        (prior := cls.__new__(cls))._use(counts, spell)
        return prior

    def _use(self, counts: priors.Priors, spell: Callable[[str], list[int]]) -> None:
        self._counts, self._spell = counts, cache(spell)
        self._known: dict[tuple[str, str] | None, _Following] = {None: {}}

    def _following(self, question: Question) -> _Following:
        if (key := priors.type_in(self._counts, question)) not in self._known and key:
            following = self._known[key] = defaultdict(Counter)
            for answer, weight in self._counts[key[0]][key[1]].items():
                for place, token in enumerate(tokens := self._spell(answer)):
                    following[tuple(tokens[:place])].update({token: weight})
        return self._known[key]


class PriorCorrection(LogitsProcessor):
    """A `LogitsProcessor` that favours the answers that were rare in training, for one batch of questions.

    Each next token's score gains `strength` times log(largest count / its count). The counts are over the training
    answers of the question's type that begin with the tokens generated so far. A token that continues none of them
    gains nothing, nor does any token if training lacks the type. Only tokens with at least a tenth of the likeliest
    one's probability compete. This is the prior correction of `cibext predict`.

    Args:
        prior: The counts of the training answers.
        questions: The batch's questions, in the order of its rows: their texts without the prompt around them, or
            `Question` records.
        strength: 0 for no correction, and 1 to remove the training prior.

    Example:
        >>> model.generate(**batch, logits_processor=[PriorCorrection(prior, ["Is it red?"])])  # doctest: +SKIP
    """

    def __init__(self, prior: AnswerPrior, questions: Sequence[Question | str], strength: float = 0.7) -> None:
        if isinstance(questions, str) or not questions:
            raise ValueError("questions must be a list with one question for each row of the batch")
        if not 0 <= strength < math.inf:
            raise ValueError(f"strength must be finite and not negative, got {strength}")
        self._following = [prior._following(q if isinstance(q, Question) else _question(q)) for q in questions]
        self._strength = strength
        self._prompts: Tensor | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        copies, rest = divmod(len(scores), len(self._following))  # beams, or samples, of each question
        if rest:
            raise ValueError(f"there are {len(self._following)} questions for a batch of {len(scores)} rows")
        if not self._strength:
            return scores
        if self._prompts is None or not input_ids[:, : self._prompts.shape[1]].equal(self._prompts):
            self._prompts = input_ids.clone()  # the first step of a call of `generate`
        scores = scores.masked_fill(scores < scores.amax(1, keepdim=True) + math.log(_PLAUSIBLE), -math.inf)
        for row, tokens in enumerate(input_ids[:, self._prompts.shape[1] :].tolist()):
            if seen := self._following[row // copies].get(tuple(tokens)):
                weights = scores.new_tensor(list(seen.values()))
                scores[row, list(seen)] -= self._strength * (weights / weights.max()).log()
        return scores


def _question(text: str, *answers: str) -> Question:
    return Question(question_id=0, image_id="", text=without_tag(text), answers=tuple(map(str, answers)))
