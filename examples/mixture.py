"""Fit a Gaussian mixture with full covariances to handwritten digits of which some features are missing.

Each digit sees its own part of each covariance, so a step factors 17,970 different 6 x 6 matrices.
"""

import argparse
import math
import time
from types import ModuleType

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import trange

import gradops

FEATURES, COMPONENTS, MISSING = 6, 10, 0.25


def load() -> tuple[Tensor, Tensor]:
    """The leading principal components at unit variance, and 1 where a feature is seen."""
    pixels = torch.tensor(load_digits().data, dtype=torch.float32)
    features = torch.linalg.svd(pixels - pixels.mean(0), full_matrices=False).U[:, :FEATURES]
    return features / features.std(0), (torch.rand_like(features) > MISSING).float()


def log_likelihood(linalg: ModuleType, parameters: list[Tensor], x: Tensor, seen: Tensor) -> Tensor:
    logits, means, roots = parameters
    eye = torch.eye(FEATURES)
    # A missing feature becomes an independent standard normal that is observed at its mean.
    both_seen = (seen[:, :, None] * seen[:, None, :])[:, None]
    covariances = eye + both_seen * (roots @ roots.mT + 1e-3 * eye - eye)
    offsets = (x[:, None] - means) * seen[:, None]
    distances = (offsets * linalg.solve(covariances, offsets)).sum(-1)
    log_dets = 2 * linalg.cholesky(covariances).diagonal(0, -2, -1).log().sum(-1)
    log_densities = -(distances + log_dets + math.log(2 * math.pi) * seen.sum(1, keepdim=True)) / 2
    mean: Tensor = (log_densities + logits.log_softmax(0)).logsumexp(1).mean()
    return mean


def fit(linalg: ModuleType, x: Tensor, seen: Tensor, steps: int) -> tuple[float, float]:
    """The last log-likelihood, and the seconds that a step took."""
    start = [torch.zeros(COMPONENTS), (x * seen)[:COMPONENTS], torch.eye(FEATURES).repeat(COMPONENTS, 1, 1)]
    parameters = [value.clone().requires_grad_() for value in start]
    optimizer, began = torch.optim.Adam(parameters, lr=0.03), time.perf_counter()
    for _ in trange(steps, desc=linalg.__name__, leave=False):
        optimizer.zero_grad()
        score = log_likelihood(linalg, parameters, x, seen)
        (-score).backward()
        optimizer.step()
    return score.item(), (time.perf_counter() - began) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    x, seen = load()
    for linalg in (torch.linalg, gradops.linalg):
        score, seconds = fit(linalg, x, seen, steps)
        print(f"{linalg.__name__:15} log-likelihood {score:.4f} a digit, {seconds * 1e3:.1f} ms a step")


if __name__ == "__main__":
    main()
