"""Under the patch, torch's fused attention has second derivatives and forward mode."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, value_and_gradients
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradops

CALLS = {
    "plain": lambda device: {},
    "causal": lambda device: {"is_causal": True, "scale": 0.3},
    "a masked row": lambda device: {"attn_mask": torch.ones(5, 5, dtype=torch.bool, device=device).tril(-1)},
    "a bias": lambda device: {"attn_mask": torch.linspace(-1, 1, 25, device=device).view(5, 5)},
    "shared heads": lambda device: {"enable_gqa": True},
}


@pytest.fixture(params=CALLS)
def call(request, device):
    heads = [4, 2, 2] if request.param == "shared heads" else [4, 4, 4]
    operands = [torch.randn(2, 5, count, 8, device=device).transpose(1, 2) for count in heads]
    return partial(F.scaled_dot_product_attention, **CALLS[request.param](device)), operands


def test_a_plain_step_is_that_of_torch(call):
    expected = value_and_gradients(*call)
    with gradops.patch():
        got = value_and_gradients(*call)
    assert_same(got, expected)
    assert got[0].stride() == expected[0].stride()
    gradient = func.grad(lambda *xs: call[0](*xs).sum())
    assert_same(gradops.patch()(gradient)(*call[1]), gradient(*call[1]))


def penalty(attention, operands):
    leaves = [x.detach().requires_grad_() for x in operands]
    slopes = torch.autograd.grad(attention(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)


def tangent(attention, operands):
    return func.jvp(attention, tuple(operands), tuple(x.cos() for x in operands))[1]


def dual(attention, operands):
    with torch.autograd.forward_ad.dual_level():
        query = torch.autograd.forward_ad.make_dual(operands[0], operands[0].cos())
        return torch.autograd.forward_ad.unpack_dual(attention(query, *operands[1:])).tangent


def outer_autograd(attention, operands):
    key = operands[1].detach().requires_grad_()
    return torch.autograd.grad(
        func.grad(lambda x: attention(x, key, operands[2]).sin().sum())(operands[0]).square().sum(), key
    )


USES = {
    "penalty": penalty,
    "checkpoint": lambda attention, operands: penalty(partial(checkpoint, attention, use_reentrant=False), operands),
    "tangent": tangent,
    "dual": dual,
    "tangent of vmap": lambda attention, operands: tangent(func.vmap(attention), [x[None] for x in operands]),
    "hessian": lambda attention, operands: func.hessian(lambda t: attention(*(t * x for x in operands)).sum())(
        operands[0].new_ones(())
    ),
    "grad of grad": lambda attention, operands: func.grad(
        func.grad(lambda t: attention(*(t * x for x in operands)).sum())
    )(operands[0].new_ones(())),
    "autograd around func.grad": outer_autograd,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_against_the_formula_of_torch(call, use):
    with sdpa_kernel(SDPBackend.MATH):
        expected = use(*call)
    with gradops.patch():
        torch.testing.assert_close(use(*call), expected, rtol=1e-4, atol=1e-4)


def test_a_penalty_on_a_transformer_after_the_block_has_ended(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, device=device)
    x = torch.randn(3, 6, 16, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty(layer, [x])
    torch.testing.assert_close(penalty(gradops.patch()(layer.forward), [x]), expected, rtol=1e-4, atol=1e-4)


def test_overwriting_the_result_still_raises():
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    with gradops.patch():
        y = F.scaled_dot_product_attention(x, x, x).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_kernel_that_gets_no_gradient_adds_nothing():
    """As cuDNN's does, this stand-in returns unwritten memory for an undefined gradient."""
    assert_runs("""if True:
        import torch, gradops
        library, formula = torch.library.Library("aten", "IMPL"), lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v
        def forward(q, k, v, *rest, **options):
            seed = torch.zeros((), dtype=torch.long)
            return formula(q, k, v), q.new_zeros(q.shape[:3]), seed, seed, 5, 5, seed, seed, q.new_empty(0)
        def backward(grad, q, k, v, *rest, **options):
            return [torch.full_like(x, 1000) for x in (q, k, v)]
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        operands = list(torch.randn(3, 1, 2, 5, 4, requires_grad=True))
        with gradops.patch():
            y, _, _, _, length, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*operands, None, True)
        assert length == 5
        slopes = [torch.autograd.grad(z.sin().sum(), operands, create_graph=True) for z in (y, formula(*operands))]
        torch.testing.assert_close(*slopes)
    """)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("width", [64, 20], ids=["64", "padded"])
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_kernel_of_a_gpu_in_bfloat16(gpu, kernel, width, use):
    width = width if kernel == "FLASH_ATTENTION" or width == 64 else 24  # the others pad nothing
    operands = list(torch.randn(3, 2, 2, 128, width, device=gpu).bfloat16())
    attention = partial(F.scaled_dot_product_attention, is_causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        expected = tree_leaves(use(attention, [x.double() for x in operands]))
    torch.full((2**24,), 1000, device=gpu, dtype=torch.bfloat16)  # what unwritten memory will hold
    with sdpa_kernel(getattr(SDPBackend, kernel)), gradops.patch():
        got = tree_leaves(use(attention, operands))
    for y, truth in zip(got, expected, strict=True):
        # One number sums 32,768 terms of either sign, which are each rounded to 8 bits.
        assert (y - truth).norm() <= 0.03 * truth.norm() + (8 if y.dim() == 0 else 0)
