"""SmolVLM on a part of VQA-Med 2019: accuracy before and after `cibext train`, and its step against TRL's.

    python -m benchmarks.vlm FOLDER

FOLDER holds images/ and questions.csv, with the columns image, question, answer and split.
"""

import csv
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import transformers
from datasets import Dataset, Image, List
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from cibext.backbones.families import GENERATORS
from cibext.cli import main as cibext
from cibext.vqa import read_predictions, read_questions, score

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The first pictures by name. The data set's own test split has one question a picture, so its `val` serves twice.
PARTS = {"train": ("train", slice(64)), "val": ("val", slice(16)), "test": ("val", slice(16, 66))}
PLAIN_STEPS = 5


class Clock(transformers.TrainerCallback):
    """The seconds of each step, with the making of its batch and without validation, by epoch."""

    seconds: ClassVar[dict[int, list[float]]] = {}

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._since = time.perf_counter()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        self.seconds.setdefault(int(state.epoch) + 1, []).append(now - self._since)
        self._since = now


def write_part(data: Path, path: Path) -> None:
    with (data / "questions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        for name, (split, part) in PARTS.items():
            images = set(sorted({row["image"] for row in rows if row["split"] == split})[part])
            writer.writerows(row | {"split": name} for row in rows if row["image"] in images)


def plain_steps(data: Path, table: Path, run: Path) -> None:
    """The same adapter, prompt, tile and batch size in a plain script. It encodes every picture in every epoch."""
    prompt = next(family for family in GENERATORS if family.name == "decoder").prompt
    rows = [
        {
            "images": [str(data / "images" / str(question.image_id))],
            "prompt": [{"role": "user", "content": prompt.format(question=question.text)}],
            "completion": [{"role": "assistant", "content": question.answers[0]}],
        }
        for question in read_questions(table, split="train")
    ]
    settings: dict[str, Any] = {"max_steps": PLAIN_STEPS, "per_device_train_batch_size": 16, "save_strategy": "no"}
    settings |= {"bf16": json.loads((run / "run.json").read_text())["settings"]["precision"] == "bf16"}
    settings |= {"activation_checkpointing": False, "pad_to_multiple_of": None}  # TRL's defaults for these are slower
    lora: Any = LoraConfig.from_pretrained(str(run))
    lora.inference_mode = False
    SFTTrainer(
        MODEL,
        SFTConfig(str(run / "plain"), **settings),
        train_dataset=Dataset.from_list(rows).cast_column("images", List(Image(mode="RGB"))),
        processing_class=transformers.AutoProcessor.from_pretrained(run),
        peft_config=lora,
    ).train()


def main(data: Path, folder: Path) -> None:
    table, run = folder / "questions.csv", folder / "run"
    write_part(data, table)

    def command(name: str, model: object, output: Path, *more: str) -> None:
        words = name, "--annotations", table, "--images", data / "images", "--model", model, "--output", output, *more
        if cibext(list(map(str, words))):
            sys.exit(1)

    def medians() -> dict[int, float]:
        found = {epoch: round(statistics.median(seconds), 1) for epoch, seconds in Clock.seconds.items()}
        Clock.seconds.clear()
        return found

    transformers.trainer.DEFAULT_CALLBACKS.append(Clock)  # type: ignore[arg-type]
    command("train", MODEL, run, "--cib", "--validation", "val")
    print("cibext train, median seconds a step by epoch:", medians(), flush=True)
    plain_steps(data, table, run)
    print("SFTTrainer:", medians(), flush=True)
    for name, model in (("before", MODEL), ("after", run)):
        command("predict", model, folder / f"{name}.json")
        result = score(read_questions(table, split="test"), read_predictions(folder / f"{name}.json"))
        print(f"{name}: {result['accuracy']:.1f}% of {result['questions']}", result["per_question_type"], flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
