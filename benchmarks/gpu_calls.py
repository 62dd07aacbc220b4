"""Time forward + backward of torch's own calls with and without patch(), in sizes that fill a GPU and in tiny ones.

The patch is made to route every class of call. The last table says whether these timings bear out which classes it
routes by default, and the exit status is 1 if it routes one that is too slow.
"""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from patched_calls import Shape, batch_norm, group_norm, layer_norm, race, rms_norm
from speed import Step, training_step
from table import cuda_table, describe_machine
from torch import Tensor

from gradops import _C

TYPES = [torch.float32, torch.bfloat16]


def as_they_are(*operands: Tensor) -> list[Tensor]:
    return list(operands)


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Tensor]
    shapes: list[Shape]
    prepare: Callable[..., list[Tensor]] = as_they_are  # from normal draws. It may add constants.
    takes_halves: bool = True
    has_class: bool = True  # a formula is several calls

    def step(self, dtype: torch.dtype, device: str, most: int) -> Step:
        draws = [torch.randn([min(n, most) for n in shape], device=device).to(dtype) for shape in self.shapes]
        tensors, count = self.prepare(*draws), len(draws)
        return training_step(lambda *operands: self.function(*operands, *tensors[count:]), tensors[:count])


def spelled(shape: Shape) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def with_labels(x: Tensor) -> list[Tensor]:
    return [x, torch.randint(x.size(1), x[:, 0].shape, device=x.device)]


def with_targets(x: Tensor) -> list[Tensor]:
    return [x, torch.rand_like(x)]


def definite(a: Tensor, *rest: Tensor) -> list[Tensor]:
    return [a @ a.mT + torch.eye(a.size(-1), device=a.device), *rest]


def positive(*operands: Tensor) -> list[Tensor]:
    return [x.exp() for x in operands]


def near_one(x: Tensor) -> list[Tensor]:
    return [(x + 4).sigmoid()]


def draw(kind: Any, *parameters: Tensor) -> Tensor:
    sample: Tensor = kind(*parameters, validate_args=False).rsample()
    return sample


def slope(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    return torch.autograd.grad(function(x), x, grad, create_graph=True)[0]


def rows() -> Iterator[Call]:
    last = [(32, 10), (2**22, 10), (2**19, 128), (2**18, 197), (2**16, 1024), (2**14, 4096), (2048, 50257), (4, 2**22)]
    places: list[tuple[Shape, int]] = [(shape, -1) for shape in last] + [((32, 21, 256, 256), 1), ((8192, 8192), 0)]
    functions: dict[str, Callable[..., Tensor]] = {
        "softmax": F.softmax,
        "log_softmax": F.log_softmax,
        "logsumexp": torch.logsumexp,
        "norm": torch.norm,
        "normalize": F.normalize,
        "cosine_similarity": F.cosine_similarity,
        "logcumsumexp": torch.logcumsumexp,
    }
    for name, function in functions.items():
        for shape, dim in places:
            shapes = [shape] * (2 if name == "cosine_similarity" else 1)
            yield Call(f"{name}, {spelled(shape)}" + f", dim {dim}" * (dim >= 0), partial(function, dim=dim), shapes)


def losses() -> Iterator[Call]:
    shapes: list[Shape] = [(32, 10), (2**16, 1000), (4096, 32000), (2048, 50257), (1024, 128256), (32, 21, 256, 256)]
    for shape in shapes:
        yield Call(f"cross_entropy, {spelled(shape)}", F.cross_entropy, [shape], with_labels)
    smoothed = partial(F.cross_entropy, label_smoothing=0.1)
    for shape in shapes[:3]:
        yield Call(f"cross_entropy with smoothing, {spelled(shape)}", smoothed, [shape], with_labels)
    for shape in shapes[:2]:
        name = f"binary_cross_entropy_with_logits, {spelled(shape)}"
        yield Call(name, F.binary_cross_entropy_with_logits, [shape], with_targets)


def elementwise() -> Iterator[Call]:
    activations: list[Callable[[Tensor], Tensor]] = [torch.tanh, F.gelu, F.silu, F.softplus]
    for shape in [(32, 64), (8192, 8192)]:
        for function in activations:
            yield Call(f"{function.__name__}, {spelled(shape)}", function, [shape])
            yield Call(f"slope of {function.__name__}, {spelled(shape)}", partial(slope, function), [shape] * 2)
    image = (64, 256, 56, 56)
    pairs: list[tuple[Shape, Shape]] = [
        *(((32, 64), other) for other in [(32, 64), (64,)]),
        *(((2**14, 4096), other) for other in [(2**14, 4096), (4096,), (2**14, 1), ()]),
        *(((2**19, 127), other) for other in [(127,), (2**19, 1)]),
        *((image, other) for other in [(256, 1, 1), (64, 256, 1, 1)]),
    ]
    for op in (torch.mul, torch.div):
        for pair in pairs:
            yield Call(f"{op.__name__}, {spelled(pair[0])} by {spelled(pair[1]) or 'one number'}", op, list(pair))
    yield Call("mul by a transpose, 8,192 x 8,192", lambda x, y: x * y.mT, [(8192, 8192)] * 2)
    yield Call("maximum, 8,192 x 8,192", torch.maximum, [(8192, 8192)] * 2)
    for name in ["exp", "log1p", "sin", "erf", "logit", "lgamma", "digamma", "i0"]:  # the costliest by the counts too
        yield Call(f"{name}, 8,192 x 8,192", getattr(torch, name), [(8192, 8192)], near_one)


def matrices() -> Iterator[Call]:
    functions: list[Callable[..., Tensor]] = [
        *(torch.linalg.inv, torch.linalg.solve, torch.linalg.cholesky, torch.linalg.det),
        *(torch.linalg.eigvalsh, torch.linalg.svdvals, torch.bmm),
    ]
    for function in functions:
        for shape in [(1, 3, 3), (1, 16, 16), (2**15, 3, 3), (2**14, 8, 8), (2**12, 16, 16)]:
            shapes: list[Shape] = [shape] * (2 if function in (torch.linalg.solve, torch.bmm) else 1)
            name = f"{function.__name__.removeprefix('linalg_')}, {spelled(shape)}"
            yield Call(name, function, shapes, definite, takes_halves=False)
    for shape in [(1, 16, 16), (2**14, 8, 8)]:
        yield Call(f"slogdet, {spelled(shape)}", lambda a: torch.slogdet(a)[1], [shape], definite, takes_halves=False)
        yield Call(f"eigh, {spelled(shape)}", lambda a: torch.linalg.eigh(a)[1], [shape], definite, takes_halves=False)
    clouds: list[Shape] = [(8, 3), (256, 128), (8192, 3), (8192, 16), (8192, 128), (64, 1024, 3), (2048, 1024)]
    for points in clouds:
        yield Call(f"cdist, {spelled(points)}", torch.cdist, [points] * 2, takes_halves=False)


def others() -> Iterator[Call]:
    for shape in [(2, 2, 8, 16), (16, 16, 1024, 64)]:
        yield Call(f"attention, {spelled(shape)}", F.scaled_dot_product_attention, [shape] * 3)
    for name, count in {"Gamma": 2, "Beta": 2, "Dirichlet": 1}.items():
        for draws in [(4, 16), (2**18, 16)]:
            function = partial(draw, getattr(torch.distributions, name))
            yield Call(f"{name}.rsample, {spelled(draws)}", function, [draws] * count, positive, takes_halves=False)


def layers() -> Iterator[Call]:
    def with_slope(norm: Callable[..., Tensor], grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return torch.autograd.grad(norm(x, weight), x, grad, create_graph=True)[0]

    norms: list[tuple[Callable[..., Tensor], Shape]] = [
        (layer_norm, (32, 16)),
        (layer_norm, (2**16, 1024)),
        (rms_norm, (2**16, 1024)),
        (group_norm, (64, 128, 64, 64)),
        (batch_norm, (64, 128, 64, 64)),
    ]
    for norm, shape in norms:
        name = f"{norm.__name__}, {spelled(shape)}"
        yield Call(name, norm, [shape, shape[1:2]])
        yield Call(f"{name}, with a gradient penalty", partial(with_slope, norm), [shape, shape, shape[1:2]])
    for shape in [(32, 10), (2**18, 192)]:
        yield Call(f"cumprod, {spelled(shape)}", partial(torch.cumprod, dim=-1), [shape], near_one)


def formulas() -> Iterator[Call]:
    written: dict[str, Callable[[Tensor], Tensor]] = {
        "1 - sigmoid(x)": lambda x: 1 - x.sigmoid(),
        "log(1 + exp(x))": lambda x: (1 + x.exp()).log(),
        "x (1 + erf(x))": lambda x: x * (1 + x.erf()),
        "log(softmax(x))": lambda x: x.softmax(-1).log(),
        "log(sum(exp(x)))": lambda x: x.exp().sum(-1).log(),
        "sqrt(sum(x^2))": lambda x: x.square().sum(-1).sqrt(),
    }
    for name, function in written.items():
        for shape in [(32, 64), (2**15, 1024)]:
            yield Call(f"{name}, {spelled(shape)}", function, [shape], has_class=False)


CALLS = [*elementwise(), *formulas(), *rows(), *losses(), *layers(), *matrices(), *others()]


def confirm_classes(ratios: dict[str, list[float]]) -> bool:
    print("\n| class of call | runs on | least speed-up | verdict |\n| --- | --- | ---: | --- |")
    holds = True
    for x in (x for x in _C.gpu_classes() if x.name in ratios):
        least = min(ratios[x.name])
        is_fast = least * cuda_table.most_cost(x) >= 1
        verdict = "confirmed" if is_fast == x.is_routed else "could be routed" if is_fast else "TOO SLOW"
        print(f"| {x.name} | {'gradops' if x.is_routed else 'torch'} | {least:.2f} | {verdict} |")
        holds &= is_fast or not x.is_routed
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the calls that match this")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="cpu cuts all sizes to 16")
    parser.add_argument("--seconds", type=float, default=0.03, help="time spent on each cell")
    options = parser.parse_args()
    print(f"{describe_machine(options.device)}\n")
    print("| call | torch in float32, us | speed-up in float32 | in bfloat16 |\n| --- | ---: | ---: | ---: |")
    by_class = defaultdict(list)
    for call in (call for call in CALLS if re.search(options.pattern, call.name)):
        cells: list[str] = []
        for dtype in TYPES[: 1 + call.takes_halves]:
            step = call.step(dtype, options.device, 16 if options.device == "cpu" else 2**31)
            gpu_class = cuda_table.gpu_class_of(step).name if call.has_class else ""
            _C.override_gpu_classes(routes_all=True)
            theirs, ours = race(step, options.seconds, options.device, 2)
            by_class[gpu_class].append(theirs / ours)
            cells += [f"{theirs * 1e6:.0f}"] * (not cells) + [f"{theirs / ours:.2f}"]
        print(f"| {call.name} | {' | '.join([*cells, ''][:3])} |", flush=True)
    ratios = [ratio for own in by_class.values() for ratio in own]
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x. Least: {min(ratios):.2f}x.")
    return int(not confirm_classes(by_class) and options.device == "cuda")


if __name__ == "__main__":
    sys.exit(main())
