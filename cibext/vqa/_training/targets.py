"""The list of answers that a classifier chooses from, and each question's target over it."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from cibext.vqa._data.records import Question, fold
from cibext.vqa._data.rows import read_json
from cibext.vqa._messages import SettingError, some
from cibext.vqa._scoring.answers import is_vote, normal_form, normalize_answer

Spelling = Callable[[str], str]


def plain_fold(text: str) -> str:
    """Like `fold`, but Unicode's two ways to write an accent differ."""
    return " ".join(text.lower().split())


def soft_targets(question: Question, spell: Spelling = fold, *, thirds: bool = False) -> dict[str, float]:
    """0.3 a vote up to 1 (or a third a vote), and vote shares where there are under four answers.

    Answers keep their own spelling, in lower case: the evaluator does not normalise when annotators agree, so a
    model that learnt "t shirt" would score 0 on a unanimous "t-shirt".
    """
    if question.soft_scores is not None:
        return dict(question.soft_scores)
    votes = Counter(map(spell, question.answers))
    if not is_vote(question):
        return {answer: count / max(votes.values()) for answer, count in votes.items()}
    return {answer: min(1.0, count / 3 if thirds else 0.3 * count) for answer, count in votes.items()}


def best_answer(question: Question, spell: Spelling = fold) -> str | None:
    targets = soft_targets(question, spell)
    return max(targets, key=targets.__getitem__, default=None)


def answer_vocabulary(questions: Sequence[Question], min_count: int | None, spell: Spelling = fold) -> list[str]:
    """The answers that are the best answer to at least `min_count` questions, commonest first."""
    if min_count is None:
        min_count = 9 if len(questions) >= 100_000 else 1
    counts = Counter(best_answer(question, spell) for question in questions)
    if not (answers := [answer for answer, count in counts.most_common() if count >= min_count and answer is not None]):
        raise SettingError(f"no answer occurs {min_count} times", "lower {min_answer_count}")
    return answers


def read_answers(path: Path) -> list[str]:
    """A JSON list of answers (label2ans) or a map from answer to index (ans2label)."""
    answers = read_json(path)
    if isinstance(answers, dict) and set(map(repr, answers.values())) == set(map(repr, range(len(answers)))):
        answers = sorted(answers, key=answers.__getitem__)
    if not (isinstance(answers, list) and answers and all(isinstance(answer, str) for answer in answers)):
        raise ValueError(f"{path}: expected a list of answers, or a map from each answer to its index")
    if repeated := [answer for answer, count in Counter(map(plain_fold, answers)).items() if count > 1]:
        raise ValueError(f"{path} lists {some(map(repr, repeated))} twice")
    return answers


def listed_spelling(answers: Sequence[str], questions: Sequence[Question]) -> Spelling:
    """An answer as a given list has it: as written, or else in normal form.

    For votes that is the evaluator's form, as the CIB authors look theirs up. Elsewhere equal numbers match too.
    """
    form = normalize_answer if any(map(is_vote, questions)) else normal_form
    listed = set(map(fold, answers))
    by_form = {form(fold(answer)): fold(answer) for answer in reversed(answers)}

    def spell(answer: str) -> str:
        written = fold(answer)
        return next((text for text in (written, form(written)) if text in listed), by_form.get(form(written), written))

    return spell


def sparse_targets(
    questions: Sequence[Question], answers: Sequence[str], spell: Spelling = fold, *, thirds: bool = False
) -> list[dict[int, float]]:
    index = {spell(answer): i for i, answer in enumerate(answers)}
    return [
        {
            index[key]: value
            for answer, value in soft_targets(q, spell, thirds=thirds).items()
            if (key := spell(answer)) in index
        }
        for q in questions
    ]
