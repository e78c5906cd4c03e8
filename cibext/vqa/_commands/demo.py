"""`cibext demo`: CIB beside plain training, and sample files for trying the other commands."""

import json
from pathlib import Path

import numpy as np

import cibext
from cibext.vqa import shapes
from cibext.vqa._commands import demo_task as task
from cibext.vqa._commands.predict import Predict
from cibext.vqa._commands.train import Train
from cibext.vqa._config import Config, Count, setting
from cibext.vqa._features.regions import Regions
from cibext.vqa._features.store import write_store
from cibext.vqa._files import writing

_SCENES = {"train": 3000, "test": 250}
_DRAWN = 20
_CONFIG = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 32},
    **{"l_layers": 1, "r_layers": 0, "x_layers": 2, "initializer_range": 0.08},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
# At the paper's beta, 1e-4, the regulariser would be negligible beside tokens as narrow as these.
_TRAINING = {"backbone": "lxmert", "cib": True, "beta": 3e-3, "lr": 2e-3, "warmup_steps": 100, "log_steps": 25}
_ABOUT = """\
A small LLaVA learns to name colours and shapes from {} noisy scenes, without CIB and with cibext.attach(trainer).
The task is synthetic and favours a bottleneck: most of each image is noise, which a model can memorise.
Accuracy is in percent, on new scenes with as much noise (clean) and with twice as much (perturbed).
"""


class Demo(Config):
    """Train a small VLM with and without CIB on generated scenes, and compare the two. Needs no download."""

    output: Path | None = setting(None, "instead, write sample data and a trained classifier to this new folder")
    epochs: Count | None = setting(None, "passes over the training data (default: 25, or 5 for --output)")

    def run(self) -> str:
        return self._write_samples(self.output) if self.output else _compare(self.epochs or task.EPOCHS)

    def _write_samples(self, folder: Path) -> str:
        if folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty; give --output a new folder")
        with writing(folder):
            _write_data(folder)
            data = {"annotations": [folder / "questions.jsonl"], "features": [folder / "features"]}
            training = {"epochs": self.epochs or 5, "config": folder / "config.json"}
            Train(output=folder / "run").changed(**data, **_TRAINING, **training).run()
            Predict(model=folder / "run", output=folder / "predictions.json").changed(**data).run()
        return f"the data, the run and its predictions are in {folder}"


def _compare(epochs: int) -> str:
    line = "{:<6}{:>16}{:>16}{:>20}{:>20}".format
    print(
        _ABOUT.format(task.SAMPLES),
        line("seed", "plain, clean", "CIB, clean", "plain, perturbed", "CIB, perturbed"),
        sep="\n",
    )
    runs = []  # seed, measure, method
    for seed in task.SEEDS:
        runs.append(
            np.transpose([task.accuracies(seed, each, epochs=epochs) for each in (lambda _: None, cibext.attach)])
        )
        print(line(seed, *(f"{accuracy:.1f}" for accuracy in runs[-1].flat)), flush=True)
    print(line("mean", *(f"{accuracy:.1f}" for accuracy in np.mean(runs, 0).flat)), end="\n\n")
    gains = task.summary(np.diff(runs)[..., 0], "+")
    return "CIB against plain, in points with 95% intervals: {} clean, {} perturbed".format(*gains)


def _write_data(folder: Path) -> None:
    """questions.jsonl, config.json, a feature store, and images of the first test scenes."""
    parts = {part: shapes.generate(count, part=part) for part, count in _SCENES.items()}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for row, image_id in enumerate(parts["test"].image_ids[:_DRAWN]):
        parts["test"].draw(row).save(folder / "images" / f"{image_id}.png")
    rows = [
        {"id": q.question_id, "image": q.image_id, "question": q.text, "answer": q.answer}
        | {"question_type": q.question_type, "split": part}
        for part, scenes in parts.items()
        for q in scenes.questions
    ]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    (folder / "config.json").write_text(json.dumps(_CONFIG), encoding="utf-8")
    regions = (
        (str(image_id), Regions(features.numpy(), boxes.numpy()))
        for scenes in parts.values()
        for image_id, features, boxes in zip(scenes.image_ids, scenes.features, scenes.boxes, strict=True)
    )
    write_store(folder / "features", regions, source="generated shapes")
