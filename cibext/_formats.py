"""The guard on every stored format's version."""

from typing import Any

import torch
from torch import Tensor, nn


def _version(module: nn.Module) -> int:
    return getattr(type(module), "STATE_VERSION", 1)


def refuse_newer(what: object, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, from a newer cibext. This one reads up to {newest}: upgrade cibext"
        )


def version_state(module: nn.Module) -> None:
    """Give the module's state dict a version, and refuse a newer one before anything is loaded."""
    # A buffer, because safetensors drops a state dict's metadata and refuses extra state that is no tensor.
    module.register_buffer("format_version", torch.tensor(_version(module)))
    module.register_state_dict_post_hook(_write)
    module.register_load_state_dict_pre_hook(_read)


def _write(module: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    key = prefix + "format_version"
    if state[key] is not module.format_version:  # it is under keep_vars
        state[key] = state[key].new_full((), _version(module))  # garbage in a module built on the meta device


def _read(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    # Weights saved by the papers' own classes have the same layout and no version.
    version = state.setdefault(prefix + "format_version", module.format_version.new_full((), 1))
    if not version.is_meta:
        refuse_newer(f"this {type(module).__name__} state dict", int(version), _version(module))
