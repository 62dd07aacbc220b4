"""Draw docs/gamma_error.png: the relative error of the Gamma gradient over shapes and quantiles, against mpmath."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import LogNorm
from scipy import special
from table import gamma_truth

import gradops

PICTURE = Path(__file__).parents[1] / "docs" / "gamma_error.png"


def main() -> None:
    shapes, log_odds = np.logspace(-4, 6, 61), np.linspace(-12, 12, 33)
    grid, odds = np.meshgrid(shapes, log_odds)
    tail = special.expit(-np.abs(odds) * np.log(10))
    quantiles = np.where(odds < 0, special.gammaincinv(grid, tail), special.gammainccinv(grid, tail))
    a, x = torch.tensor(grid, dtype=torch.float32), torch.tensor(quantiles, dtype=torch.float32)
    normal = x >= torch.finfo(x.dtype).tiny
    points = zip(a[normal].tolist(), x[normal].tolist(), strict=True)
    exact = torch.full(a.shape, torch.nan, dtype=torch.float64)
    exact[normal] = torch.tensor([float(gamma_truth.quantile_slope(*point)) for point in points], dtype=torch.float64)
    panels = {
        "torch, float32": torch._standard_gamma_grad(a, x),
        "gradops, float32": gradops.gamma_implicit_grad(a, x),
        "gradops, float64": gradops.gamma_implicit_grad(a.double(), x.double()),
    }
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), sharey=True, layout="constrained")
    for axis, (title, got) in zip(axes, panels.items(), strict=True):
        errors = (got / exact - 1).abs().clamp_min(1e-16)
        mesh = axis.pcolormesh(np.log10(shapes), log_odds, errors.numpy(), norm=LogNorm(1e-16, 1e-1), cmap="viridis")
        axis.set(title=f"{title}: at most {errors[normal].max():.1e}", xlabel="log10 of the shape a")
        print(axis.get_title())
    axes[0].set_ylabel("x, as log10 of the odds P / Q")
    figure.colorbar(mesh, ax=axes, label="relative error")
    figure.savefig(PICTURE, dpi=80)


if __name__ == "__main__":
    main()
