"""One row for each class of CUDA kernel, with the launches and the traffic that the simulator must count for it."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradops
from gradops import _C

SECTOR = 32
HAS_SIMULATOR = "cuda-simulator" in _C.instruction_sets()


@contextlib.contextmanager
def simulator():
    before = _C.instruction_set()
    _C.use_instruction_set("cuda-simulator")
    try:
        yield
    finally:
        _C.use_instruction_set(before)


def distinct_bytes(tensors):
    """A broadcast element counts once."""
    return sum(x[tuple(0 if step == 0 else slice(None) for step in x.stride())].nbytes for x in tensors)


class TorchTraffic(TorchDispatchMode):
    """The least that torch's own ops take: one launch each, which moves each of its tensors once."""

    launches = bytes = 0

    def __init__(self):
        super().__init__()
        self._mode_key = torch._C._TorchDispatchModeKey.PROXY  # a user's mode would get torch's products

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view and "empty" not in function.name():
            tensors = [x for x in tree_leaves([args, result]) if torch.is_tensor(x) and x.numel() > 1]
            self.launches += bool(tensors)
            self.bytes += distinct_bytes(tensors)
            if re.search("inv|solve|cholesky|det", function.name()):  # cuSOLVER and cuBLAS work on a copy
                self.launches += 1
                self.bytes += 2 * args[0].nbytes
        return result


def gpu_class_of(step):
    """That of its first call which the patch looks at, or None. Its tensors may be on any device."""
    _C.take_gpu_class()
    _C.override_gpu_classes(holds_for_all_devices=True)
    try:
        gradops.patch()(step)()
    finally:
        _C.override_gpu_classes()
    return _C.take_gpu_class()


def most_cost(gpu_class):
    """Our time over torch's, up to which a class may be routed. The last 5% are the noise of a timing."""
    return 1.5 if gpu_class.has_better_gradient else 1 / 0.95


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable  # gives a function of no arguments, and the tensors that it has to read
    launches: int = 1
    traffic: float = 1.1  # at most, over the least possible
    loops_on_data: bool = False  # so that its instructions cannot be counted

    def __str__(self):
        return self.name

    def count(self):
        """The launches, their sectors over the least possible, the bytes of that, and the elements."""
        (function, inputs), results = self.prepare(), []
        with simulator():
            launches = _C.count_simulated_launches(lambda: results.append(function()))
        tensors = [*inputs, *([results[0]] if torch.is_tensor(results[0]) else results[0])]
        least = distinct_bytes(tensors)
        return launches, sum(x.sectors for x in launches) * SECTOR / least, least, max(x.numel() for x in tensors)


def rand(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def half(*shape):
    return rand(*shape, dtype=torch.bfloat16)


def image(*shape):
    return rand(*shape).contiguous(memory_format=torch.channels_last)


def square(count, n):
    x = rand(count, n, n)
    return x @ x.mT + n * torch.eye(n)


def call(function, *inputs, **options):
    return partial(function, *inputs, **options), inputs


def gradients(function, *operands):
    leaves = [x.requires_grad_() for x in operands]
    value = function(*leaves)
    grad = torch.rand_like(value)
    return partial(torch.autograd.grad, value, leaves, grad), (grad, *operands)


def second_gradients(function, x):
    first = torch.rand_like(x.requires_grad_(), requires_grad=True)
    slope, second = torch.autograd.grad(function(x), x, first, create_graph=True)[0], torch.rand_like(x)
    return partial(torch.autograd.grad, slope, (x, first), second), (x, first, second)


def solve(a, b):
    return call(torch.ops.gradops._matrices_solve, a, b)


def label_losses(x):
    return gradops.cross_entropy(x, torch.arange(len(x)), reduction="none")


def snake(x, alpha):
    return x + (alpha * x).sin() ** 2 / 2


def decay(state, x):
    return (state := 0.9 * state + x), state


def cubic(x, y):
    return x * x * x + x - y


N = 2**17  # fills the simulator's small GPU as 8M elements fill an H100
ACTIVATIONS = {
    "relu": gradops.relu,
    "sigmoid": gradops.sigmoid,
    "tanh": gradops.tanh,
    "silu": gradops.silu,
    "gelu": gradops.gelu,
    "gelu (tanh)": partial(gradops.gelu, approximate="tanh"),
}
ELEMENTWISE = [
    Case("gelu", lambda: call(gradops.gelu, rand(N))),
    Case("gelu, backward", lambda: gradients(gradops.gelu, rand(N))),
    Case("gelu, second backward", lambda: second_gradients(gradops.gelu, rand(N))),
    *(Case(f"{name}, bfloat16", lambda f=f: call(f, half(N))) for name, f in ACTIVATIONS.items()),
    *(Case(f"{name}, bfloat16, backward", lambda f=f: gradients(f, half(N))) for name, f in ACTIVATIONS.items()),
    Case("mul of two halves", lambda: call(gradops.mul, *rand(1024, 256).chunk(2, -1))),
    Case("mul by a row", lambda: call(gradops.mul, rand(256, 768), rand(768))),
    Case("mul by a row, backward", lambda: gradients(gradops.mul, rand(1024, 256), rand(256)), launches=2),
    Case("mul by a column", lambda: call(gradops.mul, rand(256, 768), rand(256, 1))),
    Case("mul by a column, backward", lambda: gradients(gradops.mul, rand(256, 768), rand(256, 1))),
    Case("mul by channels, channels_last", lambda: call(gradops.mul, image(4, 64, 24, 24), rand(64, 1, 1))),
    Case("mul of bfloat16 by float32", lambda: call(gradops.mul, half(N), rand(N))),
    Case("mul by a row of 127", lambda: call(gradops.mul, rand(1024, 127), rand(127)), traffic=1.25),
    Case("mul by a transpose", lambda: call(gradops.mul, rand(384, 384), rand(384, 384).T), traffic=3.4),
]
# A lane reads neighbours one by one in rows of 3, and in a scan. A row of odd length is not aligned. The cache serves
# what these read twice. A row that is too long for registers is read once for each pass.
ROWS = [
    Case("norm, rows of 3", lambda: call(gradops.norm, rand(N // 4, 3), dim=1), traffic=2.5),
    Case("norm, rows of 64", lambda: call(gradops.norm, rand(2048, 64), dim=1)),
    Case("norm, rows of 768", lambda: call(gradops.norm, rand(256, 768), dim=1)),
    Case("norm, columns of 768", lambda: call(gradops.norm, rand(768, 256), dim=0)),
    Case("norm, one huge row", lambda: call(gradops.norm, rand(4 * N)), launches=3),
    Case("normalize, rows of 768, bfloat16", lambda: call(gradops.normalize, half(256, 768))),
    Case("normalize, rows of 768, backward", lambda: gradients(gradops.normalize, rand(256, 768))),
    Case("logsumexp, rows of 8,192", lambda: call(gradops.logsumexp, rand(32, 8192), dim=1)),
    Case("logsumexp, rows of 8,192, backward", lambda: gradients(partial(gradops.logsumexp, dim=1), rand(32, 8192))),
    Case("softmax, rows of 197", lambda: call(gradops.softmax, rand(1024, 197)), traffic=1.5),
    Case("softmax, rows of 1,024", lambda: call(gradops.softmax, rand(128, 1024))),
    Case("softmax, rows of 1,024, backward", lambda: gradients(gradops.softmax, rand(128, 1024))),
    Case("log_softmax, rows of 1,024, bfloat16", lambda: call(gradops.log_softmax, half(128, 1024))),
    Case("logcumsumexp, rows of 1,024", lambda: call(gradops.logcumsumexp, rand(128, 1024), dim=1), traffic=2),
    Case("cross_entropy, rows of 32,000", lambda: call(label_losses, rand(16, 32000))),
    Case("cross_entropy, rows of 32,000, bfloat16", lambda: call(label_losses, half(16, 32000))),
    Case("cross_entropy, rows of 32,000, backward", lambda: gradients(label_losses, rand(16, 32000))),
    Case("logsumexp, rows of 50,257", lambda: call(gradops.logsumexp, rand(16, 50257), dim=1), traffic=2.5),
]
MATRICES = [
    Case("inv, 3 x 3", lambda: call(gradops.linalg.inv_ex, square(4096, 3))),
    Case("inv, 3 x 3, backward", lambda: gradients(lambda a: gradops.linalg.inv_ex(a)[0], square(4096, 3))),
    Case("cholesky, 6 x 6", lambda: call(gradops.linalg.cholesky_ex, square(512, 6))),
    Case("inv, 16 x 16", lambda: call(gradops.linalg.inv_ex, square(256, 16))),
    Case("solve, 8 x 8, one column", lambda: solve(square(512, 8), rand(512, 8, 1))),
    Case("solve, one 16 x 16, 16,384 columns", lambda: solve(square(1, 16), rand(1, 16, 16384))),
]
LAYERS = [
    Case("layer_norm, rows of 1,024", lambda: call(gradops.layer_norm, rand(128, 1024), normalized_shape=[1024])),
    Case(
        "layer_norm, rows of 1,024, backward",
        lambda: gradients(partial(gradops.layer_norm, normalized_shape=[1024]), rand(128, 1024)),
    ),
    Case("rms_norm, rows of 1,024, bfloat16", lambda: call(gradops.rms_norm, half(128, 1024), normalized_shape=[1024])),
]
# A scan writes its states as well as its outputs, and a search reads both bounds for each root.
OWN_OPS = [
    Case("fused snake", lambda: call(gradops.fuse(snake), rand(N), rand(N))),
    Case("fused snake, backward", lambda: gradients(gradops.fuse(snake), rand(N), rand(N))),
    Case("scan, 16 steps", lambda: call(lambda x: gradops.scan(decay, 0.0, x)[1], rand(16, N // 4)), traffic=1.5),
    Case(
        "find_root of a cubic",
        lambda: call(lambda y: gradops.find_root(cubic, 0, 2, y), rand(N // 4)),
        traffic=2,
        loops_on_data=True,
    ),
]
CASES = ELEMENTWISE + ROWS + MATRICES + LAYERS + OWN_OPS
