"""The options that the user left out: how they are chosen for a model, recorded and restored."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks, _processes, _torch
from .._adapters import Adapter, Site, Tokens
from .._stored.states import OLD_CRITIC
from .._torch import unwrap
from ..nn import CHOICES, DEFAULTS, CIBLoss
from ._fitting import Fitter

INPUT = "input:"  # marks the embedding tap's sites when they feed a learned density
_UNEQUAL = 10  # the ratio of the two sides' scales from which the larger one would decide every term

# A saved state has one number for each of these, in this order: an index for a choice, and −∞ for one that is not yet
# chosen. Of the options that decide the weights' shapes, it has only those that `attach` may choose.
_RECORDED = (
    *("tap", "beta", "normalize", "detach_text", "queue", "estimator_lr", "scope", "upper", "lower", "terms"),
    *("gather", "visual_weight", "text_weight", "score_cap", "min_std", "critic_embed", "critic_dim", "hidden_dim"),
)
_OR_NONE = ("score_cap", "critic_dim")  # recorded as 0


class Options:
    """What `attach` was given, and the state of the choices that wait for the first batch."""

    def __init__(self, adapter: Adapter, tap: str | None, given: Mapping[str, Any]) -> None:
        self.adapter = adapter
        self.given: dict[str, Any] = dict(given) | ({} if tap is None else {"tap": tap})
        self.tap = tap or ""
        self.by_scale = False  # whether `normalize` is chosen by the tokens' scales
        self.open: set[str] = set()
        self._chosen: dict[str, Any] = {}

    def build(self, model: nn.Module, estimator_lr: float | None) -> CIBLoss:
        """The loss for `model`, with its fitter."""
        adapter, backbone = self.adapter, unwrap(model)
        if self.tap and self.tap not in adapter.taps:
            reason = " Its two sides have no separate encoders." if self.tap == "unimodal" else ""
            has = ", ".join(map(repr, adapter.taps))
            raise ValueError(f"{type(backbone).__name__} has no tap {self.tap!r}.{reason} Choose from {has}.")
        self._choose(backbone)
        options = {name: value for name, value in (self._chosen | self.given).items() if name != "tap"}
        lr = None if estimator_lr is None else _checks.number("estimator_lr", estimator_lr, allow_zero=True)
        weight = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros((), device="cpu"))
        # Runs with and without CIB then see the same shuffling and dropout. The model may still be on the meta device.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            cib = CIBLoss(adapter.visual_dim, adapter.text_dim, **options)
            if not set(model.parameters()).isdisjoint(p for p in cib.parameters() if p.requires_grad):
                raise ValueError("The critic shares trainable weights with the model. Pass a copy of that module.")
            cib.to(torch.promote_types(weight.dtype, torch.float32)).options = self
            Fitter(cib, lr, chooses_queue="queue" not in options).follow(weight)
        if "critic_embed" in self._chosen.keys() - self.given.keys():
            layers = (f"critic.embed_{side}.{kind}" for side in "vl" for kind in ("weight", "bias"))
            cib.fitter.spare = {name: nn.Parameter(torch.empty(0, device="cpu")) for name in layers}
        self.by_scale = "normalize" not in options
        self.open = {"tap", "normalize"} if self.by_scale else {"tap"}
        return cib

    def adopt(self, cib: CIBLoss, estimator_lr: float | None) -> None:
        """Take over a loss that the user built, all of whose options are therefore given."""
        if cib.options is not self:
            self.given |= {name: getattr(cib, name) for name in DEFAULTS if name != "scope"}
            self.by_scale, self.open, cib.options = False, self.open - {"normalize"}, self
            Fitter(cib, estimator_lr, chooses_queue=False)

    def whole_copy(self, cib: CIBLoss) -> CIBLoss:
        """A copy of a loss that FSDP has sharded."""
        if isinstance(self.given.get("critic"), nn.Module):
            raise ValueError("Do not pass model.cib to fully_shard: every process fits a whole critic of its own.")
        whole = self._anew(cib)
        whole.load_state_dict({key: getattr(x, "full_tensor", x.clone)() for key, x in cib.state_dict().items()})
        return whole

    def shaped_as(self, cib: CIBLoss, saved: Mapping[str, Any]) -> CIBLoss:
        """`cib`, or a new loss if a saved state's critic has another shape, and `cib`'s was not given."""
        fixed = {*self.given, *["hidden_dim"] * (cib.density == "learned")}
        shape = {name: saved[name] for name in OLD_CRITIC.keys() & saved.keys() - fixed}
        if not hasattr(cib, "critic") or all(getattr(cib, name) == value for name, value in shape.items()):
            return cib
        other = self._anew(cib, terms="full", **shape)
        other.fitter.follow(next(cib.parameters(), cib.format_version))
        return other

    def _anew(self, cib: CIBLoss, **changes: Any) -> CIBLoss:
        with torch.random.fork_rng(devices=[]):
            options = {name: getattr(cib, name) for name in DEFAULTS} | changes
            other = CIBLoss(critic=self.given.get("critic", "concat"), **options)
        other.options = self
        Fitter(other, cib.fitter.lr, chooses_queue=cib.fitter.chooses_queue).spare = cib.fitter.spare
        return other

    def describe(self, cib: CIBLoss) -> str:
        """The options that `attach` may choose, and any other that is not at its default."""
        values = self.values(cib)
        shown = [*_RECORDED[:6], *(name for name in DEFAULTS if values[name] != DEFAULTS[name])]
        shown = [
            name for name in dict.fromkeys(shown) if name in (*self.given, *OLD_CRITIC) or not name.endswith("_dim")
        ]
        words = {name: f"{x:.3g}" if isinstance(x := values[name], float) else repr(x) for name in shown}
        return ", ".join(
            f"{name}={'<by the first batch>' if name in self._undecided(cib) else words[name]}" for name in shown
        )

    def sites(self, cib: CIBLoss) -> dict[str, Site]:
        """What the hooks must read."""
        sites = dict(self.adapter.taps[self.tap])
        if cib.density != "learned":
            return sites
        if not self._follows_embeddings(self.tap):
            raise ValueError(
                f'density="learned" predicts the tap from the embeddings, so both sides of the tap must come after '
                f'them; those of {self.tap!r} do not. Use a later tap such as tap="final".'
            )
        return sites | {INPUT + name: site for name, site in self.adapter.taps["embedding"].items()}

    def review(self, model: nn.Module, cib: CIBLoss) -> None:
        """As training starts: weights may have been frozen, unfrozen or adapted since `attach`."""
        if "tap" in self.open:
            self.open.remove("tap")
            before = self._chosen
            self._choose(unwrap(model))
            for name, value in self._chosen.items():
                if name not in self.given and getattr(cib, name) == before.get(name):  # or the user has set it since
                    setattr(cib, name, value)

    def see_tokens(self, cib: CIBLoss, tokens: Tokens) -> Tensor | None:
        """While compiling, returns a 0 to add to the loss, without which the compiler would drop the call."""
        if self.by_scale and torch.compiler.is_compiling():
            return cib.fitter.opaquely("compare_scales", list(tokens), [tokens.t_v.new_empty(())])[0]
        return self.compare_scales(cib, *tokens) if self.by_scale else None

    @torch.no_grad()
    def compare_scales(self, cib: CIBLoss, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> None:
        """Chooses `normalize` on the first batch."""
        if "normalize" in self.open and type(t_v) is Tensor and not (t_v.is_meta or _torch.in_transform()):
            self.open.remove("normalize")
            visual, text = _scale(t_v, mask_v), _scale(t_l, mask_l)
            cib.normalize |= _processes.in_any((visual > _UNEQUAL * text) | (text > _UNEQUAL * visual))

    def record(self, cib: CIBLoss) -> Tensor:
        values = self.values(cib) | dict.fromkeys(self._undecided(cib)) | {x: getattr(cib, x) or 0 for x in _OR_NONE}
        choices, numbers = self._choices(), []
        for name in _RECORDED:
            value = values[name]
            numbers.append(-math.inf if value is None else choices[name].index(value) if name in choices else value)
        return torch.tensor([float(number) for number in numbers], dtype=torch.float64, device="cpu")

    def read(self, record: Tensor) -> dict[str, Any]:
        """The options in what `record` returned."""
        choices, found = self._choices(), dict(OLD_CRITIC)  # which version 2 lacks
        for name, number in zip(_RECORDED, record.double().tolist(), strict=False):
            if math.isfinite(number):
                found[name] = choices[name][round(number)] if name in choices else number
        sizes = {name: round(found[name] or 0) or None for name in ("critic_dim", "hidden_dim")}
        return found | sizes | {"score_cap": found["score_cap"] or None}

    def restore(self, cib: CIBLoss, saved: Mapping[str, Any]) -> None:
        """Go on with the options of a saved state, except those that were given."""
        self.open -= saved.keys()
        for name, value in saved.items():
            if name == "estimator_lr":
                cib.fitter.lr = value if cib.fitter.lr is None else cib.fitter.lr
            elif name in self.given or name in OLD_CRITIC:  # see `shaped_as`
                continue
            elif name == "queue":
                cib.fitter.use_queue(round(value))
            elif name == "tap":
                self.tap = value if value in self.adapter.taps else self.tap  # an adapter may have no "embedding"
            else:
                setattr(cib, name, value)

    def values(self, cib: CIBLoss) -> dict[str, Any]:
        return {name: getattr(cib, name) for name in DEFAULTS} | {"tap": self.tap, "estimator_lr": cib.fitter.rate}

    def _undecided(self, cib: CIBLoss) -> set[str]:
        return self.open - {"tap"} | ({"queue"} if cib.fitter.chooses_queue else set())

    def _choices(self) -> dict[str, tuple]:
        return CHOICES | {"tap": tuple(self.adapter.taps)}

    def _choose(self, backbone: nn.Module) -> None:
        if "tap" not in self.given:
            taps = list(self.adapter.taps)
            if self.given.get("density") == "learned":
                taps = [tap for tap in taps if self._follows_embeddings(tap)] or taps
            self.tap = next((tap for tap in taps if self.adapter.can_train(backbone, tap)), taps[-1])
        self._chosen = self.adapter.defaults(backbone, self.tap, self.given)

    def _follows_embeddings(self, tap: str) -> bool:
        sites = self.adapter.taps[tap]
        inputs = self.adapter.taps.get("embedding", sites)
        return not any(site in sites.values() for name, site in inputs.items() if name != "mask")


def _scale(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """The root mean square. That of an empty side is NaN, which compares as equal enough."""
    squares = tokens.float().square().mean(-1)
    return (squares.mean() if mask is None else squares.where(mask != 0, 0).sum() / (mask != 0).sum()).sqrt()
