"""The files of `cibext demo`: generated scenes, written as a user's own data would be."""

import json
from pathlib import Path

from cibext.vqa import shapes
from cibext.vqa.store import Regions, write_store

_SCENES = {"train": 3000, "test": 250}
_PICTURES = 20
_CONFIG = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 32},
    **{"l_layers": 1, "r_layers": 0, "x_layers": 2, "initializer_range": 0.08},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
TRAINING = ["--backbone", "lxmert", "--cib", "--lr", "2e-3", "--warmup-steps", "100", "--log-steps", "25"]
EPOCHS = 5
TERMS = {
    "vqa": "task loss",
    "upper_v": "CLUB bound on the visual tokens",
    "upper_l": "CLUB bound on the text tokens",
    "lower_vl": "NWJ bound on what the two share",
    "skl": "symmetric KL divergence between them",
    "cib": "beta * (upper_v + upper_l - lower_vl + skl)",
}


def write_data(folder: Path) -> None:
    """questions.jsonl, config.json, a feature store, and pictures of the first test scenes."""
    parts = {part: shapes.generate(count, part=part) for part, count in _SCENES.items()}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for row, image_id in enumerate(parts["test"].image_ids[:_PICTURES]):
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
