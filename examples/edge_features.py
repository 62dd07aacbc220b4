"""Diagnose and cure a model without editing it. It reads digits by the strength and direction of their edges.

Stock torch ruins the weights at the first step, audit() names the line, and under patch() the model trains.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from loss_plot import save_loss_plot
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import gradops

HELD_OUT = 360


class EdgeNetwork(nn.Module):
    """Each pair of learnt filters gives a vector at each pixel. In a blank region that vector is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv2d(1, 32, 3, padding=1, bias=False)
        self.classify = nn.Linear(3 * 16 * 4 * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        across, down = self.filters(images).chunk(2, dim=1)
        strength = torch.hypot(across, down)
        direction = torch.atan2(down, across)
        features = torch.cat([strength, strength * (2 * direction).cos(), strength * (2 * direction).sin()], dim=1)
        logits: Tensor = self.classify(F.avg_pool2d(features, 2).flatten(1))
        return logits


def train(name: str, steps: int) -> list[float]:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    held_out, training = torch.randperm(len(images)).tensor_split([HELD_OUT])
    network, losses = EdgeNetwork(), []
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in trange(steps, desc=name):
        batch = training[torch.randint(len(training), (64,))]
        loss = F.cross_entropy(network(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    accuracy = (network(images[held_out]).argmax(1) == labels[held_out]).float().mean()
    print(f"{name}: last loss {losses[-1]:.3f}; accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    parser.add_argument("--plot", type=Path, default=Path("edge_features.png"), help="where to save the loss curves")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    with gradops.audit() as report:
        stock = train("stock", options.steps)
    print(f"\n{report}\n")
    with gradops.patch():
        patched = train("patched", options.steps)
    save_loss_plot(options.plot, "A network on edge features", stock, patched)


if __name__ == "__main__":
    main()
