"""Train a network with L2-norm pooling on handwritten digits, with the stock square root and with gradops.

The digits have blank regions, where a pooling window holds only zeros. The square root's slope is
infinite there, and the chain rule multiplies it by zero: NaN.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import gradops

Function = Callable[[Tensor], Tensor]


class Network(nn.Module):
    def __init__(self, root: Function) -> None:
        super().__init__()
        self.root = root
        self.filters = nn.Conv2d(1, 32, 3, padding=1, bias=False)
        self.classify = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.root(F.avg_pool2d(self.filters(images) ** 2, 2))
        logits: Tensor = self.classify(pooled.flatten(1))
        return logits


@dataclass
class Run:
    network: Network
    optimizer: torch.optim.Optimizer
    loss: float = 0.0
    failed_at: int | None = None

    @classmethod
    def start(cls, root: Function) -> "Run":
        torch.manual_seed(0)  # both runs begin with the same weights
        network = Network(root)
        return cls(network, torch.optim.Adam(network.parameters(), lr=0.01))

    def step(self, number: int, images: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.network(images), labels)
        loss.backward()
        self.optimizer.step()
        self.loss = loss.item()
        if self.failed_at is None and not all(weight.isfinite().all() for weight in self.network.parameters()):
            self.failed_at = number

    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        return float((self.network(images).argmax(1) == labels).float().mean())


def train(steps: int) -> None:
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    runs = {"stock": Run.start(torch.sqrt), "gradops": Run.start(gradops.sqrt_with_gradeps)}
    held_out, training = torch.randperm(len(images)).tensor_split([360])
    with trange(1, steps + 1, desc="training") as progress:
        for number in progress:
            batch = training[torch.randint(len(training), (64,))]
            for run in runs.values():
                run.step(number, images[batch], labels[batch])
            progress.set_postfix({f"{name} loss": f"{run.loss:.3f}" for name, run in runs.items()}, refresh=False)
    for name, run in runs.items():
        health = f"NaN weights at step {run.failed_at}" if run.failed_at else f"finite for all {steps} steps"
        accuracy = run.accuracy(images[held_out], labels[held_out])
        print(f"{name:8} {health}; accuracy on {len(held_out)} held-out digits: {accuracy:.1%}")


def compare_speed(rounds: int) -> None:
    pairs: dict[str, tuple[Function, Function]] = {
        "sqrt": (torch.sqrt, gradops.sqrt),
        "tanh": (torch.tanh, gradops.tanh),
        "softplus": (F.softplus, gradops.softplus),
        "mish": (F.mish, gradops.mish),
        "asinh": (torch.asinh, gradops.asinh),
        "lgamma": (torch.lgamma, gradops.lgamma),
    }
    x, grad = (torch.rand(65536) * 4).requires_grad_(), torch.rand(65536)

    def seconds(function: Function) -> float:
        start = time.perf_counter()
        torch.autograd.grad(function(x), x, grad)
        return time.perf_counter() - start

    print(f"\nforward + backward on {len(x)} numbers, best of {rounds}")
    for name, (stock, ours) in pairs.items():
        theirs, mine = map(min, zip(*((seconds(stock), seconds(ours)) for _ in range(rounds)), strict=True))
        print(f"{name:9} stock {theirs * 1e6:7.0f} us   gradops {mine * 1e6:5.0f} us   {theirs / mine:5.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="training steps")
    parser.add_argument("--rounds", type=int, default=100, help="timings of each op")
    options = parser.parse_args()
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")
    train(options.steps)
    compare_speed(options.rounds)


if __name__ == "__main__":
    main()
