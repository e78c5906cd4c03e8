"""CIB outside VQA: match a signal with a reading of its frequencies, under a contrastive loss.

One tower is a convolution with a channels-first output, and the other gives one vector a sample. The data is generated.

    python examples/two_towers.py
"""

import torch
from torch import Tensor, nn

import cibext
from cibext.backbones import ModuleAdapter


def draw(size: int) -> tuple[Tensor, Tensor]:
    """Signals of two tones in noise, [size, 1, 96], and noisy readings of the tones' frequencies, [size, 2]."""
    tones = 0.2 + torch.rand(size, 2, 1) + torch.tensor([[0.0], [1.4]])
    waves = (tones * torch.arange(96) + 6.3 * torch.rand(size, 2, 1)).sin().sum(1, keepdim=True)
    return waves + 0.3 * torch.randn_like(waves), tones[..., 0] + 0.02 * torch.randn(size, 2)


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.signal = nn.Sequential(nn.Conv1d(1, 32, 16, stride=4), nn.ReLU(), nn.Conv1d(32, 32, 1))
        self.reading = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 32))

    def forward(self, signals: Tensor, readings: Tensor) -> dict[str, Tensor]:
        scores = self.signal(signals).mean(2) @ self.reading(readings).T
        return {"loss": -cibext.score_bound(scores, "infonce"), "scores": scores}


def main(steps: int = 500) -> float:
    torch.manual_seed(0)
    model = TwoTowers()
    cibext.attach(model, adapter=ModuleAdapter(visual="signal", text="reading", visual_dim=32), beta=1e-3, critic="dot")
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(*draw(32))["loss"].backward()  # the regulariser has joined it
        optimizer.step()
    with torch.no_grad():
        found = torch.stack([model.eval()(*draw(32))["scores"].argmax(1) == torch.arange(32) for _ in range(20)])
    accuracy = found.float().mean().item()
    print(f"The right reading is found among 32 for {accuracy:.0%} of new signals.")
    return accuracy


if __name__ == "__main__":
    main()
