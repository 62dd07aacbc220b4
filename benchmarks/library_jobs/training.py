"""What a job is."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Training(NamedTuple):
    weights: list[Tensor]
    step: Callable[[], float]  # returns the loss, and leaves the gradients in the weights
    loss: Callable[[], Tensor] | None = None  # unless the library hides it


class Job(NamedTuple):
    name: str
    # Draws its data and weights in float32 and then converts them, so that both types solve the same problem.
    set_up: Callable[[torch.dtype], Training]
    # False where float64 would draw other noise at each step, or where the library itself converts to float32.
    has_truth: bool = True


def descent(
    loss: Callable[[], Tensor],
    parameters: Iterable[Tensor],
    rate: float = 0.01,
    method: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
) -> Training:
    weights = list(parameters)
    optimizer = method(weights, lr=rate)

    def step() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()

    return Training(weights, step, loss)
