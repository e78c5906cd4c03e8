"""From questions and images to the batches that a backbone takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cibext.backbones.families import CLASSIFIERS, Padded
from cibext.vqa.answers import fold, soft_targets
from cibext.vqa.features import Features
from cibext.vqa.images import ImageFolder
from cibext.vqa.records import Question, some
from cibext.vqa.rows import read_json


def answer_vocabulary(questions: Sequence[Question], min_count: int | None) -> list[str]:
    """The answers that are the best answer to at least `min_count` questions, commonest first."""
    if min_count is None:
        min_count = 9 if len(questions) >= 100_000 else 1
    counts = Counter(max(targets, key=targets.__getitem__) for q in questions if (targets := soft_targets(q)))
    if not (answers := [answer for answer, count in counts.most_common() if count >= min_count]):
        raise ValueError(f"no answer occurs {min_count} times: lower --min-answer-count")
    return answers


def read_answers(path: Path) -> list[str]:
    """A JSON list of answers (label2ans) or a map from answer to index (ans2label)."""
    answers = read_json(path)
    if isinstance(answers, dict) and set(map(repr, answers.values())) == set(map(repr, range(len(answers)))):
        answers = sorted(answers, key=answers.__getitem__)
    if not (isinstance(answers, list) and answers and all(isinstance(answer, str) for answer in answers)):
        raise ValueError(f"{path}: expected a list of answers, or a map from each answer to its index")
    if repeated := [answer for answer, count in Counter(map(fold, answers)).items() if count > 1]:
        raise ValueError(f"{path} lists {some(map(repr, repeated))} twice")
    return answers


def sparse_targets(questions: Sequence[Question], answers: Sequence[str], thirds: bool) -> list[dict[int, float]]:
    index = {fold(answer): i for i, answer in enumerate(answers)}
    return [
        {
            index[fold(answer)]: value
            for answer, value in soft_targets(q, thirds=thirds).items()
            if fold(answer) in index
        }
        for q in questions
    ]


class Batcher:
    """A collator whose samples are positions in `questions`. Images are read only when a batch needs them."""

    def __init__(
        self,
        questions: Sequence[Question],
        images: Features | ImageFolder,
        tokenizer: Any,
        *,
        backbone: str,
        config: Mapping[str, Any],
        max_tokens: int,
        targets: Sequence[Mapping[int, float]] | None = None,
    ) -> None:
        if silent := [question.question_id for question in questions if question.text is None]:
            raise ValueError(f"{len(silent):,} questions have no text ({some(silent)}); is --questions missing?")
        self.family, self.images, self.config, self.targets = CLASSIFIERS[backbone], images, config, targets
        self.image_positions = torch.tensor(images._index.locate([question.image_id for question in questions]))
        longest = config.get("max_position_embeddings", max_tokens)
        if not 3 <= max_tokens <= longest:
            raise ValueError(f"--max-tokens must be from 3 to {longest} for this model")
        rows: dict[str, int] = {}
        self.text_rows = torch.tensor([rows.setdefault(question.text or "", len(rows)) for question in questions])
        encoded = tokenizer(
            list(rows),
            add_special_tokens=self.family.special_tokens,
            padding="max_length",
            padding_side="right",
            truncation=True,
            max_length=max_tokens,
            return_tensors="np",
        )
        self.ids, self.text_mask = torch.from_numpy(encoded["input_ids"]), torch.from_numpy(encoded["attention_mask"])

    def __call__(self, samples: Sequence[int]) -> dict[str, Tensor]:
        image_ids, rows = self.image_positions[list(samples)], self.text_rows[list(samples)]
        ids, text_mask = self.ids[rows], self.text_mask[rows]
        if not self.family.fixed_length:
            length = max(1, int(text_mask.sum(1).max()))
            ids, text_mask = ids[:, :length], text_mask[:, :length]
        images, positions = self.images, image_ids.tolist()
        visual = (
            self._pixels(images, positions) if isinstance(images, ImageFolder) else self._regions(images, positions)
        )
        batch = self.family.inputs(Padded(ids, text_mask, *visual))
        if self.targets is not None:
            dense = np.zeros((len(samples), self.config[self.family.answers_field]), np.float32)
            for row, sample in enumerate(samples):
                dense[row, list(self.targets[sample])] = list(self.targets[sample].values())
            batch |= {"labels": torch.from_numpy(dense), "image_ids": image_ids}
        return batch

    def _regions(self, images: Features, positions: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        regions = [images._read(position) for position in positions]
        dim = self.config[self.family.feature_field or ""]
        for position, region in zip(positions, regions, strict=True):
            if (width := region.features.shape[1]) != dim:
                raise ValueError(
                    f"{images._index.where}: image {images._index.names[position]} has {width} features "
                    f"a region, and the model takes {dim}"
                )
        features, boxes = (pad_sequence([torch.from_numpy(r[i]) for r in regions], batch_first=True) for i in (0, 1))
        counts = torch.tensor([len(r.boxes) for r in regions])
        return features, boxes, (torch.arange(boxes.shape[1]) < counts[:, None]).long()

    def _pixels(self, images: ImageFolder, positions: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """ViLT's sizes: the short side at most `image_size`, the long side at most 5/3 of that, in whole patches."""
        side, patch = self.config.get("image_size", 384), self.config.get("patch_size", 32)
        pictures = []
        for picture in map(images.read, positions):
            scale = min(side / min(picture.size), side * 5 / 3 / max(picture.size))
            width, height = (max(1, round(length * scale) // patch) * patch for length in picture.size)
            pictures.append(torch.from_numpy(np.array(picture.resize((width, height)))).permute(2, 0, 1) / 127.5 - 1)
        pixels = torch.zeros(len(pictures), 3, *(max(picture.shape[i] for picture in pictures) for i in (1, 2)))
        mask = torch.zeros_like(pixels[:, 0], dtype=torch.long)
        for row, values in enumerate(pictures):
            pixels[row, :, : values.shape[1], : values.shape[2]] = values
            mask[row, : values.shape[1], : values.shape[2]] = 1
        return pixels, torch.empty(0), mask
