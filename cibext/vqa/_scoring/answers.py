"""The accuracy of one answer under each metric. Normalisation is that of the official VQA evaluator of March 2021."""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache

from cibext.vqa._data.layouts import VQA_V2
from cibext.vqa._data.records import Question, fold

_LIKE_VQA_V2 = set(VQA_V2) - {"ok-vqa"}
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_DIGIT_COMMA = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_DECIMAL = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|(?=\.))(?:\.[0-9]+)?(?:e[+-][0-9]{2})?")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0"} | {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}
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
    """Normalises an answer as the official VQA evaluator does before it compares two.

    The result is in lower case, has no punctuation or articles, and has digits for the number words up to ten.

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


@lru_cache(maxsize=1 << 17)
def _trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 17)
def _value(answer: str) -> str:
    """One spelling for equal text and for equal numbers: 3.0 is 3, though 007, a name, is not 7."""
    if not _DECIMAL.fullmatch(answer := unicodedata.normalize("NFC", answer)):
        return answer
    digits = format(Decimal(answer.replace(",", "")), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


@lru_cache(maxsize=1 << 17)
def _folded(answer: str) -> str:
    return _value(fold(answer))


@lru_cache(maxsize=1 << 17)
def _by_value(answer: str, form: Callable[[str], str]) -> str:
    return _value(form(_value(answer)))


def normal_form(answer: str) -> str:
    return _by_value(answer, normalize_answer)


def lenient_form(answer: str) -> str:
    """The normal form, but a number keeps its sign, and option "A" is not an empty answer."""
    if _DECIMAL.fullmatch(plain := fold(answer).removesuffix(".")):
        return _value(plain)
    return normal_form(answer) or plain.strip("(). ")


def is_vote(question: Question) -> bool:
    """The evaluator's formula needs four annotators to reach 1. With fewer, each answer is simply a right one."""
    return len(question.answers) > 3 and not question.any_answer


def _accuracy(answer: str, question: Question, form: Callable[[str], str], *, leave_one_out: bool = True) -> float:
    matches, total = list(map(form, question.answers)).count(form(answer)), len(question.answers)
    if not matches:  # only then by value, so that the evaluator's other results stand
        matches = [_by_value(human, form) for human in question.answers].count(_by_value(answer, form))
    if not is_vote(question):
        return float(matches > 0)
    if not leave_one_out:
        return min(1.0, matches / 3)
    # The mean, over annotators, of min(1, matches among the others / 3).
    return (matches * min(3, matches - 1) + (total - matches) * min(3, matches)) / (3 * total)


@lru_cache(maxsize=1 << 17)
def _textvqa_form(answer: str) -> str:
    """TextVQA's evaluator first deletes commas and question marks, and parts 's from its word."""
    return normalize_answer(re.sub("[,?]", "", answer.lower()).replace("'s", " 's"))


def _normalized(answer: str, question: Question) -> float:
    """lmms-eval scores votes by VQA v2's normalisation on that set, and by TextVQA's on the others."""
    return _in_form(answer, question, normalize_answer if question.benchmark in _LIKE_VQA_V2 else _textvqa_form)


def _in_form(answer: str, question: Question, of_votes: Callable[[str], str]) -> float:
    if question.soft_scores is not None:
        return _soft(answer, question, normal_form)
    return _accuracy(answer, question, of_votes if is_vote(question) else lenient_form)


def _official(answer: str, question: Question) -> float:
    if is_vote(question) and len(set(map(_trim, set(question.answers)))) == 1:
        return _accuracy(answer, question, _trim)
    return _in_form(answer, question, normalize_answer)


def _soft(answer: str, question: Question, form: Callable[[str], str] = _value) -> float:
    return max((v for key, v in (question.soft_scores or {}).items() if form(key) == form(answer)), default=0)


def _yes_no(answer: str, question: Question) -> float:
    """After POPE's evaluator, which reads the first sentence. It takes anything else for a yes, and this does not."""
    words = set(re.findall(r"\w+", answer.lower().strip().partition(".")[0]))
    said = "no" if words & {"no", "not"} else "yes" if "yes" in words else "neither"
    return float(said in map(_folded, question.answers))


def _anls(answer: str, question: Question) -> float:
    """DocVQA's: 1 − edit distance / the longer length, for the closest true answer, and 0 if that is below a half."""
    from rapidfuzz.distance.Levenshtein import distance

    # Its script measures the distance between the folded texts, but their lengths as written, in capitals.
    lengths = (max(len(answer.upper()), len(true.upper()), 1) for true in question.answers)
    best = max(1 - distance(fold(answer), fold(true)) / n for true, n in zip(question.answers, lengths, strict=True))
    return best if best >= 0.5 else 0.0


def _relaxed(answer: str, question: Question) -> float:
    """ChartQA's: a number within 5% of the true one, or else the same text."""
    numbers = filter(None, map(_number, question.answers))
    close = any(abs(_number(answer) - true) / abs(true) <= 0.05 for true in numbers)
    return float(close or _folded(answer) in map(_folded, question.answers))


def _number(answer: str) -> float:
    text = _folded(answer)
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def _items(answer: str) -> set[str]:
    """DAQUAR's answers: items between commas, in any order. 1,000 is one item."""
    return {lenient_form(item) for item in _folded(answer).split(",") if item.strip()}


METRICS: dict[str, Callable[[str, Question], float]] = {
    "official": _official,
    "normalized": _normalized,
    "dvqa": lambda answer, question: _accuracy(answer, question, str, leave_one_out=False),
    "exact": lambda answer, question: float(_folded(answer) in map(_folded, question.answers)),
    "soft": _soft,
    "yes-no": _yes_no,
    "anls": _anls,
    "relaxed": _relaxed,
    "set": lambda answer, question: float(_items(answer) in map(_items, question.answers)),
}
