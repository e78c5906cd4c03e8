"""The weight-normalised linear layer that UpDn and the bias branches are made of."""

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
