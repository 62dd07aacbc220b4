import contextlib
import os
import subprocess
import sys

import pytest
import torch

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


def assert_same(got, expected):
    """The same type, shape and numbers, of a tensor or of a sequence of them."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def value_and_gradients(function, operands, grad=None):
    operands = [x.detach().requires_grad_() for x in operands]
    value = function(*operands)
    grad = torch.ones_like(value) if grad is None else grad
    is_empty = operands[0].dim() > 1 and operands[0].numel() == 0  # torch 2.11's det then gives no gradient at all
    return [value.detach(), *torch.autograd.grad(value, operands, grad, materialize_grads=is_empty)]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def fake_cuda_autocast():
    """Autocast sits above the device, so fake CUDA tensors show its choice."""
    with torch._subclasses.FakeTensorMode():
        torch.set_autocast_enabled("cuda", True)  # torch.autocast turns itself off where there is no GPU
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)


def assert_same_at_any_thread_count(function, operands):
    assert_same(*(threads(count)(value_and_gradients)(function, operands) for count in [1, 3]))


def run_python(script, *arguments, **environment):
    """Runs a script in a fresh process."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600)


def assert_runs(script, *arguments, **environment):
    result = run_python(script, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def samples_of(info, device, dtype, requires_grad=False):
    """Those of an OpInfo. Its own `sample_inputs` inspects the stack, which takes longer than most tests."""
    return info.sample_inputs_func(info, device, dtype, requires_grad)


def ran_on_gradops(result):
    """Whether the graph of a tensor, or of any in a tuple, has a node of gradops."""
    pending, seen = [y.grad_fn for y in (result if isinstance(result, tuple) else [result])], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.name().startswith("Gradops"):
                return True
            pending += [edge for edge, _ in node.next_functions]
    return False
