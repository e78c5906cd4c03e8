"""Checking once, by the outcome, that the regulariser changes a weight that an optimiser steps."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._adapters import Tokens
from ._gradient_paths import GradientPaths, Outcome, Weights

_EAGER_TRIES = 8  # passes that are watched in a row; after those, one in `_RARELY` is, since each waits for the device
_RARELY = 100
_STRIKES = 3  # passes in which the regulariser should have changed a weight, and did not


class EffectCheck:
    """What the first backward passes and optimiser steps have shown.

    Attributes:
        trains: whether each side reaches a weight; None before the first pass with an image.
        changed: the weights that the regulariser's gradient reached; empty until a pass has shown some.
        stepped: whether `check_step` has found one of them in the optimiser.
    """

    def __init__(self) -> None:
        self.trains: tuple[bool, bool] | None = None
        self.changed: Weights = set()
        self.stepped = self._one_sequence = False
        self._tap = ""
        self._tries = self._strikes = 0
        self._paths: GradientPaths | None = None
        self._steps: _Steps | None = None

    def is_due(self, beta: Any) -> bool:
        """Whether to watch this pass, which has an image."""
        if self.changed or (self.trains is not None and isinstance(beta, float) and beta == 0):
            return False
        self._tries += 1
        return self._tries <= _EAGER_TRIES or self._tries % _RARELY == 0

    def begin(self, tap: str, paths: GradientPaths, one_sequence: bool) -> None:
        """Raises at once if the graph alone shows that nothing can be reached."""
        self.close()
        self._tap, self._paths, self._one_sequence = tap, paths, one_sequence
        self._judge_sides(paths.possible())

    def watch(self, tokens: Tokens) -> Tokens:
        assert self._paths is not None
        return self._paths.watch(tokens, self._judge)

    def close(self) -> None:
        if self._paths is not None:
            self._paths.close()
        if self._steps is not None:
            self._steps.close()
        self._paths = self._steps = None

    def check_step(self, model: nn.Module, optimizer: Any) -> None:
        """Raises unless the optimiser, the model's only one, steps a weight that the regulariser reached."""
        if self.changed and not self.stepped:
            if fault := self._left_out(model, _stepped_by(optimizer)):
                raise RuntimeError(fault)
            self.stepped = True
            self.close()

    def check_unknown_steps(self, model: nn.Module) -> None:
        """For a loop that cibext does not run: looks at every optimiser that steps between its next forward passes.

        It only warns, because such a loop may have a schedule of its own.
        """
        if (steps := self._steps) is None:
            return
        steps.passes += 1
        if steps.take_news() and not steps.held.isdisjoint(map(id, model.parameters())):
            steps.rounds += 1
            fault = self._left_out(model, steps.held)
            if fault and steps.rounds < 2:  # two optimisers may take turns
                return
            self.close()
            if fault:
                warnings.warn(fault, stacklevel=2)
        elif steps.passes >= _RARELY and not steps.rounds:  # it has no torch optimiser, or one of flattened copies
            self.close()

    def _left_out(self, model: nn.Module, held: set[int]) -> str | None:
        names = {id(weight): name for name, weight in model.named_parameters()}
        # FSDP computes with copies of the model's weights, and DeepSpeed steps copies. Both take every trainable one.
        if held.isdisjoint(names) or any(id(weight) in held or id(weight) not in names for weight in self.changed):
            return None
        return (
            f"CIB's gradient reaches only weights that the optimiser does not step, such as "
            f"'{min(names[id(weight)] for weight in self.changed)}', so it cannot change the model. Build the "
            "optimiser after unfreezing them, and give them a learning rate above 0."
        )

    def _judge(self, outcome: Outcome) -> None:
        visual, text = map(bool, outcome.upstream)
        if not (visual or text) or not self._one_sequence:
            self._judge_sides((visual, text))
        if outcome.changed:
            self.changed = outcome.changed
            self._steps = self._steps or _Steps()
        elif outcome.weighted and outcome.complete:
            self._strikes += 1
            if self._strikes >= _STRIKES:
                sides = "both sides" if visual and text else f"the {'visual' if visual else 'text'} side"
                raise RuntimeError(
                    f"Only {sides} of the '{self._tap}' tap can train, and CIB's gradient there was exactly 0 in "
                    f"{_STRIKES} batches, so it cannot change the model. Check detach_text, visual_weight, text_weight "
                    "and terms, and in float16 use loss scaling."
                )

    def _judge_sides(self, trains: tuple[bool, bool]) -> None:
        if not any(trains):
            raise RuntimeError(frozen_tap(self._tap))
        known, self.trains = self.trains, trains
        if not all(trains) and not self._one_sequence and (known is None or all(known)):
            warnings.warn(
                f"The {'text' if trains[0] else 'visual'} side of the '{self._tap}' tap reaches no trainable backbone "
                f"parameter, so CIB changes only the other side. To regularise both, unfreeze a module before it.",
                stacklevel=2,
            )


def frozen_tap(tap: str) -> str:
    return (
        f"The '{tap}' tap reaches no trainable backbone parameter (it is detached, all before it is frozen, or only "
        f"prompt tuning's virtual tokens train), so CIB cannot change the model. Unfreeze a module before the tap "
        "(with LoRA, list the embeddings or the connector in modules_to_save), or leave tap out of attach()."
    )


def _stepped_by(optimizer: Any) -> set[int]:
    groups: Iterable[dict[str, Any]] = optimizer.param_groups
    moving = (group for group in groups if group.get("initial_lr", group.get("lr")) != 0)
    return {id(weight) for group in moving for weight in group["params"]}


class _Steps:
    """The weights that torch's optimisers step while it is open. All share one global hook."""

    _open: ClassVar[weakref.WeakSet] = weakref.WeakSet()
    _hook: Any = None

    def __init__(self) -> None:
        self.held: set[int] = set()
        self.passes = self.rounds = 0  # forward passes, and those of them that followed a step of the model's weights
        self._news = False
        self._open.add(self)
        _Steps._hook = _Steps._hook or register_optimizer_step_post_hook(_Steps._record)

    @staticmethod
    def _record(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            stepped = _stepped_by(optimizer)
            for steps in _Steps._open:
                steps.held |= stepped
                steps._news = True

    def take_news(self) -> bool:
        """Whether an optimiser has stepped since the last call."""
        news, self._news = self._news, False
        return news

    def close(self) -> None:
        self._open.discard(self)
        if not self._open and _Steps._hook is not None:
            _Steps._hook.remove()
            _Steps._hook = None
