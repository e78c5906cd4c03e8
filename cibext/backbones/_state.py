"""Saving the attached loss's weights, and finding them again in a saved model."""

import os
from pathlib import Path

from torch import Tensor, nn

from .._formats import refuse_newer

CHILD = "cib"  # the loss's name in the model, and so the prefix of its keys in every checkpoint
_FILE = "cib.safetensors"
_VERSION = 1


def save(cib: nn.Module, folder: str | os.PathLike) -> None:
    from safetensors.torch import save_file

    state = {f"{CHILD}.{key}": value.contiguous() for key, value in cib.state_dict().items()}
    if any(hasattr(value, "full_tensor") for value in state.values()):
        raise ValueError("The loss is sharded by FSDP. Save it with the model, through torch.distributed.checkpoint.")
    path = Path(folder) / _FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    save_file(state, partial, metadata={"format": "pt", "cibext_version": str(_VERSION)})
    partial.replace(path)


def load(cib: nn.Module, folder: str | os.PathLike) -> None:
    from safetensors import SafetensorError, safe_open

    folder = Path(folder)
    files = [folder / _FILE] if (folder / _FILE).is_file() else sorted(folder.glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} is not a folder with {_FILE} or model.safetensors.")
    state: dict[str, Tensor] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                version = int((file.metadata() or {}).get("cibext_version", _VERSION))
                refuse_newer(path, version, _VERSION)
                keys = [key for key in file.keys() if key.startswith(f"{CHILD}.")]  # noqa: SIM118 (not a dict)
                state.update({key.removeprefix(f"{CHILD}."): file.get_tensor(key) for key in keys})
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    expected = cib.state_dict()
    if expected and not state:
        raise ValueError(f"{folder} holds no CIB weights: the model was saved without CIB attached.")
    # Checked first, because a failing load_state_dict still copies the keys that do fit.
    if {key: value.shape for key, value in state.items()} != {key: value.shape for key, value in expected.items()}:
        raise ValueError(f"The CIB weights in {folder} do not fit this loss. Attach with the options used to save it.")
    cib.load_state_dict(state)
