"""Where a chat template's turns begin, learned by rendering a few conversations with it."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

# They differ at both ends, and so show which of the template's tokens merge with the words beside them.
_QUESTIONS, _ANSWERS = ("What is it?", "name it", "3 or 4."), ("Yes.", "a cat", "4", "(B)")
_Ids = list[int]


class Template(NamedTuple):
    to_answer: _Ids  # the tokens between a question and its answer
    to_question: _Ids  # between an answer and the next question; empty if the template has no second turn
    closing: int  # how many of those still belong to the answer's turn


def read_template(processor: Any) -> Template | None:
    """None if the processor or tokenizer has no chat template, or one that marks no answer."""
    if not getattr(processor, "chat_template", None):
        return None
    tokenizer = getattr(processor, "tokenizer", processor)

    def render(turns: tuple[str, ...], in_parts: bool, prompt: bool = False) -> str:
        contents = [[{"type": "text", "text": text}] if in_parts else text for text in turns]
        messages = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
        try:
            return processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        except Exception:  # a template may raise anything; without it, the labels must say where the question is
            return ""

    # Some templates take a message as a list of parts, and others as a string: they drop a list, or print it.
    sample = render(_QUESTIONS[:1], in_parts=True)
    in_parts = _QUESTIONS[0] in sample and not re.search("""['"]type['"]: """, sample)

    def ids(*turns: str, prompt: bool = False) -> _Ids:
        return tokenizer(render(turns, in_parts, prompt), add_special_tokens=False)["input_ids"]

    def before_answer(question: str) -> _Ids:
        # The last two drop what a template adds to some answers only, such as an empty thought.
        versions = [ids(question, answer) for answer in _ANSWERS]
        versions += [ids(question, "no", "why", "so"), ids(question, prompt=True)]
        return _prefix(version for version in versions if version)

    to_answer = _suffix(map(before_answer, _QUESTIONS))
    if not to_answer or before_answer(_QUESTIONS[0]) == before_answer(_QUESTIONS[1]):
        return None
    to_question = _suffix(_prefix(ids("what", answer, q, prompt=True) for q in _QUESTIONS) for answer in _ANSWERS)
    ending = _suffix(ids("what", answer) for answer in _ANSWERS)
    if len(text := tokenizer.decode(to_question)) > len(text.rstrip(" ")):
        to_question = to_question[:-1]  # the space before a text is absent before an image
    return Template(to_answer, to_question, len(_prefix([to_question, ending])))


def _prefix(rows: Iterable[_Ids]) -> _Ids:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


def _suffix(rows: Iterable[_Ids]) -> _Ids:
    return _prefix(row[::-1] for row in rows)[::-1]
