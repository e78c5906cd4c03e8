"""From questions and images to a generative model's batches, and from those to its answers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from cibext._torch import unwrap
from cibext._trainer import Term
from cibext.vqa._config import Asking, Loading
from cibext.vqa._data.records import Question, fold, numbered
from cibext.vqa._families import Generator, Inputs, Rescore
from cibext.vqa._features.image_files import ImageFiles
from cibext.vqa._identity import digest, key
from cibext.vqa._messages import SettingError, is_main, some, warn
from cibext.vqa._training import sharing
from cibext.vqa._training.augment import Augmenter, Draw
from cibext.vqa._training.generative import vlm
from cibext.vqa._training.generative.tower import TowerCache, find_tower
from cibext.vqa._training.targets import best_answer

_LONGEST_ANSWER = 500  # tokens


class Prompter:
    """A collator whose samples are positions in `questions`. Its batches have labels; `asking` gives them without."""

    def __init__(
        self,
        images: ImageFiles,
        family: Generator,
        processor: Any,
        config: Any,
        settings: Asking,
        max_tokens: int,
        questions: Sequence[Question],
        augmenter: Augmenter | None = None,
    ) -> None:
        self.family, self.processor, self.augmenter = family, processor, augmenter or Augmenter()
        self._images, self._config, self.settings, self._max_tokens = images, config, settings, max_tokens
        self.prompt = settings.prompt or family.prompt
        if "{question}" not in self.prompt:
            raise SettingError("the prompt has no place for the question", "write that word, in braces, in {prompt}")
        self.positions = images._index.of(questions)
        self._questions, self._question_ids = questions, torch.tensor(numbered(fold(q.text or "") for q in questions))
        tokens = [t.content for t in processor.tokenizer.added_tokens_decoder.values() if len(t.content.strip()) > 2]
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._texts = {text: self._plain(text) for text in {q.text or "" for q in questions}}
        encoded = processor.tokenizer(list(self._texts.values()), add_special_tokens=False)["input_ids"]
        cut = {text: ids[:max_tokens] for text, ids in zip(self._texts, encoded, strict=True) if len(ids) > max_tokens}
        self._texts |= {text: processor.tokenizer.decode(ids) for text, ids in cut.items()}
        lengths = dict(zip(self._texts, map(len, encoded), strict=True))
        self.lengths = [lengths[q.text or ""] for q in questions]
        self._cut = [q.question_id for q in questions if q.text in cut]

    def check_questions(self, *, may_cut: bool) -> None:
        """The end of a long question often holds its options."""
        which = f"{self._max_tokens} tokens ({some(self._cut)})"
        if self._cut and not may_cut:
            fault = f"{len(self._cut):,} questions are longer than {which}"
            raise SettingError(fault, max_tokens="give {}: a larger number to keep them whole, or that one to cut them")
        if self._cut and is_main():
            warn(f"{len(self._cut):,} questions are cut to {which}")

    def check_answers(self) -> None:
        """An answer is never cut."""
        encoded = self.processor.tokenizer(list(map(self._answer, range(len(self._questions)))))["input_ids"]
        if long := [self._questions[i].question_id for i, ids in enumerate(encoded) if len(ids) > _LONGEST_ANSWER]:
            raise ValueError(f"{len(long):,} answers are longer than {_LONGEST_ANSWER} tokens (questions {some(long)})")

    def __call__(self, samples: Sequence[int]) -> Inputs:
        samples, draws = self.augmenter.views(samples)
        return self._batch(samples, draws, [self._answer(sample) for sample in samples])

    def asking(self, samples: Sequence[int]) -> Inputs:
        return self._batch(samples, [None] * len(samples), None)

    def showing(self, positions: Sequence[int]) -> Inputs:
        """Any labelled batch of those images."""
        images, words = [self._shrunk(self._images.read(p)) for p in positions], ["what"] * len(positions)
        return self.family.batch(self.processor, self._config, images, words, words)

    def _batch(self, samples: Sequence[int], draws: Sequence[Draw], answers: list[str] | None) -> Inputs:
        change, positions = self.augmenter, [self.positions[sample] for sample in samples]
        images = list(map(self._shrunk, map(change.image, map(self._images.read, positions), draws)))
        texts = list(map(change.text, (self._texts[self._questions[sample].text or ""] for sample in samples), draws))
        prompts = [self.prompt.replace("{question}", text) for text in texts]
        batch = self.family.batch(self.processor, self._config, images, prompts, answers)
        if change.splitter and answers is not None:
            rooms = (self._max_tokens - len(self.processor.tokenizer.tokenize(text)) for text in texts)
            batch |= change.splitter.batch(batch, list(map(change.cutting, texts, draws, rooms)))
        return batch | {"image_ids": torch.tensor(positions), "question_ids": self._question_ids[list(samples)]}

    def spelt(self, answer: str) -> list[int]:
        """The tokens that a model is taught for an answer."""
        return self.family.answer_ids(self.processor, self._plain(answer))

    def _shrunk(self, image: Image.Image) -> Image.Image:
        image = image.convert("RGB")
        if size := self.settings.image_size:
            image.thumbnail((size, size), Image.Resampling.BICUBIC)
        return image

    def _answer(self, sample: int) -> str:
        return self._plain(best_answer(self._questions[sample], str.strip) or "")

    def _plain(self, text: str) -> str:
        """Users' text, in which nothing reads as a placeholder or as the end of a turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


class Answerer(Term):
    """A model, with its frozen tower's encodings if they can be reused. As a `Term` it serves them in training too."""

    own_keys = ("image_ids", "question_ids")  # in every batch, and not for the model

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self._prompter = model, prompter
        self._cache: TowerCache | None = None
        language = vlm.language_parts(prompter.family, model)
        self.tower = find_tower(unwrap(model), language, self._showing(prompter.positions[:1]))

    def reuse_encodings(self, digests: Mapping[int, str], folder: Path | None, precision: str) -> bool:
        """`digests` are of the images, by position. Any model with this tower can share the encodings in `folder`."""
        own = folder and folder / f"encodings-{self._encoder(precision)[:12]}"
        path_of = (lambda position: own / f"{digests[position]}.safetensors") if own else None
        cache = TowerCache(unwrap(self.model), self.tower, self._showing, path_of)
        self._cache = cache if cache.works_on(list(dict.fromkeys(self._prompter.positions))[:2]) else None
        return self._cache is not None

    def _encoder(self, precision: str) -> str:
        """A digest of all that lies between an image and its encoding."""
        model, prompter = unwrap(self.model), self._prompter
        skipped = tuple(f"{name}." for name in (*vlm.language_parts(prompter.family, model), *self.tower.connectors))
        weights = (p.detach().cpu().float().numpy() for k, p in model.named_parameters() if not k.startswith(skipped))
        vision = getattr(model.config, "vision_config", None)
        preparation = prompter.processor.image_processor.to_json_string(), prompter.settings.image_size
        tower = digest(array.tobytes() for array in weights), vision and vision.to_json_string(), self.tower.used
        return key(preparation, tower, precision, self._dtype())

    def batch(self, model: Any, inputs: Any) -> AbstractContextManager[None]:
        return nullcontext() if self._cache is None else self._cache.serving(inputs["image_ids"].tolist())

    def answer(self, batch: Inputs, rescore: Rescore = lambda rows: []) -> list[str]:
        prompter, most = self._prompter, self._prompter.settings.max_new_tokens
        with self.batch(self.model, batch), self._precision():
            inputs = self._placed({name: value for name, value in batch.items() if name not in self.own_keys})
            texts = prompter.family.answer(self.model, prompter.processor, inputs, most, rescore)
        return [text.strip() for text in texts]

    def answers(self, prompter: Prompter, loading: Loading) -> list[str]:
        """Asked by length, which saves padding, and for BLIP a decoding for each length in a batch."""
        order = sorted(range(len(prompter.lengths)), key=prompter.lengths.__getitem__)
        found = sharing.each(order, prompter.asking, lambda batch, _: self.answer(batch), loading)
        return [answer for _, answer in sorted(zip(order, found, strict=True))]

    def _showing(self, positions: Sequence[int]) -> Inputs:
        return self._placed(self._prompter.showing(positions))

    def _placed(self, batch: Inputs) -> Inputs:
        device, dtype = self.model.device, self._dtype()
        return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in batch.items()}

    def _dtype(self) -> torch.dtype:
        dtypes = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
        return min(dtypes, key=lambda dtype: dtype.itemsize)

    def _precision(self) -> AbstractContextManager[Any]:
        """Trained weights are float32 beside a model in half precision."""
        dtype = self._dtype()
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.model.device.type, dtype)
