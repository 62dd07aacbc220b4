"""Draws from a mixture of normals through its quantile, which gives unbiased gradients in all its parameters.

The usual draw picks a component and then a point in it. The pick has no gradient, so the weights get none. Here the
gradient of E[cos(x)] is compared with the exact one (Figurnov, Mohamed and Mnih 2018, arXiv:1805.08498).
"""

import argparse
import math

import torch
from torch import Tensor

import gradops


def draw_by_quantile(weights: Tensor, means: Tensor, scales: Tensor, count: int) -> Tensor:
    components = list(zip(weights, means, scales, strict=True))

    def excess(x: Tensor, share: Tensor) -> Tensor:
        terms = [weight * torch.special.ndtr((x - mean) / scale) for weight, mean, scale in components]
        return sum(terms, -share)

    return gradops.find_root(excess, -math.inf, math.inf, torch.rand(count, dtype=weights.dtype))


def draw_by_component(weights: Tensor, means: Tensor, scales: Tensor, count: int) -> Tensor:
    picks = torch.multinomial(weights, count, replacement=True)
    return means[picks] + scales[picks] * torch.randn(count, dtype=weights.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1_000_000)
    count = parser.parse_args().draws
    torch.manual_seed(0)
    parameters = torch.tensor(
        [[0.0, 0.5, -0.5], [-2.0, 0.5, 3.0], [0.8, 1.0, 0.6]], dtype=torch.float64, requires_grad=True
    )
    logits, means, scales = parameters
    weights = logits.softmax(0)
    expectations = {
        "exact": (weights * means.cos() * torch.exp(-(scales**2) / 2)).sum(),
        "by quantile": draw_by_quantile(weights, means, scales, count).cos().mean(),
        "by component": draw_by_component(weights, means, scales, count).cos().mean(),
    }
    print(f"{'the gradient':13}{'in the logits':>24}{'in the means':>24}{'in the scales':>24}")
    for name, expectation in expectations.items():
        gradient = torch.autograd.grad(expectation, parameters, retain_graph=True)[0]
        print(f"{name:13}" + "".join(f"{x:8.3f}" for x in gradient.flatten().tolist()))


if __name__ == "__main__":
    main()
