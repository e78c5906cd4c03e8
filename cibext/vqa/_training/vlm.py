"""Loading a generative model with its processor, and choosing what of it is trained."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoProcessor
from transformers.utils import find_adapter_config_file

from cibext._torch import unwrap
from cibext.backbones import adapter_for
from cibext.backbones.families import GENERATORS, Generator
from cibext.vqa._data.rows import read_json
from cibext.vqa._features.pretrained import quiet_loading
from cibext.vqa._files import digest, file_digest
from cibext.vqa._messages import some
from cibext.vqa._training import models
from cibext.vqa._training.runs import run_around


def base_of(source: str) -> str:
    """The model that a PEFT adapter is for, or else `source`."""
    if Path(source).is_file() or (not Path(source).exists() and source[:1] in "./"):
        return source
    try:
        found = find_adapter_config_file(source)
    except (OSError, ValueError):  # loading the config says why
        return source
    return source if found is None else read_json(Path(found)).get("base_model_name_or_path") or source


def generator_for(source: str | None) -> Generator | None:
    """The family of a generative model, given as a hub name or any folder. None for anything else."""
    if source is not None and (run := run_around(Path(source))) is not None:
        return next((family for family in GENERATORS if family.name == run.description()["backbone"]), None)
    config = models.pretrained_config(source and base_of(source))
    return next((family for family in GENERATORS if family.takes(config)), None)


def weights_digest(source: str) -> str:
    """Of a model that has been loaded, with its adapter."""
    base = base_of(source)
    parts = [models.weights_digest(base)]
    if base != source:
        folder = (
            Path(source)
            if Path(source).exists()
            else Path(str(try_to_load_from_cache(source, "adapter_config.json"))).parent
        )
        parts += [file_digest(file) for file in sorted(folder.glob("adapter_model.*"))]
    return digest(part.encode() for part in parts)


def load(family: Generator, source: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model, inside its PEFT adapter if it has one, and the processor."""
    base = base_of(source)
    name = str(Path(base).resolve()) if Path(base).exists() else base  # an adapter's config will hold it
    has_processor = base == source or any(Path(source).glob("*processor_config.json"))
    with quiet_loading():
        model, report = family.load_class().from_pretrained(name, dtype=dtype, output_loading_info=True)
        try:
            adapter_for(model)
            processor = AutoProcessor.from_pretrained(source if has_processor else base)
        except (TypeError, ImportError) as error:
            raise ValueError(" ".join(str(error).partition(". Name the")[0].split())) from None
    if absent := sorted(report["missing_keys"]):
        warnings.warn(f"{base} has no weights for {some(absent, 3)}: they are random", stacklevel=1)
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{source} has no processor for images: save the model's AutoProcessor there")
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if base != source:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, source, is_trainable=True)
    return model, processor


def language_parts(family: Generator, model: nn.Module) -> list[str]:
    """Those with the head."""
    return [*family.language_parts(unwrap(model)), adapter_for(model).head["scores"].module]


def make_trainable(family: Generator, model: Any, connectors: Sequence[str], lora_rank: int | None) -> Any:
    """The connector trains, and the language model through LoRA or else whole. An adapter that it has trains on."""
    wrapped = unwrap(model) is not model
    if lora_rank is None:
        model = model.merge_and_unload() if wrapped else model
        model.requires_grad_(False)
        for name in (*language_parts(family, model), *connectors):
            model.get_submodule(name).requires_grad_()
    elif not wrapped:
        from peft import LoraConfig, get_peft_model

        parts = {name: model.get_submodule(name) for name in family.language_parts(model)}
        targets = [
            name for part, root in parts.items() for name, m in root.named_modules(prefix=part) if type(m) is nn.Linear
        ]
        config = LoraConfig(
            r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets, modules_to_save=list(connectors) or None
        )
        model = get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:  # in half precision, small updates would round away
            parameter.data = parameter.data.float()
    return model
