"""`cibext demo`: the other commands on generated scenes, written as a user's own data would be."""

import json
from pathlib import Path

import cibext
from cibext.vqa import shapes
from cibext.vqa._commands.predict import Predict
from cibext.vqa._commands.train import Train
from cibext.vqa._config import Config, Count, setting
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.questions import read_questions
from cibext.vqa._data.rows import read_json
from cibext.vqa._features.regions import Regions
from cibext.vqa._features.store import write_store
from cibext.vqa._files import scratch_folder, writing
from cibext.vqa._scoring.metrics import score

_SCENES = {"train": 3000, "test": 250}
_DRAWN = 20
_CONFIG = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 32},
    **{"l_layers": 1, "r_layers": 0, "x_layers": 2, "initializer_range": 0.08},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
# At the paper's beta, 1e-4, the regulariser would be negligible beside tokens as narrow as these.
_TRAINING = {"backbone": "lxmert", "cib": True, "beta": 3e-3, "lr": 2e-3, "warmup_steps": 100, "log_steps": 25}
_TERMS = {
    "vqa": "task loss",
    "cib/upper_v": "CLUB bound on the visual tokens",
    "cib/upper_l": "CLUB bound on the text tokens",
    "cib/lower_vl": "NWJ bound on what the two share",
    "cib/skl": "symmetric KL divergence between them",
    "cib/loss": "beta * (upper_v + upper_l - lower_vl + skl)",
}


class Demo(Config):
    """Train a small LXMERT with CIB on generated scenes of coloured shapes. Needs no download."""

    output: Path | None = setting(None, "keep the data and the run in this new folder")
    epochs: Count = setting(5, "passes over the training questions")

    def run(self) -> str | None:
        if self.output and self.output.exists() and any(self.output.iterdir()):
            raise ValueError(f"{self.output} is not empty; give --output a new folder")
        print("back end: " + ", ".join(f"{name}={value}" for name, value in cibext.build_info().items()), flush=True)
        with scratch_folder() as scratch, writing(folder := self.output or scratch):
            _write_data(folder)
            questions, run, results = folder / "questions.jsonl", folder / "run", folder / "predictions.json"
            data = {"annotations": [questions], "features": [folder / "features"]}
            Train(output=run).changed(**data, **_TRAINING, epochs=self.epochs, config=folder / "config.json").run()
            Predict(model=run, output=results).changed(**data).run()
            log = read_json(run / "log.json")
            result = score(read_questions(questions, split="test"), read_predictions(results))

        print(f"\n{'term':<12}{'first':>10}{'last':>10}")
        for term, meaning in _TERMS.items():
            print(f"{term:<12}{log[0][term]:>10.4f}{log[-1][term]:>10.4f}   {meaning}")
        print(f"\nheld-out accuracy: {result['accuracy']:.1f}% of {result['questions']:,} questions")
        for name, value in result["per_question_type"].items():
            print(f"  {name:<12}{value:>6.1f}%")
        return f"the data, the run and its predictions are in {self.output}" if self.output else None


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
