"""Augmentation that depends on the seed, the epoch and the sample alone, so that a resumed run repeats it."""

from typing import Any

import numpy as np

from cibext.vqa._data import corruptions
from cibext.vqa._training.settings import Settings


class Augmenter:
    """With the default settings it changes nothing."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings = settings or Settings()
        self.changes_text, self.changes_images = bool(settings.drop_words or settings.typos), bool(settings.image_noise)
        self.epoch = 0

    def text(self, text: str, sample: int) -> str:
        if not self.changes_text:
            return text
        rng = self._rng(sample, 0)
        return corruptions.add_typos(
            corruptions.drop_words(text, self._settings.drop_words, rng), self._settings.typos, rng
        )

    def image(self, image: Any, sample: int) -> Any:
        """A picture, or an array of region features."""
        if not self.changes_images:
            return image
        add = corruptions.noisy_features if isinstance(image, np.ndarray) else corruptions.noisy_picture
        return add(image, self._settings.image_noise, self._rng(sample, 1))

    def _rng(self, sample: int, part: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.epoch, sample, part])
