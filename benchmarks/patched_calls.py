"""Time forward + backward of torch's own calls with and without patch(), in the shapes that models have."""

import argparse
import re
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from speed import Step, best_seconds, training_step
from table import describe_machine
from torch import Tensor

import gradops

Shape = tuple[int, ...]


def cross_entropy(shape: Shape, **options: Any) -> tuple[Callable[..., Tensor], list[Shape]]:
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    return partial(F.cross_entropy, target=labels, **options), [shape]


def with_logits(shape: Shape) -> tuple[Callable[..., Tensor], list[Shape]]:
    return partial(F.binary_cross_entropy_with_logits, target=torch.rand(shape)), [shape]


def masked(function: Callable[..., Tensor], shape: Shape, count: int) -> tuple[Callable[..., Tensor], list[Shape]]:
    return partial(function, torch.rand(shape) < 0.5), [shape] * count


def with_penalty(function: Callable[..., Tensor], shapes: list[Shape]) -> tuple[Callable[..., Tensor], list[Shape]]:
    """The step then differentiates the gradient in the input."""

    def slope(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return torch.autograd.grad(function(x, weight), x, grad, create_graph=True)[0]

    return slope, [shapes[0], *shapes[:2]]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.group_norm(x, 8, weight, bias)


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True)


IMAGES: list[Shape] = [(16, 64, 16, 16), (64,), (64,)]
NORMS: dict[str, tuple[Callable[..., Tensor], list[Shape]]] = {
    "layer_norm, 32 x 16": (layer_norm, [(32, 16), (16,), (16,)]),
    "layer_norm, 2048 x 64": (layer_norm, [(2048, 64), (64,), (64,)]),
    "layer_norm, 256 x 768": (layer_norm, [(256, 768), (768,), (768,)]),
    "rms_norm, 256 x 768": (rms_norm, [(256, 768), (768,)]),
    "group_norm, 16 x 64 x 16 x 16": (group_norm, IMAGES),
    "instance_norm, 16 x 64 x 16 x 16": (instance_norm, IMAGES),
    "batch_norm, 16 x 64 x 16 x 16": (batch_norm, IMAGES),
    "batch_norm, 1024 x 128": (batch_norm, [(1024, 128), (128,), (128,)]),
}
CALLS: dict[str, tuple[Callable[..., Tensor], list[Shape]]] = {
    "cross_entropy, 32 x 10": cross_entropy((32, 10)),
    "cross_entropy, 256 x 1000": cross_entropy((256, 1000)),
    "cross_entropy, 128 x 32000": cross_entropy((128, 32000)),
    "cross_entropy with weights, 32 x 10": cross_entropy((32, 10), weight=torch.rand(10)),
    "cross_entropy with smoothing, 256 x 1000": cross_entropy((256, 1000), label_smoothing=0.1),
    "cross_entropy, 4 x 21 x 64 x 64": cross_entropy((4, 21, 64, 64)),
    "binary_cross_entropy_with_logits, 32": with_logits((32,)),
    "binary_cross_entropy_with_logits, 256 x 1000": with_logits((256, 1000)),
    "softmax, 32 x 10": (partial(F.softmax, dim=-1), [(32, 10)]),
    "softmax, 2048 x 128": (partial(F.softmax, dim=-1), [(2048, 128)]),
    "softmax, 4 x 21 x 64 x 64 over dim 1": (partial(F.softmax, dim=1), [(4, 21, 64, 64)]),
    "softmax, 1024 x 768 over dim 0": (partial(F.softmax, dim=0), [(1024, 768)]),
    "log_softmax, 32 x 10": (partial(F.log_softmax, dim=-1), [(32, 10)]),
    "log_softmax, 256 x 1000": (partial(F.log_softmax, dim=-1), [(256, 1000)]),
    "log_softmax, 4 x 21 x 64 x 64 over dim 1": (partial(F.log_softmax, dim=1), [(4, 21, 64, 64)]),
    "log_softmax, 1024 x 768 over dim 0": (partial(F.log_softmax, dim=0), [(1024, 768)]),
    "logsumexp, 1024 x 768 over dim 0": (partial(torch.logsumexp, dim=0), [(1024, 768)]),
    "logcumsumexp, 32 x 10": (partial(torch.logcumsumexp, dim=-1), [(32, 10)]),
    "logcumsumexp, 2 x 100000": (partial(torch.logcumsumexp, dim=-1), [(2, 100000)]),
    "cosine_similarity, 32 x 64": (F.cosine_similarity, [(32, 64)] * 2),
    "a scale for each channel, 32 x 64 x 7 x 7": (torch.mul, [(32, 64, 7, 7), (32, 64, 1, 1)]),
    "a scale for each column, 400 x 1000": (torch.mul, [(400, 1000), (1000,)]),
    "a divisor for each row, 4096 x 100": (torch.div, [(4096, 100), (4096, 1)]),
    "cdist, 8 x 3": (torch.cdist, [(8, 3)] * 2),
    "cdist, 64 x 64": (torch.cdist, [(64, 64)] * 2),
    "cdist of the same points, 256 x 128": (lambda x: torch.cdist(x, x), [(256, 128)]),
    "attention, 2 x 2 x 8 x 16": (F.scaled_dot_product_attention, [(2, 2, 8, 16)] * 3),
    "attention, 4 x 4 x 64 x 32": (F.scaled_dot_product_attention, [(4, 4, 64, 32)] * 3),
    **NORMS,
    **{f"{name}, with a gradient penalty": with_penalty(*call) for name, call in NORMS.items()},
    "maximum, 32 x 10": (torch.maximum, [(32, 10)] * 2),
    "maximum, 512 x 256": (torch.maximum, [(512, 256)] * 2),
    "where, 32 x 10": masked(torch.where, (32, 10), 2),
    "where, 512 x 256": masked(torch.where, (512, 256), 2),
    "masked_fill, 512 x 256": masked(lambda mask, x: x.masked_fill(mask, 0), (512, 256), 1),
    "cumprod, 4 x 10": (partial(torch.cumprod, dim=-1), [(4, 10)]),
    "cumprod, 1024 x 32": (partial(torch.cumprod, dim=-1), [(1024, 32)]),
    "cumprod that underflows, 1024 x 256": (partial(torch.cumprod, dim=-1), [(1024, 256)]),
    "linear, 32 x 64 to 64": (F.linear, [(32, 64), (64, 64), (64,)]),
    "linear, 256 x 128 to 128": (F.linear, [(256, 128), (128, 128), (128,)]),
    "linear, 512 x 768 to 768": (F.linear, [(512, 768), (768, 768), (768,)]),
    "bmm, 12 x 128 x 64 by 64 x 128": (torch.bmm, [(12, 128, 64), (12, 64, 128)]),
}


def race(step: Step, seconds: float, device: str, turns: int = 5) -> tuple[float, float]:
    """The time in stock torch, and under the patch. A model enters the block once for many calls: that is untimed."""
    times = []
    for _ in range(turns):
        stock = best_seconds([step], seconds / turns / 2, device, least_runs=2)
        with gradops.patch():
            times.append(stock + best_seconds([step], seconds / turns / 2, device, least_runs=2))
    theirs, ours = map(min, zip(*times, strict=True))
    return theirs, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the calls that match this")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each call")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{describe_machine('cpu')}; float32\n\n| call | torch, us | speed-up |\n| --- | ---: | ---: |")
    ratios = []
    for name, (function, shapes) in CALLS.items():
        if not re.search(options.pattern, name):
            continue
        theirs, ours = race(training_step(function, [torch.randn(shape) for shape in shapes]), options.seconds, "cpu")
        ratios.append(theirs / ours)
        print(f"| {name} | {theirs * 1e6:.0f} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x. Least: {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()
