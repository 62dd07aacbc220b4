"""The CPU has a loop of its own for the higher derivatives that networks take most."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from op_table import FLOAT_TYPES
from torch.utils._python_dispatch import TorchDispatchMode

import gradops
from gradops import _C

HIGHEST_ORDERS = {torch.tanh: 3, torch.sigmoid: 3, torch.sin: 3, F.silu: 2, F.gelu: 2, torch.mul: 2}


class Formulas(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.texts = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "_fused_" in op.name():
            self.texts.append(args[-1])
        return op(*args, **kwargs or {})


def test_they_are_the_formulas_that_the_rules_give():
    """After a change to a rule, copy the new texts from here into common_formulas.h."""
    with gradops.patch(), Formulas() as formulas:
        for function, order in HIGHEST_ORDERS.items():
            operands = [torch.rand(3, requires_grad=True) for _ in range(1 + (function is torch.mul))]
            outputs, leaves = [function(*operands)], operands
            for _ in range(order):
                directions = [torch.rand(3, requires_grad=True) for _ in outputs]
                outputs = torch.autograd.grad(outputs, leaves, directions, create_graph=True)
                leaves = directions + leaves
    assert list(dict.fromkeys(formulas.texts)) == _C.common_formulas()


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("index", range(len(_C.common_formulas())))
def test_they_have_the_bits_of_the_interpreter(target, index, dtype):
    text, info = _C.common_formulas()[index], torch.finfo(dtype)
    count = int(text.partition(";")[0])
    op = getattr(torch.ops.gradops, f"_fused_{count}_to_{text.partition('return')[2].count('$')}")
    special = [0, -0.0, 1, torch.inf, -torch.inf, torch.nan, info.max, info.tiny / 8, -13.5, -90, -720, 1e4]
    numbers = torch.cat([torch.tensor(special, dtype=dtype), 3 * torch.randn(20, dtype=dtype)])
    mixed = [numbers[torch.randint(len(numbers), (9001,))].to(target) for _ in range(count)]
    plain = list(torch.randn(count, 9001, dtype=dtype, device=target))
    for inputs in [mixed, plain, [plain[0][:1].expand(9001), *plain[1:]]]:
        assert_same(op(*inputs, text), op(*inputs, text + " "))  # with the space, it is not in the list
