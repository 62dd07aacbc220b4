"""Weighted minimax polynomials, accurate beyond double precision."""

from collections.abc import Callable

import mpmath as mp
import numpy as np

Function = Callable[[mp.mpf], mp.mpf]
Weight = Callable[[mp.mpf, mp.mpf], mp.mpf]
NODES, MOST_TERMS = 300, 48


def shortest_fit(
    function: Function, weight: Weight, interval: tuple[float, float], tolerance: float
) -> tuple[list[mp.mpf], float]:
    """The fewest coefficients, lowest first, whose weighted error is within the tolerance; and that error.

    The function is projected exactly on polynomials that are orthonormal under the weight. What is
    left is small, so double precision can move that least-squares fit to the minimax one.
    """
    low, high = map(mp.mpf, interval)
    x = np.array([(high + low + (high - low) * mp.cospi((i + 0.5) / mp.mpf(NODES))) / 2 for i in range(NODES)])
    y = np.array([function(point) for point in x])
    weights = np.array([abs(weight(*pair)) for pair in zip(x, y, strict=True)])

    # Each basis polynomial is held twice: its weighted values at the nodes, and its coefficients.
    values, powers = weights, np.array([mp.mpf(1)] + [mp.mpf(0)] * MOST_TERMS)
    basis: list[tuple[np.ndarray, np.ndarray]] = []
    residual, coefficients = weights * y, powers * 0
    while len(basis) < MOST_TERMS:
        for earlier_values, earlier_powers in basis[-2:]:
            overlap = values @ earlier_values
            values, powers = values - earlier_values * overlap, powers - earlier_powers * overlap
        norm = mp.sqrt(values @ values)
        values, powers = values / norm, powers / norm
        basis.append((values, powers))
        share = residual @ values
        residual, coefficients = residual - values * share, coefficients + powers * share
        step, error = _lawson(np.array([column for column, _ in basis], dtype=float).T, residual.astype(float))
        if error <= tolerance:
            coefficients = coefficients + step @ np.array([row for _, row in basis])
            return list(coefficients[: len(basis)]), error
        values, powers = values * x, np.roll(powers, 1)
    raise ValueError("no polynomial of a sensible degree is within the tolerance")


def _lawson(matrix: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """The minimax solution of matrix @ step = target by reweighted least squares (Lawson 1961), and its error."""
    emphasis = np.ones(NODES)
    for _ in range(60):
        root = np.sqrt(emphasis)
        step = np.linalg.lstsq(matrix * root[:, None], target * root, rcond=None)[0]
        errors = np.abs(matrix @ step - target)
        emphasis *= errors + 1e-300
        emphasis /= emphasis.max()
    return step, float(errors.max())
