"""Resuming from a Trainer's checkpoint whose optimiser has another layout than today's.

Before `cib_state.pt`, the critic was in the model and its optimiser. Its weights are in the model's file under `cib.`,
or for a PEFT model in `optimizer.pt` under `cibext.cib`, and its moments are among the optimiser's. And until 0.3.0,
estimators inside the model got a group of their own. The Trainer reads these files as always, and they are split on
their way in.
"""

import copy
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..nn import param_groups
from .states import FILE, OLD_CRITIC, OWN_KEY, Moments, Saved

Layout = list[list[nn.Parameter]]  # the weights of each group of an optimiser
_BLOCK = 256  # entries of an 8-bit moment that share a scale
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Migration:
    """One resumed run. `model` has the loss as `model.cib`, and `saved` is what `states.read` found."""

    def __init__(self, trainer: Any, checkpoint: str, model: Any, saved: Saved | None) -> None:
        self._trainer, self._checkpoint, self._model = trainer, Path(checkpoint), model
        self._critic = model.cib.fitter.listed()
        self._is_split = Path(checkpoint, FILE).is_file()  # if so, its optimiser does not hold the critic
        self._weights: dict[str, Tensor] = {} if saved is None else saved.weights
        self._moments: Moments = {}
        self._given: Layout | None = None  # the optimiser's, before the critic was taken out
        # DeepSpeed's flattened shards cannot be split, so a copy that nothing uses keeps the critic's place in them.
        self._stand_in: nn.Module | None = None
        if self._names("global_step*/*_model_states.pt", rb"critic|density_[vl]"):
            self._stand_in = _torch.children(model)["cib"] = _plain_copy(model.cib)

    def on_optimizer(self, optimizer: Any, is_new: bool) -> None:
        is_placeholder = not hasattr(optimizer, "param_groups")  # from which DeepSpeed builds the one in its config
        groups = [{"params": optimizer.params}] if is_placeholder else optimizer.param_groups
        self._given = self._given or [list(group["params"]) for group in groups]
        path = self._checkpoint / "scheduler.pt"
        schedule = torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else {}
        model, rate = self._trainer.model, self._trainer.args.learning_rate
        own: dict[str, Any] = next((group for group in param_groups(model, rate) if "eps" in group), {"params": []})
        inside = set(own["params"]) & set(model.parameters())
        had_group = self._stand_in is not None or len(schedule.get(_torch.LAST_RATES, ())) > len(groups)
        if inside and (is_new or is_placeholder) and had_group:
            own["params"] = [weight for weight in own["params"] if weight in inside]
            for group in groups:
                group["params"] = [weight for weight in group["params"] if weight not in inside]
            if is_placeholder:
                optimizer.params = [*groups, own]
            else:
                optimizer.add_param_group(own)

    @contextmanager
    def loading_model(self) -> Iterator[None]:
        if self._names("pytorch_model_fsdp.bin", rb"format_version"):  # FSDP looks for each key among the modules
            _torch.children(self._model)["cib"] = _plain_copy(self._model.cib)
        try:
            yield
        finally:
            if self._stand_in is None:
                self.close()

    def close(self) -> None:
        """Takes any stand-in out of the model."""
        _torch.children(self._model).pop("cib", None)

    @contextmanager
    def loading_optimizer(self) -> Iterator[None]:
        """In this context, the Trainer loads its optimiser and scheduler without the critic's part."""
        trainer = self._trainer
        optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
        if self._is_split or trainer.is_deepspeed_enabled:
            yield
            return
        self._present: Layout = [group["params"] for group in optimizer.param_groups]
        self._kept = list(range(len(self._present)))  # the saved groups that are the present ones
        if trainer.is_fsdp_enabled:  # its files go by name, and its loaders pass over what they do not know
            self._read_fsdp()
        else:
            trainer.optimizer = SimpleNamespace(load_state_dict=lambda x: optimizer.load_state_dict(self._split(x)))
        trainer.lr_scheduler = SimpleNamespace(load_state_dict=lambda x: scheduler.load_state_dict(self._trim(x)))
        try:
            yield
        finally:
            trainer.optimizer, trainer.lr_scheduler = optimizer, scheduler

    def found(self) -> Saved | None:
        """The critic, if it was among the model's and the optimiser's state. Call it once those are loaded."""
        if self._is_split:
            return None
        if self._stand_in is not None:
            from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

            self._weights = self._stand_in.state_dict()
            for name, weight in self._stand_in.named_parameters():
                whole = safe_get_full_fp32_param(weight)
                self._weights[name] = weight if whole is None else whole
                state = {key: safe_get_full_optimizer_state(weight, key) for key in _MOMENTS[1:]}
                state["step"] = int(self._checkpoint.joinpath("latest").read_text().removeprefix("global_step"))
                self._keep(name, {key: value for key, value in state.items() if value is not None})
        return Saved(self._weights, self._moments) if self._weights else None

    def _names(self, pattern: str, part: bytes) -> bool:
        """Whether the first such file has that key of the loss. It may not be safe to unpickle, so it is searched."""
        for path in filter(zipfile.is_zipfile, self._checkpoint.glob(pattern)):
            with zipfile.ZipFile(path) as archive:
                index = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                return re.search(rb"cib\.(%s)" % part, archive.read(index)) is not None
        return False

    def _split(self, state: dict[str, Any]) -> dict[str, Any]:
        self._weights = state.pop("cibext.cib", self._weights)
        saved, names = state["param_groups"], {weight: name for name, weight in self._critic.items()}
        sizes = [len(group["params"]) for group in saved]
        layout = next((each for each in self._layouts() if list(map(len, each)) == sizes), None)
        if layout is None:
            raise ValueError(
                f"The optimiser in {self._checkpoint} has groups of {sizes} weights, and this one, without CIB's "
                f"critic, of {list(map(len, self._present))}. Resume with the trainable weights, optimiser and "
                "attach() options of the run that saved it."
            )
        for group, weights in zip(saved, layout, strict=True):
            for number, weight in zip(group["params"], weights, strict=True):
                if weight in names:
                    self._keep(names[weight], state["state"].pop(number, {}))
            for key in {"params", "param_names"} & group.keys():
                group[key] = [each for each, weight in zip(group[key], weights, strict=True) if weight not in names]
        if len(saved) > len(self._present):
            self._kept = [i for i, group in enumerate(saved) if group["params"] or not layout[i]]
        return state | {"param_groups": [saved[i] for i in self._kept]}

    def _layouts(self) -> Iterator[Layout]:
        present, critic = self._present, list(self._critic.values())
        yield present  # of a run without CIB
        if self._given is not None:
            yield self._given
        yield [*present, critic]
        yield [*present[:-1], [*present[-1], *critic]]  # the group of the model's other estimators
        if len(present) == 2:  # the Trainer's own two, with and without weight decay, in a run that was not prepared
            yield [present[0] + [x for x in critic if x.dim() > 1], present[1] + [x for x in critic if x.dim() <= 1]]

    def _trim(self, state: dict[str, Any]) -> dict[str, Any]:
        """A scheduler's state has lists with an entry for each group."""
        saved = len(state.get(_torch.LAST_RATES) or state.get("base_lrs") or ())
        per_group = {key for key, value in state.items() if isinstance(value, list) and len(value) == saved > 0}
        if saved <= len(self._kept):
            return state
        return {key: [value[i] for i in self._kept] if key in per_group else value for key, value in state.items()}

    def _keep(self, name: str, state: Mapping[str, Any]) -> None:
        """The state of an optimiser other than Adam is dropped, and the critic's moments start anew."""
        state = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
        if "state2" in state and state["state1"].shape == state["state2"].shape:
            state |= {"exp_avg": _dequantised(state, 1), "exp_avg_sq": _dequantised(state, 2)}
        if name in self._critic and all(key in state for key in _MOMENTS):
            self._moments[name] = {key: torch.as_tensor(state[key]).float().clone() for key in _MOMENTS}

    def _read_fsdp(self) -> None:
        self._weights = _of_critic(self._fsdp_file("pytorch_model_fsdp"))
        if self._weights:
            flat = _of_critic(self._fsdp_file("optimizer"))
            for name in self._critic:
                self._keep(name, {key: flat[f"{name}.{key}"] for key in _MOMENTS if f"{name}.{key}" in flat})

    def _fsdp_file(self, stem: str) -> dict[str, Tensor]:
        """By dotted names, from a whole state dict or, for the critic alone, from a sharded one."""
        if (path := self._checkpoint / f"{stem}.bin").is_file():
            whole = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            if "param_groups" not in whole:
                return whole
            return {f"{name}.{key}": value for name, each in whole["state"].items() for key, value in each.items()}
        if not (folder := self._checkpoint / f"{stem}_0").is_dir():
            return {}
        from torch.distributed import checkpoint

        reader = checkpoint.FileSystemReader(folder)
        listed: dict[str, Any] = reader.read_metadata().state_dict_metadata
        flat = {key: torch.empty(x.size, dtype=x.properties.dtype) for key, x in listed.items() if OWN_KEY.search(key)}
        if flat:
            checkpoint.load(flat, storage_reader=reader, no_dist=True)
        return flat


def _plain_copy(cib: Any) -> nn.Module:
    """Without its fitter and options, and with the critic's shape of that time."""
    shaped = cib.options.shaped_as(cib, OLD_CRITIC)
    return copy.deepcopy(shaped, {id(shaped.fitter): None, id(shaped.options): None})


def _dequantised(state: Mapping[str, Tensor], moment: int) -> Tensor:
    """bitsandbytes keeps a large moment as bytes that index a table, with one scale for each block."""
    codes = state[f"state{moment}"]
    if codes.dtype != torch.uint8:
        return codes
    scales = state[f"absmax{moment}"].repeat_interleave(_BLOCK)[: codes.numel()]
    return state[f"qmap{moment}"][codes.long()] * scales.view_as(codes)


def _of_critic(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {match[1]: value for key, value in state.items() if (match := OWN_KEY.search(key))}
