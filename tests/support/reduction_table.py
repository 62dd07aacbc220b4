"""One row for each row op, beside the same in torch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import gradops


def stock_angle(u, v, dim=-1):
    """Kahan's formula."""
    u, v = F.normalize(u, dim=dim, eps=0), F.normalize(v, dim=dim, eps=0)
    return 2 * torch.atan2(torch.linalg.vector_norm(u - v, dim=dim), torch.linalg.vector_norm(u + v, dim=dim))


@dataclass(frozen=True)
class RowOp:
    stock: Callable  # takes the op's options
    calls: list  # the options of each way to call it. Every sweep adds a `dim` of its own
    operands: int = 1
    default_dim: int | None = -1  # None for all


OPS = {
    "norm": RowOp(torch.linalg.vector_norm, [{}, {"dim": -1}, {"dim": (-1, 0), "keepdim": True}], default_dim=None),
    "normalize": RowOp(lambda x, dim=-1: F.normalize(x, dim=dim), [{}, {"dim": -2}]),
    "logsumexp": RowOp(torch.logsumexp, [{"dim": -1}, {"dim": (-2, -1), "keepdim": True}]),
    "angle_between": RowOp(stock_angle, [{}, {"dim": -2}], operands=2),
    "softmax": RowOp(lambda x, dim=-1: x.softmax(dim), [{}, {"dim": -2}]),
    "log_softmax": RowOp(lambda x, dim=-1: x.log_softmax(dim), [{}, {"dim": -2}]),
    "logcumsumexp": RowOp(lambda x, dim: x.exp().cumsum(dim).log(), [{"dim": -1}, {"dim": -2}]),
    "cosine_similarity": RowOp(
        lambda u, v, dim=-1: F.cosine_similarity(u, v, dim, eps=0), [{}, {"dim": -2}], operands=2
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict, hash=False)

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}".replace(" ", "") for key, value in self.options.items())])

    def __call__(self, *operands):
        return getattr(gradops, self.name)(*operands, **self.options)

    on_any_input = __call__

    def backward(self, grad, *operands):
        return getattr(gradops, f"{self.name}_backward")(grad, *operands, **self.options)

    def true_input(self, *operands):
        return operands

    def in_torch(self, *operands):
        return OPS[self.name].stock(*operands, **self.options)

    def reduced(self, rank):
        dim = self.options.get("dim", OPS[self.name].default_dim)
        return [d % rank for d in (range(rank) if dim is None else [dim] if isinstance(dim, int) else dim)]

    def random(self, shape, dtype=torch.float64, device="cpu", grad=False):
        count = OPS[self.name].operands
        return [torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_(grad) for _ in range(count)]

    def operands(self, n, batch=(), dtype=torch.float64, device="cpu", grad=False):
        """As those of a linalg case."""
        return self.random((*batch, n + 1, n + 2), dtype, device, grad)


CASES = [Case(name, options) for name, op in OPS.items() for options in op.calls]
NAMES = list(OPS)


def stock_distances(x, y):
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1).sqrt()


def stock_with_logits(x, target, reduction):
    """torch's own op lacks some nestings of the modes."""
    return (1 - target) * x.exp().log1p() + target * (-x).exp().log1p()


@dataclass(frozen=True)
class PairCase(Case):
    """An op of two tensors that takes no `dim`."""

    def in_torch(self, *operands):
        stock = {"cdist": stock_distances, "cross_entropy": F.cross_entropy}.get(self.name, stock_with_logits)
        return stock(*operands, **self.options)

    def operands(self, n, batch=(), dtype=torch.float64, device="cpu", grad=False):
        x, y = torch.randn(2, *batch, n + 1, n + 2, dtype=torch.float64)
        y = y[..., :n, :].contiguous() if self.name == "cdist" else y.sigmoid()
        return [z.to(device, dtype).clone().requires_grad_(grad) for z in (x, y)]


ALL_CASES = [
    *CASES,
    PairCase("cdist"),
    PairCase("cross_entropy", {"reduction": "none"}),
    PairCase("binary_cross_entropy_with_logits", {"reduction": "none"}),
]
