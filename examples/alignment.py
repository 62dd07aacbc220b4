"""Learn to turn tilted digits upright, with a spatial transformer (Jaderberg et al. 2015, arXiv:1506.02025).

A small network predicts a 2 x 2 matrix, and the nearest rotation to it turns the image. As usual the network starts at
the identity. Both singular values are 1 there, so the gradient through torch.linalg.svd is NaN.
"""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import gradops

TRAINING, BATCH, MOST_TILT = 1400, 128, math.pi / 2
Projection = Callable[[Tensor], Tensor]


def stock_rotation(a: Tensor) -> Tensor:
    u, _, vh = torch.linalg.svd(a)
    signs = F.pad((u @ vh).detach().det()[:, None, None], (1, 0), value=1)
    rotation: Tensor = u * signs @ vh
    return rotation


def turned(images: Tensor, rotations: Tensor) -> Tensor:
    grid = F.affine_grid(F.pad(rotations, (0, 1)), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def tilted(images: Tensor) -> Tensor:
    angles = torch.empty(len(images)).uniform_(-MOST_TILT, MOST_TILT)
    return turned(images, torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2))


class Classifier(nn.Module):
    def __init__(self, project: Projection) -> None:
        super().__init__()
        self.project, last = project, nn.Linear(64, 4)
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        self.locate = nn.Sequential(nn.Flatten(), nn.Linear(100, 64), nn.ReLU(), last, nn.Unflatten(1, (2, 2)))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(100, 10))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(turned(images, self.project(torch.eye(2) + self.locate(images))))
        return logits


def train(name: str, project: Projection, images: Tensor, labels: Tensor, steps: int) -> str:
    torch.manual_seed(0)
    model, unseen = Classifier(project), tilted(images[TRAINING:])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in trange(1, steps + 1, desc=name, leave=False):
        batch = torch.randint(TRAINING, (BATCH,))
        optimizer.zero_grad()
        F.cross_entropy(model(tilted(images[batch])), labels[batch]).backward()
        optimizer.step()
        if any(weight.isnan().any() for weight in model.parameters()):
            return f"NaN weights at step {step}"
    return f"{(model(unseen).argmax(1) == labels[TRAINING:]).float().mean():.1%} of unseen digits right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps, digits = parser.parse_args().steps, load_digits()
    images = F.pad(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, (1, 1, 1, 1))
    projections: dict[str, Projection] = {
        "no alignment": lambda a: torch.eye(2).expand_as(a),
        "torch.linalg.svd": stock_rotation,
        "nearest_rotation": gradops.linalg.nearest_rotation,
    }
    for name, project in projections.items():
        print(f"{name:18} {train(name, project, images, torch.tensor(digits.target), steps)}")


if __name__ == "__main__":
    main()
