"""The rule that matches an image's name across tables, folders and feature files."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cibext.vqa._data.records import Question, image_name
from cibext.vqa._messages import some

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
EDITED_IMAGE = re.compile(r"\d{12}_\d{12}")  # IV-VQA and CV-VQA
_COCO_PREFIX = re.compile(r"^coco_(train|val|test|test-dev)\d{4}_", re.IGNORECASE)

_Folders = tuple[str, ...]


class _Name(NamedTuple):
    folders: _Folders
    key: str  # without extension, COCO's prefix and leading zeros
    stem: str  # without extension
    file: str  # for a COCO image, its key: the id alone says which image it is


@lru_cache(maxsize=1 << 17)
def _parse(name: int | str) -> _Name:
    parts = unicodedata.normalize("NFC", str(name)).replace("\\", "/").split("/")
    *folders, file = [part for part in parts if part not in ("", ".")] or [""]
    stem = file
    for _ in range(3):  # "1.jpg.npz"
        if (split := os.path.splitext(stem))[1].lower() in (*IMAGE_SUFFIXES, ".npz"):
            stem = split[0]
    bare = _COCO_PREFIX.sub("", stem)
    key = (bare.lstrip("0") or "0") if bare.isdigit() else bare  # not int(), which accepts an edited image's underscore
    return _Name(tuple(folders), key, stem, file if bare == stem else key)


def image_key(name: int | str) -> str:
    """What all spellings of an image share: 42, "000000000042" and "COCO_val2014_000000000042.jpg" give "42"."""
    parsed = _parse(name)
    return "/".join([*parsed.folders, parsed.key])


def scene_of(question: Question) -> str:
    """Equal for all questions that may be about one image, or about edits of it."""
    if question._embedded:
        return question._embedded.digest
    key = image_key(question.image_id) or f"question {question.question_id}"
    return image_key(key.partition("_")[0]) if question.perturbation == "edit" else key


def identity(name: int | str) -> tuple[_Folders, str]:
    """Equal for two names only if they are surely one image: 7.jpg is not 7.png, nor 007.jpg."""
    parsed = _parse(name)
    return parsed.folders, parsed.file


def same_image(first: int | str, second: int | str) -> bool:
    """Whether two names may be one image. Either may name fewer folders, but val/1.jpg is never train/1.jpg."""
    a, b = _parse(first), _parse(second)
    return a.key == b.key and all(x == y for x, y in zip(a.folders[::-1], b.folders[::-1], strict=False))


class ImageIndex:
    """Finds a question's image among file names or feature ids, however each side spells it.

    `paths` are the files that the names stand for, where there are such.
    """

    def __init__(self, names: Sequence[str], where: str, paths: Sequence[Path] = ()) -> None:
        self.names, self.where, self._paths = names, where, paths
        self._found: dict[int | str, int | None] = {}
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._in: dict[tuple[_Folders, str], list[int]] = defaultdict(list)  # by all of a name's folders
        self._under: dict[tuple[_Folders, str], list[int]] = defaultdict(list)  # by its last few
        for position, name in enumerate(names):
            folders, key, *_ = _parse(name)
            self._exact[name].append(position)
            self._in[folders, key].append(position)
            for start in range(len(folders) + 1):
                self._under[folders[start:], key].append(position)

    def find(self, image_id: int | str) -> int | None:
        if image_id not in self._found:
            self._found[image_id] = self._search(image_id)
        return self._found[image_id]

    def of(self, questions: Sequence[Question]) -> list[int]:
        """The position of each question's image."""
        return self.locate(list(map(image_name, questions)))

    def locate(self, image_ids: Sequence[int | str]) -> list[int]:
        """The position of every image. Absent ones are an error, and so are two images that lead to one entry."""
        found = {image_id: self.find(image_id) for image_id in dict.fromkeys(image_ids)}
        present = {image_id: position for image_id, position in found.items() if position is not None}
        if absent := [image_id for image_id in found if image_id not in present]:
            raise ValueError(
                f"{self.where} lacks {len(absent):,} of the {len(found):,} images asked for: {some(absent)} "
                f"(it holds {some(self.names, 2)})"
            )
        claims: dict[tuple[int, str], tuple[object, int | str]] = {}
        for image_id, position in present.items():
            name = _parse(image_id)
            traits: dict[str, object] = {"file": name.file.lower()} if name.file not in (name.stem, name.key) else {}
            if name.folders or traits:  # a bare id says too little to contradict another name
                traits["folders"] = self._ignored(name, position)
            for trait, value in traits.items():
                first_value, first = claims.setdefault((position, trait), (value, image_id))
                if first_value != value:
                    raise ValueError(
                        f"{self.where} has one image, {some([self.names[position]])}, "
                        f"for two different names: {some([first, image_id])}"
                    )
        return [present[image_id] for image_id in image_ids]

    def _search(self, image_id: int | str) -> int | None:
        name = _parse(image_id)
        found = self._exact.get(str(image_id)) or self._under.get((name.folders, name.key), [])
        folders = name.folders[-100:]  # no file lies deeper
        for start in range(1, len(folders) + 1):  # as few leading folders ignored as may be
            found = found or self._in.get((folders[start:], name.key), [])
        for fits in (
            lambda position: not self._ignored(name, position),
            lambda position: _parse(self.names[position]).stem == name.stem,
            lambda position: _parse(self.names[position]).file == name.file,
            lambda position: _parse(self.names[position]) == name,
        ):
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        if len(found) > 1 and self._paths:
            found = list({self._paths[position].resolve(): position for position in found}.values())
        if len(found) > 1:
            places = some((self._paths or self.names)[position] for position in found)
            raise ValueError(f"{self.where}: image {some([image_id])} is there {len(found)} times, as {places}")
        if found and self._paths and self._ignored(name, found[0]):
            self._refuse_namesake(str(image_id), self._paths[found[0]])
        return found[0] if found else None

    def _ignored(self, name: _Name, position: int) -> _Folders:
        """The leading folders of `name` that are not those of the entry."""
        if not name.folders:
            return ()
        folders = _parse(os.path.abspath(self._paths[position]) if self._paths else self.names[position]).folders
        if folders[-len(name.folders) :] == name.folders:
            return ()
        return name.folders[: len(name.folders) - len(_parse(self.names[position]).folders)]

    def _refuse_namesake(self, name: str, path: Path) -> None:
        """test/1.png is not train/1.png, if it lies next door and is another image."""
        for folder in Path(os.path.abspath(path)).parents:
            if os.path.isfile(other := folder / name.replace("\\", "/")):
                if not filecmp.cmp(other, path, shallow=False):
                    raise ValueError(
                        f"image {some([name])} is {some([other])}, outside {self.where}, "
                        f"which holds another image of that name: {some([path])}"
                    )
                return
