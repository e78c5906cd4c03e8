"""The record that every benchmark is read into, and the rule that matches image names across files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp")
_SUFFIX = re.compile(rf"(\.({'|'.join(IMAGE_SUFFIXES)}|npz))+$", re.IGNORECASE)
_COCO_PREFIX = re.compile(r"^coco_(train|val|test|test-dev)\d{4}_", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """One question about one image, with whatever its files say about it.

    `answers` holds the human answers. LXMERT-style files have `soft_scores` (answer to 0..1) in their place.
    A rephrased question or an edited image has a `perturbation`, and the id of its original in `original_id`;
    sets that mark no original give rephrasings one `group`.

    Example:
        >>> Question(question_id=1, image_id="cat.jpg", text="What is it?", answers=("cat",)).answers
        ('cat',)
    """

    question_id: int | str
    image_id: int | str
    text: str | None = None
    answers: tuple[str, ...] = ()
    soft_scores: Mapping[str, float] | None = None
    question_type: str | None = None
    answer_type: str | None = None
    original_id: int | str | None = None
    perturbation: str | None = None
    group: str | None = None
    split: str | None = None
    benchmark: str = "custom"


@dataclass(frozen=True, slots=True, kw_only=True)
class Prediction:
    """One row of a results file. `image_id` is needed only where question ids repeat, as in IV-VQA.

    Example:
        >>> Prediction(question_id=1, answer="cat").answer
        'cat'
    """

    question_id: int | str
    answer: str
    image_id: int | str | None = None


@lru_cache(maxsize=1 << 16)
def image_key(name: int | str) -> str:
    """What all spellings of an image share: 42, "000000000042" and "COCO_val2014_000000000042.jpg" give "42"."""
    *folders, stem = _parts(name)
    stem = _COCO_PREFIX.sub("", _SUFFIX.sub("", stem))
    # Not int(): it would accept the underscore of an edited image's id.
    return "/".join([*folders, (stem.lstrip("0") or "0") if stem.isdigit() else stem])


def key_of(question: Question) -> tuple[str, str]:
    """Question ids alone repeat in IV-VQA and CV-VQA, and may in VQA-Rephrasings."""
    return str(question.question_id), image_key(question.image_id)


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few of a list that may be huge, for a message."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _parts(name: int | str) -> list[str]:
    return [part for part in str(name).replace("\\", "/").split("/") if part not in ("", ".")] or [""]


class ImageIndex:
    """Finds a question's image among file names or feature ids, however each side spells it."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names, self.where = names, where
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._by_stem[image_key(name).rpartition("/")[2]].append(position)

    def find(self, image_id: int | str) -> int | None:
        *folders, stem = image_key(image_id).split("/")
        # Either side may name fewer folders, but val/1.jpg is never train/1.jpg.
        found = [
            position
            for position in self._by_stem.get(stem, ())
            if all(a == b for a, b in zip(folders[::-1], _parts(self.names[position])[-2::-1], strict=False))
        ]
        wanted = _parts(image_id)
        same_file = [position for position in found if _parts(self.names[position])[-1] == wanted[-1]]
        same_path = [position for position in same_file if _parts(self.names[position]) == wanted]
        found = same_path or same_file or found
        if len(found) > 1:
            raise ValueError(
                f"{self.where}: image {image_id} is there {len(found)} times, as {some(self.names[p] for p in found)}"
            )
        return found[0] if found else None

    def locate(self, image_ids: Sequence[int | str]) -> list[int]:
        """The position of every image, or an error that lists the absent ones."""
        found = {image_id: self.find(image_id) for image_id in dict.fromkeys(image_ids)}
        present = {image_id: position for image_id, position in found.items() if position is not None}
        if absent := [image_id for image_id in found if image_id not in present]:
            raise ValueError(
                f"{self.where} lacks {len(absent):,} of the {len(found):,} images asked for: {some(absent)} "
                f"(it holds {some(self.names, 2)})"
            )
        return [present[image_id] for image_id in image_ids]
