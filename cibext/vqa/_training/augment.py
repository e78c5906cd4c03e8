"""Augmentation that depends on the seed, the epoch and the sample alone, so that a resumed run repeats it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cibext.vqa._config import Settings
from cibext.vqa._data.corruptions import add_typos, drop_words, noisy_features, noisy_image, on_first_line
from cibext.vqa._data.records import Question
from cibext.vqa._messages import SettingError

Draw = int | None  # the sample whose random changes a row gets; None for a row that stays clean


class Augmenter:
    """With the default settings it changes nothing."""

    def __init__(
        self, settings: Settings | None = None, tokenizer: Any = None, questions: Sequence[Question] = ()
    ) -> None:
        """`tokenizer` and the training `questions` are for splitting words."""
        self._settings = settings = settings or Settings()
        self.splits, self.epoch = bool(settings.split_words), 0
        self.changes_text = bool(settings.drop_words or settings.typos or self.splits)
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.get_vocab() if self.splits else {}
        self._known: dict[int, tuple[str, list[list[int]]]] = {}
        tokens = (token for q in questions for token in tokenizer(q.text or "", add_special_tokens=False)["input_ids"])
        if self.splits and not any(self._cuts(token)[1] for token in tokens):
            raise SettingError("this tokenizer has no subwords to cut the questions into", "leave out {split_words}")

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

    def pieces(self, tokens: list[int], question: str, draw: Draw, room: int) -> list[list[int]]:
        """What each token becomes: itself, or two shorter ones. At most `room` are cut, all of them from `question`."""
        found = [[token] for token in tokens]
        if draw is not None:
            rng, question = self._rng(draw, 2), question.lower()
            for place, (letters, cuts) in enumerate(map(self._cuts, tokens)):
                if room and cuts and letters in question and rng.random() < self._settings.split_words:
                    found[place], room = cuts[rng.integers(len(cuts))], room - 1
        return found

    def _cuts(self, token: int) -> tuple[str, list[list[int]]]:
        """A token's letters, and if there are four or more, the pairs of tokens that spell the same."""
        if token not in self._known:
            decode, ids = self._tokenizer.decode, self._vocabulary
            text, name = decode([token]), self._tokenizer.convert_ids_to_tokens(token) or ""
            letters = text.strip().removeprefix("##").lower()  # WordPiece marks the later pieces of a word
            places = range(1, len(name)) if len(letters) >= 4 and letters.isalpha() else ()
            pairs: Any = [[ids.get(name[:i]), ids.get(mark + name[i:])] for i in places for mark in ("", "##")]
            self._known[token] = letters, [pair for pair in pairs if None not in pair and decode(pair) == text]
        return self._known[token]

    def _rng(self, sample: int, part: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.epoch, sample, part])
