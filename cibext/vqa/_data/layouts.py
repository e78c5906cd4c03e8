"""How each benchmark names its fields. To read another one, add a line to `LAYOUTS`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cibext.vqa._data.cells import filled, first, structure, unpacked
from cibext.vqa._data.records import fold
from cibext.vqa._messages import some

Row = dict[str, Any]

# What a column may be called in any layout, by what it holds. The first one that is filled counts.
COLUMNS = {
    "id": ("question_id", "questionid", "qid", "id"),
    "image": (
        *("image", "image_path", "image_name", "image_file", "file_name", "filename", "img_name", "img_path"),
        *("image_id", "imageid", "img_id", "img", "images"),
    ),
    "question": ("question", "sent", "questions"),
    "answer": ("answers", "answer", "direct_answers", "label"),
    "split": ("split",),
    "group": ("group",),
    "question_type": ("question_type",),
    "answer_type": ("answer_type",),
}
LINKS = ("rephrasing_of", "original_id", "perturbation")
# VQA-Med's files have no header: the columns by their number.
BARE = {2: ("image", "question"), 3: ("image", "question", "answer"), 4: ("image", "category", "question", "answer")}
_RAD_SPLITS = {"freeform": "train", "para": "train", "test_freeform": "test", "test_para": "test"}


class Layout(NamedTuple):
    benchmark: str
    marks: tuple[str, ...] = ()  # the fields that it is recognised by
    columns: Mapping[str, str] = {}  # its own names, used where a row has none of those in COLUMNS
    image: re.Pattern[str] | None = None  # what its images are called, where its fields are not telling
    turns: Callable[[Row], list[Row]] | None = None  # the questions of a record that holds several
    finish: Callable[[Row, Row], Row] | None = None  # changes to the Question's fields, from the row and those
    ids_repeat: bool = False


def without_tag(prompt: str) -> str:
    return prompt.replace("<image>", "").strip()


def _turns(row: Row) -> list[Row]:
    """A question for each turn of the human, with the reply to it."""
    turns, rows = structure(first(row, ("conversations", "messages"))), []
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError(f"a conversation must be a list of turns, not {turns!r:.40}")
    for turn in turns:
        speaker, text = str(first(turn, ("from", "role"))).lower(), first(turn, ("value", "content"))
        if isinstance(text, list):
            text = "\n".join(part["text"] for part in text if isinstance(part, dict) and part.get("text"))
        if speaker in ("human", "user"):
            rows.append(row | {"question": without_tag(text) if isinstance(text, str) else text})
        elif speaker in ("gpt", "assistant") and rows and "answers" not in rows[-1]:
            rows[-1]["answers"] = [] if text is None else [text]
        elif speaker != "system":
            raise ValueError(f"a turn from {some([speaker])} answers no question")
    if not rows:
        raise ValueError("the conversation holds no question")
    return _numbered(rows, COLUMNS["id"])


def parallel(row: Row, ids: Sequence[str], question: str, answer: str) -> list[Row]:
    """A row for each item, where the field `question` holds a list. The field `answer` then has an item for each."""
    if not isinstance(texts := unpacked(row.get(question)), list):
        return [row]
    given = unpacked(row.get(answer))
    answers = [given] * len(texts) if given is None else given
    if len(texts) == 1 and not (isinstance(answers, list) and len(answers) == 1):
        answers = [given]
    if not (isinstance(answers, list) and 0 < len(answers) == len(texts)):
        raise ValueError(f"a list of {len(texts)} questions needs a list of as many answers, not {given!r:.40}")
    return _numbered([row | {question: text, answer: own} for text, own in zip(texts, answers, strict=True)], ids)


def _numbered(rows: list[Row], ids: Sequence[str]) -> list[Row]:
    """The questions of one record get the ids ID#1, ID#2 and so on."""
    name = filled(rows[0], ids)
    if len(rows) == 1 or not name:
        return rows
    return [row | {name: f"{first(row, (name,))}#{number}"} for number, row in enumerate(rows, 1)]


def _llava(row: Row, fields: Row) -> Row:
    return {"question_type": None} if fields.get("question_type") == "default" else {}


def _vqa_rad(row: Row, fields: Row) -> Row:
    phrase_type = fold(str(row["phrase_type"]))
    if phrase_type not in _RAD_SPLITS:
        raise ValueError(f"phrase_type is {row['phrase_type']!r}, not one of {', '.join(_RAD_SPLITS)}")
    extra: Row = {name: fields[name].upper() for name in ("question_type", "answer_type") if name in fields}
    extra["split"] = fields.get("split", _RAD_SPLITS[phrase_type])
    if phrase_type.endswith("para"):
        extra["perturbation"] = "rephrasing"
    if row.get("qid_linked_id") not in (None, "NULL") and "group" not in fields:
        # A link also joins inversions and open/closed conversions. A rephrasing keeps the image and the answer.
        extra["group"] = "|".join(
            [str(row["qid_linked_id"]), str(fields["image_id"]), *map(fold, fields.get("answers", ()))]
        )
    return extra


def _vqa_med(row: Row, fields: Row) -> Row:
    """# parts alternatives. In the test set, which alone has categories, brackets hold an optional part."""
    if len(fields.get("answers", ())) != 1:
        return {}
    answers = [part.strip() for part in fields["answers"][0].split("#") if part.strip()] or [""]
    if "question_type" in fields and fields.get("split", "test") == "test":
        for optional in r"\([^()]*\)", r"[()]":
            answers += [" ".join(re.sub(optional, "", answer).split()) or answer for answer in answers]
    answers = list(dict.fromkeys(answers))
    return {"answers": tuple(answers), "any_answer": len(answers) > 1}


# The first that fits is taken.
LAYOUTS = (
    Layout("vqa-rad", ("phrase_type",), finish=_vqa_rad),
    Layout("llava", ("conversations",), turns=_turns, ids_repeat=True),
    Layout("llava", ("messages",), turns=_turns, ids_repeat=True),
    Layout("pope", ("text", "label"), {"question": "text"}),
    Layout("pope", ("query", "label"), {"question": "query"}),
    Layout("llava", ("text",), {"question": "text", "question_type": "category"}, finish=_llava, ids_repeat=True),
    Layout("slake", ("img_name", "content_type"), {"question_type": "content_type"}),
    Layout("gqa", ("imageid", "types"), {"question_type": "types.detailed", "answer_type": "types.structural"}),
    Layout("gqa", ("imageid", "isbalanced")),
    Layout("textvqa", ("set_name",), {"split": "set_name"}),
    Layout("vizwiz", ("answerable",)),
    Layout("vqa-med", (), {"question_type": "category"}, image=re.compile(r"(?i)\bsynpic\d"), finish=_vqa_med),
    Layout("lxmert", ("sent", "img_id")),
    Layout("vqa-v2", ("question_id", "image_id")),
    Layout("custom"),
)
# Sets in VQA v2's layout, which differ in their links or only in name.
VQA_V2 = ("vqa-v2", "vqa-cp", "vqa-rephrasings", "vqa-p2", "iv-vqa", "cv-vqa", "vqa-ce", "avqa", "advqa", "ok-vqa")
BENCHMARKS = tuple(dict.fromkeys([*VQA_V2, *(layout.benchmark for layout in LAYOUTS)]))
KNOWN = {
    *(name for names in COLUMNS.values() for name in names),
    *(name.partition(".")[0] for layout in LAYOUTS for name in (*layout.marks, *layout.columns.values())),
    *LINKS,
    "qid_linked_id",
}
