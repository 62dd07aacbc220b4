"""Fits a pair potential to the forces within small clusters of argon, in eager torch and under gradops.fuse.

The loss is on the gradient of the energy, so each step differentiates twice, which torch.compile cannot do.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradops

CUTOFF = 3.0  # lengths and energies are in units of argon's own
Potential = Callable[[Tensor], Tensor]


def fade(r: Tensor) -> Tensor:
    return torch.where(r < CUTOFF, (torch.cos(r * (math.pi / CUTOFF)) + 1) / 2, 0)


def lennard_jones(r: Tensor) -> Tensor:
    return 4 * (r**-12 - r**-6) * fade(r)


class Wavelets(nn.Module):
    """A steep wall, and a sum of Gabor wavelets that learn their places, widths and frequencies."""

    def __init__(self, count: int = 16) -> None:
        super().__init__()
        self.wall, self.heights = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(count))
        self.centres = nn.Parameter(torch.linspace(0.8, CUTOFF, count))
        self.widths, self.frequencies = (nn.Parameter(torch.full([count], x)) for x in (0.3, 2.0))

    def forward(self, r: Tensor) -> Tensor:
        offsets = r[..., None] - self.centres
        waves = self.heights * torch.exp(-((offsets / self.widths) ** 2)) * torch.cos(self.frequencies * offsets)
        return (self.wall * r**-12 + waves.sum(-1)) * fade(r)


def forces(potential: Potential, lengths: Tensor, directions: Tensor, incidence: Tensor) -> Tensor:
    (slopes,) = torch.autograd.grad(potential(lengths).sum(), lengths, create_graph=True)
    return incidence @ (slopes[..., None] * directions)


def train(
    wrap: Callable[[Wavelets], Potential], clusters: tuple[Tensor, Tensor, Tensor], steps: int
) -> tuple[float, float]:
    """Returns the relative error of the forces, and the median time of a step."""
    target, model = forces(lennard_jones, *clusters).detach(), Wavelets()
    potential, optimizer, seconds = wrap(model), torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(forces(potential, *clusters), target)
        loss.backward(inputs=list(model.parameters()))
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return math.sqrt(loss.item() / target.square().mean().item()), sorted(seconds)[steps // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--clusters", type=int, default=32)
    options = parser.parse_args()
    torch.manual_seed(0)
    places = 1.15 * torch.cartesian_prod(*[torch.arange(3.0)] * 3) + 0.04 * torch.randn(options.clusters, 27, 3)
    first, second = torch.triu_indices(27, 27, 1)
    gaps, incidence = places[:, first] - places[:, second], torch.eye(27)[:, second] - torch.eye(27)[:, first]
    clusters = gaps.norm(dim=-1).requires_grad_(), nn.functional.normalize(gaps, dim=-1), incidence

    wrappers: dict[str, Callable[[Wavelets], Potential]] = {"eager": lambda model: model, "fused": gradops.fuse}
    for name, wrap in wrappers.items():
        error, seconds = train(wrap, clusters, options.steps)
        print(f"{name}: the forces are {error:.2%} off, and a step takes {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
