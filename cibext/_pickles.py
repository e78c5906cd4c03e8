"""Opening whole pickled modules (`torch.save(model)`) of earlier releases. Importing this file sets it up.

A pickle names each class by its private module, and holds its private attributes. So whoever moves a pickled class adds
a line to `_MOVED`, and whoever changes its attributes extends its upgrade below. An upgrade gets the attributes of any
release, this one's too. It cannot rely on the model around the object, which may still be half loaded.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from . import _formats, _layers, _torch
from ._adapters import DecoderAdapter, ModuleAdapter, _adapter, _hooks, _modules, families
from ._adapters.families import blip, uniter, updn, vlbert
from ._adapters.families.decoder._roles import RoleFinder
from ._regulariser import Handle
from ._regulariser._fitting import Fitter
from ._regulariser._options import Options
from ._regulariser._step import LastValues
from .backbones import models
from .backbones.models import _updn
from .dvqa import DVQA, BiasBranches, SampleLoss, _branches
from .nn import DEFAULTS, CIBLoss, Queue, _critic

State = dict[str, Any]


class _Dropped:
    """Stands for a part of an old handle, whose hooks are about to be placed anew."""

    def __init__(self, *_: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if name not in ("_load", "_save_pretrained", "on_input", "on_output"):
            raise AttributeError(name)
        return self.__init__  # type: ignore[misc]


def _of(*modules: ModuleType) -> State:
    return {name: value for module in modules for name, value in vars(module).items() if isinstance(value, type)}


_FAMILIES = [module for name, module in sys.modules.items() if name.startswith(families.__name__)]
_MOVED: dict[str, State] = {
    **{each.__name__.replace("cibext._adapters", "backbones"): _of(each) for each in _FAMILIES},
    **dict.fromkeys(("backbones._compact", "backbones._encoders"), _of(*_FAMILIES)),
    "backbones._adapter": _of(_adapter, _modules),
    "backbones._decoders": {"DecoderAdapter": DecoderAdapter},
    "backbones._attach": {"Handle": Handle},
    "backbones._handle": {"Handle": Handle},
    "backbones._modules": _of(_modules),
    "backbones._outside": {"Outside": _Dropped},
    "backbones._probes": {"Site": _hooks.Site, "Probes": _Dropped, "_Probe": _Dropped},
    "backbones._proof": {"Proof": _Dropped},
    "backbones._ratio": {"GradientRatio": _Dropped},
    "backbones._vitals": {"Vitals": _Dropped},
    "dvqa._layers": _of(_layers),
    "dvqa._updn": _of(_updn) | {"_UpDnAdapter": updn.UpDnAdapter},
}
for _name, _classes in _MOVED.items():
    sys.modules[f"cibext.{_name}"] = _module = ModuleType(f"cibext.{_name}")
    vars(_module).update(_classes)
vars(_branches)["_refuse_newer"] = _formats._read


def _upgrades(kind: Any) -> Callable[[Callable[[State], State]], None]:
    """Makes a function from old attributes to new ones the first step in loading a `kind`."""
    load = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))

    def install(upgrade: Callable[[State], State]) -> None:
        kind.__setstate__ = lambda self, state: load(self, upgrade(dict(state)))

    return install


_upgrades(_critic.Critic)(
    lambda state: dict.fromkeys({"scorer", "queue", "widest", "all_pairs"} - state[_torch.CHILDREN].keys()) | state
)
_upgrades(Fitter)(lambda state: {"spare": {}, "_again": None} | state)
_upgrades(RoleFinder)(lambda state: {"owner": _Dropped()} | state | {"_template_fits": bool(state["_template_fits"])})
_upgrades(ModuleAdapter)(lambda state: {"_channels_first": {"visual": False, "text": False}} | state)
_upgrades(BiasBranches)(lambda state: {"detach_joint": False} | state)
_upgrades(blip.BlipAdapter)(lambda state: {"_pad_token_id": 0} | state)  # BLIP's own; `_dvqa` reads the model's
_upgrades(uniter.UniterAdapter)(lambda state: {"_masks": models.UniterForQuestionAnswering.masks} | state)
_upgrades(vlbert.VLBertAdapter)(lambda state: {"_masks": models.VLBertForQuestionAnswering.masks} | state)
_upgrades(DecoderAdapter)(lambda state: {"_roles": RoleFinder(state["visual_token_ids"], ()), "_longest": None} | state)


def _load_handle(handle: Any, state: State) -> None:
    vars(handle).update({"_last": LastValues()} | state)
    if "_options" in state:
        return
    model: Any = state["_model"]
    if model is None or vars(model):
        _attach_again(handle)
    else:  # pickle will look for this on the model, once the rest is there
        vars(model).update(__setstate__=partial(_load_model, model, handle))


def _load_model(model: Any, handle: Handle, state: State) -> None:
    del vars(model)["__setstate__"]
    model.__setstate__(state)
    _attach_again(handle)


def _attach_again(handle: Any) -> None:
    """Until 0.3.0 the loss was a child of the model, or under a Trainer was kept outside it."""
    old = dict(vars(handle))
    model, cib, outside = old["_model"], old.get("_cib") or old["cib"], vars(old.get("_outside") or _Dropped())
    for hook in [*old["_hooks"], *old["_probes"]._hooks, *filter(None, [outside.get("_hook")])]:
        hook.remove()
    vars(handle).clear()
    options = Options(old["adapter"], old["_tap"], {} if old.get("_picks_scope") else {"scope": None})
    if model is None:  # it had been removed
        vars(handle).update(_model=None, _cib=cib, _options=options, _noise={}, adapter=old["adapter"], output=None)
        handle._last = LastValues()
    else:
        cib = _torch.children(model).pop("cib", None) or vars(model)["cib"]
        if isinstance(getattr(vars(model).get("save_pretrained"), "__self__", None), _Dropped):
            del vars(model)["save_pretrained"]
    options.adopt(cib, None)
    if model is not None:
        Handle.__init__(handle, model, options, cib, old["_add_to_loss"], next(iter(old.get("_noise", {}).values()), 0))
        handle._loss_kwargs = old.get("_loss_kwargs")


Handle.__setstate__ = _load_handle  # type: ignore[attr-defined]


@_upgrades(CIBLoss)
def _loss(state: State) -> State:
    if "hidden_dim" not in state:
        critic, density = (state[_torch.CHILDREN].get(name) for name in ("critic", "density_v"))
        width = critic.readout.in_features if critic else density.p_mu[0].out_features if density else 384
        state |= {"hidden_dim": width, "score_cap": critic.score_cap if critic else 10.0}
        state["logvar_range"] = density.logvar_range if density else (-4.0, 4.0)
    later = ("critic_embed", "critic_dim", "visual_weight", "text_weight", "queue", "detach_text")
    return {name: DEFAULTS[name] for name in later} | state


@_upgrades(Queue)
def _queue(state: State) -> State:
    kept = {name: x for name, x in state[_torch.BUFFERS].items() if name not in state[_torch.UNSAVED_BUFFERS]}
    return state | {_torch.BUFFERS: kept if "drift" in kept else kept | {"drift": kept["rows"][0] * 0}}


@_upgrades(SampleLoss)
def _sample_loss(state: State) -> State:
    return {"adapter": state.pop("_adapter", None), "_weight_checked": False} | state


@_upgrades(DVQA)
def _dvqa(state: State) -> State:
    if "_sample" not in state:
        sides, adapter = state.pop("_negatives"), state["_adapter"]
        if isinstance(adapter, blip.BlipAdapter):
            adapter._pad_token_id = state[_torch.CHILDREN]["model"].config.text_config.pad_token_id
        state["_sample"] = SampleLoss(
            adapter,
            tau=state.pop("_tau"),
            image_negatives=sides["negative_image"],
            question_negatives=sides["negative_question"],
            sample_weight=state["_weights"]["sample"],
            question_negative_weight=state.pop("_question_negative_weight"),
            generator=state.pop("_generator"),
        )
        state["_sample"].started = state.pop("_past_tau")
    return state
