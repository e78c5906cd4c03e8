"""Writes version_1.zip: stores and runs of the first release, and what that release made of them.

Run it with a build of commit efec92a first on PYTHONPATH, from another folder than this checkout's root.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from cibext.cli import main

# One batch and no dropout, so that the losses do not depend on how a version of transformers shuffles.
TRAINING = "--annotations questions.json --epochs 4 --batch-size 4 --lr 0.02 --warmup-steps 1 --log-steps 1"
TRAINING += " --save-steps 2 --dvqa --no-image-negatives --no-question-negatives"
RUNS = {
    "pictures": (
        "--images images",
        "--backbone visualbert --config small.json --network net --grid 2 --cib --hidden-dim 4",
    ),
    "boxes": ("--features npz", "--backbone uniter --config small.json --answers answers.json"),
}


def training(name, output):
    return f"train {TRAINING} {' '.join(RUNS[name])} --output {output}".split()


def predicting(name, run, weights):
    outputs = f"--output {run}.json --bias-weights {weights}"
    return f"predict --annotations questions.json {RUNS[name][0]} --model {run} {outputs}".split()


def write_inputs():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    os.mkdir("images"), os.mkdir("npz")
    for i, (shape, top, dtype) in enumerate(
        [((8, 8, 3), 255, "u1"), ((8, 8, 4), 255, "u1"), *[((8, 8), 900, "u2")] * 2]
    ):
        Image.fromarray(rng.integers(0, top, shape).astype(dtype)).save(f"images/{i}.png")
        boxes = np.sort(rng.uniform(size=(12, 4))).astype("f4")
        np.savez(f"npz/{i}.npz", features=rng.normal(size=(12, 3)).astype("f4"), norm_bb=boxes, conf=np.zeros(12))
    transformers.ResNetModel(transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])).save_pretrained(
        "net"
    )
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    sizes |= {"max_position_embeddings": 20, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    votes = [["2"] * 8 + ["two"] * 2, ["cafe\u0301"] * 10, ["t-shirt"] * 10, ["2"] * 10]
    for name, value in {
        "net/preprocessor_config": {},
        "small": sizes,
        "answers": ["2", "t shirt", "cafe\u0301"],
        "questions": [{"id": i, "image": f"{i}.png", "question": "What?", "answers": v} for i, v in enumerate(votes)],
    }.items():
        Path(f"{name}.json").write_text(json.dumps(value))


def write_outputs():
    from cibext.vqa.training import _Checkpoints

    assert main(["convert", "npz", "--dtype", "float16", "--output", "converted"]) == 0
    assert main(["extract", "--images", "images", "--network", "net", "--grid", "2", "--output", "extracted"]) == 0
    on_save = _Checkpoints.on_save

    def copy_first_checkpoint(self, args, state, *more, **options):
        on_save(self, args, state, *more, **options)
        if state.global_step == 2:  # Trainer's pickled arguments are never read, and describe the machine
            shutil.copytree(args.output_dir, f"{args.output_dir}-stopped", ignore=lambda *_: ["training_args.bin"])

    _Checkpoints.on_save = copy_first_checkpoint
    for name in RUNS:
        assert main(training(name, name)) == 0
        assert main(predicting(name, name, f"{name}-weights.json")) == 0


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("version_1")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        write_outputs()
        shutil.make_archive(str(archive), "zip")
