"""Acting on a value that lies on a device, without waiting for the device.

Each value has an owner, such as a model's adapter, and only a later call for that owner acts on it. So one run's error
is never raised in another.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _torch

# For each owner: an event, the copy on the host and the action.
_pending: weakref.WeakKeyDictionary[Any, deque[tuple[Any, Tensor, Callable[[Tensor], None]]]]
_pending = weakref.WeakKeyDictionary()


def on_host(owner: Any, value: Tensor, action: Callable[[Tensor], None]) -> None:
    """Call `action` with `value` on the host: at once on a CPU, otherwise in the first call after it has arrived."""
    if value.device.type in ("cpu", "meta"):
        action(value)
    elif not (value.is_cuda and torch.cuda.is_current_stream_capturing()):
        settle(owner, wait=False)
        copy = value.to("cpu", non_blocking=True)
        event = torch.accelerator.current_stream(value.device).record_event()
        _pending.setdefault(owner, deque()).append((event, copy, action))


def unless(owner: Any, holds: Tensor, action: Callable[[], None]) -> None:
    """Call `action` if `holds` is false, in the same way."""
    on_host(owner, holds, lambda flag: None if _torch.holds(flag) else action())


def require(owner: Any, holds: Tensor, message: str) -> None:
    """Raise ValueError unless `holds`, in the same way."""

    def fail() -> None:
        raise ValueError(message)

    if torch.compiler.is_compiling():
        _torch.assert_async(holds, message)
    else:
        unless(owner, torch.func.debug_unwrap(holds).all() if _torch.in_transform() else holds, fail)


def settle(owner: Any, *, wait: bool) -> None:
    """Act on the values that have arrived, or with `wait` on all. An error ends the run, and the others with it."""
    waiting = _pending.pop(owner, None)
    while waiting and (wait or waiting[0][0].query()):
        event, value, action = waiting.popleft()
        event.synchronize()
        action(value)
    if waiting:
        _pending[owner] = waiting


def discard(owner: Any) -> None:
    _pending.pop(owner, None)
