"""Answer normalisation and the accuracy of one answer, as the official VQA evaluator of March 2021 defines them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from cibext.vqa.records import Question

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_DIGIT_COMMA = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_NUMBERS = {"none": "0"} | {
    word: str(value)
    for value, word in enumerate(
        ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
    )
}
_CONTRACTED = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't mightn't've must've
    mustn't needn't not've o'clock oughtn't shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll what're
    what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're you've
"""
# The evaluator restores a word that lacks exactly one apostrophe, and has one entry backwards.
_APOSTROPHES = {"somebody'd": "somebodyd"} | {
    word[:i] + word[i + 1 :]: word for word in _CONTRACTED.split() for i, letter in enumerate(word) if letter == "'"
}


@lru_cache(maxsize=1 << 17)
def normalize_answer(answer: str) -> str:
    """The official evaluator's normal form: no punctuation or articles, lower case, digits for number words.

    Example:
        >>> normalize_answer("The Two dogs.")
        '2 dogs'
    """
    answer = _trim(answer)
    delete_all = _DIGIT_COMMA.search(answer)
    table = {
        ord(mark): "" if delete_all or f"{mark} " in answer or f" {mark}" in answer else " "
        for mark in _MARKS
        if mark in answer
    }
    # The evaluator passes re.UNICODE, which is 32, as the count.
    words = _FULL_STOP.sub("", answer.translate(table), count=32).lower().split()
    return " ".join(_NUMBERS.get(w) or _APOSTROPHES.get(w, w) for w in words if w not in ("a", "an", "the"))


def fold(text: str) -> str:
    """Ignores letter case and spacing, and nothing else."""
    return " ".join(text.lower().split())


@lru_cache(maxsize=1 << 17)
def _trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def _leave_one_out(matches: int, total: int) -> float:
    """The mean, over annotators, of min(1, matches among the others / 3)."""
    return (matches * min(3, matches - 1) + (total - matches) * min(3, matches)) / (3 * total)


def _normalized(answer: str, humans: Sequence[str]) -> float:
    return _leave_one_out(list(map(normalize_answer, humans)).count(normalize_answer(answer)), len(humans))


def _official(answer: str, humans: Sequence[str]) -> float:
    if len(set(map(_trim, humans))) > 1:
        return _normalized(answer, humans)
    return _leave_one_out(len(humans) * (_trim(answer) == _trim(humans[0])), len(humans))


METRICS: dict[str, Callable[[str, Question], float]] = {
    "official": lambda answer, question: _official(answer, question.answers),
    "normalized": lambda answer, question: _normalized(answer, question.answers),
    "dvqa": lambda answer, question: min(1.0, question.answers.count(answer) / 3),
    "exact": lambda answer, question: float(fold(answer) in map(fold, question.answers)),
    "soft": lambda answer, question: (question.soft_scores or {}).get(answer, 0.0),
}


def soft_targets(question: Question, *, thirds: bool = False) -> dict[str, float]:
    """Training targets: 0.3 a vote up to 1 (or a third a vote), and vote shares where there are under four answers.

    Answers keep their own spelling, in lower case: the evaluator does not normalise when annotators agree, so a
    model that learnt "t shirt" would score 0 on a unanimous "t-shirt".
    """
    if question.soft_scores is not None:
        return dict(question.soft_scores)
    votes = Counter(map(fold, question.answers))
    if len(question.answers) < 4:
        return {answer: count / max(votes.values()) for answer, count in votes.items()}
    return {answer: min(1.0, count / 3 if thirds else 0.3 * count) for answer, count in votes.items()}
