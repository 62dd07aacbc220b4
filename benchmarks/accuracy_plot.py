"""Draw docs/accuracy.png: the float32 slope's error in ulps against the input, of gradops and of torch."""

from pathlib import Path

import matplotlib.pyplot as plt
import mpmath as mp
import torch
from table import op_table, truth

PICTURE = Path(__file__).parents[1] / "docs" / "accuracy.png"
RANGES = {
    "tanh": (-20, 20),
    "sigmoid": (-30, 30),
    "expm1": (-30, 10),
    "softplus": (-30, 30),
    "asin": (0.99, 0.999999),
    "erf": (-9, 9),
    "erfinv": (-0.9999, 0.9999),
    "gelu": (-13, -1),
    "silu": (-1, 30),
    "sinc": (1e-4, 0.5),
    "erfcx": (0, 200),
    "log_ndtr": (-300, 10),
}
FLOOR, CEILING = 0.05, 1e8


def main() -> None:
    figure, axes = plt.subplots(3, 4, figsize=(12, 7), sharey=True, layout="constrained")
    for axis, (name, bounds) in zip(axes.flat, RANGES.items(), strict=True):
        op, x = op_table.BY_NAME[name], torch.linspace(*bounds, 600)
        with mp.workdps(60):
            exact = [truth.exact_functions(op, 1)[1](mp.mpf(point)) for point in x.tolist()]
        for label, function, colour in [("torch", op.in_torch, "tab:orange"), ("gradops", op, "tab:blue")]:
            slopes = truth.computed(function, [x], 1)[1].tolist()
            errors = [truth.ulps(got, want, abs(want), x.dtype) for got, want in zip(slopes, exact, strict=True)]
            axis.plot(x, torch.tensor(errors).clamp(FLOOR, CEILING), ".", markersize=2, color=colour, label=label)
        axis.axhline(op.ulps, color="grey", linewidth=0.7, linestyle="--", label="budget")
        axis.set(title=name, yscale="log")
    figure.supxlabel("input")
    figure.supylabel(f"error of the slope in ulps, cut off at {FLOOR} and {CEILING:.0e}")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, markerscale=5)
    figure.savefig(PICTURE, dpi=80)
    print(f"![The error of twelve slopes against the input]({PICTURE.name})")


if __name__ == "__main__":
    main()
