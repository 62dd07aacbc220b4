"""The accuracy checks, on the NEON kernels under an emulator. `./dev aarch64` builds those, and runs this file.

Autograd runs in this process. Each elementwise op that it calls is sent to serve_kernels.cpp.
"""

import os
import shlex
import subprocess
from functools import cache, partial

import pytest
import torch
from helpers import assert_same
from op_table import FLOAT_TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from truth import budget, worst_error

from gradops import _C
from gradops._integrations.inductor.graphs import RULES, elementwise_ops

GRAPH_OF = dict(elementwise_ops())
GROUP = 32  # a kernel takes a multiple of so many elements


@cache
def server():
    command = shlex.split(os.environ["GRADOPS_KERNEL_SERVER"])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_kernel(rule, grad_mask, inputs, parameters, dtype):
    """None if the rule has no kernel for the type."""
    count = inputs[0].numel()
    data = torch.nn.functional.pad(torch.stack(inputs).to(dtype).flatten(1), (0, -count % GROUP), value=0.5)
    words = [rule.family, rule.index, grad_mask, dtype.itemsize, int(dtype == torch.bfloat16), *data.shape]
    line = " ".join(map(str, [*words, *[*parameters, 0, 0][:2]]))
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
        graph, values = GRAPH_OF[function](arguments)
        like = max(filter(torch.is_tensor, values), key=torch.Tensor.dim)
        full, is_graph_op = torch.promote_types(like.dtype, torch.float32), function is torch.ops.gradops._graph.default
        for node in graph.nodes[len(values) :]:
            result = node.constant
            if node.rule:
                rule, given = RULES[node.rule], [values[k] for k in node.arguments]
                count = rule.operand_count + bool(node.grad_mask)
                inputs = [torch.as_tensor(x, dtype=full).expand(like.shape) for x in given[:count]]
                run = partial(run_kernel, rule, node.grad_mask, inputs, given[count:])
                result = run(like.dtype) if self.with_half_kernels and not is_graph_op else None
                result = run(full) if result is None else result
            values.append(result)
        self.calls += 1
        results = [torch.as_tensor(values[y.node], dtype=like.dtype).expand(like.shape).clone() for y in graph.outputs]
        return results if is_graph_op else results[0] if len(results) == 1 else tuple(results)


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
