"""Augmentation that depends on the seed, the epoch and the sample alone, so that a resumed run repeats it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cibext.vqa._config import Settings
from cibext.vqa._data.corruptions import add_typos, drop_words, noisy_features, noisy_image, on_first_line
from cibext.vqa._data.records import Question
from cibext.vqa._messages import SettingError
from cibext.vqa._training.split_words import Cutting, Splitter

Draw = int | None  # the sample whose random changes a row gets; None for a row that stays clean


class Augmenter:
    """With the default settings it changes nothing."""

    def __init__(
        self, settings: Settings | None = None, tokenizer: Any = None, questions: Sequence[Question] = ()
    ) -> None:
        """`tokenizer` and the training `questions` are for splitting words."""
        self._settings = settings = settings or Settings()
        self.epoch, self.changes_text = 0, bool(settings.drop_words or settings.typos or settings.split_words)
        self.splitter = Splitter(tokenizer, settings.split_words) if settings.split_words else None
        if self.splitter and not any(self.splitter.can_cut(question.text or "") for question in questions):
            fault = "this tokenizer has no subwords to cut the questions into"
            raise SettingError(fault, "leave out {split_words}", candidate="name a sweep's candidates with {}")

    def views(self, samples: Sequence[int]) -> tuple[list[int], list[Draw]]:
        """Each row's sample and draw. For consistency training, the clean rows come first and then the same changed."""
        clean = [] if self._settings.consistency is None else samples
        return [*clean, *samples], [*(None for _ in clean), *samples]

    def text(self, text: str, draw: Draw) -> str:
        rates = self._settings
        if draw is None or not (rates.drop_words or rates.typos):
            return text
        rng = self._rng(draw, 0)
        return on_first_line(text, lambda line: add_typos(drop_words(line, rates.drop_words, rng), rates.typos, rng))

    def image(self, image: Any, draw: Draw) -> Any:
        """An image, or an array of region features."""
        if draw is None or not self._settings.image_noise:
            return image
        add = noisy_features if isinstance(image, np.ndarray) else noisy_image
        return add(image, self._settings.image_noise, self._rng(draw, 1))

    def cutting(self, question: str, draw: Draw, room: int) -> Cutting:
        return Cutting(question, None if draw is None else self._rng(draw, 2), room)

    def _rng(self, sample: int, part: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.epoch, sample, part])
