"""Which calls the patch routes on a GPU. Tensors on other devices stand in for a GPU's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cuda_table import gpu_class_of, most_cost
from helpers import ran_on_gradops
from torch.distributions import Beta, Dirichlet, Gamma

import gradops
from gradops import _C


def leaf(*shape, dtype=torch.float32, device="meta"):
    return (torch.rand(shape, device=device) + 0.5).to(dtype).requires_grad_()


def cross_entropy(*shape):
    return F.cross_entropy(leaf(*shape), torch.zeros(shape[0], dtype=torch.long, device="meta"))


def bmm(batch, n):
    return torch.bmm(leaf(batch, n, n), leaf(batch, n, n))


CALLS = {
    "aligned softmax": (lambda: leaf(8, 196).softmax(-1), True),
    "odd softmax": (lambda: leaf(8, 197).softmax(1), False),
    "log_softmax that only float32 would align": (lambda: leaf(8, 196, dtype=torch.half).log_softmax(-1), False),
    "softmax over channels": (lambda: leaf(2, 21, 7, 7).softmax(1), True),
    "the same in bfloat16": (lambda: leaf(2, 21, 7, 7, dtype=torch.bfloat16).softmax(-3), False),
    "softmax of a number": (lambda: leaf().softmax(0), True),
    "small cross_entropy": (partial(cross_entropy, 32, 16), False),
    "large cross_entropy": (partial(cross_entropy, 2048, 50257), True),
    "few products": (partial(bmm, 64, 4), False),
    "many products": (partial(bmm, 2**14, 8), True),
    "cdist": (lambda: torch.cdist(leaf(64, 3), leaf(64, 3)), False),
    "maximum": (lambda: torch.maximum(leaf(4, device="cpu"), leaf(4, device="cpu")), False),
    "few Gamma draws": (lambda: Gamma(leaf(4, device="cpu"), 1.0).rsample((8,)), False),
    "many Gamma draws": (lambda: Gamma(leaf(4), leaf(4), validate_args=False).rsample(sample_shape=(2**20,)), True),
    "few Beta draws": (lambda: Beta(leaf(4, device="cpu"), 1.0).rsample(), False),
    "Dirichlet": (lambda: Dirichlet(leaf(4, device="cpu")).rsample(), False),
    "i0": (lambda: leaf(4).i0(), True),
    "i0 of halves": (lambda: leaf(4, dtype=torch.half).i0(), False),
    "normalize": (lambda: F.normalize(leaf(4, 4)), True),
}


@pytest.mark.parametrize(("call", "is_routed"), CALLS.values(), ids=CALLS)
def test_the_class_decides(call, is_routed):
    assert gpu_class_of(call).is_routed == is_routed
    _C.override_gpu_classes(holds_for_all_devices=True)
    with gradops.patch(skip=["mul", "div", "clip"]):  # torch's samplers call these
        assert ran_on_gradops(call()) == is_routed


@pytest.mark.parametrize("options", [{"only": ["softmax"]}, {"exact_tails": True}], ids=str)
def test_what_the_user_asks_for_is_routed(options):
    _C.override_gpu_classes(holds_for_all_devices=True)
    with gradops.patch(**options):
        assert ran_on_gradops(leaf(8, 197).softmax(1))


@pytest.mark.parametrize("gpu_class", [x for x in _C.gpu_classes() if x.speedup], ids=lambda x: x.name)
def test_no_class_that_was_timed_as_too_slow_is_routed(gpu_class):
    assert not gpu_class.is_routed or gpu_class.speedup * most_cost(gpu_class) >= 1 - 1e-9


def test_only_elementwise_ops_fall_to_the_last_class():
    named = {op for x in _C.gpu_classes() for op in x.ops.split()}
    ops = _C.routed_ops()
    assert named - {op.name for op in ops} == {"Dirichlet"}
    assert {op.name for op in ops if not (op.is_pointwise or op.is_only_on_request)} - named == {"prelu", "smooth_l1"}


def test_a_real_gpu_follows_the_table(gpu):
    _C.override_gpu_classes()
    with gradops.patch():
        assert [ran_on_gradops(leaf(8, n, device=gpu).softmax(1)) for n in (196, 197)] == [True, False]
