"""What the tests of patch() share."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import ran_on_gradops

SLOPE_OF_TANH_AT_10 = 1 / math.cosh(10) ** 2
STOCK = contextlib.nullcontext()


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def routed():
    """Which of three ops go to gradops just now."""
    return [name for name in ["sqrt", "tanh", "remainder"] if ran_on_gradops(CALLS[name](leaf(1.0)))]


CALLS = {"sqrt": torch.sqrt, "tanh": torch.tanh, "remainder": lambda x: x % 2}
ALL = list(CALLS)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def block(x):
    return (2 * x.tanh() - 2).exp() / 2
