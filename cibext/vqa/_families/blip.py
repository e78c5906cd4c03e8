"""How the commands prompt BLIP-VQA."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cibext._torch import IGNORED, unwrap
from cibext.vqa._families.base import Config, Generator, Inputs, Rescore


class BlipGenerator(Generator):
    name, model_class = "blip", "BlipForQuestionAnswering"

    def takes(self, config: Config) -> bool:
        if config.get("model_type") != "blip":
            return False
        if self.model_class not in (classes := config.get("architectures") or [self.model_class]):
            raise ValueError(f"the model is a {classes[0]}, and of BLIP's classes only {self.model_class} answers")
        return True

    def takes_processor(self, processor: Any) -> bool:
        return type(processor).__name__ == "BlipProcessor"

    def language_parts(self, model: Any) -> list[str]:
        return ["text_encoder", "text_decoder.bert"]

    def fit_images(self, processor: Any, config: Any, size: int | None) -> None:
        if size and size % (step := config.vision_config.patch_size):
            raise ValueError(f"this model's image size must be a multiple of {step}, not {size}")
        if size:
            processor.image_processor.size = {"height": size, "width": size}

    def batch(
        self, processor: Any, config: Any, images: Sequence[Any], prompts: Sequence[str], answers: Sequence[str] | None
    ) -> Inputs:
        tokenize = partial(processor.tokenizer, padding=True, padding_side="right", return_tensors="pt")
        asked = tokenize(list(prompts))
        pixels = processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
        inputs = {"input_ids": asked["input_ids"], "attention_mask": asked["attention_mask"], "pixel_values": pixels}
        if pixels.shape[-1] != config.vision_config.image_size:
            inputs["interpolate_pos_encoding"] = torch.tensor(True)
        if answers is not None:
            said = tokenize(list(answers))
            ids, mask = said["input_ids"], said["attention_mask"]
            ids[:, 0] = config.text_config.bos_token_id  # as `generate` starts
            inputs |= {
                "decoder_input_ids": ids,
                "decoder_attention_mask": mask,
                "labels": ids.where(mask != 0, IGNORED),
            }
        return inputs

    def answer_ids(self, processor: Any, answer: str) -> list[int]:
        return processor.tokenizer(answer)["input_ids"][1:]

    def answer(self, model: Any, processor: Any, batch: Inputs, most_tokens: int, rescore: Rescore) -> list[str]:
        """The model's own `generate` lets the answer attend to the question's padding."""
        core: Any = unwrap(model)
        text, mask = core.config.text_config, batch["attention_mask"]
        resized = "interpolate_pos_encoding" in batch
        image = core.vision_model(batch["pixel_values"], interpolate_pos_encoding=resized)[0]
        asked = core.text_encoder(batch["input_ids"], mask, encoder_hidden_states=image)[0]
        answers = [""] * len(mask)
        for length in mask.sum(1).unique().tolist():
            (rows,) = (mask.sum(1) == length).nonzero(as_tuple=True)
            ids = core.text_decoder.generate(
                input_ids=torch.full_like(rows, text.bos_token_id)[:, None],
                encoder_hidden_states=asked[rows, :length],
                eos_token_id=text.sep_token_id,
                pad_token_id=text.pad_token_id,
                max_new_tokens=most_tokens,
                do_sample=False,
                num_beams=1,
                logits_processor=rescore(rows.tolist()),
            )
            texts = processor.batch_decode(ids[:, 1:], skip_special_tokens=True, clean_up_tokenization_spaces=True)
            for row, answer in zip(rows.tolist(), texts, strict=True):
                answers[row] = answer
        return answers
