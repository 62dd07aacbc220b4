"""What only a GPU shows: work on other streams, and autocast in a whole training step."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same

import gradops


@gradops.fuse
def snake(x, alpha):
    return x + (alpha * x).sin() ** 2 / alpha


def gradients_of_kernels_with_many_blocks(x, alpha):
    """Sums and scans that span blocks, which would hang behind a collective if one block waited for another."""
    _, states = gradops.scan(lambda v, drive: (v := 0.9 * v + drive, v), 0.0, snake(x, alpha))
    roots = gradops.find_root(lambda r, y: r * r * r + r - y, -9, 9, states[-1].tanh())
    loss = gradops.norm(gradops.mul(x, alpha)) + gradops.logcumsumexp(x.flatten(), 0)[-1] + roots.sum()
    return torch.autograd.grad(loss, (x, alpha))


def test_beside_a_collective_on_another_stream(device, monkeypatch):
    """On the CPU, gloo's thread stands in for NCCL's stream."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    columns = 2**18 if device == "cuda" else 2**10
    x, alpha = torch.randn(16, columns, device=device), torch.rand(columns, device=device) + 0.5
    expected = gradients_of_kernels_with_many_blocks(x.requires_grad_(), alpha.requires_grad_())
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sent = torch.rand(64 * columns, device=device)
        received = [torch.zeros_like(sent) for _ in range(4)]
        for each in received:
            work = dist.all_to_all_single(each, gradops.exp(sent), async_op=True)
            got = gradients_of_kernels_with_many_blocks(x, alpha)
            work.wait()
            assert_same([*got, gradops.neg(each)], [*expected, -gradops.exp(sent)])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wrap", [gradops.patch(), gradops.fuse], ids=["patch", "fuse"])
def test_gradients_under_autocast_are_as_good_as_torch_s(device, wrap, lower):
    def loss(x, w, labels):
        h = F.layer_norm(F.gelu(x @ w), [64])
        h = F.scaled_dot_product_attention(*[h.view(2, 2, 32, 64)] * 3, is_causal=True).reshape(128, 64)
        return F.cross_entropy(F.normalize(h * h.sigmoid()) @ w, labels) + h.softmax(-1).square().sum().sqrt()

    def gradients(function, dtype):
        leaves = [y.to(dtype).requires_grad_() for y in (x, w)]
        with torch.autocast(device, lower, enabled=dtype == torch.float32):
            value = function(*leaves, labels)
        return torch.autograd.grad(1024 * value, leaves)

    x, w = torch.randn(128, 64, device=device), torch.randn(64, 64, device=device) / 8
    labels = torch.randint(64, (128,), device=device)
    results = gradients(wrap(loss), torch.float32), gradients(loss, torch.float32), gradients(loss, torch.float64)
    for got, stock, truth in zip(*results, strict=True):
        assert got.dtype == torch.float32 and (got - truth).norm() <= 2 * (stock - truth).norm()
