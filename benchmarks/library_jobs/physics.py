"""Forces with e3nn, dynamics with torchdiffeq, and a heat equation and a volume in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torchdiffeq
from e3nn.nn.models.v2106.gate_points_networks import SimpleNetwork
from torch import Tensor, nn

from library_jobs.training import Job, Training, descent


def force_field(dtype: torch.dtype) -> Training:
    """Forces are slopes of the energy, so their loss needs second derivatives."""
    network = SimpleNetwork("4x0e", "0e", max_radius=2.5, num_neighbors=6, num_nodes=8, mul=8, layers=1).to(dtype)
    positions, kinds, forces = (torch.randn(64, width).to(dtype) for width in (3, 4, 3))
    atoms = {"pos": positions.requires_grad_(), "x": kinds, "batch": torch.arange(64) // 8}

    def loss() -> Tensor:
        energies = network(atoms)
        (slopes,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
        return F.mse_loss(-slopes, forces) + F.mse_loss(energies, torch.ones_like(energies))

    return descent(loss, network.parameters())


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, time: Tensor, state: Tensor) -> Tensor:
        velocity: Tensor = self.layers(state)
        return velocity


def pendulum(solve: Callable[..., Tensor], dtype: torch.dtype) -> Training:
    starts, times, field = torch.randn(64, 2), torch.linspace(0, 2, 9), Field().to(dtype)
    paths = torchdiffeq.odeint(lambda _, x: torch.stack([x[:, 1], -x[:, 0].sin()], 1), starts, times, method="rk4")
    starts, times, paths = starts.to(dtype), times.to(dtype), paths.to(dtype)
    return descent(lambda: F.mse_loss(solve(field, starts, times), paths), field.parameters())


def heat(dtype: torch.dtype) -> Training:
    hidden = [layer for width in (2, 48, 48) for layer in (nn.Linear(width, 48), nn.Tanh())]
    network, places = nn.Sequential(*hidden, nn.Linear(48, 1)).to(dtype), torch.rand(3000, 2).to(dtype).requires_grad_()

    def slopes(y: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), places, create_graph=True)[0]

    def loss() -> Tensor:
        in_time, in_space = slopes(temperature := network(places)[:, 0]).unbind(1)
        return F.mse_loss(in_time, slopes(in_space)[:, 1]) + F.mse_loss(temperature, places[:, 1].detach().sin())

    return descent(loss, network.parameters(), 0.001)


def volume(dtype: torch.dtype) -> Training:
    """Rays through a fog, composited from front to back."""
    density, colours, seen = (torch.randn(shape).to(dtype) for shape in [(2048, 128), (128, 3), (2048, 3)])

    def loss() -> Tensor:
        passing = torch.exp(-0.05 * F.softplus(density))
        light = F.pad(passing[:, :-1], (1, 0), value=1).cumprod(1)
        return F.mse_loss((light * (1 - passing)) @ colours.sigmoid(), seen.sigmoid())

    return descent(loss, [density.requires_grad_(), colours.requires_grad_()])


JOBS = [
    Job("torch.nn: a physics-informed network", heat),
    Job("torch: volume rendering", volume),
    Job("e3nn: a force field", force_field),
    Job("torchdiffeq: through RK4", partial(pendulum, partial(torchdiffeq.odeint, method="rk4"))),
    Job("torchdiffeq: adaptive adjoint", partial(pendulum, partial(torchdiffeq.odeint_adjoint, rtol=1e-5, atol=1e-6))),
]
