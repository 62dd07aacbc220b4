"""What the tests of fuse share."""

import contextlib

import pytest
import torch

import gradops
from gradops import _C


def nodes_of(*outputs):
    """The names of the autograd nodes behind some tensors, without those of the leaves."""
    seen, waiting = set(), [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            waiting += [edge[0] for edge in node.next_functions]
    return sorted(node.name() for node in seen)


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [(torch.rand(shape, dtype=dtype) + 0.2).to(device).requires_grad_() for shape in shapes]


def derivatives(function, inputs, order=2):
    """The outputs, and the gradients of each order of a scalar function of them."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    wanted = [x for x in inputs if x.requires_grad]
    last = function(*inputs)
    found = last = list(last) if isinstance(last, (tuple, list)) else [last]
    for left in range(order, 0, -1):
        if terms := [(y + k).sin().sum() for k, y in enumerate(last) if y.requires_grad]:
            last = list(torch.autograd.grad(sum(terms), wanted, create_graph=left > 1, materialize_grads=True))
            found = found + last
    return [y.detach() for y in found]


def assert_fuses_alike(function, inputs, order=2, **tolerances):
    got, expected = (derivatives(f, inputs, order) for f in (gradops.fuse(function), function))
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)


@contextlib.contextmanager
def blindly(is_on=True):
    """Takes the path of a GPU, on which fuse cannot look at the numbers."""
    if not hasattr(_C, "fuse_blindly"):
        if is_on:
            pytest.skip("needs the build with the simulator")
        yield
        return
    _C.fuse_blindly(is_on)
    try:
        yield
    finally:
        _C.fuse_blindly(False)
