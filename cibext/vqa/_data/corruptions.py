"""Small random changes to a question, an image or its features."""

import re
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_BESIDE = {key: row[max(i - 1, 0) : i] + row[i + 1 : i + 2] for row in _KEYBOARD for i, key in enumerate(row)}
_FIRST_LINE = re.compile(r"(?:\s|< ?image>)*(.*)")


def on_first_line(text: str, change: Callable[[str], str]) -> str:
    """Changes the question itself. Later lines hold options or instructions, without which the answer might change."""
    found: Any = _FIRST_LINE.match(text)
    line = found[1].rstrip()
    return text[: found.start(1)] + change(line) + text[found.start(1) + len(line) :]


def drop_words(text: str, rate: float, rng: np.random.Generator) -> str:
    """Each word goes with probability `rate`, but never all of them."""
    return " ".join(word for word in text.split() if rng.random() >= rate) or text


def add_typos(text: str, rate: float, rng: np.random.Generator) -> str:
    """With probability `rate`, a word of three or more letters has one swapped, lost, doubled or mistyped."""

    def mistype(word: str) -> str:
        if not word.strip(string.punctuation).isalpha() or len(word) < 3 or rng.random() >= rate:
            return word
        i = rng.choice([i for i, letter in enumerate(word[:-1]) if letter.isalpha()] or [0])
        letter, following = word[i], word[i + 1]
        near = rng.choice(list(_BESIDE.get(letter.lower(), letter)))
        typed = rng.choice([following + letter, following, 2 * letter + following, near + following])
        return word[:i] + typed + word[i + 2 :]

    return " ".join(map(mistype, text.split()))


def noisy_image(image: Image.Image, std: float, rng: np.random.Generator) -> Image.Image:
    """`std` is a fraction of white."""
    values = np.asarray(image)
    noisy = (values + rng.normal(0, 255 * std, values.shape)).clip(0, 255)
    return Image.fromarray(noisy.astype(np.float32) if image.mode == "F" else noisy.round().astype(np.uint8))


def noisy_features(features: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    """`std` is a multiple of the image's own features' standard deviation."""
    return features + std * features.std() * rng.standard_normal(features.shape, np.float32)
