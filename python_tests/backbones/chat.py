"""A tiny SmolVLM with a byte-level tokenizer, a processor and a chat template, and a few conversations."""

import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from . import families as f

SPECIAL = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
PAIRS = [("Is it red?", "Yes"), ("What colour is the whole picture?", "It is blue."), ("How many?", "4"), ("Why", "no")]
COLOURS = ["red", "blue", "green", "white"]


def tokenizer(special=SPECIAL):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([f"User: {q}\nAssistant: {a}\n\n" for q, a in PAIRS], trainer)
    names = {"pad_token": "<pad>", "bos_token": special[0], "eos_token": special[-2], "extra_special_tokens": special}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def smolvlm():
    """The model and its processor. An image is four tokens."""
    try:
        images = hf.Idefics3ImageProcessorPil(
            do_image_splitting=False, size={"longest_edge": 128}, max_image_size={"longest_edge": 128}
        )
    except ImportError:
        pytest.skip("this version of transformers needs torchvision for SmolVLM's images")
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=TEMPLATE)
    text = hf.LlamaConfig(**f.LANGUAGE | {"vocab_size": len(processor.tokenizer)})
    options = {"image_token_id": processor.image_token_id, "scale_factor": 4, "pad_token_id": 0}
    config = hf.Idefics3Config(
        vision_config=f.VISION | {"image_size": 128, "patch_size": 16}, text_config=text, **options
    )
    torch.manual_seed(0)
    return hf.Idefics3ForConditionalGeneration(config).train(), processor


def dataset(layout="messages", images=True):
    from datasets import Dataset

    rows = []
    for (question, answer), colour in zip(PAIRS, COLOURS, strict=True):
        turns = [("user", question), ("assistant", answer)]
        ask, reply = ({"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns)
        row = {"messages": [ask, reply]} if layout == "messages" else {"prompt": [ask], "completion": [reply]}
        if images:
            ask["content"].insert(0, {"type": "image", "text": None})
            row["images"] = [Image.new("RGB", (40, 30), colour)]
        rows.append(row)
    return Dataset.from_list(rows)
