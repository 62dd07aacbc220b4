"""Draws the loss curves of the examples that compare stock torch with gradops.patch()."""

import math
from pathlib import Path

from matplotlib.figure import Figure


def save_loss_plot(path: Path, title: str, stock: list[float], patched: list[float]) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="step", ylabel="loss")
    steps = range(1, len(stock) + 1)
    failure = next((f", NaN from step {step}" for step in steps if math.isnan(stock[step - 1])), "")
    axes.plot(steps, stock, "o", color="tab:orange", label=f"stock torch{failure}")
    axes.plot(steps, patched, color="tab:blue", label="gradops.patch()")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"plot: {path}")
