"""Which family and kind of model a run, a folder or a hub name holds, told without loading it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import find_adapter_config_file

from cibext.vqa._config import Kind
from cibext.vqa._data.rows import read_json
from cibext.vqa._families import CLASSIFIERS, GENERATORS, Classifier, Generator
from cibext.vqa._messages import SettingError
from cibext.vqa._training.runs import run_around


def pretrained_config(model: str | None) -> dict[str, Any]:
    """The config of a hub model or folder; empty for a bare weights file or no model."""
    if model is None or Path(model).is_file():
        return {}
    if not Path(model).exists() and (Path(model).suffix in (".pt", ".pth", ".bin", ".model") or model[:1] in "./"):
        raise FileNotFoundError(f"model {model}: no such file or folder")
    if not (config := PreTrainedConfig.get_config_dict(model)[0]):
        raise ValueError(f"model {model} has no config.json")
    return config


def choose_family(backbone: str | None, config: Mapping[str, Any]) -> Classifier:
    model_type, names = config.get("model_type"), ", ".join(CLASSIFIERS)
    known = next((name for name, family in CLASSIFIERS.items() if family.model_type == model_type), None)
    if model_type == "bert":
        takers = [name for name, family in CLASSIFIERS.items() if family.text_encoder]
        if backbone not in takers:
            raise SettingError("the model is a text encoder", f"add {{backbone}}, one of {', '.join(takers)}")
    elif model_type is not None and known is None:
        raise ValueError(
            f"the model is a {model_type}; cibext takes decoder VLMs, BLIP and the answer classifiers {names}"
        )
    if known and backbone and known != backbone:
        raise ValueError(f"the model is a {known}, not a {backbone}")
    if name := known or backbone:
        return CLASSIFIERS[name]
    raise SettingError(
        "no model is chosen", f"give {{model}} (a hub name or a folder), or {{backbone}}, one of {names}"
    )


def adapter_config(source: str) -> dict[str, Any]:
    """Empty unless `source` is a PEFT adapter."""
    if Path(source).is_file() or (not Path(source).exists() and source[:1] in "./"):
        return {}
    try:
        found = find_adapter_config_file(source)
    except (OSError, ValueError):  # loading the model's config says why
        return {}
    return read_json(Path(found)) if found else {}


def base_of(source: str) -> str:
    return adapter_config(source).get("base_model_name_or_path") or source


def family_of(source: str | None, backbone: str | None = None) -> Classifier | Generator:
    """Of a run, a hub name or any folder; or else the classifier called `backbone`."""
    if source is not None and (run := run_around(Path(source))) is not None:
        return (CLASSIFIERS | {family.name: family for family in GENERATORS})[run.description()["backbone"]]
    config = pretrained_config(source and base_of(source))
    generator = next((family for family in GENERATORS if family.takes(config)), None)
    return generator or choose_family(backbone, config)


def kind_of(source: str | None, backbone: str | None = None) -> Kind:
    family = family_of(source, backbone)
    return "generative" if isinstance(family, Generator) else "regions" if family.feature_field else "pixels"
