"""What an audit asks. Each probe is all the questions, in order, once for each of its variants."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cibext.vqa._audit.rephrasing import rephrasings
from cibext.vqa._data.corruptions import add_typos, drop_words, on_first_line
from cibext.vqa._data.names import scene_of
from cibext.vqa._data.records import Change, Question, blinded
from cibext.vqa._features.changed import CORRUPTIONS, FEATURE_NOISE
from cibext.vqa._identity import key
from cibext.vqa._messages import SettingError, some, warn

Probes = dict[str, list[Question]]
_SPOILERS = {"typos": partial(add_typos, rate=0.2), "dropped_words": partial(drop_words, rate=0.15)}
PERTURBED = (*_SPOILERS, "rephrased", *CORRUPTIONS, FEATURE_NOISE)  # these keep the answer
NAMES = ("clean", "no_image", "wrong_image", *PERTURBED)


def make(questions: Sequence[Question], *, pixels: bool, names: Collection[str] | None = None, seed: int = 0) -> Probes:
    """Those of `names`, or all, that fit a model that reads `pixels` or features. One that changes nothing is left out.

    What happens to a question depends on `seed` and not on the order of the rows.
    """
    check_names(names)
    unfit = [FEATURE_NOISE] if pixels else CORRUPTIONS
    if wrong := [name for name in names or () if name in unfit]:
        raise SettingError(f"{some(wrong)} cannot be done to {'images' if pixels else 'features'}", "change {probes}")
    probes = {"clean": list(questions)}
    for name in NAMES[1:]:
        if name not in unfit and (names is None or name in names):
            made = _probe(name, questions, seed)
            if any(map(is_changed, made, list(questions) * 3)):
                probes[name] = made
            elif names is not None:
                warn(f"the probe {name} would change none of these questions, and is left out")
    return probes


def check_names(names: Collection[str] | None) -> None:
    if unknown := [name for name in names or () if name not in NAMES]:
        raise SettingError(f"there is no probe {some(unknown)}", f"{{probes}} takes {', '.join(NAMES)}")


def is_changed(question: Question, original: Question) -> bool:
    if question._change or (question.text or "").split() != (original.text or "").split():
        return True
    return scene_of(question) != scene_of(original)


def sample(questions: Sequence[Question], limit: int | None, seed: int = 0) -> list[Question]:
    """The questions about images drawn at random, until there are `limit` or just over."""
    if limit is None or len(questions) <= limit:
        return list(questions)
    keys = [key("audit", seed, scene_of(question)) for question in questions]
    last = sorted(keys)[limit - 1]
    return [question for question, own in zip(questions, keys, strict=True) if own <= last]


def _probe(name: str, questions: Sequence[Question], seed: int) -> list[Question]:
    if name == "no_image":
        return blinded(questions)
    if name == "wrong_image":
        return _with_other_images(questions, seed)
    if name in _SPOILERS:
        return [_asking(q, partial(_spoiled, _SPOILERS[name], seed, scene_of(q))) for q in questions]
    if name == "rephrased":
        return [_asking(q, partial(_rephrased, form)) for form in range(3) for q in questions]
    return [replace(question, _change=Change(name, seed)) for question in questions]


def _asking(question: Question, change: Callable[[str], str]) -> Question:
    return replace(question, text=on_first_line(question.text or "", change))


def _rephrased(form: int, line: str) -> str:
    return rephrasings(line)[form]


def _spoiled(spoil: Callable[..., str], seed: int, scene: str, line: str) -> str:
    """With at least one change, if the words allow any."""
    rng = np.random.default_rng([seed, zlib.crc32(repr((line, scene)).encode())])
    tries = (spoil(line, rng=rng) for _ in range(50))
    return next((text for text in tries if text.split() != line.split()), line)


def _with_other_images(questions: Sequence[Question], seed: int) -> list[Question]:
    """Each image gives way to the next in a shuffled ring."""
    scenes = list(map(scene_of, questions))
    shown = dict(zip(scenes, questions, strict=True))
    ring = sorted(shown, key=partial(key, "audit", seed))
    others = {scene: shown[other] for scene, other in zip(ring, ring[1:] + ring[:1], strict=True)}
    return [
        replace(question, image_id=others[scene].image_id, _embedded=others[scene]._embedded)
        for question, scene in zip(questions, scenes, strict=True)
    ]
