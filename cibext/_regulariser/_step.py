"""One training step of a loop that adds the regulariser itself, as the handle sees it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._stateful import Stateful
from ..nn import CIBOutput


class LastValues(Stateful):
    """The last pass's terms and task loss. No compiled graph owns them: a CUDA graph overwrites what it returned."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []

    def keep(self, terms: CIBOutput, task_loss: Tensor | None) -> CIBOutput:
        if not _torch.is_compiled():
            self.values = [*[term.detach() for term in terms], task_loss]
            return terms
        (zero,) = self.opaquely("_copy", [*terms, task_loss], [terms.loss])
        return CIBOutput(terms.loss + zero, *terms[1:])  # or the compiler would drop the call

    def _copy(self, *values: Any) -> list[Tensor]:
        self.values = [x if x is None else x.clone() for x in values]
        return [torch.zeros_like(values[0])]


class Pass:
    """The terms of one forward pass, and whether they are known to have reached the loss."""

    def __init__(self, terms: CIBOutput, has_image: bool) -> None:
        self.terms, self.has_image = terms, has_image
        self.compiled = torch.compiler.is_compiling()
        self.applied: list[bool] = []  # gains an entry if so. A hook may hold the list, but not the terms' graph.

    def is_in(self, loss: Tensor) -> bool:
        """Whether `loss` was computed from any of the terms. Only what was computed after them is searched."""
        edges = {(term.grad_fn, term.output_nr) for term in self.terms if term.grad_fn is not None}
        oldest = min((_torch.age(node) for node, _ in edges), default=None)
        stack, visited = [(loss.grad_fn, loss.output_nr)], set()
        while stack and oldest is not None:
            node, _ = edge = stack.pop()
            if edge in edges:
                return True
            if node is not None and node not in visited and _torch.age(node) > oldest:
                visited.add(node)
                stack.extend(node.next_functions)
        return False


class Step:
    """The forward passes and the backward pass of one batch."""

    def __init__(self, inputs: Mapping[str, Any], keys: Iterable[str]) -> None:
        # What the adapter needs and the model may not get whole: a loop may take the labels out, or cut them down to
        # the positions of `logits_to_keep`.
        self._kept = {key: inputs[key] for key in keys if isinstance(inputs.get(key), Tensor)}
        self.passes: list[Pass] = []
        self.task_loss: Tensor | None = None  # the model's own loss, or the Trainer's without the regulariser
        self.paused = False  # whether a pass was left out on purpose
        self.weight: float | None = None  # while the loss is computed, the factor that a mean over this batch needs
        self.withhold = False  # whether the loop adds the regulariser, so that the model must not
        self.asked = False  # whether `scaled_loss` was called

    @contextmanager
    def computing_loss(self, weight: float, *, withhold: bool) -> Iterator[None]:
        self.weight, self.withhold = weight, withhold
        try:
            yield
        finally:
            self.weight, self.withhold = None, False

    def add(self, terms: CIBOutput, task_loss: Tensor | None, has_image: bool, likely_applied: bool) -> None:
        self.task_loss = task_loss
        self.passes.append(record := Pass(terms, has_image))
        applied = record.applied
        if self.withhold:
            return  # the loop will look
        if record.compiled:  # compiled code has no hooks to tell
            if likely_applied:
                applied.append(True)
            return
        for term in terms:
            if term.requires_grad:
                term.register_hook(lambda grad: None if grad is None else applied.append(True))

    def restore(self, batch: dict[str, Any]) -> dict[str, Any]:
        """`batch` with the keys that were taken out of it or cut down, where they still fit."""
        ids = batch.get("input_ids")
        if not isinstance(ids, Tensor):
            return batch
        lost = {
            key: x for key, x in self._kept.items() if x.shape == ids.shape != getattr(batch.get(key), "shape", None)
        }
        return batch | {key: value.to(ids.device) for key, value in lost.items()}
