"""Finding the regulariser's state in a folder, whichever release saved it.

Version 1 of the state is the loss's state dict alone, without its options. It lies in `cib_state.pt`, version 1, whose
`optimizer` has AdamW's state for each parameter's name. Or it lies under the prefix `cib.`, in `cib.safetensors` or in
the model's own files.
"""

import os
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import refuse_newer

FILE, OLD_FILE = "cib_state.pt", "cib.safetensors"
VERSION = 3
OWN_KEY = re.compile(r"(?:^|\.)cib\.((?:critic|density_[vl]|format_version|fitter|options)\b.*)")  # in a model's state
OLD_CRITIC: dict[str, Any] = {"critic_embed": True, "critic_dim": None, "hidden_dim": 384}  # until version 3

Moments = dict[str, dict[str, Tensor]]  # a parameter's name -> its optimiser state


class Saved(NamedTuple):
    weights: dict[str, Tensor]
    moments: Moments  # of version 1


def old_options(saved: Saved) -> dict[str, Any]:
    """What `attach` took for an option that was left out, while states had version 1."""
    queue = len(saved.weights.get("critic.queue.calls", ()))
    return {"tap": "embedding", "beta": 1e-4, "normalize": False, "detach_text": False, "queue": queue} | OLD_CRITIC


def read(folder: str | os.PathLike) -> Saved | None:
    """The state that was saved there last."""
    own, found = Path(folder, FILE), []
    if own.is_file():
        try:
            content = torch.load(own, map_location="cpu", weights_only=True)
            refuse_newer(own, content["version"], VERSION)
            found.append((own.stat().st_mtime_ns, Saved(content["weights"], content.get("optimizer", {}))))
        except (RuntimeError, OSError, EOFError, LookupError, TypeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{own} is damaged, or was not written by cibext.") from error
        if content["version"] > 1:  # from then on, every way of saving writes this file
            return found[0][1]
    for pattern in (OLD_FILE, "model*.safetensors"):
        paths = sorted(Path(folder).glob(pattern))
        if weights := {key: value for path in paths for key, value in _read_safetensors(path).items()}:
            same = found and all(torch.equal(x, weights.get(key, x[None])) for key, x in found[0][1].weights.items())
            if not same:  # or the copy with Adam's state would lose to one that was written just after it
                found.append((paths[0].stat().st_mtime_ns, Saved(weights, {})))
    return max(found, key=lambda each: each[0])[1] if found else None


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            refuse_newer(path, int((file.metadata() or {}).get("cibext_version", 1)), 1)
            return {match[1]: file.get_tensor(key) for key in file.keys() if (match := OWN_KEY.search(key))}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
