import os
import subprocess
import sys

import torch


def assert_same(got, expected):
    """The same type, shape and numbers, of a tensor or of a sequence of them."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def value_and_gradients(function, operands, grad=None):
    operands = [x.detach().requires_grad_() for x in operands]
    value = function(*operands)
    return [value.detach(), *torch.autograd.grad(value, operands, torch.ones_like(value) if grad is None else grad)]


def run_python(script, *arguments, **environment):
    """Runs a script in a fresh process."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600)


def assert_runs(script, *arguments, **environment):
    result = run_python(script, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
