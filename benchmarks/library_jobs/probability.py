"""Gaussian processes with gpytorch and BoTorch, and variational inference with Pyro.

The guides draw only normal noise, since the patch's other samplers give other numbers from the same seed.
"""

from typing import Any

import gpytorch
import pyro
import pyro.distributions as dist
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from torch import Tensor, nn

from library_jobs.training import Job, Training, descent


def waves(count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = torch.rand(count, 3)
    return x.to(dtype), ((5 * x).sin().sum(1) + 0.2 * torch.randn(count)).to(dtype)


class ExactProcess(gpytorch.models.ExactGP):  # type: ignore[misc]
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        kernels = gpytorch.kernels
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=3) + kernels.PeriodicKernel())

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def exact_regression(dtype: torch.dtype) -> Training:
    x, y = waves(300, dtype)
    model = ExactProcess(x, y).to(dtype)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return descent(lambda: -evidence(model(x), y), model.parameters(), 0.1)


class SparseProcess(gpytorch.models.ApproximateGP):  # type: ignore[misc]
    def __init__(self, inducing: Tensor) -> None:
        # The default start and the default jitter depend on the type.
        belief = gpytorch.variational.CholeskyVariationalDistribution(len(inducing), mean_init_std=0)
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, belief, jitter_val=1e-4))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=3))

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def sparse_classification(dtype: torch.dtype) -> Training:
    x, y = waves(1024, dtype)
    model, labels = SparseProcess(x[:48].clone()).to(dtype), (y > 0.5).to(dtype)
    model(x)  # the first call sets the belief to the prior, at which most gradients are zero
    torch.manual_seed(1)  # it also draws noise, in a way that depends on the type
    with torch.no_grad():
        for weight in model.variational_parameters():
            weight += 0.05 * torch.randn(weight.shape)
    bound = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.BernoulliLikelihood().to(dtype), model, len(x))
    return descent(lambda: -bound(model(x), labels), model.parameters())


def inference(model: Any, guide: Any, weights: nn.Module, rate: float) -> Training:
    bound, store = pyro.infer.Trace_ELBO(), pyro.get_param_store()

    def loss() -> Tensor:
        with store.scope():  # the store is global, and the runs take turns
            value: Tensor = bound.differentiable_loss(model, guide)
        return value

    loss()  # an automatic guide creates its weights in its first call
    return descent(loss, weights.parameters(), rate)


def count_regression(dtype: torch.dtype) -> Training:
    features, groups = torch.randn(4000, 6), torch.randint(40, (4000,))
    counts = torch.poisson((features[:, 0] / 2 + torch.randn(40)[groups] / 2 + 1).exp())

    def model() -> None:
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        shape = pyro.sample("shape", dist.Gamma(2.0, 0.5))
        slopes = pyro.sample("slopes", dist.StudentT(4.0, torch.zeros(6), 1.0).to_event(1))
        with pyro.plate("groups", 40):
            levels = pyro.sample("levels", dist.Normal(0.0, spread))
        with pyro.plate("rows", len(counts)):
            logits = features @ slopes + levels[groups] - shape.log()
            pyro.sample("counts", dist.NegativeBinomial(shape, logits=logits), obs=counts)

    guide = pyro.infer.autoguide.AutoMultivariateNormal(model)
    return inference(model, guide, guide, 0.02)


def autoencoder(dtype: torch.dtype) -> Training:
    images = (torch.randn(128, 8) @ torch.randn(8, 196) > 0).float()
    encoder = nn.Sequential(nn.Linear(196, 128), nn.Softplus(), nn.Linear(128, 32))
    decoder = nn.Sequential(nn.Linear(16, 128), nn.Softplus(), nn.Linear(128, 196))

    def model() -> None:
        with pyro.plate("images", len(images)):
            code = pyro.sample("code", dist.Normal(torch.zeros(16), 1.0).to_event(1))
            pyro.sample("pixels", dist.Bernoulli(logits=decoder(code)).to_event(1), obs=images)

    def guide() -> None:
        centre, log_spread = encoder(images).chunk(2, -1)
        with pyro.plate("images", len(images)):
            pyro.sample("code", dist.Normal(centre, log_spread.exp()).to_event(1))

    return inference(model, guide, nn.ModuleList([encoder, decoder]), 0.001)


def next_experiments(dtype: torch.dtype) -> Training:
    """BoTorch works in float64."""
    x, y = waves(40, torch.float64)
    gain = qLogExpectedImprovement(SingleTaskGP(x, y[:, None]).eval(), y.max())
    candidates = torch.rand(24, 3, 3).double().requires_grad_()
    return descent(lambda: -gain(candidates).mean(), [candidates])


JOBS = [
    Job("BoTorch: the next experiments", next_experiments, has_truth=False),
    Job("gpytorch: exact regression", exact_regression),
    Job("gpytorch: sparse classification", sparse_classification),
    Job("Pyro: a hierarchy of counts", count_regression, has_truth=False),
    Job("Pyro: a variational autoencoder", autoencoder, has_truth=False),
]
