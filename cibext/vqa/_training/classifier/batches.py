"""From questions and images to the batches that a backbone takes."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cibext.dvqa import KnownAnswers
from cibext.vqa._data.records import Question, fold, numbered, type_key
from cibext.vqa._families import Classifier, Padded
from cibext.vqa._features.image_files import ImageFiles, pixels
from cibext.vqa._features.sources import Features
from cibext.vqa._identity import digest
from cibext.vqa._messages import SettingError
from cibext.vqa._training.augment import Augmenter, Draw


class Batcher:
    """A collator whose samples are positions in `questions`. Images are read only when a batch needs them."""

    def __init__(
        self,
        images: Features | ImageFiles,
        tokenizer: Any,
        family: Classifier,
        config: Mapping[str, Any],
        max_tokens: int,
        questions: Sequence[Question],
        targets: Sequence[Mapping[int, float]] | None = None,
        augmenter: Augmenter | None = None,
    ) -> None:
        self.augmenter = augmenter or Augmenter()
        self.family, self.images, self.config, self.targets = family, images, config, targets
        self.image_positions = torch.tensor(images._index.of(questions))
        longest = config.get("max_position_embeddings", max_tokens)
        if max_tokens > longest:
            raise SettingError(f"this model takes from 3 to {longest} tokens", "change {max_tokens}")
        texts = [question.text or "" for question in questions]
        self.text_rows, self._texts = torch.tensor(numbered(texts)), list(dict.fromkeys(texts))
        self._tokenize = partial(
            tokenizer,
            add_special_tokens=self.family.special_tokens,
            padding="max_length",
            padding_side="right",
            truncation=True,
            max_length=max_tokens,
            return_tensors="np",
        )
        self.ids, self.text_mask = self._encode(self._texts)
        # Changed words would hide from D-VQA which questions are the same.
        self._question_ids = self.text_rows if self.augmenter.changes_text else None
        self._candidates: tuple[Tensor, Tensor] | None = None  # each question's type, and each type's answers

    def known_answers(self, questions: Sequence[Question]) -> KnownAnswers:
        """The table for answer-aware negatives. From now on batches have the `question_ids` that it needs."""
        self._question_ids = torch.tensor(numbered(fold(question.text or "") for question in questions))
        samples, answers = self._answered()
        return KnownAnswers(self.image_positions[samples], self._question_ids[samples], answers)

    def add_candidates(self, questions: Sequence[Question]) -> None:
        """From now on batches have, as `candidates`, the answers that occur for each question's type."""
        types, (samples, answers) = torch.tensor(numbered(map(type_key, questions))), self._answered()
        table = torch.zeros(int(types.max()) + 1, self.config[self.family.answers_field], dtype=torch.bool)
        table[types[samples], answers] = True
        self._candidates = types, table

    def _encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        encoded = self._tokenize(texts)
        return torch.from_numpy(encoded["input_ids"]), torch.from_numpy(encoded["attention_mask"])

    def _changed(self, texts: list[str], draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        ids, mask = self._encode(texts := list(map(self.augmenter.text, texts, draws)))
        if (splitter := self.augmenter.splitter) is None:
            return ids, mask
        for row, length in enumerate(mask.sum(1).tolist()):
            cutting = self.augmenter.cutting(texts[row], draws[row], ids.shape[1] - length)
            tokens = torch.tensor(list(chain(*splitter.pieces(ids[row, :length].tolist(), cutting))))
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        return ids, mask

    def _answered(self) -> Sequence[Tensor]:
        return torch.tensor([(i, answer) for i, row in enumerate(self.targets or ()) for answer in row]).unbind(1)

    def digest(self) -> str:
        """Of every question's image name, target and tokens."""
        images = [self.images._index.names[position] for position in self.image_positions.tolist()]
        return digest([repr((images, self.targets)).encode(), self.ids[self.text_rows].numpy().tobytes()])

    def padded(self, samples: Sequence[int], draws: Sequence[Draw] = ()) -> dict[str, Tensor]:
        """The fields of a `Padded`."""
        draws = draws or samples
        image_ids, rows = self.image_positions[list(samples)], self.text_rows[list(samples)]
        ids, text_mask = self.ids[rows], self.text_mask[rows]
        if self.augmenter.changes_text:
            ids, text_mask = self._changed([self._texts[row] for row in rows], draws)
        if not self.family.fixed_length:
            length = max(1, int(text_mask.sum(1).max()))
            ids, text_mask = ids[:, :length], text_mask[:, :length]
        images, positions = self.images, image_ids.tolist()
        read: Any = self._pixels if isinstance(images, ImageFiles) else self._regions
        return Padded(ids, text_mask, *read(images, positions, draws))._asdict()

    def __call__(self, samples: Sequence[int]) -> dict[str, Tensor]:
        samples, draws = self.augmenter.views(samples)
        batch = self.family.inputs(Padded(**self.padded(samples, draws)))
        if self.targets is not None:
            dense = np.zeros((len(samples), self.config[self.family.answers_field]), np.float32)
            for row, sample in enumerate(samples):
                dense[row, list(self.targets[sample])] = list(self.targets[sample].values())
            batch |= {"labels": torch.from_numpy(dense), "image_ids": self.image_positions[list(samples)]}
        if self._question_ids is not None:
            batch["question_ids"] = self._question_ids[list(samples)]
        if self._candidates is not None:
            types, table = self._candidates
            batch["candidates"] = table[types[list(samples)]]
        return batch

    def _regions(self, images: Features, positions: list[int], draws: Sequence[Draw]) -> tuple[Tensor, Tensor, Tensor]:
        regions = [images._read(position) for position in positions]
        dim = self.config[self.family.feature_field or ""]
        for position, region in zip(positions, regions, strict=True):
            if (width := region.features.shape[1]) != dim:
                raise ValueError(
                    f"{images._index.where}: image {images._index.names[position]} has {width} features "
                    f"a region, and the model takes {dim}"
                )
        arrays = [(self.augmenter.image(r.features, s), r.boxes) for r, s in zip(regions, draws, strict=True)]
        features, boxes = (pad_sequence([torch.from_numpy(r[i]) for r in arrays], batch_first=True) for i in (0, 1))
        counts = torch.tensor([len(r.boxes) for r in regions])
        return features, boxes, (torch.arange(boxes.shape[1]) < counts[:, None]).long()

    def _pixels(self, images: ImageFiles, positions: list[int], draws: Sequence[Draw]) -> tuple[Tensor, Tensor, Tensor]:
        """ViLT's sizes: the short side at most `image_size`, the long side at most 5/3 of that, in whole patches."""
        side, patch = self.config.get("image_size", 384), self.config.get("patch_size", 32)
        scaled = []
        for image in map(self.augmenter.image, map(images.read, positions), draws):
            scale = min(side / min(image.size), side * 5 / 3 / max(image.size))
            width, height = (max(1, round(length * scale) // patch) * patch for length in image.size)
            scaled.append(torch.from_numpy(pixels(image, (width, height))).permute(2, 0, 1) / 127.5 - 1)
        padded = torch.zeros(len(scaled), 3, *(max(image.shape[i] for image in scaled) for i in (1, 2)))
        mask = torch.zeros_like(padded[:, 0], dtype=torch.long)
        for row, values in enumerate(scaled):
            padded[row, :, : values.shape[1], : values.shape[2]] = values
            mask[row, : values.shape[1], : values.shape[2]] = 1
        return padded, torch.empty(0), mask
