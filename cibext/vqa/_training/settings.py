"""What a run is told. The commands fill these from their flags, which have the same names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from cibext._torch import cpu_has_bfloat16

NETWORK, GRID = "microsoft/resnet-18", 6
# The defaults that differ for a generative model.
GENERATIVE: dict[str, Any] = {
    "lora": True,
    "epochs": 3,
    "lr": 2e-4,
    "warmup_steps": 0.05,
    "max_grad_norm": 1.0,
    "max_tokens": 256,
}
GENERATIVE_BATCH, WHOLE_MODEL_LR = 16, 2e-5


def best_precision() -> str:
    """Emulated bfloat16 is slower than float32."""
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if not torch.accelerator.is_available() and cpu_has_bfloat16() else "fp32"


@dataclass(frozen=True, kw_only=True)
class Loading:
    """Where the images come from, and how many at a time. Without `features` or `images`, from the questions' file."""

    features: Sequence[Path] = ()
    images: Sequence[Path] = ()
    network: str | None = None  # by default a trained run's own, or NETWORK
    grid: int | None = None
    batch_size: int = 64
    workers: int = 0
    shared: Path | None = None  # where several models may keep grid features and encodings, by their content


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A run records these, and resumes only with the same.

    A run from before a field existed counts as having had its default. So give a new field the default that trains as
    before. In `cib` and `dvqa`, the keyword arguments of `attach` and `DVQA`, put only the options that were given.
    """

    cib: Mapping[str, Any] | None = None
    dvqa: Mapping[str, Any] | None = None
    epochs: int = 10
    accumulate: int = 1
    lr: float = 2e-5
    estimator_lr: float | None = None
    warmup_steps: float = 1000  # below 1, a share of the run
    schedule: str = "linear"
    halve_after: Sequence[int] = ()
    weight_decay: float = 0.01
    max_grad_norm: float = 5.0
    max_tokens: int = 20
    precision: str = "fp32"
    seed: int = 0
    validate_steps: int | None = None  # None for each epoch
    patience: int | None = None
    keep_last: bool = False
    blind: bool = False
    drop_words: float = 0.0
    typos: float = 0.0
    image_noise: float = 0.0

    # For generative models.
    lora: bool = False
    lora_rank: int = 16
    image_size: int | None = None
    prompt: str | None = None
    max_new_tokens: int = 32

    # Not recorded: these leave the weights alone, or a run knows them by their content or their effect.
    model: str | None = field(default=None, compare=False)
    backbone: str | None = field(default=None, compare=False)
    config: Path | None = field(default=None, compare=False)
    tokenizer: str | None = field(default=None, compare=False)
    word_vectors: Path | None = field(default=None, compare=False)
    answers: Path | None = field(default=None, compare=False)
    min_answer_count: int | None = field(default=None, compare=False)
    soft_scores: str = field(default="official", compare=False)
    log_steps: int = field(default=50, compare=False)
    save_steps: int = field(default=1000, compare=False)
    report_to: Sequence[str] | None = field(default=None, compare=False)

    def recorded(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
