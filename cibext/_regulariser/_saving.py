"""The regulariser's state: in the model's state dict under `cib.`, and in a folder as `cib_state.pt`.

Version 3 of the state is the loss's own state dict, with `options` (see `Options.record`), Adam's state under
`fitter.`, and the queue under `fitter.queue.`. Version 3 of the file is a dict of `version`, `weights` (that state) and
`cibext`, the release that wrote it. It is no safetensors file because inference servers such as vLLM read every one of
those in a folder as the model's weights. Version 2 lacks the queue's drift and the critic's shape among the options.
`cibext._stored` opens version 1.
"""

import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _processes, _torch
from .._formats import refuse_newer
from .._stored import states
from .._stored.states import FILE, VERSION, Saved
from .._version import __version__
from ..nn import CIBLoss
from ._fitting import moment_names

ATTRIBUTE = "cib"  # the loss's name on the model, and the prefix of its keys in the model's state dict
_QUEUE, _STORED_QUEUE = "critic.queue.", "fitter.queue."


def state_of(cib: CIBLoss) -> dict[str, Tensor]:
    """Its keys are the same before and after training, as an EMA of the model's state dict needs."""
    for name, weight in cib.named_parameters():
        cib.fitter.moments(name, weight)
    state = {key: value for key, value in cib.state_dict().items() if not key.startswith(_QUEUE)}
    state |= {"format_version": torch.tensor(VERSION), "options": cib.options.record(cib)}
    return state | dict(sorted(cib.fitter.state_dict(prefix="fitter.").items()))


def save(cib: CIBLoss, folder: str | os.PathLike) -> None:
    path = Path(folder, FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        torch.save({"version": VERSION, "cibext": __version__, "weights": state_of(cib)}, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    Path(folder, states.OLD_FILE).unlink(missing_ok=True)  # it is superseded, and a server would read it


def restore(cib: CIBLoss, saved: Saved, source: object, *, whole: bool = True) -> None:
    """Without `whole`, `saved` may be a part of a state, as from one file of a sharded model."""
    state = {key.replace(_QUEUE, _STORED_QUEUE): value for key, value in saved.weights.items()}
    version, record = state.pop("format_version", None), state.pop("options", None)
    is_old = version is not None and round(float(version)) == 1
    if version is not None:
        refuse_newer(source, round(float(version)), VERSION)
    options = states.old_options(saved) if is_old else {} if record is None else cib.options.read(record)
    queue = round(cib.queue if "queue" in cib.options.given else options.get("queue", cib.queue))
    if not queue and not options.get("queue"):
        state = {key: value for key, value in state.items() if not key.startswith(_STORED_QUEUE)}

    # Checked first, so that a state that does not fit changes nothing.
    shaped = cib.options.shaped_as(cib, options)
    shapes = {key: x.shape for key, x in state_of(shaped).items() if not key.startswith(_STORED_QUEUE)}
    missing = {key for key in shapes.keys() - state.keys() if key.startswith(("critic.", "density_"))}
    misfits = {key for key, x in state.items() if x.shape != shapes.get(key) and not key.startswith(_STORED_QUEUE)}
    if misfits or (whole and missing) or options.get("queue", queue) != queue:
        raise ValueError(f"The CIB state in {source} does not fit this loss. Attach with the options used to save it.")

    if shaped is not cib:
        cib.fitter.take_critic(shaped)
        state_of(cib)  # which makes Adam's averages
    cib.options.restore(cib, options)
    if is_old:
        state |= {f"fitter.{key}": torch.zeros_like(x) for key, x in cib.fitter.named_buffers(recurse=False)}
        state |= _from_old_moments(saved.moments, float(cib.beta))
    own = {key.removeprefix("fitter."): state.pop(key) for key in list(state) if key.startswith("fitter.")}
    cib.load_state_dict(state, strict=False)
    cib.fitter.load_state_dict(own, strict=False)
    cib.fitter.in_step = False


def _from_old_moments(moments: states.Moments, beta: float) -> dict[str, Tensor]:
    """Those of version 1 are of a loss that was multiplied by beta."""
    found = {}
    for name, state in moments.items() if beta else ():
        found[f"fitter.{name.partition('.')[0]}_step"] = state["step"]
        mean, square = moment_names(name)
        found[f"fitter.{mean}"], found[f"fitter.{square}"] = state["exp_avg"] / beta, state["exp_avg_sq"] / beta / beta
    return found


class Saving:
    """Makes a model's `state_dict`, `load_state_dict` and `save_pretrained` take the regulariser along."""

    def __init__(self, handle: Any, model: nn.Module) -> None:
        self.hidden = False  # whether the model's state dict is to be the model's alone
        self.loaded = False  # whether a state dict of the model has brought a state of the regulariser
        self._handle, self._model = handle, model
        self._hooks = [model.register_state_dict_post_hook(_add), model.register_load_state_dict_pre_hook(self._take)]
        self._own_save = vars(model).get("save_pretrained")
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = self._save_pretrained

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hidden": False}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        attributes = vars(self._model)
        if attributes.get("save_pretrained") == self._save_pretrained:
            del attributes["save_pretrained"]
            if self._own_save is not None:
                attributes["save_pretrained"] = self._own_save

    @contextmanager
    def hiding(self) -> Iterator[None]:
        was, self.hidden = self.hidden, True
        try:
            yield
        finally:
            self.hidden = was

    def _save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        if (state := kwargs.get("state_dict")) is not None:
            kwargs["state_dict"] = {key: x for key, x in state.items() if not states.OWN_KEY.search(key)}
        own: Any = self._own_save or type(self._model).save_pretrained.__get__(self._model)  # type: ignore[attr-defined]
        with self.hiding():
            result = own(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", _processes.is_first()):
            self._handle.save_state(save_directory)
        return result

    def _take(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        prefix = f"{prefix}{ATTRIBUTE}."
        if _torch.children(model).get(ATTRIBUTE) is not None and self.hidden:
            return  # the keys are those of a stand-in: see `cibext._stored.checkpoints`
        if own := {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}:
            self._handle._restore(Saved(own, {}), "this state dict", whole=False)
            self.loaded = True
        elif not self.hidden and (folder := _resumed_by_trainer()) and (saved := states.read(folder)):
            self._handle._restore(saved, folder)


def _add(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Mapping[str, Any]) -> None:
    handle = vars(model)["_cib_handle"]
    if not handle._saving.hidden:
        state.update({f"{prefix}{ATTRIBUTE}.{key}": value for key, value in state_of(handle.cib).items()})


def _resumed_by_trainer() -> str | None:
    """The checkpoint that a Trainer is loading. One that `attach` never saw has no other way to tell us."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_load_from_checkpoint")
    return next((frame.f_locals.get("resume_from_checkpoint") for frame in frames), None)
