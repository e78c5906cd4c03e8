"""The answer inside a model's reply: what follows its thinking, and for multiple choice the option's letter."""

import re

from cibext.vqa._data.records import Question

_OPTION = re.compile(r"\(?([A-J])\)?")
_CHOSEN = re.compile(
    r"(?i:(?:the )?(?:correct |final )?(?:answer|option)(?: is)?:?\s+)?"
    r"(?:\(([A-J])\)|([A-J])(?:[.:)](?=\s|$)|(?= *(?:\n|$))))"
)


def final_answer(reply: str) -> str | None:
    """None for a reply that ends while it is still thinking. A chat template may have put `<think>` in the prompt."""
    if "<" not in reply:
        return reply
    _, thought, answer = reply.rpartition("</think>")
    if "<think>" in answer:
        return None
    _, tagged, answer = answer.rpartition("<answer>")
    return answer.partition("</answer>")[0].strip() if thought or tagged else reply


def is_choice(question: Question) -> bool:
    """Whether the true answer is an option's letter."""
    return len(question.answers) == 1 and bool(_OPTION.fullmatch(question.answers[0]))


def chosen_option(answer: str, question: Question) -> str | None:
    """The letter that an answer begins with, as in "B. A square" but not in "A square", spelled as the true one is."""
    found = _CHOSEN.match(answer.replace("*", "").strip())
    return found and re.sub("[A-J]", found[1] or found[2], question.answers[0])
