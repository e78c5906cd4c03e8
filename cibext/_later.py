"""Acting on a flag that lies on a device, without waiting for the device."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _torch

_pending: deque[tuple[Any, Tensor, Callable[[], None]]] = deque()  # an event, the flag's copy on the host, the action


def unless(holds: Tensor, action: Callable[[], None]) -> None:
    """Call `action` if `holds` is false: at once on a CPU, otherwise in the first call after its value has arrived."""
    if holds.device.type in ("cpu", "meta"):
        if not _torch.holds(holds):
            action()
    elif not (holds.is_cuda and torch.cuda.is_current_stream_capturing()):
        settle(wait=False)
        copy = holds.to("cpu", non_blocking=True)
        _pending.append((torch.accelerator.current_stream(holds.device).record_event(), copy, action))


def require(holds: Tensor, message: str) -> None:
    """Raise ValueError unless `holds`, in the same way."""

    def fail() -> None:
        raise ValueError(message)

    if torch.compiler.is_compiling():
        _torch.assert_async(holds, message)
    else:
        unless(holds, fail)


def settle(*, wait: bool) -> None:
    """Act on the flags that have arrived, or with `wait` on all."""
    while _pending and (wait or _pending[0][0].query()):
        event, holds, action = _pending.popleft()
        event.synchronize()
        unless(holds, action)
