"""The value of one field: an id, an answer, a list of answers."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

LONGEST_TEXT = 1_000_000  # characters of a question or an answer: several times a long chain of thought
LONGEST_NAME = 4096  # of an image, as of a path. VLMEvalKit's tables hold the image itself there, in base64
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")  # spreadsheets and pandas write 7 as 7.0
# An item, and the gap where numpy leaves out the comma: Python would read ['a' 'b'] as ['ab'].
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[}\d.])(\s+(?=['"{\d-]))?""")
_LIST_OF_TEXT = re.compile(r"""\[\s*['"{]""")


def first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The first of these fields that is filled. A dot in a name goes down into an object."""
    for name in names:
        value = row.get(name)
        if value is None and "." in name:
            outer, _, inner = name.partition(".")
            value = row[outer].get(inner) if isinstance(row.get(outer), dict) else None
        if value is not None and value != []:
            return value
    return None


def filled(row: Mapping[str, Any], names: Sequence[str]) -> str:
    """The name of that field, or "" if none is filled."""
    return next((name for name in names if first(row, (name,)) is not None), "")


def identifier(value: Any, name: str) -> int | str:
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and (written := value.strip()):
        whole = _WHOLE.fullmatch(written)
        return int(whole[1]) if whole else written
    raise ValueError(
        f"{name} is missing" if value is None else f"{name} must be a whole number or text, not {value!r:.40}"
    )


def text(value: str) -> str:
    """JSON can hold half of an emoji, which no tokenizer or file takes. It becomes the replacement character."""
    if len(value) > LONGEST_TEXT:
        raise ValueError(f"a cell holds {len(value):,} characters, and the limit is {LONGEST_TEXT:,}")
    return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def answer(value: Any) -> str:
    if isinstance(value, str):
        return text(value)
    if isinstance(value, dict) and "answer" in value:  # at once, for VQA v2's millions
        return answer(value["answer"])
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value).removesuffix(".0")
    if isinstance(value, dict):
        for name, item in value.items():
            if str(name).strip().lower() == "answer":
                return answer(item)
    raise ValueError(f"an answer must be text or a number, not {value!r:.40}")


def listed(cell: str | None) -> Any:
    """A table's cell under "answers", where square brackets are the only way to write a list."""
    if isinstance(value := structure(cell), str) and value.startswith("[") and "," in value:
        raise ValueError(f"{value!r:.60} is not a readable list of answers; each needs quotes")
    return value


def unpacked(value: Any) -> Any:
    """Text in brackets is just text, unless it is a list of quoted items."""
    return structure(value) if isinstance(value, str) and _LIST_OF_TEXT.match(value) else value


def answers(value: Any) -> tuple[str, ...]:
    if isinstance(value := unpacked(value), dict) and isinstance(
        value.get("answer"), list
    ):  # how `datasets` keeps a list of objects
        value = value["answer"]
    return tuple(map(answer, value)) if isinstance(value, list | tuple) else (answer(value),)


def soft_scores(label: dict[Any, Any]) -> dict[str, float]:
    scores = {str(name): value for name, value in label.items() if value is not None}
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in scores.values()):
        raise ValueError(f"label must map answers to scores from 0 to 1, not {label!r:.60}")
    return {name: float(value) for name, value in scores.items()}


def structure(value: Any) -> Any:
    """The list or object that JSON, Python or numpy wrote into a cell; any other value as it is."""
    if isinstance(value, str) and value.startswith(("[", "{", "('", '("')):
        value = text(value)
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ITEM.sub(lambda found: found[1] + ("," if found[2] else ""), value))
    return value
