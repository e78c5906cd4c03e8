"""Acting on a value that lies on a device, without waiting for the device."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _torch

_pending: deque[tuple[Any, Tensor, Callable[[Tensor], None]]] = deque()  # an event, the copy on the host, the action


def on_host(value: Tensor, action: Callable[[Tensor], None]) -> None:
    """Call `action` with `value` on the host: at once on a CPU, otherwise in the first call after it has arrived."""
    if value.device.type in ("cpu", "meta"):
        action(value)
    elif not (value.is_cuda and torch.cuda.is_current_stream_capturing()):
        settle(wait=False)
        copy = value.to("cpu", non_blocking=True)
        _pending.append((torch.accelerator.current_stream(value.device).record_event(), copy, action))


def unless(holds: Tensor, action: Callable[[], None]) -> None:
    """Call `action` if `holds` is false, in the same way."""
    on_host(holds, lambda flag: None if _torch.holds(flag) else action())


def require(holds: Tensor, message: str) -> None:
    """Raise ValueError unless `holds`, in the same way."""

    def fail() -> None:
        raise ValueError(message)

    if torch.compiler.is_compiling():
        _torch.assert_async(holds, message)
    else:
        unless(torch.func.debug_unwrap(holds).all() if _torch.in_transform() else holds, fail)


def settle(*, wait: bool) -> None:
    """Act on the values that have arrived, or with `wait` on all."""
    while _pending and (wait or _pending[0][0].query()):
        event, value, action = _pending.popleft()
        event.synchronize()
        action(value)
