"""A generative model's answers to many questions, with a journal that lets a stopped command go on."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cibext.vqa import _identity
from cibext.vqa._config import Answering, Asking, Settings, best_precision, names
from cibext.vqa._data.records import Question, blinded, check_texts
from cibext.vqa._families import Inputs
from cibext.vqa._files import locked, writing
from cibext.vqa._messages import is_main, say
from cibext.vqa._training import kinds, priors, sharing
from cibext.vqa._training.generative import vlm
from cibext.vqa._training.generative.correction import AnswerPrior, PriorCorrection
from cibext.vqa._training.generative.prompts import Answerer, Prompter
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import run_around

JOURNAL = ".progress-cibext"


def generate(
    source: Path,
    questions: Sequence[Question],
    settings: Answering,
    output: Path,
    scratch: Path,
    training: Sequence[Question] = (),
) -> list[str]:
    """Each batch's answers are added to a journal beside `output`. Remove it with `forget` once they are stored."""
    check_texts(questions)
    family: Any = kinds.family_of(str(source))
    run, state = run_around(source), sharing.processes()
    usual = Settings().for_model("generative").recorded()
    trained = run.description()["settings"] if run else usual
    limit = settings.max_tokens if "max_tokens" in settings.given else trained["max_tokens"]
    may_cut = "max_tokens" in settings.given or limit != usual["max_tokens"] or bool(run and run.legacy().silent_limits)
    settings = replace(settings, **{k: trained[k] for k in names(Asking) if k in trained} | settings.chosen(Asking))
    precision = settings.predict_precision or ("fp32" if state.device.type == "cpu" else best_precision())
    counted: priors.Priors = {}
    types: Sequence[tuple[str, str] | None] = [None] * len(questions)
    if strength := settings.prior_correction:
        counted = priors.count_written(training) if training else priors.recorded(run.path if run else source)
        types = priors.types_of(counted, questions)
    with ExitStack() as stack, writing(folder := _journal(output)):
        images = Images(blinded(questions) if trained.get("blind") else questions, settings, scratch, regions=False)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        model, processor, digests = vlm.load(family, str(source), dtype, state.device, settings)
        if run is None or settings.image_size != trained["image_size"]:  # a run's processor is as it was trained
            family.fit_images(processor, model.config, settings.image_size)
        prompter = Prompter(images.ready(scratch), family, processor, model.config, settings, limit, images.questions)
        prompter.check_questions(may_cut=may_cut)
        asking = [getattr(settings, name) for name in names(Asking)], limit, precision, strength, counted, types
        key = _identity.key(digests, asking, [question.text for question in questions], images.content)[:16]
        if is_main():
            stack.enter_context(locked(folder, output))
        sharing.wait()
        if done := _read(folder, key):
            say(f"{len(done):,} answers are kept from a stopped command")
        sharing.wait()

        firsts: dict[object, int] = {}  # a question that repeats is asked once
        twins = [firsts.setdefault((prompter.positions[i], q.text, types[i]), i) for i, q in enumerate(questions)]
        # An image's questions side by side, so that it is encoded once. With encodings on disk, equal lengths.
        rank = prompter.lengths if settings.shared else prompter.positions
        todo = sorted(set(twins) - set(done), key=lambda sample: (rank[sample], sample))
        answerer = Answerer(model.eval(), prompter)
        if settings.shared or len({prompter.positions[sample] for sample in todo}) < len(todo):
            answerer.reuse_encodings(images.by_position, settings.shared, precision)
        journal = stack.enter_context((folder / f"{key}-{state.process_index}.jsonl").open("a", encoding="utf-8"))
        prior = AnswerPrior._of(counted, prompter.spelt)

        def answer(batch: Inputs, samples: Sequence[int]) -> list[tuple[int, str]]:
            def rescore(rows: Sequence[int]) -> list[PriorCorrection]:
                return [PriorCorrection(prior, [questions[samples[row]] for row in rows], strength)] if strength else []

            rows = list(zip(samples, answerer.answer(batch, rescore), strict=True))
            print("\n" + json.dumps(rows), end="", file=journal, flush=True)  # a kill may have left half a line
            return rows

        done |= sharing.each(todo, prompter.asking, answer, settings)
    return [done[sample] for sample in twins]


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
    """What an earlier command found for the same model, questions and images."""
    done: dict[int, str] = {}
    for file in folder.glob(f"{key}-*.jsonl"):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                done |= json.loads(line)
    return done
