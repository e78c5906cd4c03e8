"""An answer classifier's part in a run: its answers and targets, and a backbone inside D-VQA."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, set_seed

from cibext._trainer import MeanLog, Term, link_of
from cibext.backbones import attach
from cibext.dvqa import DVQA
from cibext.vqa import _identity
from cibext.vqa._config import Loading, Settings
from cibext.vqa._data.records import Question, fold, image_name, type_key
from cibext.vqa._data.rows import read_json
from cibext.vqa._features.sources import Features
from cibext.vqa._files import saving, write_json
from cibext.vqa._messages import SettingError, is_main, say, warn
from cibext.vqa._scoring.answers import is_vote
from cibext.vqa._training import kinds, priors, targets
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.classifier import heads, models
from cibext.vqa._training.classifier.batches import Batcher
from cibext.vqa._training.classifier.predict import classify
from cibext.vqa._training.consistency import Consistency
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder, write_weights
from cibext.vqa._training.trainer import RunTrainer

_DVQA_PARTS = ("image_negatives", "question_negatives", "question_branch", "vision_branch")


class ClassifierJob:
    def __init__(self, run: RunFolder, settings: Settings, questions: Sequence[Question]) -> None:
        self.run, self.settings, self._questions = run, settings, questions
        self._base = kinds.pretrained_config(settings.model)
        self.family = family = kinds.choose_family(settings.backbone, self._base)
        self._overrides = read_json(settings.config) if settings.config else {}
        if not isinstance(self._overrides, dict):
            raise ValueError(f"{settings.config}: expected a JSON object of the model's settings")
        if settings.word_vectors and family.word_table is None:
            raise SettingError(f"{family.name} takes no word vectors", "leave out {word_vectors}")
        self._answers, self._targets = self._read_targets()
        texts = (question.text or "" for question in questions)
        self._tokenizer = models.load_tokenizer(settings.tokenizer, settings.model, family, texts)
        if settings.cib and family.feature_field and not (settings.features or run.started()):
            self._rehearse()

    def _rehearse(self) -> None:
        """Finds the options of CIB that do not suit this model before its features, which may take hours, are made."""
        dim = self._base.get(self.family.feature_field or "", 8)
        config = models.make_config(self.family, self._base, self._overrides, self._tokenizer, len(self._answers), dim)
        attach(self.family.build(config), **self.settings.cib_options() or {})

    def build(self, questions: Sequence[Question], held_out: Sequence[Question], source: Any, device: Any) -> None:
        settings, tokenizer, count = self.settings, self._tokenizer, len(self._answers)
        dim = source[image_name(questions[0])].features.shape[1] if isinstance(source, Features) else None
        self._config = models.make_config(self.family, self._base, self._overrides, tokenizer, count, dim)
        batcher_of = partial(Batcher, source, tokenizer, self.family, self._config, settings.max_tokens)
        self._batcher = batcher_of(questions, self._targets, Augmenter(settings, tokenizer, questions))
        self._held_out = batcher_of(held_out) if held_out else self._batcher
        set_seed(settings.seed)
        log_odds = heads.prior(self._targets, count)
        self.model = self._objective(self._backbone(log_odds), log_odds)

    def answers(self, loading: Loading) -> list[str]:
        return classify(self.model.model, self._held_out, self._answers, loading)

    def trainer(self, *arguments: Any) -> RunTrainer:
        trainer = RunTrainer(self, self._batcher, *arguments)
        link_of(trainer).add(_Objective(trainer, self.model))
        if self.settings.consistency is not None:
            link_of(trainer).add(Consistency(trainer, self.model.model, self.settings.consistency))
        return trainer

    def describe(self) -> dict[str, Any]:
        model, vectors = self.settings.model, self.settings.word_vectors
        inputs = {"initial weights": _identity.of_weights(model) if model else ""}
        inputs["word vectors"] = _identity.of_file(vectors) if vectors else ""
        if self.settings.type_candidates:
            inputs["question types"] = _identity.key(*map(type_key, self._questions))
        return {"answers": self._answers, "config": self._config, "data": self._batcher.digest(), "inputs": inputs}

    def start(self, images: Images) -> str:
        if is_main():
            with saving(self.run.path):
                self._tokenizer.save_pretrained(self.run.path)  # so that a checkpoint can answer
            write_json(self.run.path / "priors.json", priors.count(self._questions, self._targets, self._answers))
        return (
            f"{self.family.name}, {sum(p.numel() for p in self.model.model.parameters()):,} parameters, "
            f"{len(self._questions):,} questions, {len(self._answers):,} answers "
            f"({sum(not row for row in self._targets):,} questions have none of them)"
        )

    def save(self) -> None:
        write_json(self.run.path / "config.json", {"model_type": self.family.model_type, **self._config})
        if self.model.branches is not None:
            write_weights(self.run.branches, self.model.branches.state_dict())
        write_weights(self.run.weights, self.model.model.state_dict())

    def _read_targets(self) -> tuple[list[str], list[dict[int, float]]]:
        settings, as_written = self.settings, self.run.legacy().answers_as_written
        spell: targets.Spelling = targets.plain_fold if as_written else fold
        if settings.answers:
            answers = targets.read_answers(settings.answers)
            spell = spell if as_written else targets.listed_spelling(answers, self._questions)
        else:
            answers = targets.answer_vocabulary(self._questions, settings.min_answer_count, spell)
        if "soft_scores" in settings.given and not any(map(is_vote, self._questions)):
            warn(SettingError("no question has annotators' votes", "{soft_scores} does nothing"))
        rows = targets.sparse_targets(self._questions, answers, spell, thirds=settings.soft_scores == "dvqa")
        if not any(rows):
            raise ValueError(f"none of the training answers is in the list {settings.answers}")
        return answers, rows

    def _backbone(self, log_odds: Tensor) -> nn.Module:
        if earlier := models.earlier_run(self.settings.model):
            model, before = self.family.build(dict(self._config)), earlier.description()["answers"]
            kept = heads.inherit(model, self._answers, log_odds, models.read_weights(earlier.weights), before)
            say(f"{kept:,} of the {len(self._answers):,} answers keep their weights from {earlier.path}")
        else:
            model = models.initial_model(self.family, self._config, self.settings)
            heads.start_at(model, log_odds, loaded=self.settings.model is not None)
        if self.settings.word_vectors:
            table = model.get_parameter(self.family.word_table or "")
            found = models.load_word_vectors(table, self._tokenizer, self.settings.word_vectors)
            say(f"vectors for {found:,} of {len(self._tokenizer):,} words")
        return model

    def _objective(self, model: nn.Module, log_odds: Tensor) -> DVQA:
        # With its four parts off, DVQA is the soft-target BCE plus whatever CIB adds.
        options = self.settings.dvqa_options() or {"tau": 0, **dict.fromkeys(_DVQA_PARTS, False)}
        if options.pop("answer_aware", False):
            options["known_answers"] = self._batcher.known_answers(self._questions)
        if options.pop("type_candidates", False):
            self._batcher.add_candidates(self._questions)
        objective = DVQA(model, **options)
        for name, bias in objective.branches.named_parameters() if objective.branches is not None else ():
            if name.endswith("head.bias"):
                bias.detach().copy_(log_odds)
        return objective


class _Objective(Term):
    """Tells a `DVQA` the epoch, and adds to each log the mean of its terms since the last one, over all processes."""

    def __init__(self, trainer: Trainer, objective: DVQA) -> None:
        self._trainer, self._objective = trainer, objective
        self._log = MeanLog.over_processes(trainer)

    @contextmanager
    def batch(self, model: Any, inputs: Any) -> Iterator[None]:
        self._objective.set_epoch(self._trainer.state.epoch or 0)
        with self._objective.register_forward_hook(self._record):
            yield

    def _record(self, module: nn.Module, args: Any, output: Any) -> None:
        self._log.add({name: term for name, term in output["terms"].items() if name != "cib"})  # CIB logs its own
