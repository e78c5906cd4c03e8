"""One training run, of any kind of model: check, claim, resume, fit, finish. A `Job` supplies the model's own parts."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from cibext.backbones import attach, find_handle
from cibext.vqa._config import GRID, NETWORK, Settings
from cibext.vqa._data.records import Question, blinded, check_answered, check_texts
from cibext.vqa._data.rows import read_json
from cibext.vqa._files import scratch_folder, writing
from cibext.vqa._messages import SettingError, is_main, say, warn
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._training import sharing
from cibext.vqa._training.classifier.job import ClassifierJob
from cibext.vqa._training.generative.job import GenerativeJob
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder, questions_digest
from cibext.vqa._training.trainer import Job, training_arguments
from cibext.vqa._training.validation import Validator, warn_of_shared_images


def train(questions: Sequence[Question], held_out: Sequence[Question], output: Path, settings: Settings) -> str:
    """Trains into `output`, or resumes there, validating on `held_out`. Returns a summary, in the main process."""
    _check(questions, held_out, settings)
    if settings.blind:
        questions, held_out = blinded(questions), blinded(held_out)
    run = RunFolder(output)
    settings = (legacy := run.legacy()).settings(settings)
    steps = settings.epochs * math.ceil(len(questions) / settings.batch_size)
    if "warmup_steps" not in settings.given and settings.warmup_steps >= steps:  # the rate would never peak
        settings = replace(settings, warmup_steps=0.1)
    arguments = training_arguments(run, settings)
    with ExitStack() as stack, writing(output):
        with sharing.main_first():
            if is_main():
                stack.enter_context(run.held())
            job = (GenerativeJob if settings.kind == "generative" else ClassifierJob)(run, settings, questions)
            scratch = stack.enter_context(scratch_folder())
            images = Images(
                [*questions, *held_out], settings, scratch, regions=settings.kind == "regions", legacy=legacy
            )
            questions, held_out = images.questions[: len(questions)], images.questions[len(questions) :]
            description = _describe(job, images, held_out, arguments.world_size)
            job.build(questions, held_out, images.ready(settings.shared or output), arguments.device)
        loading = replace(settings, batch_size=arguments.per_device_train_batch_size)
        validator = Validator(held_out, lambda: job.answers(loading), job.model, run, settings) if held_out else None
        trainer = job.trainer(arguments, len(questions), validator)
        if (options := job.settings.cib_options()) is not None:
            handle = attach(trainer, estimator_lr=settings.estimator_lr, **options)

        with sharing.main_first():
            if is_main():
                own = job.describe()
                run.claim(description | own | {"inputs": description["inputs"] | own["inputs"]})
        if settings.cib:
            say(repr(handle).replace("Handle", "CIB", 1) + ", by the defaults of an older cibext" * legacy.fixed_cib)
        if run.finished():
            return f"{run.path} is already trained"
        checkpoint = run.last_checkpoint()
        say(job.start(images) + (f"; resuming from {checkpoint.name}" if checkpoint else ""))
        if is_main() and held_out and not settings.blind:
            warn_of_shared_images(images.digests, held_out)
        sharing.wait()
        trainer.fit(checkpoint)
        summary = _finish(job, validator) if is_main() else ""
    sharing.wait()
    return summary


def _check(questions: Sequence[Question], held_out: Sequence[Question], settings: Settings) -> None:
    check_answered(questions, "to learn from")
    check_texts([*questions, *held_out])
    if held_out:
        choose_metric(held_out, None)  # fails now if they cannot be scored
    if settings.blind and settings.dvqa:
        raise SettingError("a blind model has no other image to be mismatched with", "leave out {dvqa} or {blind}")
    if settings.consistency and settings.drop_words and is_main():
        fault = "a dropped word can change the right answer, and consistency still asks for the same one"
        warn(SettingError(fault, "use {split_words} in place of {drop_words}"))


def _describe(job: Job, images: Images, held_out: Sequence[Question], processes: int) -> dict[str, Any]:
    """What is known before the model is built. It is checked at once, as extracting features may take hours."""
    if not is_main():
        return {}
    settings = job.settings
    recorded = settings.recorded() | {"model": settings.model, "processes": processes}
    recorded |= {"network": settings.network or NETWORK, "grid": settings.grid or GRID}
    description = {
        "backbone": job.family.name,
        "settings": recorded | {"from_images": not settings.features},
        "inputs": images.content | {"validation questions": questions_digest(held_out)},
        "origin": images.origin and images.origin._asdict(),
    }
    job.run.check_same(description)
    job.run.keep_only_cache(images.cache_name())
    if not job.run.started():
        images.check_pixels()
    return description


def _finish(job: Job, validator: Validator | None) -> str:
    run, best = job.run, validator.finish() if validator else None
    if (handle := find_handle(job.model)) is not None:
        handle.remove()
    job.save()
    run.tidy()
    last = read_json(run.path / "log.json")[-1]
    parts = f"trained for {last['step']:,} steps, to a loss of {last['loss']:.4g}", best, f"the model is in {run.path}"
    return "; ".join(filter(None, parts))
