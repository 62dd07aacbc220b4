"""A small transformer under FSDP2 and tensor parallelism, on a 2 x 2 mesh of gloo processes over loopback."""

import contextlib
import datetime
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradops

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this torch has no gloo")

WORDS, WIDTH, HEAD, BATCH, LENGTH, STEPS = 32, 16, 4, 3, 8, 3


class Norm(nn.Module):
    """Spelled out as Llama's is, so that the patch meets its ops on DTensors."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def norm():
    return nn.Sequential(Norm(), nn.Identity())  # the second is a place to gather at


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = norm(), norm()
        for name in ["query", "key", "value", "mix", "gate", "up", "down"]:
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, x):
        y = self.first_norm(x)
        q, k, v = (layer(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def sharded_model(mesh, gathers_once):
    """The sequence is split in the norms. It is gathered once after each, or else by each layer that reads it."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), norm(), nn.Linear(WIDTH, WORDS))
    gather = parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1.*_norm.0": parallel.SequenceParallel(),
        **({"1.*_norm.1": gather} if gathers_once else {}),
        **{f"1.{name}": parallel.ColwiseParallel() for name in ["query", "key", "value"]},
        **{f"1.{name}": parallel.ColwiseParallel(use_local_output=False) for name in ["gate", "up"]},
        **{f"1.{name}": parallel.RowwiseParallel(output_layouts=Shard(1)) for name in ["mix", "down"]},
        "2.0": parallel.SequenceParallel(),
        **({"2.1": gather} if gathers_once else {}),
        "3": parallel.ColwiseParallel(output_layouts=Replicate()),
    }
    parallel.parallelize_module(model, mesh["tensor"], plan)
    fully_shard(model[1], mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


class Training:
    def __init__(self, mesh, gathers_once, scope):
        model, self.losses = sharded_model(mesh, gathers_once), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        tokens = torch.randint(WORDS, (2, BATCH, LENGTH + 1))[mesh["data"].get_local_rank()]
        # Unlike a dispatch mode, the profiler leaves the patch on the path that users get.
        with torch.autograd.profiler.profile(record_shapes=True) as profile, scope:
            for _ in range(STEPS):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                self.losses.append(loss.detach())
        self.gradients = [x.grad.to_local() for x in model.parameters()]
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        calls = [(event.name(), event.shapes()) for event in events]
        self.collectives = [call for call in calls if re.match(r"(c10d|_c10d_functional)::_?(all|reduce|br)", call[0])]
        self.kernels = {(name, *shapes[0]) for name, shapes in calls if name.startswith("gradops::")}


def compare(mesh, gathers_once):
    stock, patched = (Training(mesh, gathers_once, scope) for scope in [contextlib.nullcontext(), gradops.patch()])
    torch.testing.assert_close(patched.losses, stock.losses)
    torch.testing.assert_close(patched.gradients, stock.gradients)
    assert stock.losses[-1] < stock.losses[0]
    assert not stock.kernels
    assert patched.kernels >= {  # on shards, as the halved sizes show
        ("gradops::pow", BATCH, LENGTH // 2, WIDTH),
        ("gradops::_mul_backward_xy", BATCH, LENGTH // 2, WIDTH),
        ("gradops::silu", BATCH, LENGTH, WIDTH // 2),
        ("gradops::silu_backward", BATCH, LENGTH, WIDTH // 2),
    }, patched.kernels
    of_both_meshes = {"c10d::_reduce_scatter_base_", "_c10d_functional::reduce_scatter_tensor"}
    assert {name for name, _ in stock.collectives} >= of_both_meshes, stock.collectives
    return stock.collectives, patched.collectives


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), world_size=4, rank=rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    stock, patched = compare(mesh, gathers_once=True)
    assert patched == stock
    # A norm's gradient is now a pending sum. torch finishes it for each operand of a product, and gradops once.
    stock, patched = compare(mesh, gathers_once=False)
    remaining = iter(stock)
    assert all(call in remaining for call in patched), (stock, patched)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # test_distributed.py says why


def test_patch_keeps_the_losses_and_adds_no_collective(tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    pytest.importorskip("torch.distributed.tensor.parallel")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=4)
