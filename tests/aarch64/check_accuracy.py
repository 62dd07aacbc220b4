"""The accuracy checks, on the NEON kernels under an emulator. `./dev aarch64` builds those, and runs this file.

Autograd runs in this process. Each elementwise op that it calls is sent to serve_kernels.cpp.
"""

import os
import shlex
import subprocess
from functools import cache

import pytest
import torch
from helpers import assert_same
from op_table import FLOAT_TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from truth import budget, worst_error

from gradops import _C
from gradops._integrations.inductor.steps import RULES, Step, elementwise_ops

STEPS_OF = dict(elementwise_ops(RULES.values()))
GROUP = 32  # a kernel takes a multiple of so many elements


@cache
def server():
    command = shlex.split(os.environ["GRADOPS_KERNEL_SERVER"])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_kernel(step, inputs, dtype):
    """None if the rule has no kernel for the type."""
    count = inputs[0].numel()
    data = torch.nn.functional.pad(torch.stack(inputs).to(dtype).flatten(1), (0, -count % GROUP), value=0.5)
    words = [step.rule.family, step.rule.index, step.kind, dtype.itemsize, int(dtype == torch.bfloat16), *data.shape]
    line = " ".join(map(str, [*words, *[*step.parameters, 0, 0][:2]]))
    server().stdin.write(f"{line}\n".encode() + data.view(torch.uint8).numpy().tobytes())
    server().stdin.flush()
    if not server().stdout.read(1)[0]:
        return None
    answer = bytearray(server().stdout.read(data[0].nbytes))
    return torch.frombuffer(answer, dtype=dtype)[:count].view(inputs[0].shape)


class OnNeon(TorchDispatchMode):
    def __init__(self, with_half_kernels):
        super().__init__()
        self.with_half_kernels, self.calls = with_half_kernels, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace != "gradops":
            return function(*args, **kwargs or {})
        arguments = [*args, *(argument.default_value for argument in function._schema.arguments[len(args) :])]
        (steps, outputs), values = STEPS_OF[function](arguments), {}
        like = max(filter(torch.is_tensor, args), key=torch.Tensor.dim)
        full = torch.promote_types(like.dtype, torch.float32)
        for step in steps:
            given = [values[x] if isinstance(x, Step) else torch.as_tensor(x, dtype=full) for x in step.inputs]
            given = [x.to(full).expand(like.shape) for x in given]
            is_direct = self.with_half_kernels and "_fused_" not in function.name()
            result = run_kernel(step, given, like.dtype) if is_direct else None
            values[step] = run_kernel(step, given, full) if result is None else result
            self.calls += 1
        results = [values[step].to(like.dtype).clone() for step in outputs]
        return results[0] if len(results) == 1 else tuple(results)


def on_neon(op, dtype):
    """As in the ops, a float16 result that cancels is computed by the float32 kernel."""
    return OnNeon(with_half_kernels=dtype == torch.bfloat16 or not op.has_roots)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_within_budget(op, dtype, order):
    op.skip_beyond(order)
    with on_neon(op, dtype) as mode:
        error, where = worst_error(op, op, dtype, order, 160 if order == 1 else 48)
    assert mode.calls >= 2
    assert error <= budget(op, dtype, order), where


@pytest.mark.skipif("avx2" not in _C.instruction_sets(), reason="this CPU has no fma")
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_has_the_bits_of_avx2(op, dtype):
    """Both have a true fma, so the far longer sweeps of the other tests vouch for NEON too."""
    any_bits = torch.randint(256, (3, 500 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    operands = [torch.cat(pair) for pair in zip(op.operands((500,), dtype), any_bits, strict=False)]
    grad = torch.rand_like(operands[0])
    with on_neon(op, dtype):
        got = [op(*operands), *op.backward(grad, *operands)]
    _C.use_instruction_set("avx2")
    assert_same(got, [op(*operands), *op.backward(grad, *operands)])
