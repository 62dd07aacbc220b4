"""One row for each way to call an op of gradops.linalg, beside the same in torch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from gradops import linalg

SIZES = [1, 2, 3, 4, 6, 11, 16, 17]  # each class of kernel, and LAPACK


def first(result):
    """The output that has a gradient."""
    return result if torch.is_tensor(result) else getattr(result, "logabsdet", result[0])


def symmetric(x):
    return (x + x.mT) / 2


@dataclass(frozen=True)
class Case:
    name: str
    shapes: str  # of each tensor's own dimensions; m is n + 2, and "spd" a positive definite n x n
    stock: Callable
    options: dict = field(default_factory=dict, hash=False)
    batched: bool = True
    home = linalg

    def __str__(self):
        return "-".join([self.name, self.shapes.replace(" ", ","), *map(str, self.options.values())])

    def __call__(self, *operands):
        return first(getattr(linalg, self.name)(*operands, **self.options))

    def in_torch(self, *operands):
        return first(self.stock(*operands, **self.options))

    def on_any_input(self, *operands):
        """The symmetric gradient is a true one only after symmetrising."""
        return self(symmetric(*operands)) if self.name.startswith("cholesky") else self(*operands)

    def operands(self, n, batch=(), dtype=torch.float64, device="cpu", grad=False):
        """Well conditioned, yet in need of pivoting."""
        operands, batch = [], batch if self.batched else ()
        for letters in self.shapes.split():
            sizes = [{"n": n, "m": n + 2, "3": 3}[letter] for letter in letters.replace("spd", "nn")]
            x = torch.randn(*batch, *sizes, dtype=torch.float64)
            if letters in ("nn", "spd"):
                turn, stretch = torch.linalg.qr(x).Q, torch.rand(*batch, 1, n, dtype=torch.float64) + 0.7
                x = symmetric(turn * stretch @ turn.mT) if letters == "spd" else turn * stretch
            operands.append(x.to(device, dtype).contiguous().requires_grad_(grad))
        return operands


def stock_potrf(a, upper):
    half = a.triu() if upper else a.tril()
    return torch.linalg.cholesky(half + half.mT - torch.diag_embed(a.diagonal(0, -2, -1)), upper=upper)


def stock_diag(x, diagonal):
    return torch.diag_embed(x, diagonal) if x.dim() == 1 else x.diagonal(diagonal).clone()


CASES = [
    Case("diag", "n", stock_diag, {"diagonal": -1}, batched=False),
    Case("diag", "nm", stock_diag, {"diagonal": 1}, batched=False),
    Case("tril", "nm", torch.tril, {"diagonal": 1}),
    Case("triu", "mn", torch.triu, {"diagonal": -1}),
    Case("trace", "mn", lambda x: x.diagonal(0, -2, -1).sum(-1)),
    Case("cross", "3 3", torch.linalg.cross),
    Case("cross", "3m 3m", torch.linalg.cross, {"dim": -2}),
    Case("inv", "nn", torch.linalg.inv),
    Case("inverse", "nn", torch.linalg.inv),
    Case("inv_ex", "nn", torch.linalg.inv_ex),
    Case("solve", "nn n", torch.linalg.solve),
    Case("solve", "nn nm", torch.linalg.solve),
    Case("solve_ex", "nn nm", torch.linalg.solve_ex),
    Case("gesv", "nm nn", lambda b, a: torch.linalg.solve(a, b)),
    Case("cholesky", "spd", torch.linalg.cholesky),
    Case("cholesky_ex", "spd", torch.linalg.cholesky_ex, {"upper": True}),
    Case("potrf", "spd", stock_potrf, {"upper": True}),
    Case("potrf", "spd", stock_potrf, {"upper": False}),
    Case("det", "nn", torch.linalg.det),
    Case("slogdet", "nn", torch.linalg.slogdet),
]
