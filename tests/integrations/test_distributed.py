"""DTensor, DDP, FSDP and collectives, on two gloo processes over loopback."""

import contextlib
import datetime
import os

import pytest
import reduction_table
import torch
import torch.distributed as dist
from graphs import RandomGraph
from helpers import assert_runs, assert_same, value_and_gradients
from linalg_table import CASES
from op_table import BINARY_OPS, OPS
from truth import computed

import gradops

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package")


def check_dtensor(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    for op in OPS:
        operands, order = op.operands((5, 4)), min(2, op.highest_order)
        for placement in [Shard(0), Shard(1), Replicate()]:  # the five rows split unevenly
            shards = [distribute_tensor(x, mesh, [placement]) for x in operands]
            with CommDebugMode() as communication:
                results, second = value_and_gradients(op, shards), computed(op, shards, order)
            assert communication.get_total_counts() == 0, op
            assert all(y.placements == (placement,) for y in results), op
            assert_same([y.full_tensor() for y in results], value_and_gradients(op, operands))
            assert_same([y.full_tensor() for y in second], computed(op, operands, order))
    for op in BINARY_OPS:
        x, y = op.operands((6, 4))
        shards = [distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(y[0], mesh, [Replicate()])]
        with CommDebugMode() as communication:
            results, beside_number = (
                value_and_gradients(op, shards),
                value_and_gradients(lambda t, op=op: op(t, 1.5), shards[:1]),
            )
        assert communication.get_total_counts() == 0, op
        torch.testing.assert_close([t.full_tensor() for t in results], value_and_gradients(op, [x, y[0]]))
        assert_same(beside_number[0].full_tensor(), op(x, 1.5))
        assert_same(op(1.5, shards[0]).full_tensor(), op(1.5, x))
    for case in (case for case in CASES if case.batched):
        torch.manual_seed(0)
        operands = case.operands(3, (6,))
        shards = [distribute_tensor(x, mesh, [Shard(0)]) for x in operands]
        with CommDebugMode() as communication:
            results = value_and_gradients(case, shards)
        assert communication.get_total_counts() == 0, case
        torch.testing.assert_close([y.full_tensor() for y in results], value_and_gradients(case, operands))
    for case in reduction_table.CASES:
        torch.manual_seed(0)
        operands = case.operands(5, (6,))
        for dim in range(3):
            shards = [distribute_tensor(x, mesh, [Shard(dim)]) for x in operands]
            with CommDebugMode() as communication:
                results = value_and_gradients(case, shards)
            assert communication.get_total_counts() == 0 or dim in case.reduced(3), case
            assert_same([y.full_tensor() for y in results], value_and_gradients(case, operands))
    x = distribute_tensor(torch.ones(6, 4), mesh, [Shard(1)])
    assert gradops.inplace.mul_(x, 3) is x
    assert_same(x.full_tensor(), torch.full((6, 4), 3.0))
    pending_sum = DTensor.from_local(torch.full((4,), rank + 1.0), mesh, [Partial()])
    assert_same(gradops.tanh(pending_sum).full_tensor(), gradops.tanh(torch.full((4,), 3.0)))
    counts = distribute_tensor(torch.arange(4), mesh, [Shard(0)])
    assert [gradops.mod(counts, n).dtype for n in (2, 2.5)] == [torch.int64, torch.float32]


def check_graphs(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    for seed in range(9):
        torch.manual_seed(seed)
        graph, dim = RandomGraph(seed, outputs=1 + seed % 2 * 2, shape=(3, 4, 5)), -1 - seed % 3
        tensors = graph.tensors()
        placements = [Shard(x.dim() + dim) if x.dim() >= -dim and x.size(dim) > 1 else Replicate() for x in tensors]
        shards = [distribute_tensor(x, mesh, [p]).requires_grad_() for x, p in zip(tensors, placements, strict=True)]
        with CommDebugMode() as communication:
            outputs = graph(*shards)
        assert communication.get_total_counts() == 0, seed
        outputs = [y.full_tensor() for y in outputs]
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), shards, materialize_grads=True)
        expected = graph.in_torch(*(x.requires_grad_() for x in tensors))
        torch.testing.assert_close(outputs, expected)
        loss = sum(y.sin().sum() for y in expected) + 0 * tensors[0].sum()
        truth = torch.autograd.grad(loss, tensors, materialize_grads=True)
        torch.testing.assert_close([y.full_tensor() for y in gradients], list(truth))


class Scaled(torch.nn.Module):
    """Each op on operands that it learns, weighted by the input."""

    def __init__(self):
        super().__init__()
        self.operands = torch.nn.ModuleList(torch.nn.ParameterList(op.operands()) for op in OPS)

    def forward(self, weight):
        return sum((op(*operands) * weight).sum() for op, operands in zip(OPS, self.operands, strict=True))


def check_ddp(rank):
    alone, shared = Scaled(), torch.nn.parallel.DistributedDataParallel(Scaled())
    alone(1.5).backward()
    shared(rank + 1.0).backward()
    torch.testing.assert_close([p.grad for p in shared.parameters()], [p.grad for p in alone.parameters()])


def check_collectives(rank):
    """Each rank's own sum has overflowed or underflowed, and is what a rescue would compute again."""
    for scale, complete in [(1e-25, torch.sqrt), (1e25, torch.sqrt), (None, torch.log)]:
        results = []
        for scope in contextlib.nullcontext(), gradops.patch():
            x = torch.tensor([3.0, 4.0], requires_grad=True)
            with scope:
                total = (x * scale).square().sum() if scale else (x - 120 * rank).exp().sum()
                dist.all_reduce(total.detach())
                results.append(complete(total).detach())
        assert_same(*results)


def check_fsdp(rank):
    """FSDP frees a layer's weights while the formula that began in it goes on."""
    from torch.distributed.fsdp import fully_shard

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor([-9.0, 1.0, 9.0, 70.0]))

        def forward(self):
            return self.weight.exp()

    mesh, gradients = dist.device_mesh.init_device_mesh("cpu", (2,)), []
    for scope in contextlib.nullcontext(), gradops.patch():
        layer = fully_shard(Scale(), mesh=mesh, reshard_after_forward=True)
        with scope:
            torch.log(1 + layer()).sum().backward()
        gradients.append(layer.weight.grad.full_tensor())
    torch.testing.assert_close(*gradients)


def check_singular_points(rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    k = distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    weight = distribute_tensor(torch.tensor([1.0, 0, 1, 0]), k.device_mesh, [Shard(0)])
    with gradops.patch():
        (gradient,) = torch.autograd.grad(k.sqrt().cos() * weight, k, torch.ones_like(k))
    assert gradient.to_local().nan_to_num(-0.5).tolist() == [-0.5, 0]


def check_fuse(rank):
    """The whole of each wrapped model is fused. FSDP frees a weight right after the op that reads it."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    class Gain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.unused = (torch.nn.Parameter(torch.arange(4.0)) for _ in range(2))

        def forward(self, x):
            return (x * self.weight).sin() + 1

    mesh, x = init_device_mesh("cpu", (2,)), torch.tensor(rank + 1.0)
    (expected,) = torch.autograd.grad((alone := Gain())(torch.tensor([[1.0], [2.0]])).square().sum() / 2, alone.weight)
    shared = torch.nn.parallel.DistributedDataParallel(Gain(), find_unused_parameters=True)
    for model in [shared, fully_shard(Gain(), mesh=mesh, reshard_after_forward=True)]:
        gradops.fuse(lambda x, model=model: model(x).square().sum())(x).backward()
        got = next(model.parameters()).grad
        torch.testing.assert_close(got if model is shared else got.full_tensor(), expected)
    doubled = gradops.fuse(lambda x: x.round() * 3, slope=lambda x: 2 * x)
    shards = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
    assert [y.full_tensor().tolist() for y in value_and_gradients(doubled, [shards])] == [[0, 3, 6, 9], [0, 2, 4, 6]]


def worker(rank, checks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), world_size=2, rank=rank)
    for check in checks:
        check(rank)
        dist.barrier()
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive. One that frees a tensor while Python shuts down aborts the process, with
    # or without gradops (pytorch/pytorch#190489).
    os._exit(0)


def test_two_processes(tmp_path):
    """One pair of processes makes all checks, since starting it takes longer than most of them."""
    checks = [check_dtensor, check_graphs, check_ddp, check_collectives, check_fsdp, check_singular_points, check_fuse]
    torch.multiprocessing.spawn(worker, (checks, tmp_path / "store"), nprocs=2)


QUIET = """
import contextlib, torch, gradops
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
mesh, strided = init_device_mesh("cpu", (2, 2)), [_StridedShard(0, split_factor=2), Shard(0)]

def outcome(function, placements, scope=contextlib.nullcontext()):
    x = DTensor.from_local(torch.rand(4, 3, 3), mesh, placements, run_check=False).requires_grad_()
    with CommDebugMode() as traffic, scope:
        y = function(x)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    return traffic.get_total_counts(), y.placements, gradient.placements

def with_norm(x):
    return x * x.detach().norm()  # torch's backward of norm fails on some of these

for placements in [strided, [Shard(0), Shard(1)], [Partial(), Shard(2)], [Replicate(), Shard(1)]]:
    for function in [torch.sqrt, lambda x: x * x, lambda x: x * 2.0, torch.tanh, with_norm]:
        stock, patched = outcome(function, placements), outcome(function, placements, gradops.patch())
        assert patched[0] <= stock[0] and patched[1] == stock[1], (placements, stock, patched)
for function in [gradops.sqrt, lambda x: gradops.hypot(x, x), lambda x: gradops.norm(x, 1), gradops.normalize]:
    assert outcome(function, strided) == (0, tuple(strided), tuple(strided))
"""


def test_shards_stay_where_torch_leaves_them():
    assert_runs(QUIET)


def test_dtensor_imported_before_gradops():
    assert_runs("""
import torch, torch.distributed.tensor as dtensor, gradops
assert torch.ops.gradops.tanh.default in dtensor.DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
""")
