"""Moving one distribution to another: a flow with Zuko, Sinkhorn's iteration with POT, and a Wasserstein critic."""

import ot
import torch
import zuko
from torch import Tensor, nn

from library_jobs.training import Job, Training, descent


def spline_flow(dtype: torch.dtype) -> Training:
    flow, data = zuko.flows.NSF(6, transforms=3, hidden_features=(96, 96)).to(dtype), torch.randn(768, 6).sinh() / 2
    return descent(lambda: -flow().log_prob(data.to(dtype)).mean(), flow.parameters(), 0.001)


def sinkhorn(dtype: torch.dtype) -> Training:
    points, goal = (x.to(dtype) for x in (torch.randn(200, 2), torch.rand(240, 2) * 4 - 2))
    masses = [x.new_full([len(x)], 1 / len(x)) for x in (points, goal)]

    def loss() -> Tensor:
        cost: Tensor = ot.sinkhorn2(*masses, ot.dist(points, goal), 0.05, "sinkhorn_log", 30, 0, warn=False)
        return cost

    return descent(loss, [points.requires_grad_()])


def critic(dtype: torch.dtype) -> Training:
    """The penalty on its slope needs the second derivative of LayerNorm."""
    hidden = [layer for width in (8, 128, 128) for layer in (nn.Linear(width, 128), nn.LayerNorm(128), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.Linear(128, 1)).to(dtype)
    real, fake = torch.randn(2, 512, 8).to(dtype)
    between = real.lerp(fake, torch.rand(512, 1).to(dtype)).requires_grad_()

    def loss() -> Tensor:
        (slopes,) = torch.autograd.grad(network(between).sum(), between, create_graph=True)
        gap: Tensor = network(fake).mean() - network(real + 1).mean()
        penalty: Tensor = (slopes.square().sum(1).sqrt() - 1).square().mean()
        return gap + 10 * penalty

    return descent(loss, list(network.parameters())[:-1], 0.001)  # the last bias cancels


JOBS = [
    Job("Zuko: a spline flow", spline_flow),
    Job("POT: optimal transport", sinkhorn),
    Job("torch.nn: a critic with LayerNorm", critic),
]
