"""Find the largest Hessian eigenvalues of a network trained on handwritten digits, without forming the Hessian.

SciPy's Lanczos solver needs only products with a vector. The network is small enough to check them against the dense
Hessian, and the Gauss-Newton matrix, from `jvp` and `vjp`, is shown beside it.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import trange

import gradops

HIDDEN, COUNT = 10, 5


def predict(parameters: Sequence[Tensor], pixels: Tensor) -> Tensor:
    first, bias, second = parameters
    return gradops.tanh(pixels @ first + bias) @ second


def train(pixels: Tensor, labels: Tensor, steps: int) -> list[Tensor]:
    shapes = [(64, HIDDEN), (HIDDEN,), (HIDDEN, 10)]
    parameters = [(0.1 * torch.randn(shape, dtype=pixels.dtype)).requires_grad_() for shape in shapes]
    optimizer = torch.optim.Adam(parameters, lr=0.02)
    for _ in trange(steps, desc="training", leave=False):
        optimizer.zero_grad()
        F.cross_entropy(predict(parameters, pixels), labels).backward()
        optimizer.step()
    return parameters


def top_eigenvalues(product: Callable[[list[Tensor]], Sequence[Tensor]], parameters: list[Tensor]) -> list[float]:
    def multiply(vector: np.ndarray) -> np.ndarray:
        return gradops.flatten(product(gradops.unflatten_like(torch.from_numpy(vector), parameters))).numpy()

    size = sum(parameter.numel() for parameter in parameters)
    operator = LinearOperator((size, size), multiply, dtype=np.float64)
    return sorted(eigsh(operator, COUNT, which="LA", v0=np.ones(size), return_eigenvectors=False), reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data / 16), torch.tensor(digits.target)
    parameters = train(pixels, labels, steps)
    logits = predict(parameters, pixels)
    loss = F.cross_entropy(logits, labels)

    def gauss_newton(v: list[Tensor]) -> tuple[Tensor, ...]:
        return gradops.vjp(logits, parameters, gradops.hvp(loss, logits, gradops.jvp(logits, parameters, v)))

    def flat_loss(vector: Tensor) -> Tensor:
        return F.cross_entropy(predict(gradops.unflatten_like(vector, parameters), pixels), labels)

    dense = torch.autograd.functional.hessian(flat_loss, gradops.flatten(parameters))
    print(f"{len(dense)} parameters, loss {loss.item():.4f}")
    for name, values in {
        "Hessian, Lanczos": top_eigenvalues(lambda v: gradops.hvp(loss, parameters, v), parameters),
        "Hessian, dense": torch.linalg.eigvalsh(dense).flip(0)[:COUNT].tolist(),
        "Gauss-Newton": top_eigenvalues(gauss_newton, parameters),
    }.items():
        print(f"{name:17}" + "".join(f" {value:13.10f}" for value in values))


if __name__ == "__main__":
    main()
