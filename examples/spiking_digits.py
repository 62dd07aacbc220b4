"""Trains a spiking network on handwritten digits, with its neurons in a Python loop and in gradops.scan.

The digits are the UCI set of Alpaydin and Kaynak (1998), which comes with scikit-learn. The surrogate gradient is that
of Zenke and Ganguli (2018, arXiv:1705.11146).
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import gradops

Scan = Callable[..., tuple[Any, Any]]


@gradops.fuse(slope=lambda v: 1 / (1 + 5 * v.abs()) ** 2)
def spike(v: Tensor) -> Tensor:
    return (v > 0).to(v.dtype)


def scan_by_loop(step: Scan, state: Any, inputs: Tensor) -> tuple[Any, Tensor]:
    outputs = []
    for x in inputs:
        state, output = step(state, x)
        outputs.append(output)
    return state, torch.stack(outputs)


class Network(nn.Module):
    """Leaky integrate-and-fire neurons that learn their own time constants. The classes are read from their rates."""

    def __init__(self, scan: Scan, neurons: int = 128) -> None:
        super().__init__()
        self.scan, self.synapses, self.readout = scan, nn.Linear(64, neurons), nn.Linear(neurons, 10)
        self.memory = nn.Parameter(torch.full([neurons], 2.0))

    def forward(self, spikes: Tensor) -> Tensor:
        decay = self.memory.sigmoid()

        def step(voltage: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
            voltage = decay * voltage + current
            fired = spike(voltage - 1)
            return voltage - fired.detach(), fired

        logits: Tensor = self.readout(self.scan(step, 0.0, self.synapses(spikes))[1].mean(0))
        return logits


def train(scan: Scan, spikes: Tensor, labels: Tensor, epochs: int) -> tuple[float, float]:
    """Returns the accuracy on the last 360 digits, and the median time of a step."""
    torch.manual_seed(0)
    network, seconds = Network(scan), []
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for batch in (batch for _ in range(epochs) for batch in torch.randperm(len(labels) - 360).split(32)):
        given, start = spikes[:, batch], time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(given), labels[batch]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    is_right = network(spikes[:, -360:]).argmax(-1) == labels[-360:]
    return is_right.float().mean().item(), sorted(seconds)[len(seconds) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--times", type=int, default=50, help="the steps for which a digit is shown")
    options = parser.parse_args()
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    torch.manual_seed(0)
    spikes = torch.bernoulli((pixels.float() / 16).expand(options.times, -1, -1))  # a dark pixel fires more often
    scans: dict[str, Scan] = {"loop": scan_by_loop, "scan": gradops.scan}
    for name, scan in scans.items():
        accuracy, seconds = train(scan, spikes, labels, options.epochs)
        print(f"{name}: {accuracy:.1%} of the test digits are right, and a step takes {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
