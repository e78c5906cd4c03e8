"""BLIP-VQA: a vision tower, a question encoder that attends to it, and an answer decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import IGNORED, unwrap
from .._adapter import Adapter, Batch, Seen
from .._probes import Site
from ._family import Config, Family, Generator, Inputs, Rescore, has_stock_forward, rescoring


class BlipAdapter(Adapter):
    """BLIP has no unimodal tap: the first layer of its question encoder already attends to the image."""

    generative = True
    text_mask_key = "attention_mask"
    image_keys = ("pixel_values",)
    question_keys = ("input_ids", "attention_mask")
    label_keys = ("labels", "decoder_input_ids", "decoder_attention_mask")

    def __init__(self, model: Any) -> None:
        self.visual_dim = model.config.vision_config.hidden_size
        self.text_dim = self.joint_dim = model.config.text_config.hidden_size
        self.taps = {
            "embedding": {"visual": Site("vision_model.embeddings"), "text": Site("text_encoder.embeddings")},
            "final": {"visual": Site("vision_model"), "text": Site("text_encoder")},
        }
        self.head = {"joint": Site("text_encoder"), "scores": Site("text_decoder.cls")}
        self._pad_token_id = model.config.text_config.pad_token_id
        if has_stock_forward(model, "BlipForQuestionAnswering"):
            self.encodings = {"visual": Site("text_encoder", "encoder_hidden_states", input=True)}

    def fuse(self, model: nn.Module, encoded: Seen, batch: Batch, image: Tensor, question: Tensor) -> Tensor:
        core: Any = unwrap(model)
        mask, question = batch.get("attention_mask"), question.to(batch["input_ids"].device)
        mask = None if mask is None else mask[question]
        asked = core.text_encoder(batch["input_ids"][question], mask, encoder_hidden_states=encoded["visual"][image])[0]
        answers = batch["labels"] if batch.get("decoder_input_ids") is None else batch["decoder_input_ids"]
        return core.text_decoder(
            input_ids=answers,
            attention_mask=batch.get("decoder_attention_mask"),
            encoder_hidden_states=asked,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0]

    def answer_labels(self, batch: Batch) -> Tensor:
        labels, mask = batch["labels"], batch.get("decoder_attention_mask")  # BLIP's labels keep their padding
        return labels.masked_fill(labels == self._pad_token_id if mask is None else mask == 0, IGNORED)

    def joint_feature(self, seen: Seen, batch: Batch) -> Tensor:
        return seen["joint"][:, 0]


class BlipGenerator(Generator):
    name, model_class = "blip", "BlipForQuestionAnswering"

    def takes(self, config: Config) -> bool:
        if config.get("model_type") != "blip":
            return False
        if self.model_class not in (classes := config.get("architectures") or [self.model_class]):
            raise ValueError(f"the model is a {classes[0]}, and of BLIP's classes only {self.model_class} answers")
        return True

    def language_parts(self, model: Any) -> list[str]:
        return ["text_encoder", "text_decoder.bert"]

    def fit_images(self, processor: Any, config: Any, size: int | None) -> None:
        if size and size % config.vision_config.patch_size:
            raise ValueError(
                f"this model's image size must be a multiple of {config.vision_config.patch_size}, not {size}"
            )
        if size:
            processor.image_processor.size = {"height": size, "width": size}

    def batch(
        self,
        processor: Any,
        config: Any,
        pictures: Sequence[Any],
        prompts: Sequence[str],
        answers: Sequence[str] | None,
    ) -> Inputs:
        tokenize = partial(processor.tokenizer, padding=True, padding_side="right", return_tensors="pt")
        asked, pixels = (
            tokenize(list(prompts)),
            processor.image_processor(list(pictures), return_tensors="pt")["pixel_values"],
        )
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

    def answer(self, model: Any, processor: Any, batch: Inputs, most_tokens: int, rescore: Rescore | None) -> list[str]:
        """The model's own `generate` lets the answer attend to the question's padding."""
        core: Any = unwrap(model)
        text, mask = core.config.text_config, batch["attention_mask"]
        image = core.vision_model(batch["pixel_values"], interpolate_pos_encoding="interpolate_pos_encoding" in batch)[
            0
        ]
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
                logits_processor=rescoring(rescore, rows.tolist(), 1),
            )
            texts = processor.batch_decode(ids[:, 1:], skip_special_tokens=True, clean_up_tokenization_spaces=True)
            for row, answer in zip(rows.tolist(), texts, strict=True):
                answers[row] = answer
        return answers


FAMILY = Family(("BlipForQuestionAnswering",), BlipAdapter, generator=BlipGenerator())
