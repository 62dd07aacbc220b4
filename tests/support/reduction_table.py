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
    "cumprod": RowOp(torch.cumprod, [{"dim": -1}, {"dim": -2}]),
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

    def arguments(self, *operands):
        """The positional ones."""
        return operands

    def __call__(self, *operands):
        return getattr(gradops, self.name)(*self.arguments(*operands), **self.options)

    on_any_input = __call__

    def backward(self, grad, *operands):
        return getattr(gradops, f"{self.name}_backward")(grad, *self.arguments(*operands), **self.options)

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


def stock_norm(x, weight, bias, dims, centres=True, eps=1e-5):
    """In plain ops, since torch's layers have wrong higher derivatives."""
    x = x - x.mean(dims, keepdim=True) if centres else x
    return x * (x.square().mean(dims, keepdim=True) + eps).rsqrt() * weight + bias


# The arguments of a call, and the same in plain ops. The input has the shape (batch, 2, n + 1, 3).
LAYERS = {
    "layer_norm": (lambda x, w, b: (x, (3,), w, b), lambda x, w, b: stock_norm(x, w, b, -1)),
    "rms_norm": (lambda x, w: (x, (3,), w, 1e-5), lambda x, w: stock_norm(x, w, 0, -1, centres=False)),
    "group_norm": (
        lambda x, w, b: (x, 1, w, b),
        lambda x, w, b: stock_norm(x, w[:, None, None], b[:, None, None], (1, 2, 3)),
    ),
    "instance_norm": (
        lambda x, w, b: (x, None, None, w, b),
        lambda x, w, b: stock_norm(x, w[:, None, None], b[:, None, None], (2, 3)),
    ),
    "batch_norm": (
        lambda x, w, b: (x, None, None, w, b, True),
        lambda x, w, b: stock_norm(x, w[:, None, None], b[:, None, None], (0, 2, 3)),
    ),
}


class LayerCase(Case):
    def arguments(self, *operands):
        return LAYERS[self.name][0](*operands)

    def in_torch(self, *operands):
        return LAYERS[self.name][1](*operands)

    def operands(self, n, batch=(2,), dtype=torch.float64, device="cpu", grad=False):
        width = 3 if self.name in ("layer_norm", "rms_norm") else 2
        shapes = [(*batch, 2, n + 1, 3), width, width][: 2 if self.name == "rms_norm" else 3]
        return [torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_(grad) for shape in shapes]


class ChoiceCase(Case):
    def arguments(self, x, *rest):
        mask = (torch.arange(x.size(-1), device=x.device) % 3).bool()
        return {"where": (mask, x, *rest), "masked_fill": (x, mask, 0.5)}.get(self.name, (x, *rest))

    def in_torch(self, *operands):
        return getattr(torch, self.name)(*self.arguments(*operands))

    def random(self, shape, dtype=torch.float64, device="cpu", grad=False):
        count = 1 if self.name == "masked_fill" else 2
        return [torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_(grad) for _ in range(count)]


LAYER_CASES = list(map(LayerCase, LAYERS))
CHOICE_CASES = list(map(ChoiceCase, ["maximum", "minimum", "where", "masked_fill"]))
ALL_CASES = [
    *CASES,
    *LAYER_CASES,
    *CHOICE_CASES,
    PairCase("cdist"),
    PairCase("cross_entropy", {"reduction": "none"}),
    PairCase("binary_cross_entropy_with_logits", {"reduction": "none"}),
]
