"""Warnings for a term that stays idle or collapses. The terms reach the host in groups, and no pass waits for them."""

import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _deferred_reads, _torch
from ...nn import CIBLoss, CIBOutput

_GROUP = 20  # passes that are read together. A term that is idle in all of the first group draws its warning.
_FEWEST = 3  # passes of a whole run, for the same warning as it ends
_PATIENCE = 50  # passes in a row, for a term that has worked before
_COLLAPSE, _COLLAPSE_PATIENCE = 100, 5
_DIVERGED = -1  # nats; an untrained critic gives -0.37 under NWJ
_RECOVERY = 50  # Batches vary, so a fallen bound counts as fallen until it is back over 1/50 of its first value.

_ONE_TOKEN = (
    "CIB's {term} was 0 in the last {{count}} batches: no sample has two different {side} tokens, so the bound has "
    'nothing to compress. Check the tap and its mask. For one pooled token a sample, attach with scope="batch".'
)
_FALLEN = (
    f"CIB's {{term}} has fallen to under 1/{_COLLAPSE} of its first value: each sample's {{side}} tokens have become "
    "nearly equal, so the model can hardly read them. Lower beta."
)
_MESSAGES = {
    "image": (
        "CIB saw no image in the last {count} batches, so it has no visual tokens to compress. "
        "Check that the collator reads the images' column and passes pixel_values."
    ),
    "negatives": (
        "CIB's critic had no negatives in the last {count} batches, so lower_vl teaches nothing: each batch has at "
        "most one sample with both an image and a question. Gradient accumulation adds none. Attach with queue=64, "
        "which takes them from earlier batches."
    ),
    "diverged": (
        f"CIB's lower_vl was below {_DIVERGED} in the last {{count}} batches, where a critic that guesses gets 0. The "
        "critic has diverged, and learns nothing once its scores are at score_cap. Attach with a lower "
        "estimator_lr, or with normalize=True if the tokens are large."
    ),
    "one visual": _ONE_TOKEN.format(term="upper_v", side="visual"),
    "one text": _ONE_TOKEN.format(term="upper_l", side="text"),
    "fallen visual": _FALLEN.format(term="upper_v", side="visual"),
    "fallen text": _FALLEN.format(term="upper_l", side="text"),
}


class _Pass(NamedTuple):
    """What the host knows of a pass."""

    has_image: bool
    has_upper: bool
    has_lower: bool
    can_collapse: bool  # a learned density's bound starts near 0, and may be negative


class TermCheck:
    def __init__(self, owner: object) -> None:
        self._owner = owner  # of the terms on their way to the host
        self._passes: list[_Pass] = []
        self._values: list[Tensor] = []
        self._seen = 0
        self._first = {"visual": 0.0, "text": 0.0}  # each upper bound's first nonzero value
        self._streaks = dict.fromkeys(_MESSAGES, 0)
        self._counts = dict.fromkeys(_MESSAGES, 0)  # of the passes that could have shown the fault
        self._warned: set[str] = set()

    @torch.no_grad()
    def add(self, cib: CIBLoss, terms: CIBOutput, has_image: bool) -> None:
        if type(terms.loss) is not Tensor or terms.loss.is_meta or _torch.in_transform():
            return
        has_upper, has_lower = cib.terms != "alignment", cib.terms in ("full", "alignment")
        self._passes.append(_Pass(has_image, has_upper, has_lower, cib.density == "unit"))
        self._values.append(torch.stack([terms.upper_v, terms.upper_l, terms.lower_vl]))
        self._seen += 1
        if len(self._passes) == _GROUP:
            self.flush()

    def flush(self) -> None:
        if self._passes:
            passes, values = self._passes, torch.stack([value.to(self._values[-1]) for value in self._values])
            self._passes, self._values = [], []
            _deferred_reads.on_host(self._owner, values, partial(self._read, passes))

    def _read(self, passes: list[_Pass], values: Tensor) -> None:
        for each, (upper_v, upper_l, lower) in zip(passes, values.numpy(), strict=True):
            self._count("image", not each.has_image)
            if each.has_image and each.has_lower:
                self._count("negatives", lower == 0)
                self._count("diverged", lower < _DIVERGED)
            for side, upper in (("visual", upper_v), ("text", upper_l)):
                if each.has_upper and (each.has_image or side == "text"):
                    self._count(f"one {side}", upper == 0)
                if each.can_collapse and upper > 0:
                    self._first[side] = self._first[side] or upper
                    factor = _RECOVERY if self._streaks[f"fallen {side}"] else _COLLAPSE
                    self._count(f"fallen {side}", upper < self._first[side] / factor)
        for fault, streak in self._streaks.items():
            patience = _COLLAPSE_PATIENCE if fault.startswith("fallen") else _PATIENCE
            always = streak == self._counts[fault] >= max(_FEWEST, min(self._seen, _GROUP))
            always &= fault != "diverged"  # a critic may start badly and recover
            if (always or streak >= patience) and fault not in self._warned:
                self._warned.add(fault)
                warnings.warn(_MESSAGES[fault].format(count=streak), stacklevel=2)

    def _count(self, fault: str, present: bool) -> None:
        self._counts[fault] += 1
        self._streaks[fault] = self._streaks[fault] + 1 if present else 0
