"""Steps that change their owner's state, such as a queue's: each runs once, in eager and in compiled code alike.

The compiler sees one opaque op, so its graph neither breaks nor owns anything that outlives the call. When activation
checkpointing runs the forward pass again, the step is not repeated: it returns what it returned the first time.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from . import _deferred_reads, _torch

_REMEMBERED = 4
_FORGOTTEN = (
    f"Activation checkpointing ran cibext's loss again on inputs that none of its last {_REMEMBERED} calls had, so it "
    "cannot give that call's gradient. Call the loss outside the checkpoint."
)
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count()
_inside_step = ContextVar("inside_step", default=False)


class Stateful:
    """A mixin. Its methods take tensors and return a list of them, with no gradient."""

    recomputes = True  # whether a forward pass inside a backward pass repeats an earlier one

    def __init__(self) -> None:
        super().__init__()
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in getattr(super(), "__getstate__", vars(self).copy)().items() if name != "_calls"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        self._start()

    def _start(self) -> None:
        self._key, self._calls = next(_keys), deque[list[Any]](maxlen=_REMEMBERED)
        _owners[self._key] = self

    def opaquely(self, method: str, inputs: Sequence[Any], like: Sequence[Tensor], once: bool = False) -> list[Tensor]:
        """`self.<method>(*inputs)` as one op, whose results have the shapes and dtypes of `like`."""
        given = [[x if x is None else x.detach() for x in each] for each in (inputs, like)]
        return torch.ops.cibext.run_eagerly(self._key, method, once, *given)

    def once(self, method: str, inputs: Sequence[Tensor], like: Callable[[], Sequence[Tensor]] = list) -> list[Tensor]:
        """`self.<method>(*inputs)`, unless this is a recomputation. That is recognised by its inputs."""
        if _torch.is_compiled():
            return self.opaquely(method, inputs, like(), once=True)
        if not _torch.is_plain(inputs[0]):
            return getattr(self, method)(*inputs)
        if _torch.in_backward() and self.recomputes and not _inside_step.get():
            return self._recall(inputs)
        token = _inside_step.set(True)
        try:
            results = getattr(self, method)(*inputs)
        finally:
            _inside_step.reset(token)
        self._calls.append([[x.detach() for x in inputs], results, 0])
        return results

    @torch.no_grad()
    def _recall(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The choice is made on the device. Of calls with equal inputs, backward meets the latest first."""
        calls = [call for call in reversed(self._calls) if [x.shape for x in call[0]] == [x.shape for x in inputs]]
        if not calls:
            raise ValueError(_FORGOTTEN)
        keys = [torch.cat([x.flatten().float() for x in each]) for each in (inputs, *[call[0] for call in calls])]
        key, *earlier = torch.stack(keys).nan_to_num(0, 0, 0)
        distances = (torch.stack(earlier) - key).abs().sum(1)
        _deferred_reads.require(self, distances.min() <= 1e-4 * key.abs().sum(), _FORGOTTEN)
        turns = torch.stack([distances.new_full((), i) + _REMEMBERED * call[2] for i, call in enumerate(calls)])
        place = turns.where(distances == distances.min(), torch.inf).argmin(0, keepdim=True)
        for i, call in enumerate(calls):
            call[2] = call[2] + (place[0] == i)
        return [torch.stack(x).index_select(0, place)[0] for x in zip(*[call[1] for call in calls], strict=True)]


def _run(key: int, method: str, once: bool, inputs: list[Any], like: list[Tensor]) -> list[Tensor]:
    owner = _owners[key]
    with torch.inference_mode(False), _torch.without_autocast():  # the first switches autograd back on
        results = owner.once(method, [x.clone() for x in inputs]) if once else getattr(owner, method)(*inputs)
    return [x.copy_(result.detach()) for x, result in zip(_empty(like), results, strict=True)]


def _empty(like: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


_library = torch.library.Library("cibext", "FRAGMENT")
_library.define(
    "run_eagerly(int key, str method, bool once, Tensor?[] inputs, Tensor[] like) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("run_eagerly", _run, "CompositeExplicitAutograd")
torch.library.register_fake("cibext::run_eagerly", lambda *args: _empty(args[-1]), lib=_library)
