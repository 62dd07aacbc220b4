"""Fit a sparse Gamma-Poisson factor model to handwritten digits by variational inference, with both samplers.

Each image is 64 counts of ink: counts ~ Poisson(z @ strokes), with a sparse prior z ~ Gamma(0.01, 0.01). The
posterior of z is a Gamma for each image and factor. Training estimates the KL term either exactly, or from the
draws as black-box inference does. Every fit is then scored by the same unbiased estimate of the ELBO.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import gradops

PRIOR_SHAPE = PRIOR_RATE = 0.01
FACTORS = 16


def log_density(gamma: torch.distributions.Gamma, log_z: Tensor) -> Tensor:
    """`log_prob`, from the logarithm of the draw."""
    shape, rate = gamma.concentration, gamma.rate
    return shape * rate.log() + (shape - 1) * log_z - rate * log_z.exp() - shape.lgamma()


class Model(nn.Module):
    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        self.counts = counts
        self.prior = torch.distributions.Gamma(PRIOR_SHAPE, PRIOR_RATE)
        self.log_strokes = nn.Parameter(torch.randn(FACTORS, counts.shape[1]) * 0.5)
        self.log_shapes = nn.Parameter(torch.zeros(len(counts), FACTORS))
        self.log_means = nn.Parameter(torch.full((len(counts), FACTORS), 3.0))

    def elbo(self, sampler: str, kl: str) -> Tensor:
        """An estimate from one draw, in nats an image."""
        shapes, rates = self.log_shapes.exp(), (self.log_shapes - self.log_means).exp()
        if sampler == "gradops":
            log_z = gradops.distributions.Gamma(shapes, rates).log_rsample()
        else:
            log_z = torch.distributions.Gamma(shapes, rates).rsample().log()
        posterior = torch.distributions.Gamma(shapes, rates)
        if kl == "exact":
            divergence = torch.distributions.kl_divergence(posterior, self.prior)
        else:
            divergence = log_density(posterior, log_z) - log_density(self.prior, log_z)
        ink = log_z.exp() @ self.log_strokes.softmax(1) + 0.01  # the background keeps the rate positive
        likelihood: Tensor = torch.distributions.Poisson(ink).log_prob(self.counts)
        return (likelihood.sum() - divergence.sum()) / len(self.counts)


def fit(counts: Tensor, sampler: str, kl: str, steps: int, seed: int) -> str:
    torch.manual_seed(seed)
    model = Model(counts)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in trange(steps, desc=f"{sampler}, {kl} KL", leave=False):
        optimizer.zero_grad()
        (-model.elbo(sampler, kl)).backward()
        optimizer.step()
        schedule.step()
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            return f"NaN parameters at step {step + 1}"
    with torch.no_grad():
        elbo = torch.stack([model.elbo("gradops", "exact") for _ in range(100)]).mean()
        sparse = (model.log_shapes.exp() < 0.1).float().mean()
    return f"ELBO {elbo:8.2f} nats an image; {sparse:.0%} of the posterior shapes are under 0.1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    counts = torch.tensor(load_digits().data, dtype=torch.float32)
    for kl in ["exact", "sampled"]:
        for sampler in ["stock", "gradops"]:
            print(f"{kl:7} KL, {sampler:7}: {fit(counts, sampler, kl, options.steps, options.seed)}", flush=True)


if __name__ == "__main__":
    main()
