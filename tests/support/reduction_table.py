"""One row for each way to call a reduction, beside the same in torch."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import gradops


def stock_angle(u, v, dim=-1):
    """Kahan's formula."""
    u, v = F.normalize(u, dim=dim, eps=0), F.normalize(v, dim=dim, eps=0)
    return 2 * torch.atan2(torch.linalg.vector_norm(u - v, dim=dim), torch.linalg.vector_norm(u + v, dim=dim))


STOCK = {
    "norm": torch.linalg.vector_norm,
    "normalize": lambda x, dim=-1: F.normalize(x, dim=dim),
    "logsumexp": torch.logsumexp,
    "angle_between": stock_angle,
}


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict, hash=False)
    home = gradops

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}".replace(" ", "") for key, value in self.options.items())])

    def __call__(self, *operands):
        return getattr(gradops, self.name)(*operands, **self.options)

    on_any_input = __call__

    def in_torch(self, *operands):
        return STOCK[self.name](*operands, **self.options)

    def reduced(self, rank):
        dim = self.options.get("dim", range(rank) if self.name == "norm" else -1)
        return [d % rank for d in ([dim] if isinstance(dim, int) else dim)]

    def random(self, shape, dtype=torch.float64, device="cpu", grad=False):
        count = 2 if self.name == "angle_between" else 1
        return [torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_(grad) for _ in range(count)]

    def operands(self, n, batch=(), dtype=torch.float64, device="cpu", grad=False):
        """As those of a linalg case."""
        return self.random((*batch, n + 1, n + 2), dtype, device, grad)


CASES = [
    Case("norm"),
    Case("norm", {"dim": -1}),
    Case("norm", {"dim": (-1, 0), "keepdim": True}),
    Case("normalize"),
    Case("normalize", {"dim": -2}),
    Case("logsumexp", {"dim": -1}),
    Case("logsumexp", {"dim": (-2, -1), "keepdim": True}),
    Case("angle_between"),
    Case("angle_between", {"dim": -2}),
]
NAMES = list(STOCK)
