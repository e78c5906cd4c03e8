"""How the commands prompt a decoder VLM, through its own processor and chat template."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from cibext._adapters import DecoderAdapter
from cibext._torch import IGNORED
from cibext.vqa._families.base import Config, Generator, Inputs, Rescore


class DecoderGenerator(Generator):
    name = "decoder"
    model_class = "AutoModelForImageTextToText"
    prompt = "{question}\nAnswer the question using a single word or phrase."

    def takes(self, config: Config) -> bool:
        return config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    def language_parts(self, model: Any) -> list[str]:
        return [DecoderAdapter(model).taps["final"]["sequence"].module]

    def fit_images(self, processor: Any, config: Any, size: int | None) -> None:
        images = processor.image_processor
        if not hasattr(images, "max_image_size") or not hasattr(config, "scale_factor"):
            return
        # Idefics3 and SmolVLM would enlarge every image to seventeen tiles.
        tile, step = images.max_image_size["longest_edge"], config.vision_config.patch_size * config.scale_factor
        size = size or tile
        if size % step:
            raise ValueError(f"this model's image size must be a multiple of {step}, not {size}")
        images.do_image_splitting, images.size = size > tile, {"longest_edge": size}
        if size < tile:
            images.max_image_size, processor.image_seq_len = {"longest_edge": size}, (size // step) ** 2

    def batch(
        self, processor: Any, config: Any, images: Sequence[Any], prompts: Sequence[str], answers: Sequence[str] | None
    ) -> Inputs:
        tokenizer, texts = processor.tokenizer, [_render(processor, prompt) for prompt in prompts]
        has_start = tokenizer.bos_token is not None and texts[0].startswith(tokenizer.bos_token)
        batch = processor(
            text=texts,
            images=[[image] for image in images] if processor.chat_template else list(images),
            padding=True,
            padding_side="left" if answers is None else "right",
            return_tensors="pt",
            **({"add_special_tokens": False} if has_start else {}),
        )
        inputs = {key: value for key, value in batch.items() if isinstance(value, Tensor) and key != "labels"}
        if answers is None:
            return inputs
        endings = [_answer_ids(processor, *each) for each in zip(prompts, answers, strict=True)]
        return _with_answers(inputs, endings, tokenizer.pad_token_id)

    def answer_ids(self, processor: Any, answer: str) -> list[int]:
        return _answer_ids(processor, "?", answer)

    def answer(self, model: Any, processor: Any, batch: Inputs, most_tokens: int, rescore: Rescore) -> list[str]:
        tokenizer, known = processor.tokenizer, model.generation_config.eos_token_id
        ends = [self.answer_ids(processor, "yes")[-1], *([known] if isinstance(known, int) else known or ())]
        settings = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
        count, start = batch["input_ids"].shape
        # The head gets a strided view of each row's last state, for which a CPU would copy its frozen weight per row.
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()):
            ids = model.generate(
                **batch,
                **settings,
                max_new_tokens=most_tokens,
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
                logits_processor=rescore(range(count)),
            )
        return tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)


def _render(processor: Any, prompt: str, answer: str | None = None) -> str:
    if not processor.chat_template:  # BLIP-2's processor puts the placeholders in itself
        image = "" if hasattr(processor, "num_query_tokens") else str(getattr(processor, "image_token", ""))
        return image + prompt + ("" if answer is None else f" {answer}")
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    if answer is not None:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    options = {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
    return processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=answer is None, **options)


def _answer_ids(processor: Any, prompt: str, answer: str) -> list[int]:
    """What the model should generate: the answer as the template writes it, up to the token that ends its turn."""
    tokenizer, start, whole = processor.tokenizer, _render(processor, prompt), _render(processor, prompt, answer)
    written = whole[len(start) :].rstrip() if whole.startswith(start) else answer
    ids = tokenizer(written, add_special_tokens=False)["input_ids"]
    ends_turn = bool(ids) and ids[-1] in tokenizer.added_tokens_decoder and ids[-1] != tokenizer.unk_token_id
    return ids if ends_turn else [*ids, tokenizer.eos_token_id]


def _with_answers(inputs: Inputs, answers: list[list[int]], pad_id: int) -> Inputs:
    ids, lengths = inputs["input_ids"], inputs["attention_mask"].sum(1).tolist()
    more = max(length + len(answer) for length, answer in zip(lengths, answers, strict=True)) - ids.shape[1]
    labels = torch.full((len(ids), ids.shape[1] + more), IGNORED)
    for row, length, answer in zip(labels, lengths, answers, strict=True):
        row[length : length + len(answer)] = torch.tensor(answer)
    answered, grown = labels != IGNORED, {"labels": labels}
    for key, value in inputs.items():
        if key == "attention_mask" or key.endswith("token_type_ids"):
            # Where types mark no image, as in PaliGemma, they mark what follows the prompt.
            marks_answer = key == "attention_mask" or (key == "token_type_ids" and not value.any())
            grown[key] = pad(value, (0, more)).masked_fill(answered, int(marks_answer))
    return inputs | grown | {"input_ids": labels.where(answered, pad(ids, (0, more), value=pad_id))}
