"""transformers' Trainer, with the loss terms in its log and checkpoints that survive a kill."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from cibext.backbones import find_handle
from cibext.vqa._config import Loading, Settings
from cibext.vqa._data.records import Question
from cibext.vqa._files import saving, write_json
from cibext.vqa._messages import SettingError, is_main, progress, warn
from cibext.vqa._training import sharing
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder
from cibext.vqa._training.validation import Validator


class Job(Protocol):
    """What the driver asks of a kind of model, in this order."""

    run: RunFolder
    settings: Settings
    family: Any
    model: Any  # all that is trained, once it is built

    def build(self, questions: Sequence[Question], held_out: Sequence[Question], source: Any, device: Any) -> None:
        """Makes the model and its batches, whose images come from `source`."""

    def trainer(self, *arguments: Any) -> "RunTrainer":
        """With every loss term but CIB. `arguments` are the last three of `RunTrainer`."""

    def describe(self) -> dict[str, Any]:
        """Its own part of `run.json`."""

    def start(self, images: Images) -> str:
        """Prepares the steps, and says what is trained."""

    def answers(self, loading: Loading) -> list[str]:
        """To the held-out questions."""

    def save(self) -> None:
        """Writes the finished model, its weights last."""


class _OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)  # never nn.DataParallel: several GPUs are for torchrun

    @property
    def device(self) -> torch.device:
        """Under torchrun a CPU is "cpu:0", to which transformers 5.17 fails to load a checkpoint's optimiser."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device


def training_arguments(run: RunFolder, settings: Settings) -> TrainingArguments:
    arguments = _OneDeviceArguments(
        output_dir=str(run.path),
        num_train_epochs=settings.epochs,
        gradient_accumulation_steps=settings.accumulate,
        learning_rate=settings.lr,
        lr_scheduler_type={"constant": "constant_with_warmup"}.get(settings.schedule, settings.schedule),
        warmup_steps=settings.warmup_steps,
        max_grad_norm=settings.max_grad_norm,
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        seed=settings.seed,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=settings.log_steps,
        logging_nan_inf_filter=False,
        save_steps=settings.save_steps,
        report_to=list(settings.report_to) or "none",
        disable_tqdm=True,  # _Progress takes its place
        dataloader_num_workers=settings.workers,
        dataloader_pin_memory=torch.cuda.is_available(),
        remove_unused_columns=False,
        ddp_find_unused_parameters=True,  # most backbones have weights that the answer never reaches
    )
    if settings.precision == "fp16" and arguments.device.type == "cpu":
        raise SettingError("fp16 needs a GPU", "{precision} bf16 works on a CPU")
    parts = sharing.processes().num_processes * settings.accumulate
    if settings.batch_size % parts:
        raise SettingError(
            f"a batch of {settings.batch_size} is not a multiple of {parts}",
            "{batch_size} is divided among the processes times {accumulate}",
        )
    if settings.gather and arguments.world_size == 1:
        warn(SettingError("", "{gather} does nothing in one process"))
    if (settings.dvqa_options() or {}).get("tau", 0) >= settings.epochs:
        warn(SettingError("the sample loss never starts", "{tau} is not below {epochs}"))
    arguments.per_device_train_batch_size = settings.batch_size // parts
    return arguments


class RunTrainer(Trainer):
    """`collator` takes the numbers of samples, up to `count`."""

    def __init__(self, job: Job, collator: Any, args: TrainingArguments, count: int, validator: Validator | None):
        settings, self.job, self._progress = job.settings, job, _Progress()
        weights = [weight for weight in job.model.to(args.device).parameters() if weight.requires_grad]
        fused = args.device.type in ("cpu", "cuda")
        optimizer = torch.optim.AdamW(weights, settings.lr, weight_decay=settings.weight_decay, fused=fused)
        callbacks = [_Checkpoints(job, collator.augmenter), self._progress]
        self.collator, collate = collator, partial(sharing.collated, collator)
        super().__init__(job.model, args, collate, range(count), optimizers=(optimizer, None), callbacks=callbacks)  # type: ignore[arg-type]
        self.remove_callback(PrinterCallback)
        if validator is not None:  # after the callback that decides when to save, and before those that report
            self.callback_handler.callbacks.insert(1, validator)

    def fit(self, checkpoint: Path | None) -> None:
        try:
            self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except Exception:
            if is_main():  # half a checkpoint would keep a full disk full
                self.job.run.keep_only(self.job.run.last_checkpoint())
            raise
        finally:
            self._progress.bar.close()  # so that an error starts on its own line

    def get_batch_samples(self, epoch_iterator: Any, *more: Any, **options: Any) -> Any:
        return super().get_batch_samples(map(sharing.raised, epoch_iterator), *more, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with saving(self.job.run.path):
            super()._save_checkpoint(*arguments, **options)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler: Any = super().create_scheduler(num_training_steps, optimizer)
        steps = [epochs * num_training_steps // self.args.num_train_epochs for epochs in self.job.settings.halve_after]
        scheduler.lr_lambdas = [partial(_halved, factor, steps) for factor in scheduler.lr_lambdas]
        return scheduler


def _halved(factor: Callable[[int], float], steps: Sequence[float], step: int) -> float:
    return factor(step) / 2 ** sum(step >= each for each in steps)


class _Checkpoints(TrainerCallback):
    """Trainer writes a checkpoint in place, file by file. This marks it whole, and only then deletes the one before."""

    def __init__(self, job: Job, augmenter: Augmenter) -> None:
        self._run, self._model, self._augmenter = job.run, job.model, augmenter

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._augmenter.epoch = int(state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log |= control.should_save  # so that a resumed run's log has no gap
        if control.should_log and not all(p.isfinite().all() for p in self._model.parameters() if p.requires_grad):
            fault = f"the weights became NaN or infinite by step {state.global_step}"
            raise SettingError(fault, "lower {lr}" + " or {beta}" * (find_handle(self._model) is not None))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            write_json(self._run.path / "log.json", [entry for entry in state.log_history if "loss" in entry])
            if (handle := find_handle(self._model)) is not None:  # by now the first batch has made its choices too
                self._run.add_once("cib", handle.options)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        sharing.wait()  # each process writes its own random state
        if state.is_world_process_zero:
            checkpoint = self._run.path / f"checkpoint-{state.global_step}"
            (checkpoint / "whole").touch()
            self._run.keep_only(checkpoint)


class _Progress(TrainerCallback):
    """A bar on a terminal. A redirected log gets a line for each entry of the run's own."""

    def __init__(self) -> None:
        self.bar = progress(None, "training", disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if is_main() and args.warmup_steps >= max(1, state.max_steps):
            steps = f"{args.warmup_steps:,.0f} steps outlasts the run's {state.max_steps:,}"
            warn(SettingError(f"the warm-up of {steps}, so the learning rate never peaks", "lower {warmup_steps}"))
        if sys.stderr.isatty():
            self.bar = progress(None, "training", total=state.max_steps, initial=state.global_step, unit="step")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if is_main() and "loss" in logs:
            self.bar.set_postfix({name: logs[name] for name in ("epoch", "loss")}, refresh=False)
            line = (
                f"step {state.global_step:,} of {state.max_steps:,}, epoch {logs['epoch']:.3g}: loss {logs['loss']:.4g}"
            )
            if "validation" in logs:
                self.bar.write(f"{line}, validation {logs['validation']:.2f}%", file=sys.stderr)
            elif self.bar.disable:
                self.bar.write(line, file=sys.stderr)
