"""Loading a generative model with its processor, and choosing what of it is trained."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoProcessor, BitsAndBytesConfig

from cibext._torch import unwrap
from cibext.backbones import adapter_for
from cibext.vqa import _identity
from cibext.vqa._config import Answering, Settings
from cibext.vqa._families import Generator
from cibext.vqa._features.pretrained import load_quietly, quiet_loading
from cibext.vqa._messages import SettingError, some, warn
from cibext.vqa._training.kinds import adapter_config, base_of
from cibext.vqa._training.runs import run_around


def load(
    family: Generator, source: str, dtype: torch.dtype, device: Any, settings: Answering | Settings
) -> tuple[Any, Any, dict]:
    """The model, inside its PEFT adapter if it has one; the processor; and the digests of both."""
    if device.type != "cpu":  # a sweep's or an audit's last model sits in reference cycles, and two may not fit
        gc.collect()
    base = base_of(source)
    name = str(Path(base).resolve()) if Path(base).exists() else base  # an adapter's config will hold it
    options: dict[str, Any] = {}
    if settings.load_in_4bit:
        options = {"quantization_config": _quantization(family, name, dtype), "device_map": device}
    model = load_quietly(family.load_class(), name, settings, dtype=dtype, **options)[0]
    for layer in (layer for layer in model.modules() if type(layer).__name__ == "Linear4bit"):
        layer.support_avx512bf16_for_cpu = False  # a pass in eval mode would repack it for a kernel with no gradient
    try:
        adapter_for(model)
    except TypeError:
        raise ValueError(f"{source} is a {type(model).__name__}, which is neither a decoder VLM nor BLIP-VQA") from None
    has_processor = base == source or any(Path(source).glob("*processor_config.json"))
    try:
        with quiet_loading():
            processor = AutoProcessor.from_pretrained(source if has_processor else base)
    except (TypeError, ImportError) as error:  # such as for torchvision
        raise ValueError(" ".join(str(error).split())) from None
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{source} has no processor for images: save the model's AutoProcessor there")
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if base != source:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, source, is_trainable=True)
    digests = _identity.of_model(source, base)
    if base != source and (run := run_around(Path(source))):
        _check_base(run.description(), source, base, digests["base weights"])
    return model.to(device), processor, digests


def _check_base(run: dict[str, Any], source: str, base: str, weights: str) -> None:
    inputs, fault = run["inputs"], f"{base} no longer has the weights that {source} was trained on"
    if inputs.get("base weights", weights) != weights:
        raise ValueError(f"{fault}: put them back, or name a copy of them in its adapter_config.json")
    if "base weights" not in inputs and inputs["initial weights"] != _identity.digest([weights.encode()]):
        warn(f"{fault}, unless that run began from another adapter")  # all that its record can tell


def _quantization(family: Generator, source: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's, of the language model alone: the connector is trained, and the tower and the head are small."""
    kind = family.load_class()
    with init_empty_weights(), quiet_loading():
        empty = getattr(kind, "from_config", kind)(AutoConfig.from_pretrained(source))
    language = set(_linear_layers(family, empty))
    others = [name for name, module in empty.named_modules() if isinstance(module, nn.Linear) and name not in language]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=others,
    )


def _linear_layers(family: Generator, model: nn.Module) -> list[str]:
    """The language model's, without its head. Subclasses, such as a mixture's router, are not plain enough for LoRA."""
    layers = (
        each for part in family.language_parts(model) for each in model.get_submodule(part).named_modules(prefix=part)
    )
    return [name for name, layer in layers if type(layer).__name__ in ("Linear", "Linear4bit")]


def language_parts(family: Generator, model: nn.Module) -> list[str]:
    """The names of the language model's modules, its output head included."""
    return [*family.language_parts(unwrap(model)), adapter_for(model).head["scores"].module]


def with_own_adapter(settings: Settings) -> Settings:
    """A model that has an adapter trains that one on, so the run takes its rank and alpha."""
    if not (settings.lora and (adapter := adapter_config(str(settings.model)))):
        return settings
    own: dict[str, Any] = {"lora_rank": adapter.get("r"), "lora_alpha": adapter.get("lora_alpha")}
    for name in "lora_rank", "lora_alpha", "lora_targets":
        if name in settings.given and getattr(settings, name) != own.get(name):
            fault = f"{settings.model} has an adapter of rank {own['lora_rank']}, which is trained on as it is"
            raise SettingError(fault, f"leave out {{{name}}}, or start from its base model")
    return replace(settings, **own)


def make_trainable(family: Generator, model: Any, connectors: Sequence[str], settings: Settings) -> Any:
    """The connector trains, and the language model through LoRA or else whole."""
    wrapped = unwrap(model) is not model
    if not settings.lora:
        model = model.merge_and_unload() if wrapped else model
        model.requires_grad_(False)
        for name in (*language_parts(family, model), *connectors):
            model.get_submodule(name).requires_grad_()
    elif not wrapped:
        from peft import LoraConfig, get_peft_model

        layers, endings = _linear_layers(family, model), tuple(f".{name}" for name in settings.lora_targets)
        if absent := [ending[1:] for ending in endings if not any(f".{layer}".endswith(ending) for layer in layers)]:
            there = some(sorted({layer.rpartition(".")[2] for layer in layers}), 20)
            raise SettingError(f"the language model has no layer {some(absent)}, only {there}", "change {lora_targets}")
        config = LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
            target_modules=[layer for layer in layers if f".{layer}".endswith(endings or "")],
            modules_to_save=list(connectors) or None,
        )
        model = get_peft_model(model, config)
    for part in family.language_parts(unwrap(model)) if settings.gradient_checkpointing else ():
        own: Any = unwrap(model).get_submodule(part)  # the method was renamed in transformers 5
        getattr(own, "activation_checkpointing_enable", own.gradient_checkpointing_enable)({"use_reentrant": False})
    for parameter in model.parameters():
        if parameter.requires_grad:  # in half precision, small updates would round away
            parameter.data = parameter.data.float()
    return model
