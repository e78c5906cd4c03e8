"""Knowing inputs by their content. Whatever is cached or resumed is keyed by `key` of all that it was made from.

Runs store these digests, so none may change what it reads.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# What decides a model's output beside its weights. Loading a hub model fetches all of these.
MODEL_FILES = re.compile(
    r"((adapter|generation|tokenizer|\w*processor)_)?config\.json|tokenizer\.json|chat_template\.(jinja|json)"
)


def digest(parts: Iterable[Any]) -> str:
    """SHA-256 of a series of buffers."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()


def key(*parts: object) -> str:
    """Of plain values and other digests."""
    return digest([repr(parts).encode()])


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return digest(iter(lambda: file.read(1 << 20), b""))


def of_weights(source: str) -> str:
    """Of the weights in a file, a folder or a hub model that has been loaded. A PEFT adapter's are not among them."""
    path = _local(source)
    files = sorted(path.glob("model*.safetensors")) or sorted(path.glob("pytorch_model*.bin"))
    return digest(of_file(file).encode() for file in ([path] if path.is_file() else files))


def of_model(source: str, base: str) -> dict[str, str]:
    """Of a generative model that has been loaded. `source` is its PEFT adapter, or else `base`."""
    weights = of_weights(base)
    adapter = [of_file(file) for file in sorted(_local(source).glob("adapter_model.*"))] if source != base else []
    files = (file for name in (base, source) for file in sorted(_local(name).iterdir()))
    return {
        "base weights": weights,
        "initial weights": digest(part.encode() for part in (weights, *adapter)),
        "model's config and processor": key(*(of_file(file) for file in files if MODEL_FILES.fullmatch(file.name))),
    }


def _local(source: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if Path(source).exists():
        return Path(source)
    found = (try_to_load_from_cache(source, name) for name in ("config.json", "adapter_config.json"))
    return Path(next(file for file in found if isinstance(file, str))).parent
