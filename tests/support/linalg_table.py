"""One row for each way to call an op of gradops.linalg, beside the same in torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from gradops import linalg

SIZES = [1, 2, 3, 4, 6, 11, 16, 17]  # each class of kernel, and LAPACK


def first(result):
    """An output that has a gradient, and no free sign."""
    return result if torch.is_tensor(result) else getattr(result, "logabsdet", getattr(result, "S", result[0]))


def symmetric(x):
    return (x + x.mT) / 2


@dataclass(frozen=True)
class Case:
    name: str
    shapes: str  # of each tensor's own dimensions; m is n + 2, h half of n, and "spd" a positive definite n x n
    stock: Callable
    options: dict = field(default_factory=dict, hash=False)
    batched: bool = True
    is_spectral: bool = False  # its values must lie apart, for torch's derivatives to be a truth

    def __str__(self):
        return "-".join([self.name, self.shapes.replace(" ", ","), *map(str, self.options.values())])

    def __call__(self, *operands):
        return first(getattr(linalg, self.name)(*operands, **self.options))

    def in_torch(self, *operands):
        return first(self.stock(*operands, **self.options))

    def backward(self, grad, *operands):
        grad = (None, grad, None) if self.name == "svd" else grad
        return getattr(linalg, f"{self.name}_backward")(grad, *operands, **self.options)

    def true_input(self, *operands):
        """The symmetric gradient is a true one only after symmetrising."""
        return [symmetric(*operands)] if self.shapes == "spd" and self.name != "potrf" else operands

    def on_any_input(self, *operands):
        return self(*self.true_input(*operands))

    def operands(self, n, batch=(), dtype=torch.float64, device="cpu", grad=False):
        """Well conditioned, yet in need of pivoting."""
        operands, batch = [], batch if self.batched else ()
        for letters in self.shapes.split():
            sizes = [{"n": n, "m": n + 2, "h": (n + 1) // 2, "3": 3}[letter] for letter in letters.replace("spd", "nn")]
            x = torch.randn(*batch, *sizes, dtype=torch.float64)
            if self.is_spectral:
                left, _, right = torch.linalg.svd(x, full_matrices=False)
                values = torch.linspace(0.7, 1.7, min(sizes), dtype=torch.float64)
                x = symmetric(left * values @ left.mT) if letters == "spd" else left * values @ right
                if self.name == "nearest_rotation" and n > 0:  # a reflection's is ill conditioned
                    x[..., 0] *= x.det().sign()[..., None]
            elif letters in ("nn", "spd"):
                turn, stretch = torch.linalg.qr(x).Q, torch.rand(*batch, 1, n, dtype=torch.float64) + 0.7
                x = symmetric(turn * stretch @ turn.mT) if letters == "spd" else turn * stretch
            operands.append(x.to(device, dtype).contiguous().requires_grad_(grad))
        return operands


def stock_potrf(a, upper):
    half = a.triu() if upper else a.tril()
    return torch.linalg.cholesky(half + half.mT - torch.diag_embed(a.diagonal(0, -2, -1)), upper=upper)


def stock_diag(x, diagonal):
    return torch.diag_embed(x, diagonal) if x.dim() == 1 else x.diagonal(diagonal).clone()


def stock_function(function):
    """The usual recipe."""

    def of_matrix(a, **options):
        values, vectors = torch.linalg.eigh(a)
        return vectors * function(values, *options.values())[..., None, :] @ vectors.mT

    return of_matrix


def stock_svd(a, full_matrices):
    """Of a wide and well conditioned matrix. LAPACK's own vectors can be 60 epsilons off."""
    if max(a.shape[-2:]) > 16:  # gradops takes those too
        return torch.linalg.svd(a, full_matrices)
    squares, u = (x.flip(-1) for x in torch.linalg.eigh(a @ a.mH))
    return torch.return_types.linalg_svd((u, squares.sqrt(), u.mH @ a / squares.sqrt()[..., None]))


def stock_polar(a):
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    return u @ vh, vh.mT * values[..., None, :] @ vh


def stock_rotation(a):
    u, _, vh = torch.linalg.svd(a)
    signs = torch.ones_like(a.detach().sum(-1))
    signs[..., -1:] = (u @ vh).detach().det().sign()[..., None]
    return u * signs[..., None, :] @ vh


spectral = partial(Case, is_spectral=True)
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
    Case("matmul", "nn nn", torch.matmul),
    Case("matmul", "hn n3", torch.matmul),
    spectral("eigh", "spd", torch.linalg.eigh),
    spectral("eigvalsh", "spd", torch.linalg.eigvalsh, {"UPLO": "U"}),
    spectral("svd", "hn", stock_svd, {"full_matrices": False}),
    spectral("svdvals", "nh", lambda a: stock_svd(a if a.size(-2) > 16 else a.mT, False).S),
    spectral("sym_sqrtm", "spd", stock_function(torch.sqrt)),
    spectral("sym_logm", "spd", stock_function(torch.log)),
    spectral("sym_expm", "spd", stock_function(torch.exp)),
    spectral("sym_powm", "spd", stock_function(torch.pow), {"p": -0.5}),
    spectral("polar", "nh", stock_polar),
    spectral("nearest_rotation", "nn", stock_rotation),
]
