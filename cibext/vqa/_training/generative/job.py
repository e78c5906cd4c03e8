"""A generative model's part in a run: LoRA and the sample loss around its own loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import set_seed

from cibext._torch import unwrap
from cibext._trainer import link_of
from cibext.dvqa import add_sample_loss
from cibext.vqa._config import Loading, Settings
from cibext.vqa._data.records import Question
from cibext.vqa._features.pretrained import quiet_loading
from cibext.vqa._files import saving, write_json
from cibext.vqa._messages import SettingError, is_main, warn
from cibext.vqa._training import kinds, priors
from cibext.vqa._training.augment import Augmenter
from cibext.vqa._training.consistency import Consistency
from cibext.vqa._training.generative import vlm
from cibext.vqa._training.generative.prompts import Answerer, Prompter
from cibext.vqa._training.images import Images
from cibext.vqa._training.runs import RunFolder, questions_digest
from cibext.vqa._training.trainer import RunTrainer


class GenerativeJob:
    def __init__(self, run: RunFolder, settings: Settings, questions: Sequence[Question]) -> None:
        if settings.load_in_4bit and not settings.lora:
            raise SettingError("4-bit weights cannot be trained themselves", "leave out {no_lora} or {load_in_4bit}")
        self.run, self._questions, self._source = run, questions, str(settings.model)
        self.family: Any = kinds.family_of(self._source)
        self.settings = settings if run.legacy().default_rank else vlm.with_own_adapter(settings)

    def build(self, questions: Sequence[Question], held_out: Sequence[Question], source: Any, device: Any) -> None:
        settings, family = self.settings, self.family
        # The frozen weights of a LoRA run need no more than the precision that they are used in.
        dtype = torch.bfloat16 if settings.lora and settings.precision == "bf16" else torch.float32
        model, processor, self._inputs = vlm.load(family, self._source, dtype, device, settings)
        family.fit_images(processor, model.config, settings.image_size)
        prompter_of = partial(Prompter, source, family, processor, model.config, settings, settings.max_tokens)
        self._prompter = prompter_of(questions, Augmenter(settings, processor.tokenizer, questions))
        self._held_out = prompter_of(held_out) if held_out else self._prompter
        self._prompter.check_answers()
        for prompter in dict.fromkeys((self._prompter, self._held_out)):
            prompter.check_questions(may_cut="max_tokens" in settings.given)
        set_seed(settings.seed)
        self._answerer = Answerer(model, self._prompter)
        connectors = self._answerer.tower.connectors
        self._answerer.model = self.model = vlm.make_trainable(family, model, connectors, settings)
        if self.run.legacy().fixed_cib and settings.tap is None:  # the checkpoint does not say which tap it was
            self.settings = settings.changed(tap="embedding" if connectors else "final")

    def answers(self, loading: Loading) -> list[str]:
        return self._answerer.answers(self._held_out, loading)

    def trainer(self, *arguments: Any) -> RunTrainer:
        trainer = _Trainer(self, self._prompter, *arguments)
        link_of(trainer).add(self._answerer)
        if self.settings.consistency is not None:
            link_of(trainer).add(Consistency(trainer, self.model, self.settings.consistency))
        if dvqa := self.settings.dvqa_options():
            # A change midway would give neither model.
            if self.run.legacy().sample_weight_3 and "sample_weight" not in dvqa:
                dvqa["sample_weight"] = 3.0
                warn(
                    f"{self.run.path} was started with a sample weight of 3, which ruins generative models. Train "
                    "into a new folder for a weight that follows the answers' length"
                )
            add_sample_loss(trainer, **dvqa)
        return trainer

    def describe(self) -> dict[str, Any]:
        return {"answers": [], "config": {}, "data": questions_digest(self._questions), "inputs": self._inputs}

    def start(self, images: Images) -> str:
        if is_main():
            write_json(self.run.path / "priors.json", priors.count_written(self._questions))
        folder, precision = self.settings.shared or self.run.encodings, self.settings.precision
        reuses = not self.settings.image_noise and self._answerer.reuse_encodings(images.by_position, folder, precision)
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        return (
            f"{type(unwrap(self.model)).__name__} in {precision}, {trained:,} trained parameters, "
            f"{len(self._questions):,} questions; each image is encoded {'once' if reuses else 'in every step'}"
        )

    def save(self) -> None:
        with self.run.adding() as folder, saving(self.run.path), quiet_loading():
            self._prompter.processor.save_pretrained(folder)
            self.model.save_pretrained(folder, max_shard_size="1000GB")


class _Trainer(RunTrainer):
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As its `processing_class`, the processor would make Trainer change the model's special tokens."""
        with quiet_loading():
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self.collator.processor.save_pretrained(output_dir)

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        """Some classes are saved under older key names, which only `from_pretrained` translates back."""
        if self.job.settings.lora:
            return super()._load_from_checkpoint(checkpoint, model)
        with quiet_loading():
            saved = self.job.family.load_class().from_pretrained(checkpoint, dtype=torch.float32)
        self.job.model.load_state_dict(saved.state_dict(), strict=False)
