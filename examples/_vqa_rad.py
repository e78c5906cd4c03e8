"""VQA-RAD (Lau et al., Scientific Data, 2018; osf.io/89kps) for the fine-tuning examples."""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image


class Question(NamedTuple):
    image: Path
    text: str
    answer: str

    def open_image(self) -> Image.Image:
        with Image.open(self.image) as image:
            return image.convert("RGB")


def read_vqa_rad(folder: Path) -> tuple[list[Question], list[Question]]:
    """The training and test questions in a folder that holds the data set's JSON file and its images."""
    # The publisher's names have spaces; most copies use underscores and a shorter folder name.
    files = sorted(folder.glob("VQA_RAD?Dataset?Public.json"))
    images = [path for path in (folder / "images", folder / "VQA_RAD Image Folder") if path.is_dir()]
    if not files or not images:
        raise SystemExit(f"{folder} must hold VQA_RAD_Dataset_Public.json and images/ (from osf.io/89kps).")
    train: list[Question] = []
    test: list[Question] = []
    try:
        for row in json.loads(files[0].read_bytes()):
            question = Question(images[0] / row["image_name"], row["question"], str(row["answer"]).strip().lower())
            if not question.image.is_file():
                raise SystemExit(f"{files[0]} names the image {question.image}, which is missing.")
            (test if row["phrase_type"].startswith("test") else train).append(question)
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{files[0]} is not VQA-RAD's list of questions: {error!r}") from error
    if not train or not test:
        raise SystemExit(f"{files[0]} must hold both training and test questions.")
    return train, test
