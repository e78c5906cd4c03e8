"""Generated scenes of coloured shapes: a seeded VQA task that needs no download.

A scene holds four objects of different shapes and gets one question of each type. Answers are drawn first, from the
part's prior, and the scene is redrawn until it can give them, so the answer distribution per question type is exact.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["ANSWERS", "FEATURE_DIM", "QUESTION_TYPES", "VOCABULARY", "Question", "Scenes", "generate"]

_RGB = {
    "red": (214, 39, 40),
    "green": (44, 160, 44),
    "blue": (31, 95, 210),
    "yellow": (240, 200, 20),
    "purple": (140, 70, 190),
    "black": (30, 30, 30),
}
# Corners, the turn of the first corner from the top, and the radius of every second corner.
_OUTLINES = {
    "circle": (64, 0.0, 1.0),
    "square": (4, 0.125, 1.0),
    "triangle": (3, 0.0, 1.0),
    "diamond": (4, 0.0, 0.6),
    "star": (10, 0.0, 0.42),
    "hexagon": (6, 0.0, 1.0),
}
_COLORS, _SHAPES = tuple(_RGB), tuple(_OUTLINES)
_OBJECTS = 4
_PARTS = ("train", "validation", "test", "test_same_priors")
_MAX_SCENES = 1_000_000  # also the distance between the parts' image ids
_SKEW = 0.85


class _Kind(NamedTuple):
    template: str
    answer_type: str
    answers: tuple[str, ...]  # under changing priors, training favours the first and the test part the last


_KINDS = {
    "what color": _Kind("what color is the {}?", "other", _COLORS),
    "what shape": _Kind("what shape is the {} object?", "other", _SHAPES),
    "is there": _Kind("is there a {}?", "yes/no", ("no", "yes")),
    "how many": _Kind("how many objects are {}?", "number", ("1", "0", "3", "2")),
}


def _words(text: str) -> list[str]:
    return text.replace("?", " ?").split()


FEATURE_DIM = 32
QUESTION_TYPES = tuple(_KINDS)
ANSWERS = (*_COLORS, *_SHAPES, "no", "yes", "0", "1", "2", "3")
VOCABULARY = (
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *sorted({word for kind in _KINDS.values() for word in _words(kind.template.format(""))}),
    *_COLORS,
    *_SHAPES,
)


class Question(NamedTuple):
    """One question about the scene in row `scene` of its `Scenes`."""

    question_id: int
    image_id: int
    scene: int
    text: str
    question_type: str
    answer_type: str
    answer: str


@dataclass(frozen=True)
class Scenes:
    """N scenes of K = 4 objects, and four questions about each."""

    image_ids: list[int]
    features: Tensor  # [N, K, FEATURE_DIM]: a colour code plus a shape code plus noise
    boxes: Tensor  # [N, K, 4]: left, top, right, bottom, from 0 to 1
    objects: list[list[tuple[str, str]]]  # (colour, shape) of each region
    questions: list[Question]

    def tensors(self) -> dict[str, Tensor]:
        """The Q questions as one batch.

        Returns `input_ids` and `attention_mask` [Q, L] (`[CLS] ... [SEP]` in `VOCABULARY`, padded with 0),
        `visual_feats` [Q, K, FEATURE_DIM], `visual_pos` [Q, K, 4], one-hot `targets` [Q, len(ANSWERS)] and
        `image_ids` [Q].
        """
        ids = {word: index for index, word in enumerate(VOCABULARY)}
        rows = [[ids[word] for word in ("[CLS]", *_words(q.text), "[SEP]")] for q in self.questions]
        length = max(map(len, rows))
        input_ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
        scene = torch.tensor([q.scene for q in self.questions])
        return {
            "input_ids": input_ids,
            "attention_mask": (input_ids != 0).long(),
            "visual_feats": self.features[scene],
            "visual_pos": self.boxes[scene],
            "targets": torch.eye(len(ANSWERS))[[ANSWERS.index(q.answer) for q in self.questions]],
            "image_ids": torch.tensor(self.image_ids)[scene],
        }

    def draw(self, scene: int, *, size: int = 256) -> Image:
        """The scene in row `scene` as a square RGB picture. Needs Pillow."""
        from PIL import Image, ImageDraw

        side = 4 * size  # drawn large and reduced, for smooth edges
        picture = Image.new("RGB", (side, side), (245, 245, 245))
        for (color, shape), box in zip(self.objects[scene], (self.boxes[scene] * side).tolist(), strict=True):
            corners, turn, inner = _OUTLINES[shape]
            x, y, radius = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, (box[2] - box[0]) / 2
            polar = [(math.tau * (turn + i / corners), radius * (inner if i % 2 else 1)) for i in range(corners)]
            points = [(x + r * math.sin(angle), y - r * math.cos(angle)) for angle, r in polar]
            ImageDraw.Draw(picture).polygon(points, fill=_RGB[color])
        return picture.reduce(4)


def generate(
    scenes: int, *, part: str = "train", changing_priors: bool = False, noise: float = 0.1, seed: int = 0
) -> Scenes:
    """Generate `scenes` scenes with four questions each. Parts share no scene and no id.

    `part` is "train", "validation", "test" or "test_same_priors". Ordinarily every answer of a question type is equally
    likely. With `changing_priors`, as in VQA-CP, one answer per type takes 85% of "train" and "test_same_priors" and
    another 85% of "test"; "validation" stays uniform, so that tuning on it reveals nothing of the test priors.
    `noise` is the standard deviation added to each feature; the colour and shape codes are orthogonal unit vectors.

    >>> data = generate(100, part="test")
    >>> tuple(data.features.shape), len(data.questions)
    ((100, 4, 32), 400)
    """
    if part not in _PARTS:
        raise ValueError(f"part must be one of {_PARTS}, got {part!r}")
    if not 1 <= scenes <= _MAX_SCENES:
        raise ValueError(f"scenes must be from 1 to {_MAX_SCENES:,}, got {scenes}")
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be finite and not negative, got {noise}")
    rng = random.Random(f"{seed} {part} {changing_priors}")
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    priors = {name: _prior(len(kind.answers), part, changing_priors) for name, kind in _KINDS.items()}

    image_ids = [_PARTS.index(part) * _MAX_SCENES + scene for scene in range(scenes)]
    objects, questions = [], []
    for scene, image_id in enumerate(image_ids):
        answers = {name: rng.choices(kind.answers, priors[name])[0] for name, kind in _KINDS.items()}
        found, subjects = _scene_giving(answers, rng)
        objects.append(found)
        for number, (name, kind) in enumerate(_KINDS.items()):
            text = kind.template.format(subjects[name])
            questions.append(
                Question(image_id * 10 + number, image_id, scene, text, name, kind.answer_type, answers[name])
            )

    codes = _codes()
    names = (*_COLORS, *_SHAPES)
    features = codes[torch.tensor([[[names.index(word) for word in one] for one in row] for row in objects])].sum(2)
    features += noise * torch.randn(features.shape, generator=generator)
    return Scenes(image_ids, features, _boxes(scenes, generator), objects, questions)


def _prior(count: int, part: str, changing: bool) -> list[float]:
    if not changing or part == "validation":
        return [1 / count] * count
    prior = [_SKEW] + [(1 - _SKEW) / (count - 1)] * (count - 1)
    return prior[::-1] if part == "test" else prior


def _scene_giving(answers: dict[str, str], rng: random.Random) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """A scene and, per question type, a word to ask about that has the wanted answer."""
    while True:
        colors, shapes = rng.choices(_COLORS, k=_OBJECTS), rng.sample(_SHAPES, _OBJECTS)
        objects = list(zip(colors, shapes, strict=True))
        subjects = {
            "what color": [s for c, s in objects if c == answers["what color"]],
            "what shape": [c for c, s in objects if s == answers["what shape"] and colors.count(c) == 1],
            "is there": [s for s in _SHAPES if (s in shapes) == (answers["is there"] == "yes")],
            "how many": [c for c in _COLORS if colors.count(c) == int(answers["how many"])],
        }
        if all(subjects.values()):
            return objects, {name: rng.choice(words) for name, words in subjects.items()}


def _codes() -> Tensor:
    """Orthonormal rows of a Hadamard matrix, one per colour and shape: dense, and exact on every machine."""
    rows = range(1, 1 + len(_COLORS) + len(_SHAPES))
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(FEATURE_DIM)] for row in rows]
    return torch.tensor(signs) / math.sqrt(FEATURE_DIM)


def _boxes(scenes: int, generator: torch.Generator) -> Tensor:
    """Squares in different cells of a 3 × 3 grid, so that none overlap."""
    cell = torch.rand(scenes, 9, generator=generator).argsort(dim=1)[:, :_OBJECTS]
    side = 0.6 + 0.3 * torch.rand(scenes, _OBJECTS, 1, generator=generator)
    corner = torch.stack([cell % 3, cell // 3], -1) + (1 - side) * torch.rand(scenes, _OBJECTS, 2, generator=generator)
    return torch.cat([corner, corner + side], -1) / 3
