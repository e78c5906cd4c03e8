"""From questions and pictures to a generative model's batches, and from those to its answers."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cibext._torch import unwrap
from cibext.backbones.families import Generator, Inputs
from cibext.vqa._data.records import Question, fold, picture_name
from cibext.vqa._features.pictures import Pictures
from cibext.vqa._files import digest
from cibext.vqa._messages import SettingError, some
from cibext.vqa._training import sharing, vlm
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.batches import numbered
from cibext.vqa._training.settings import Loading, Settings
from cibext.vqa._training.targets import best_answer
from cibext.vqa._training.tower import Tower, TowerCache, find_tower

IDS = ("image_ids", "question_ids")  # in every batch, and not for the model
_LONGEST_ANSWER = 500  # tokens


class Prompter:
    """A collator whose samples are positions in `questions`. Its batches have labels; `asking` gives them without."""

    def __init__(
        self,
        questions: Sequence[Question],
        pictures: Pictures,
        family: Generator,
        processor: Any,
        config: Any,
        settings: Settings,
        augmenter: Augmenter | None = None,
    ) -> None:
        self.family, self.processor, self.augmenter = family, processor, augmenter or Augmenter()
        self._pictures, self._config, self._settings = pictures, config, settings
        self.prompt = settings.prompt or family.prompt
        if "{question}" not in self.prompt:
            raise SettingError("the prompt has no place for the question", "write that word, in braces, in {prompt}")
        self.positions = pictures._index.locate(list(map(picture_name, questions)))
        self._questions, self._question_ids = questions, numbered(fold(q.text or "") for q in questions)
        tokens = [t.content for t in processor.tokenizer.added_tokens_decoder.values() if len(t.content.strip()) > 2]
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        limit, whole = settings.max_tokens, {q.text or "" for q in questions}
        self._texts = {text: self._plain(text) for text in whole}
        encoded = processor.tokenizer(list(self._texts.values()), add_special_tokens=False)["input_ids"]
        cut = {text: ids[:limit] for text, ids in zip(self._texts, encoded, strict=True) if len(ids) > limit}
        self._texts |= {text: processor.tokenizer.decode(ids) for text, ids in cut.items()}
        lengths = dict(zip(self._texts, map(len, encoded), strict=True))
        self.lengths = [lengths[q.text or ""] for q in questions]
        self.cut = [q.question_id for q in questions if q.text in cut]

    def __len__(self) -> int:
        return len(self._questions)

    def check_answers(self) -> None:
        """An answer is never cut."""
        encoded = self.processor.tokenizer([self._answer(sample) for sample in range(len(self))])["input_ids"]
        if long := [
            q.question_id for q, ids in zip(self._questions, encoded, strict=True) if len(ids) > _LONGEST_ANSWER
        ]:
            raise ValueError(f"{len(long):,} answers are longer than {_LONGEST_ANSWER} tokens (questions {some(long)})")

    def __call__(self, samples: Sequence[int]) -> Inputs:
        return self._batch(samples, [self._answer(sample) for sample in samples])

    def asking(self, samples: Sequence[int]) -> Inputs:
        return self._batch(samples, None)

    def showing(self, positions: Sequence[int]) -> Inputs:
        """Any labelled batch of those pictures."""
        pictures, words = (
            [self._picture(self._pictures.read(position)) for position in positions],
            ["what"] * len(positions),
        )
        return self.family.batch(self.processor, self._config, pictures, words, words)

    def _batch(self, samples: Sequence[int], answers: list[str] | None) -> Inputs:
        change, positions = self.augmenter, [self.positions[sample] for sample in samples]
        pictures = [
            self._picture(change.image(self._pictures.read(p), s)) for p, s in zip(positions, samples, strict=True)
        ]
        texts = [change.text(self._texts[self._questions[sample].text or ""], sample) for sample in samples]
        prompts = [self.prompt.replace("{question}", text) for text in texts]
        batch = self.family.batch(self.processor, self._config, pictures, prompts, answers)
        return batch | {"image_ids": torch.tensor(positions), "question_ids": self._question_ids[list(samples)]}

    def _picture(self, picture: Image.Image) -> Image.Image:
        picture = picture.convert("RGB")
        if size := self._settings.image_size:
            picture.thumbnail((size, size), Image.Resampling.BICUBIC)
        return picture

    def _answer(self, sample: int) -> str:
        return self._plain(best_answer(self._questions[sample], str.strip) or "")

    def _plain(self, text: str) -> str:
        """Users' text, in which nothing reads as a placeholder or as the end of a turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


class Answerer:
    """A model, with its frozen tower's encodings if they can be reused."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self._prompter = model, prompter
        self._cache: TowerCache | None = None
        self.tower: Tower = find_tower(
            unwrap(model), vlm.language_parts(prompter.family, model), self._showing(prompter.positions[:1])
        )

    def reuse_encodings(self, folder: Path | None) -> bool:
        cache = TowerCache(unwrap(self.model), self.tower, self._showing, folder)
        self._cache = cache if cache.works_on(list(dict.fromkeys(self._prompter.positions))[:2]) else None
        return self._cache is not None

    def folder_in(self, shared: Path, pictures: object) -> Path:
        """One for the encodings of any model with this tower, and this way to prepare these pictures."""
        model, prompter = unwrap(self.model), self._prompter
        skipped = tuple(f"{name}." for name in (*vlm.language_parts(prompter.family, model), *self.tower.connectors))
        weights = (
            p.detach().cpu().float().numpy() for name, p in model.named_parameters() if not name.startswith(skipped)
        )
        given = self._showing(prompter.positions[:1]).values()
        key = pictures, prompter.positions, prompter._settings.image_size, self._dtype()
        pixels = (x.cpu().float().numpy().tobytes() for x in given if x.is_floating_point())
        return (
            shared / f"encodings-{digest(chain([repr(key).encode()], pixels, map(np.ndarray.tobytes, weights)))[:12]}"
        )

    def serving(self, batch: Inputs) -> AbstractContextManager[None]:
        return nullcontext() if self._cache is None else self._cache.serving(batch["image_ids"].tolist())

    def answer(self, batch: Inputs, most_tokens: int) -> list[str]:
        with self.serving(batch), self._precision():
            inputs = self._placed({key: value for key, value in batch.items() if key not in IDS})
            texts = self._prompter.family.answer(self.model, self._prompter.processor, inputs, most_tokens)
        return [text.strip() for text in texts]

    def answers(self, prompter: Prompter, loading: Loading, most_tokens: int) -> list[str]:
        """Asked by length, which saves padding, and for BLIP a decoding for each length in a batch."""
        order = sorted(range(len(prompter)), key=prompter.lengths.__getitem__)
        found = sharing.each(order, prompter.asking, lambda batch: self.answer(batch, most_tokens), loading)
        return [answer for _, answer in sorted(zip(order, found, strict=True))]

    def _showing(self, positions: Sequence[int]) -> Inputs:
        return self._placed(self._prompter.showing(positions))

    def _placed(self, batch: Inputs) -> Inputs:
        device, dtype = self.model.device, self._dtype()
        return {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in batch.items()}

    def _dtype(self) -> torch.dtype:
        return min(
            (p.dtype for p in self.model.parameters() if p.is_floating_point()), key=lambda dtype: dtype.itemsize
        )

    def _precision(self) -> AbstractContextManager[Any]:
        """Trained weights are float32 beside a model in half precision."""
        dtype = self._dtype()
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.model.device.type, dtype)
