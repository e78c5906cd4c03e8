"""Scoring held-out questions during a run, keeping the best weights, and stopping early."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers import TrainerCallback

from cibext._layers import evaluating
from cibext.vqa._config import Settings
from cibext.vqa._data.records import Question
from cibext.vqa._messages import SettingError, some, warn
from cibext.vqa._scoring.accuracy import choose_metric, mean_accuracy, scored
from cibext.vqa._training.runs import RunFolder, write_weights


def warn_of_shared_images(digests: Sequence[bytes], held_out: Sequence[Question]) -> None:
    """`digests` are of each question's image: first the training questions', then those of `held_out`."""
    count = len(digests) - len(held_out)
    seen = set(digests[:count])
    if shared := {str(q.image_id): None for q, image in zip(held_out, digests[count:], strict=True) if image in seen}:
        warn(f"{len(shared):,} validation images also occur in training ({some(shared, 3)}), which flatters the model")


class Validator(TrainerCallback):
    """Put it first: it adds `validation`, the accuracy in percent, to the log of each step that it scores."""

    def __init__(
        self, questions: Sequence[Question], answer: Callable, model: nn.Module, run: RunFolder, settings: Settings
    ) -> None:
        self._questions, self._answer, self._model, self._run, self._settings = questions, answer, model, run, settings
        self._metric = choose_metric(questions, None, generated=settings.kind == "generative")
        self._latest: float | None = None
        self._warned = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        every, patience = self._settings.validate_steps, self._settings.patience
        due = state.global_step % every == 0 if every else float(state.epoch).is_integer()
        if not (due or state.global_step >= state.max_steps):
            return
        self._latest = score = self._score(args.device)
        control.should_log = True
        history = [entry for entry in state.log_history if "validation" in entry]
        if state.is_world_process_zero:
            if not self._settings.keep_last:
                self._keep_if_best(score, state.global_step)
            self._warn_of_fall(history, score, state.epoch)
        scores = [entry["validation"] for entry in history] + [score]
        if patience and len(scores) - 1 - scores.index(max(scores)) >= patience:
            control.should_training_stop, control.should_save = True, False  # a run resumed from here would go on

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._latest is not None and "loss" in logs:
            logs["validation"] = state.log_history[-1]["validation"] = self._latest
            self._latest = None

    def finish(self) -> str:
        """Puts the best weights into the model, unless the last are wanted, and says which it has."""
        if self._settings.keep_last:
            return "kept the last weights"
        self._model.load_state_dict(load_file(self._run.best), strict=False)  # frozen weights are not among them
        score, step = self._best()
        return (
            f"kept step {step:,}, with {score:.2f}% on {len(self._questions):,} validation questions ({self._metric})"
        )

    def _score(self, device: torch.device) -> float:
        # Training goes on as it would have without this.
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), evaluating(self._model):
            return mean_accuracy(scored(self._questions, self._answer(), self._metric))

    def _best(self) -> tuple[float, int]:
        with safe_open(self._run.best, "pt") as file:
            return float(file.metadata()["validation"]), int(file.metadata()["step"])

    def _keep_if_best(self, score: float, step: int) -> None:
        # The file decides, not the log: after a kill it can be ahead of the last checkpoint.
        if not self._run.best.exists() or score > self._best()[0]:
            frozen = {name for name, p in self._model.named_parameters(remove_duplicate=False) if not p.requires_grad}
            # A 4-bit weight has its scales under its own name.
            state = {
                k: v for k, v in self._model.state_dict().items() if re.sub(r"(?<=\.weight)\..*", "", k) not in frozen
            }
            write_weights(self._run.best, state, validation=repr(score), step=str(step))

    def _warn_of_fall(self, history: list[dict[str, float]], score: float, epoch: float) -> None:
        tau = (self._settings.dvqa_options() or {}).get("tau", epoch)
        before = [entry["validation"] for entry in history if entry["epoch"] <= tau]
        if epoch > tau and before and score < before[-1] and not self._warned:
            self._warned = True
            fault = f"validation fell from {before[-1]:.2f} to {score:.2f} after D-VQA's sample loss started"
            advice = "unless your test answers are distributed differently, lower {sample_weight} or try {answer_aware}"
            warn(SettingError(fault, advice))
