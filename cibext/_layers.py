"""Small pieces of plain PyTorch that several parts of the package share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NormedLinear(nn.Module):
    """A linear layer with weight g·v/‖v‖, one scalar g for the whole matrix.

    torch's `weight_norm` would not do: the old one is deprecated and breaks deepcopy, and the new one refuses pickling
    and renames the keys of the authors' checkpoints.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        start = nn.Linear(inputs, outputs)
        # From torch's smaller default, UpDn's products of three layers leave the attention stuck for epochs.
        nn.init.kaiming_normal_(start.weight)
        self.bias = start.bias
        self.weight_g = nn.Parameter(torch.linalg.vector_norm(start.weight.detach()))
        self.weight_v = start.weight

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight_v * (self.weight_g / torch.linalg.vector_norm(self.weight_v)), self.bias)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the real entries, or 0 if there are none."""
    if mask is None:
        return values.sum() / max(values.numel(), 1)
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
