"""One run: a backbone, CIB and D-VQA put together, checked against the run's folder, and trained."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from cibext.backbones import attach, find_handle
from cibext.backbones.families import Classifier
from cibext.dvqa import DVQA
from cibext.vqa._data.records import Question, blinded, fold, picture_name
from cibext.vqa._data.rows import read_json
from cibext.vqa._features.sources import Features
from cibext.vqa._files import file_digest, scratch_folder, writing
from cibext.vqa._messages import SettingError, say, some
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._training import heads, models, priors, targets, validation, vlm
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.batches import Batcher, check_texts
from cibext.vqa._training.generative import train_generative
from cibext.vqa._training.images import Images
from cibext.vqa._training.predict import classify
from cibext.vqa._training.runs import RunFolder, remove
from cibext.vqa._training.settings import GRID, NETWORK, Loading, Settings
from cibext.vqa._training.trainer import ClassifierTrainer, summary, training_arguments

_DVQA_PARTS = ("image_negatives", "question_negatives", "question_branch", "vision_branch")


def train(
    questions: Sequence[Question], output: Path, settings: Settings, loading: Loading, held_out: Sequence[Question] = ()
) -> str | None:
    """Trains into `output`, or resumes there, validating on `held_out`. Returns a summary, in the main process."""
    if bare := [q.question_id for q in questions if not q.answers and q.soft_scores is None]:
        raise ValueError(f"{len(bare):,} questions have no answer to learn from ({some(bare)})")
    check_texts([*questions, *held_out])
    if held_out:
        choose_metric(held_out, None)  # fails now if they cannot be scored
    if settings.blind:
        if settings.dvqa is not None:
            raise SettingError("a blind model has no other image to be mismatched with", "leave out {dvqa} or {blind}")
        questions, held_out = blinded(questions), blinded(held_out)
    run = RunFolder(output)
    arguments = training_arguments(run, settings, loading)
    with ExitStack() as stack, writing(output):
        if arguments.process_index == 0:
            stack.enter_context(run.held())
        scratch = stack.enter_context(scratch_folder())
        if (generator := vlm.generator_for(settings.model)) is not None:
            line = train_generative(generator, questions, held_out, run, settings, loading, arguments, scratch)
        else:
            line = _Job(run, settings, loading, arguments).train(questions, held_out, scratch)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return line if arguments.process_index == 0 else None


class _Job:
    def __init__(self, run: RunFolder, settings: Settings, loading: Loading, arguments: TrainingArguments) -> None:
        self.run, self.settings, self.loading, self.arguments = run, settings, loading, arguments
        self.is_main, self.first_release = arguments.process_index == 0, run.first_release()
        self.earlier = models.earlier_run(settings.model)
        self.base = models.pretrained_config(settings.model)
        self.family: Classifier = models.choose_family(settings.backbone, self.base)
        self.overrides = read_json(settings.config) if settings.config else {}
        if not isinstance(self.overrides, dict):
            raise ValueError(f"{settings.config}: expected a JSON object of the model's settings")
        if settings.word_vectors and self.family.word_table is None:
            raise SettingError(f"{self.family.name} takes no word vectors", "leave out {word_vectors}")

    def train(self, questions: Sequence[Question], held_out: Sequence[Question], scratch: Path) -> str:
        run, settings, family = self.run, self.settings, self.family
        answers, rows = self._targets(questions)
        tokenizer = models.load_tokenizer(settings.tokenizer, settings.model, family, (q.text or "" for q in questions))
        with self.arguments.main_process_first(local=False):
            images = Images([*questions, *held_out], family, self.loading, scratch, first_release=self.first_release)
            description: dict[str, Any] = {"backbone": family.name, "answers": answers, "settings": self._recorded()}
            if self.is_main or images.cache_name():  # before the hours that extraction may take
                run.check_same(description | {"inputs": images.content})
            if self.is_main and not run.started():
                images.check_pixels()
            source = images.ready(self._cache(images))
        questions, held_out = images.questions[: len(questions)], images.questions[len(questions) :]
        dim = source[picture_name(questions[0])].features.shape[1] if isinstance(source, Features) else None
        config = models.make_config(family, self.base, self.overrides, tokenizer, len(answers), dim)
        batcher_of = partial(
            Batcher, images=source, tokenizer=tokenizer, family=family, config=config, max_tokens=settings.max_tokens
        )
        batcher = batcher_of(questions, targets=rows, augmenter=Augmenter(settings))
        set_seed(settings.seed)
        log_odds = heads.prior(rows, len(answers))
        objective = self._objective(self._model(config, tokenizer, answers, log_odds), log_odds, batcher, questions)

        with self.arguments.main_process_first(local=False):
            if self.is_main:
                description |= {"config": config, "data": batcher.digest(), "inputs": images.content | self._starts()}
                description["inputs"]["validation questions"] = validation.fingerprint(held_out)
                run.claim(description | {"origin": images.origin and images.origin._asdict()})
                run.keep_only(None if run.weights.exists() else run.last_checkpoint())
                run.write_json("priors.json", priors.count(questions, rows, answers))
        if run.weights.exists():
            return f"{run.path} is already trained"
        checkpoint = run.last_checkpoint()
        self._say(
            f"{family.name}, {sum(p.numel() for p in objective.model.parameters()):,} parameters, {len(questions):,} "
            f"questions, {len(answers):,} answers ({sum(not row for row in rows):,} questions have none of them)"
            + (f"; resuming from {checkpoint.name}" if checkpoint else "")
        )
        if self.is_main:
            tokenizer.save_pretrained(run.path)  # so that a checkpoint can answer
            validation.warn_of_shared_images(images.digests, held_out, settings)
        validator = None
        if held_out:
            loading = replace(self.loading, batch_size=self.arguments.per_device_train_batch_size)
            answer = partial(classify, objective.model, batcher_of(held_out), answers, loading)
            validator = validation.Validator(held_out, answer, objective, run, settings, generated=False)
        ClassifierTrainer(objective, self.arguments, run, settings, batcher, len(questions), validator).fit()
        return self._finish(objective, config, validator) if self.is_main else ""

    def _say(self, message: str) -> None:
        if self.is_main:
            say(message)

    def _targets(self, questions: Sequence[Question]) -> tuple[list[str], list[dict[int, float]]]:
        spell: targets.Spelling = targets.plain_fold if self.first_release else fold
        if self.settings.answers:
            answers = targets.read_answers(self.settings.answers)
            spell = spell if self.first_release else targets.listed_spelling(answers, questions)
        else:
            answers = targets.answer_vocabulary(questions, self.settings.min_answer_count, spell)
        rows = targets.sparse_targets(questions, answers, spell, thirds=self.settings.soft_scores == "dvqa")
        if not any(rows):
            raise ValueError(f"none of the training answers is in the list {self.settings.answers}")
        return answers, rows

    def _recorded(self) -> dict[str, Any]:
        return self.settings.recorded() | {
            "model": self.settings.model,
            "batch_size": self.loading.batch_size,
            "network": self.loading.network or NETWORK,
            "grid": self.loading.grid or GRID,
            "processes": self.arguments.world_size,
            "from_images": not self.loading.features,
        }

    def _starts(self) -> dict[str, str]:
        """Digests of what the weights start from."""
        model, vectors = self.settings.model, self.settings.word_vectors
        return {
            "initial weights": models.weights_digest(model) if model else "",
            "word vectors": file_digest(vectors) if vectors else "",
        }

    def _cache(self, images: Images) -> Path:
        """Where the run keeps its grid features. Others in its folder are of an attempt that took no step."""
        cache = (self.loading.shared or self.run.path) / (images.cache_name() or "")
        if self.loading.shared:
            return cache
        if self.is_main and (others := [path for path in self.run.caches() if path != cache]):
            if not self.run.started():
                for path in others:
                    remove(path)
            elif not cache.exists():
                raise self.run.another_run("the images differ")
        return cache

    def _model(self, config: dict[str, Any], tokenizer: Any, answers: list[str], log_odds: Tensor) -> nn.Module:
        if self.earlier:
            model, before = self.family.build(dict(config)), self.earlier.description()["answers"]
            kept = heads.inherit(model, answers, log_odds, models.read_weights(self.earlier.weights), before)
            self._say(f"{kept:,} of the {len(answers):,} answers keep their weights from {self.earlier.path}")
        else:
            model = models.initial_model(self.family, config, self.settings.model)
            heads.start_at(model, log_odds)
        if self.settings.word_vectors:
            table = model.get_parameter(self.family.word_table or "")
            found = models.load_word_vectors(table, tokenizer, self.settings.word_vectors)
            self._say(f"vectors for {found:,} of {len(tokenizer):,} words")
        return model

    def _objective(self, model: nn.Module, log_odds: Tensor, batcher: Batcher, questions: Sequence[Question]) -> DVQA:
        if self.settings.cib is not None:
            attach(model, **self.settings.cib)
        # With its four parts off, DVQA is the soft-target BCE plus whatever CIB adds.
        options: dict[str, Any] = dict(self.settings.dvqa or {"tau": 0, **dict.fromkeys(_DVQA_PARTS, False)})
        if options.pop("answer_aware", False):
            options["known_answers"] = batcher.known_answers(questions)
        if options.pop("type_candidates", False):
            batcher.add_candidates(questions)
        objective = DVQA(model, **options)
        for name, bias in objective.branches.named_parameters() if objective.branches is not None else ():
            if name.endswith("head.bias"):
                bias.detach().copy_(log_odds)
        return objective

    def _finish(self, objective: DVQA, config: dict[str, Any], validator: validation.Validator | None) -> str:
        run, best = self.run, validator.finish() if validator else None
        if (handle := find_handle(objective)) is not None:
            handle.remove()
        run.write_json("config.json", {"model_type": self.family.model_type, **config})
        if objective.branches is not None:
            run.write_weights(run.branches, objective.branches.state_dict())
        run.write_weights(run.weights, objective.model.state_dict())
        run.tidy()
        return summary(run, best)
