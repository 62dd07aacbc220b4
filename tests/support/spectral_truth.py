"""Functions of matrices and their derivatives along a line, in mpmath."""

import itertools

import mpmath as mp
import torch
from linalg_table import symmetric


def orthogonal(*shape):
    return torch.linalg.qr(torch.randn(shape, dtype=torch.float64)).Q


def with_eigenvalues(values, dtype=torch.float64):
    values = torch.as_tensor(values, dtype=torch.float64)
    turn = orthogonal(len(values), len(values))
    return symmetric(turn * values @ turn.mT).to(dtype)


def derivatives(function, a, direction, orders, mode):
    along = lambda t: function(a + t * direction)  # noqa: E731
    for _ in range(orders + 1):
        yield along(a.new_zeros(()))
        along = mode(along)


def true_derivatives(function, a, direction, orders):
    """By differences in 200 digits."""
    with mp.workdps(200):
        step = mp.mpf(10) ** -30
        at = [function(mp.matrix(a.tolist()) + k * step * mp.matrix(direction.tolist())) for k in range(orders + 1)]
        for _ in range(orders + 1):
            yield torch.tensor([[float(x) for x in row] for row in at[0].tolist()], dtype=torch.float64)
            at = [(later - earlier) / step for earlier, later in itertools.pairwise(at)]


def of_eigenvalues(function):
    def of_matrix(a):
        values, vectors = mp.eigsy(a)
        return vectors * mp.diag([function(x) for x in values]) * vectors.T

    return of_matrix


def exact_polar(a, is_rotation=False):
    u, _, vh = mp.svd_r(a)
    return u * mp.diag([1] * (a.cols - 1) + [mp.sign(mp.det(u * vh)) if is_rotation else 1]) * vh
