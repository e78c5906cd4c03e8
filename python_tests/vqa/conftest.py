import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from cibext.cli import main
from cibext.vqa._features.regions import Regions
from cibext.vqa._features.store import write_store

from .files import write

BERT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "max_position_embeddings": 32}
ONE_LAYER = BERT | {"num_hidden_layers": 1}
CONFIGS = {
    "lxmert": BERT | {"l_layers": 1, "r_layers": 0, "x_layers": 1, "initializer_range": 0.2},
    "visualbert": ONE_LAYER,
    "vilt": ONE_LAYER | {"image_size": 16, "patch_size": 8},
    "uniter": ONE_LAYER,
    "vilbert": ONE_LAYER
    | {"v_hidden_size": 8, "v_intermediate_size": 8, "v_num_hidden_layers": 1, "v_num_attention_heads": 2}
    | {"bi_hidden_size": 8, "bi_num_attention_heads": 2, "v_biattention_id": [0], "t_biattention_id": [1]},
    "vlbert": ONE_LAYER,
    "updn": {"hidden_dim": 16, "word_dim": 4},
}
COLORS = ("red", "lime", "blue")


class Toy:
    """Twelve one-colour images with two questions each, whose answers need both the image and the question."""

    def __init__(self, folder):
        self.folder, rng = folder, np.random.default_rng(0)
        (folder / "images").mkdir()
        rows, regions = [], []
        for i in range(12):
            color, count, split = COLORS[i % 3], 2 + i % 4, "train" if i < 9 else "test"
            Image.new("RGB", (16 + 2 * i, 16), color).save(folder / "images" / f"{i}.png")
            corners = rng.uniform(0, 0.5, (count, 2))
            features = 3 * np.eye(6)[i % 3] + rng.normal(0, 0.1, (count, 6))
            regions.append((f"{i}.png", Regions(features, np.concatenate([corners, corners + 0.5], 1))))
            for kind, text, answer in ("color", "Color?", color), ("is", "Is it all red?", "no" if i % 3 else "yes"):
                rows.append({"id": len(rows), "image": f"{i}.png", "question": text, "answer": answer})
                rows[-1] |= {"question_type": kind, "split": split}
        write_store(folder / "features", regions, source="toy")
        self.questions = write(folder / "questions.json", rows)
        self.data = ["--annotations", self.questions, "--features", folder / "features", "--images", folder / "images"]
        for name, config in CONFIGS.items():
            write(folder / f"{name}.json", config)

    def train_arguments(self, run, *options, backbone="lxmert"):
        model = ["--backbone", backbone, "--config", self.folder / f"{backbone}.json"]
        schedule = ["--epochs", 2, "--batch-size", 8, "--lr", 1e-2, "--warmup-steps", 1, "--log-steps", 1]
        return list(map(str, ["train", *self.data, *model, *schedule, *options, "--output", run]))

    def train(self, run, *options, backbone="lxmert"):
        assert main(self.train_arguments(run, *options, backbone=backbone)) == 0
        return json.loads((run / "log.json").read_text())

    def predict(self, run, *options):
        output = run / "predictions.json"
        assert main(list(map(str, ["predict", *self.data, "--model", run, "--output", output, *options]))) == 0
        return json.loads(output.read_text())


def save_network(folder, seed=0):
    torch.manual_seed(seed)
    transformers.ResNetModel(transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])).save_pretrained(
        folder
    )
    write(folder / "preprocessor_config.json", {})
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        found = main(list(map(str, words)))
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


@pytest.fixture(scope="session")
def trained(toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    toy.train(run, "--epochs", 60, "--batch-size", 18, "--log-steps", 20, "--lr", 0.02)
    return run


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"))
