"""The task of `cibext demo`: a small LLaVA learns from a few noisy scenes to name an object's colour or shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cibext.vqa._files import scratch_folder

SAMPLES, EPOCHS, SEEDS = 256, 25, range(5)
NOISE = {"clean": 0.3, "perturbed": 0.6}  # in each pixel, whose range is otherwise 0 to 1. Training is clean
_CELL, _GRID = 6, 3  # a scene is 3 × 3 cells of 6 × 6 pixels, and each cell becomes one image token
_PLACES = 3, 5  # the cells of the left and the right object
_COLOURS = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0), (0.7, 0.7, 0.0)
_IMAGE, _WHAT, _ATTRIBUTE, _SIDE, _ANSWER, _WORDS = 0, 1, 2, 4, 6, 14  # the first id of each kind of word


def _scenes(count: int, seed: int, noise: float) -> dict[str, Tensor]:
    """Each with one question and its answer, such as "what shape left: ring"."""
    draw = torch.Generator().manual_seed(seed)
    objects = torch.randint(4, (2, count, 2), generator=draw)  # attribute, scene, side
    attribute, side = torch.randint(2, (2, count), generator=draw)
    y, x = torch.meshgrid(*[(torch.arange(_CELL) - 2.5).abs()] * 2, indexing="ij")
    shapes = torch.stack([x.maximum(y) > 2, x.minimum(y) < 1, x == y, x + y < 3])  # ring, plus, cross, diamond
    cells = noise * torch.randn(count, _GRID**2, 3, _CELL, _CELL, generator=draw)
    cells[:, _PLACES] += torch.tensor(_COLOURS)[objects[0]][..., None, None] * shapes[objects[1]][:, :, None]
    pixels = torch.nn.functional.fold(cells.flatten(2).mT, _GRID * _CELL, _CELL, stride=_CELL)
    words = _ATTRIBUTE + attribute, _SIDE + side, _ANSWER + 4 * attribute + objects[attribute, range(count), side]
    ids = torch.cat([torch.tensor([_IMAGE] * _GRID**2 + [_WHAT]).expand(count, -1), torch.stack(words, 1)], 1)
    return {"pixel_values": pixels, "input_ids": ids, "labels": ids.where(ids >= _ANSWER, -100)}


def accuracies(seed: int, prepare: Callable[[Any], object], width: int = 256, epochs: int = EPOCHS) -> list[float]:
    """Trains a model, after `prepare(trainer)`. Returns its percent correct on 2,000 new scenes, at each `NOISE`."""
    import transformers as hf

    sizes: Any = {"intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    vision = hf.CLIPVisionConfig(hidden_size=128, image_size=_GRID * _CELL, patch_size=_CELL, **sizes)
    text = hf.LlamaConfig(hidden_size=width, head_dim=32, vocab_size=_WORDS, use_cache=False, **sizes)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=_IMAGE)
    torch.manual_seed(seed)
    model: Any = hf.LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    with scratch_folder() as folder:
        settings: Any = {"per_device_train_batch_size": 16, "num_train_epochs": epochs, "learning_rate": 0.256 / width}
        args = hf.TrainingArguments(
            str(folder), seed=seed, save_strategy="no", disable_tqdm=True, use_cpu=True, **settings
        )
        columns: Any = _scenes(SAMPLES, seed, NOISE["clean"])
        trainer = hf.Trainer(model, args, train_dataset=torch.utils.data.StackDataset(**columns))
        trainer.remove_callback(hf.PrinterCallback)
        prepare(trainer)
        trainer.train()
    with torch.no_grad():
        tests = (_scenes(2000, 1000 + seed, noise) for noise in NOISE.values())
        right = [model.eval()(**test).logits[:, -2].argmax(-1) == test["labels"][:, -1] for test in tests]
    return [100 * each.double().mean().item() for each in right]


def summary(rows: Any, sign: str = "") -> list[str]:
    """Each column's mean over the seeds, with a 95% interval."""
    from scipy import stats

    halves = stats.t.isf(0.025, len(rows) - 1) * stats.sem(rows)
    return [f"{mean:{sign}.1f} ± {half:.1f}" for mean, half in zip(stats.tmean(rows, axis=0), halves, strict=True)]
