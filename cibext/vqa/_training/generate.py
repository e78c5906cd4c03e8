"""A generative model's answers to many questions, with a journal that lets a stopped command go on."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cibext.backbones.families import Generator, Inputs
from cibext.vqa._data.records import Question, blinded
from cibext.vqa._features.pictures import Pictures
from cibext.vqa._files import digest, locked, scratch_folder, writing
from cibext.vqa._messages import say, some
from cibext.vqa._training import sharing, vlm
from cibext.vqa._training.batches import check_texts
from cibext.vqa._training.images import Images
from cibext.vqa._training.prompts import Answerer, Prompter
from cibext.vqa._training.runs import run_around
from cibext.vqa._training.settings import GENERATIVE, Loading, Settings, best_precision

JOURNAL = ".progress-cibext"
_ASKING = ("prompt", "image_size", "max_tokens", "max_new_tokens")


def generate(
    family: Generator, source: str, questions: Sequence[Question], loading: Loading, output: Path, **given: Any
) -> list[str] | None:
    """The answers, in the main process. `given` replaces a run's own way of asking.

    Each batch's answers are added to a journal beside `output`. Remove it with `forget` once they are stored.
    """
    check_texts(questions)
    run, state = run_around(Path(source)), sharing.processes()
    recorded = {name: run.description()["settings"][name] for name in _ASKING} if run else {}
    settings = replace(Settings(**GENERATIVE), **recorded | {k: v for k, v in given.items() if v is not None})
    if run and run.description()["settings"].get("blind"):
        questions = blinded(questions)
    half = state.device.type != "cpu" and best_precision() == "bf16"
    folder = _journal(output)
    with ExitStack() as stack, writing(folder):
        scratch = stack.enter_context(scratch_folder())
        images = Images(questions, family, loading, scratch, first_release=False)
        pictures = images.ready(scratch)
        assert isinstance(pictures, Pictures)
        model, processor = vlm.load(family, source, torch.bfloat16 if half else torch.float32)
        if run is None or given.get("image_size"):  # a run's processor is as it was trained
            family.fit_images(processor, model.config, settings.image_size)
        prompter = Prompter(images.questions, pictures, family, processor, model.config, settings)
        if state.is_main_process:
            stack.enter_context(locked(folder, output))
            warn_of_cut(prompter, settings)
        state.wait_for_everyone()

        asking = [getattr(settings, name) for name in _ASKING], half, [q.text for q in questions], images.content
        key = digest([vlm.weights_digest(source).encode(), repr(asking).encode()])[:16]
        done = _read(folder, key)
        state.wait_for_everyone()
        if done and state.is_main_process:
            say(f"{len(done):,} answers are kept from a stopped command")
        firsts: dict[object, int] = {}  # a question that repeats is asked once
        twins = [firsts.setdefault((prompter.positions[i], question.text), i) for i, question in enumerate(questions)]
        # A picture's questions side by side, so that it is encoded once. With encodings on disk, equal lengths.
        rank = prompter.lengths if loading.shared else prompter.positions
        todo = sorted(set(twins) - set(done), key=lambda sample: (rank[sample], sample))
        answerer = Answerer(model.to(state.device).eval(), prompter)
        if loading.shared:
            answerer.reuse_encodings(answerer.folder_in(loading.shared, images.content))
        elif len({prompter.positions[sample] for sample in todo}) < len(todo):
            answerer.reuse_encodings(None)
        journal = stack.enter_context((folder / f"{key}-{state.process_index}.jsonl").open("a", encoding="utf-8"))

        def answer(batch: Inputs) -> list[tuple[int, str]]:
            rows = list(
                zip(batch.pop("samples").tolist(), answerer.answer(batch, settings.max_new_tokens), strict=True)
            )
            print("\n" + json.dumps(rows), end="", file=journal, flush=True)  # a kill may have left half a line
            return rows

        done |= sharing.each(todo, sharing.Numbering(prompter.asking), answer, loading)
    return [done[sample] for sample in twins] if state.is_main_process else None


def warn_of_cut(prompter: Prompter, settings: Settings) -> None:
    if prompter.cut:
        message = f"{len(prompter.cut):,} questions are cut to {settings.max_tokens} tokens ({some(prompter.cut)})"
        warnings.warn(message, stacklevel=1)


def forget(output: Path) -> None:
    for file in _journal(output).glob("*.jsonl"):
        file.unlink()
    with suppress(OSError):
        _journal(output).rmdir()


def _journal(output: Path) -> Path:
    if output.exists() and not output.is_file():  # a pipe or a device
        return Path(output.name + JOURNAL)
    return output.with_name(output.name + JOURNAL)


def _read(folder: Path, key: str) -> dict[int, str]:
    """What an earlier command found for the same model, questions and pictures."""
    done: dict[int, str] = {}
    for file in folder.glob(f"{key}-*.jsonl"):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                done |= json.loads(line)
    return done
