"""Generated scenes of coloured shapes: a seeded VQA task that needs no download.

A scene holds four objects, all of different colours and shapes, each small or large and marked with up to three dots.
It gets four questions, about a colour, a shape, a size and a number of dots, and each is about a different object. The
answers are drawn first, with the frequencies of the scene's split, and the scene is built to fit them. As with
photographs, a question names something that many other scenes lack.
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
    "orange": (255, 127, 14),
    "pink": (245, 140, 190),
}
# Corners, the turn of the first corner from the top, and the radius of every second corner.
_OUTLINES = {
    "circle": (64, 0.0, 1.0),
    "square": (4, 0.125, 1.0),
    "triangle": (3, 0.0, 1.0),
    "diamond": (4, 0.0, 0.6),
    "star": (10, 0.0, 0.5),
    "hexagon": (6, 0.0, 1.0),
    "pentagon": (5, 0.0, 1.0),
    "sun": (24, 0.0, 0.7),
}
_COLORS, _SHAPES = tuple(_RGB), tuple(_OUTLINES)
_SIZES, _DOTS = ("small", "large"), ("0", "1", "2", "3")
_ATTRIBUTES = (_COLORS, _SHAPES, _SIZES, _DOTS)  # question type k asks for attribute k
_OBJECTS = 4
_PARTS = ("train", "validation", "test", "test_same_priors")
_MAX_SCENES = 1_000_000  # also the distance between the parts' image ids
_SKEW = 0.65


class _Kind(NamedTuple):
    template: str
    answer_type: str
    answers: tuple[str, ...]  # under changing priors, training favours the first and the test part the last


_KINDS = {
    "what color": _Kind("what color is the {shape}?", "other", _COLORS),
    "what shape": _Kind("what shape is the {color} object?", "other", _SHAPES),
    "is the": _Kind("is the {color} object large?", "yes/no", ("no", "yes")),
    "how many": _Kind("how many dots has the {shape}?", "number", _DOTS),
}


def _words(text: str) -> list[str]:
    return text.replace("?", " ?").split()


FEATURE_DIM = 32  # the width of a region's features
QUESTION_TYPES = tuple(_KINDS)  # the first two words of each kind of question
ANSWERS = (*_COLORS, *_SHAPES, "no", "yes", *_DOTS)  # every answer, in the order of the targets
VOCABULARY = (
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *sorted({word for kind in _KINDS.values() for word in _words(kind.template.format(shape="", color=""))}),
    *_COLORS,
    *_SHAPES,
)  # the tokens, in the order of their ids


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
    features: Tensor  # `[N, K, FEATURE_DIM]`: the sum of one code per attribute, plus noise
    boxes: Tensor  # `[N, K, 4]`: left, top, right, bottom, from 0 to 1
    objects: list[list[tuple[str, ...]]]  # (colour, shape, size, dots) of each region
    questions: list[Question]

    def tensors(self) -> dict[str, Tensor]:
        """All Q questions as one batch, with these keys:

        - `input_ids` and `attention_mask`, `[Q, L]`: `[CLS] ... [SEP]` as ids in `VOCABULARY`, padded with 0.
        - `visual_feats`, `[Q, K, FEATURE_DIM]`, and `visual_pos`, `[Q, K, 4]`: the regions of the question's scene.
        - `targets`, `[Q, len(ANSWERS)]`: the true answer, one-hot.
        - `image_ids`, `[Q]`.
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
        """The scene in row `scene` as a square RGB image, `size` pixels a side. Needs Pillow."""
        from PIL import Image, ImageDraw

        side = 4 * size  # drawn large and reduced, for smooth edges
        image = Image.new("RGB", (side, side), (245, 245, 245))
        pen = ImageDraw.Draw(image)
        for (color, shape, _, dots), box in zip(self.objects[scene], (self.boxes[scene] * side).tolist(), strict=True):
            x, y, radius = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, (box[2] - box[0]) / 2
            pen.polygon(_outline(x, y, radius, *_OUTLINES[shape]), fill=_RGB[color])
            for centre in _outline(x, y, 0.24 * radius if int(dots) > 1 else 0, int(dots)):
                pen.polygon(_outline(*centre, 0.12 * radius, 16), fill="white")
        return image.reduce(4)


def generate(
    scenes: int, *, part: str = "train", changing_priors: bool = False, noise: float = 0.1, seed: int = 0
) -> Scenes:
    """Generates scenes with four questions each.

    Args:
        scenes: The number of scenes.
        part: The split: `"train"`, `"validation"`, `"test"` or `"test_same_priors"`. Splits share no scene and no id.
        changing_priors: Give the splits different answer frequencies, as VQA-CP does. One answer of each question type
            is then right for 65% of the questions in `"train"` and `"test_same_priors"`, and another for 65% of those
            in `"test"`. `"validation"` stays uniform, so that tuning on it reveals nothing of the test's frequencies.
            By default, all answers of a question type are equally likely in every split.
        noise: The standard deviation of the noise on each feature. For scale, a region's features are the sum of one
            unit vector for each of its attributes, and those vectors are orthogonal.
        seed: The same seed and arguments give the same scenes.

    Example:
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
    priors = [_prior(len(kind.answers), part, changing_priors) for kind in _KINDS.values()]

    image_ids = [_PARTS.index(part) * _MAX_SCENES + scene for scene in range(scenes)]
    objects, questions = [], []
    for scene, image_id in enumerate(image_ids):
        answers = [rng.choices(range(len(prior)), prior)[0] for prior in priors]
        subjects = _objects_giving(answers, rng)
        objects.append(rng.sample(subjects, _OBJECTS))
        for k, (name, kind) in enumerate(_KINDS.items()):
            text = kind.template.format(color=subjects[k][0], shape=subjects[k][1])
            answer = kind.answers[answers[k]]
            questions.append(Question(image_id * 10 + k, image_id, scene, text, name, kind.answer_type, answer))

    names = [name for values in _ATTRIBUTES for name in values]
    attributes = torch.tensor([[[names.index(name) for name in one] for one in row] for row in objects])  # [N, K, 4]
    features = _codes(len(names))[attributes].sum(dim=2)
    features += noise * torch.randn(features.shape, generator=generator)
    boxes = _boxes(attributes[..., 2] == names.index("large"), generator)
    return Scenes(image_ids, features, boxes, objects, questions)


def _prior(count: int, part: str, changing: bool) -> list[float]:
    if not changing or part == "validation":
        return [1 / count] * count
    prior = [_SKEW] + [(1 - _SKEW) / (count - 1)] * (count - 1)
    return prior[::-1] if part == "test" else prior


def _objects_giving(answers: list[int], rng: random.Random) -> list[tuple[str, ...]]:
    """Four objects, the k-th of which has value number `answers[k]` of attribute k. All else is uniform."""
    columns = []
    for k, values in enumerate(_ATTRIBUTES):
        answer = values[answers[k]]
        if values in (_COLORS, _SHAPES):  # questions name objects by these, so none may repeat
            others = rng.sample([value for value in values if value != answer], _OBJECTS - 1)
        else:
            others = rng.choices(values, k=_OBJECTS - 1)
        columns.append([*others[:k], answer, *others[k:]])
    return list(zip(*columns, strict=True))


def _codes(count: int) -> Tensor:
    """Orthonormal rows of a Hadamard matrix: dense, and exact on every machine."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(FEATURE_DIM)] for row in range(1, count + 1)]
    return torch.tensor(signs) / math.sqrt(FEATURE_DIM)


def _boxes(large: Tensor, generator: torch.Generator) -> Tensor:
    """Squares in different cells of a 3 × 3 grid, so that none overlap."""
    cell = torch.rand(len(large), 9, generator=generator).argsort(dim=1)[:, :_OBJECTS]
    side = torch.where(large, 0.95, 0.55)[..., None]
    shift = (1 - side) * torch.rand(*large.shape, 2, generator=generator)
    corner = torch.stack([cell % 3, cell // 3], dim=-1) + shift
    return torch.cat([corner, corner + side], dim=-1) / 3


def _outline(
    x: float, y: float, radius: float, corners: int, turn: float = 0.0, inner: float = 1.0
) -> list[tuple[float, float]]:
    polar = [(math.tau * (turn + i / corners), radius * (inner if i % 2 else 1)) for i in range(corners)]
    return [(x + r * math.sin(angle), y - r * math.cos(angle)) for angle, r in polar]
