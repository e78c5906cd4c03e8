"""One run of study_cib.py: SmolVLM with LoRA, trained on the stored outputs of its frozen vision tower."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from _planted import SIZE
from _study_data import Rows
from peft import LoraConfig, get_peft_model
from PIL.Image import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, get_linear_schedule_with_warmup
from transformers.modeling_outputs import BaseModelOutputWithPooling

import cibext

EPOCHS, BATCH_SIZE, LR = 2, 8, 1e-3
_IMAGE_TOKENS = (SIZE // 64) ** 2
Features = dict[str, Tensor]  # by the image's name


@dataclass(frozen=True)
class Method:
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    cib: dict[str, Any] | None = None  # the options of attach
    connector: bool = True  # whether it trains
    weight_decay: float = 0  # on the connector
    noise: float = 0  # on the image tokens, relative to their root mean square
    stops: tuple[float, ...] = (1,)  # the shares of the steps after which it is validated


class Learner:
    def __init__(self, method: Method, seed: int) -> None:
        name = method.model
        self.processor: Any = AutoProcessor.from_pretrained(name, padding_side="left")
        self.processor.image_processor.do_image_splitting = False
        self.processor.image_processor.size = self.processor.image_processor.max_image_size = {"longest_edge": SIZE}
        attention = {"text_config": "eager"}  # the faster on a CPU, for sequences as short as these
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16, attn_implementation=attention)
        torch.manual_seed(seed)
        trained = ["connector"] if method.connector else None
        lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*\.[qkvo]_proj", modules_to_save=trained)
        self.model: Any = get_peft_model(model, lora)
        self.parts: Any = model.model
        self.method, self.seed = method, seed
        if method.noise:
            self.parts.connector.register_forward_hook(self._add_noise)
        self.weights: dict[str, Tensor] = {key: x for key, x in self.model.named_parameters() if x.requires_grad}
        for weight in self.weights.values():
            weight.data = weight.data.float()

    @torch.no_grad()
    def encode(self, image: Image) -> Tensor:
        pixels = self.processor.image_processor([[image]], return_tensors="pt")["pixel_values"][0]
        return self.parts.vision_model(pixels.bfloat16()).last_hidden_state[0]

    def train(self, rows: Rows, features: Features) -> Iterator[dict[str, float]]:
        """Yields at each of the method's stops, with the log's means over the latest tenth of the steps."""
        method = self.method
        handle = None if method.cib is None else cibext.attach(self.model, processor=self.processor, **method.cib)
        groups = [
            {"params": [weight], "weight_decay": method.weight_decay * ("connector" in key)}
            for key, weight in self.weights.items()
        ]
        order = torch.Generator().manual_seed(self.seed)
        batches = torch.cat([torch.randperm(len(rows), generator=order) for _ in range(EPOCHS)]).split(BATCH_SIZE)
        optimizer, log = torch.optim.AdamW(groups, LR, fused=True), []
        schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
        for step, batch in enumerate(batches, 1):
            self.model.train()
            logits, labels = self._answers([rows[index] for index in batch], features)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            (loss + handle.output.loss if handle else loss).backward()
            torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            log.append((handle.metrics() | {"beta": handle.cib.beta} if handle else {}) | {"loss": loss.item()})
            if step in [round(share * len(batches)) for share in method.stops]:
                recent = log[-len(batches) // 10 :]
                means = {key: fmean(entry[key] for entry in recent if key in entry) for key in log[-1]}
                yield means | {"step": step}

    @torch.no_grad()
    def score(self, rows: Rows, features: Features) -> list[int]:
        """1 where greedy decoding gives the answer: each of its tokens, and then the end token, is the likeliest."""
        self.model.eval()
        order = torch.tensor([len(row["question"] + row["answer"]) for row in rows]).argsort(stable=True)
        right = torch.zeros(len(rows), dtype=torch.bool)
        for batch in order.split(16):
            logits, labels = self._answers([rows[index] for index in batch], features)
            right[batch] = ((logits.argmax(-1) == labels) | (labels == -100)).all(1)
        return right.int().tolist()

    def upper_v(self, rows: Rows, features: Features) -> float:
        """CIB's bound on what the image tokens hold. It has no weights, so it also measures a plain run."""
        handle, found = cibext.attach(self.model.train(), processor=self.processor), []
        for start in range(0, len(rows), BATCH_SIZE):
            self._answers(rows[start : start + BATCH_SIZE], features)
            found.append(handle.metrics()["cib/upper_v"])
        return fmean(found)

    def _answers(self, rows: Rows, features: Features) -> tuple[Tensor, Tensor]:
        """Logits and labels at the last positions, which hold the answers, as the padding is on the left."""
        processor = self.processor
        stored = torch.stack([features[row["image"]] for row in rows])
        self.parts.vision_model.forward = lambda **_: BaseModelOutputWithPooling(stored)
        image = f"{processor.fake_image_token}<global-img>{'<image>' * _IMAGE_TOKENS}{processor.fake_image_token}"
        answers = [f" {row['answer']}<end_of_utterance>" for row in rows]
        texts = [
            f"<|im_start|>User:{image}{row['question']}<end_of_utterance>\nAssistant:{answer}"
            for row, answer in zip(rows, answers, strict=True)
        ]
        inputs = processor.tokenizer(texts, padding=True, return_tensors="pt")
        wanted = processor.tokenizer(answers, padding=True, return_tensors="pt")
        labels = wanted["input_ids"].where(wanted["attention_mask"] == 1, -100)
        before = torch.arange(-labels.shape[1] - 1, -1)
        with torch.autocast("cpu", torch.bfloat16):
            unread = torch.ones(len(rows), 1, 3, SIZE, SIZE)
            output = self.model(**inputs, pixel_values=unread, logits_to_keep=before, use_cache=False)
        return output.logits.float(), labels

    def _add_noise(self, connector: torch.nn.Module, _: Any, tokens: Tensor) -> Tensor:
        size = self.method.noise * tokens.detach().square().mean().sqrt()
        return tokens + size * torch.randn_like(tokens) if connector.training else tokens
