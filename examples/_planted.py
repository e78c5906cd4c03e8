"""The data of study_cib.py: a sample of VQA-Med 2019, as it is and with nuisance planted in its images."""

import hashlib
import random
import string
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

from _study_data import Rows, read
from PIL import Image, ImageDraw, ImageOps

SIZE = 256  # pixels a side
IMAGES = {"train": 240, "validation": 830, "test": 800}  # each has about three questions
FEWER_IMAGES = {"validation": 100, "test": 330}  # planted: the first of those, enough to show a gain of 3 points
# How often a marker is drawn from the image's own answer. Otherwise it is drawn from another image's.
# "agreeing" has the images of validation, with markers as in training.
AGREEMENT = {"train": 0.9, "agreeing": 0.9, "validation": 0.0, "test": 0.0}
_MARKER = 40  # pixels a side
_CORNERS = {"plane": (0, 0), "organ": (SIZE - _MARKER, 0), "modality": (0, SIZE - _MARKER)}
_COLOURS = "red", "lime", "blue", "yellow", "magenta", "cyan", "orange", "purple"


def make_parts(data: Path, planted: bool) -> dict[str, Rows]:
    """Split by image, in an order that looks random. Abnormalities are left out, as most occur only once or twice."""
    by_image = defaultdict(list)
    for row in read(data / "questions.csv"):
        if row["question_type"] in _CORNERS:
            by_image[row["image"]].append(row | {"answer": row["answer"].partition("#")[0].strip()})
    images = iter(sorted(by_image, key=lambda name: hashlib.sha256(name.encode()).digest()))
    names = {part: list(islice(images, count)) for part, count in IMAGES.items()}
    if planted:
        names |= {part: names[part][:count] for part, count in FEWER_IMAGES.items()}
        names["agreeing"] = names["validation"]
    return {part: [row for name in own for row in by_image[name]] for part, own in names.items()}


def load(data: Path, name: str) -> Image.Image:
    with Image.open(data / "images" / name) as image:
        return ImageOps.pad(image.convert("RGB"), (SIZE, SIZE))


def plant(image: Image.Image, rows: Rows, training: Rows, agreement: float) -> Image.Image:
    """Adds random lines and letters, and for each of the image's `rows` a marker whose colour codes an answer."""
    rng, pen = random.Random(rows[0]["image"]), ImageDraw.Draw(image)
    for _ in range(3):
        points = [rng.randrange(SIZE) for _ in range(6)]
        pen.line(points[:4], fill="white", width=2)
        pen.text((points[4], points[5]), "".join(rng.choices(string.ascii_uppercase, k=4)), font_size=16)
    for row in rows:
        answers = [other["answer"] for other in training if other["question_type"] == row["question_type"]]
        ranks = {answer: rank for rank, (answer, _) in enumerate(Counter(answers).most_common())}
        own, other = rng.random() < agreement, rng.choice(answers)
        rank = ranks.get(row["answer"] if own else other, len(ranks))
        x, y = _CORNERS[row["question_type"]]
        pen.rectangle((x, y, x + _MARKER - 1, y + _MARKER - 1), fill=_COLOURS[rank % len(_COLOURS)])
    return image
