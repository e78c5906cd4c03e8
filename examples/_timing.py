"""What share of a training step the regulariser takes."""

import copy
import statistics
import time
from typing import Any

import torch


class StepTimer:
    """Call `start` and `stop` around each step. A difference of two step times would be all noise, so `report` times
    the regulariser alone: forward, backward and the critic's fit, on its latest inputs."""

    def __init__(self, cib: torch.nn.Module) -> None:
        self._cib = cib
        self._inputs: tuple[Any, ...] = ()
        self._seconds: list[float] = []
        self._started = 0.0
        self._hook = cib.register_forward_pre_hook(lambda _, inputs: setattr(self, "_inputs", inputs))

    def _clock(self) -> float:
        device = next(self._cib.parameters()).device
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def start(self) -> None:
        self._started = self._clock()

    def stop(self) -> None:
        self._seconds.append(self._clock() - self._started)

    def report(self) -> str:
        if not self._seconds:
            return "no step was taken"
        # By identity, so that a sequence that holds both sides stays one tensor.
        leaves = {id(x): x.detach().requires_grad_(x.is_floating_point()) for x in self._inputs if x is not None}
        self._hook.remove()
        cib = copy.deepcopy(self._cib).train()
        seconds = []
        for _ in range(11):
            start = self._clock()
            cib(*[leaves.get(id(x)) for x in self._inputs]).loss.backward()
            seconds.append(self._clock() - start)
        whole, own = statistics.median(self._seconds), statistics.median(seconds)
        return f"median step {whole * 1e3:.0f} ms, of which the regulariser {own * 1e3:.1f} ms ({own / whole:.2%})"
