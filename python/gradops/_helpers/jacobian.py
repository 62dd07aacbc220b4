"""Products with the Jacobian or the Hessian of a result that any differentiable torch code has computed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Tensors = Tensor | Iterable[Tensor]


def vjp(y: Tensors, x: Tensors, v: Tensors) -> tuple[Tensor, ...]:
    """`v^T dy/dx`, for a `y` that was computed from `x`. `v` is shaped like `y`, and the result like `x`.

    Each argument is a tensor or a sequence of them. The graph is kept, and an unused input gives zeros.
    """
    outputs, inputs = _check_graph("vjp", "y", y, x)
    return _pull_back(outputs, inputs, _shaped_like("vjp", v, outputs, "y"), create_graph=False)


def jvp(y: Tensors, x: Tensors, v: Tensors) -> tuple[Tensor, ...]:
    """`dy/dx v`, for a `y` that was computed from `x`. `v` is shaped like `x`, and the result like `y`.

    Each argument is a tensor or a sequence of them. The graph is kept. An output that does not depend on `x` gives
    zeros. The ops from `x` to `y` must have second derivatives.
    """
    return _push_forward("jvp", y, x, v, create_graph=False)


def jvp_diff(y: Tensors, x: Tensors, v: Tensors) -> tuple[Tensor, ...]:
    """`jvp`, with a result that is differentiable in `x`, in `v`, and in all else that `y` depends on."""
    return _push_forward("jvp_diff", y, x, v, create_graph=True)


def hvp(loss: Tensor, x: Tensors, v: Tensors) -> tuple[Tensor, ...]:
    """The Hessian of `loss` in `x`, times `v`. `v` and the result are shaped like `x`.

    `loss` has one element. The graph is kept. An input in which `loss` is constant or linear gives zeros.
    """
    outputs, inputs = _check_graph("hvp", "loss", loss, x)
    if len(outputs) != 1 or outputs[0].numel() != 1:
        raise ValueError(f"gradops.hvp: loss must have one element, but has {sum(y.numel() for y in outputs)}")
    directions = _shaped_like("hvp", v, inputs, "x")
    gradients = _pull_back(outputs, inputs, [torch.ones_like(outputs[0])], create_graph=True)
    _require_second_derivatives("hvp", gradients)
    return _pull_back(gradients, inputs, directions, create_graph=False)


def _push_forward(name: str, y: Tensors, x: Tensors, v: Tensors, create_graph: bool) -> tuple[Tensor, ...]:
    """The product with the transpose is linear in its vector, so its own gradient is the product that is wanted."""
    outputs, inputs = _check_graph(name, "y", y, x)
    directions = _shaped_like(name, v, inputs, "x")
    # Any vector would do. Zeros would let a backward pass that masks its gradient by value hide the slope.
    probes = [torch.ones_like(output, requires_grad=output.requires_grad) for output in outputs]
    pulled = _pull_back(outputs, inputs, probes, create_graph=True)
    _require_second_derivatives(name, pulled)
    products = _pull_back(pulled, probes, directions, create_graph)
    return tuple(_attached(product, inputs) for product in products) if create_graph else products


def _pull_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], vectors: Sequence[Tensor], create_graph: bool
) -> tuple[Tensor, ...]:
    live = [(y, v) for y, v in zip(outputs, vectors, strict=True) if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(wanted)
    if live and wanted:
        found = torch.autograd.grad(
            [y for y, _ in live], wanted, [v for _, v in live], True, create_graph, allow_unused=True
        )
    rest = iter(found)
    results = []
    for x in inputs:
        gradient = next(rest) if x.requires_grad else None
        if gradient is None:
            gradient = torch.zeros_like(x)
        elif not create_graph:
            # Autograd may hand back the caller's own vector, an expanded one, or a zero that has no memory.
            gradient = gradient.detach().clone()
        results.append(gradient)
    return tuple(results)


def _attached(product: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The product of a linear function does not depend on `x`, and differentiating it should give zeros, not raise."""
    if not (product.is_floating_point() or product.is_complex()):
        return product
    with torch.enable_grad():
        for x in inputs:
            nothing = x.unsqueeze(0)[:0].sum()  # exactly 0, even if x has a NaN
            product = product + nothing.real.to(product.device, product.dtype)
    return product


def _require_second_derivatives(name: str, gradients: Sequence[Tensor]) -> None:
    """`once_differentiable` cuts the graph at a node that raises if it runs. Autograd would skip it, and give zeros."""
    pending = [gradient.grad_fn for gradient in gradients]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if node.name() == "torch::autograd::Error":
            raise RuntimeError(f"gradops.{name}: the graph has a function whose backward is not differentiable")
        seen.add(node)
        pending.extend(earlier for earlier, _ in node.next_functions)


def as_tensors(name: str, argument: str, given: Tensors) -> list[Tensor]:
    tensors = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else [given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"gradops.{name}: {argument} must hold tensors, but has a {type(tensor).__name__}")
    return tensors


def _check_graph(name: str, result: str, y: Tensors, x: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    outputs, inputs = as_tensors(name, result, y), as_tensors(name, "x", x)
    if not inputs:
        raise ValueError(f"gradops.{name}: x is empty")
    for k, tensor in enumerate(inputs):
        if not tensor.requires_grad:
            raise ValueError(f"gradops.{name}: x[{k}] does not require grad")
    if not any(output.requires_grad for output in outputs):
        raise ValueError(f"gradops.{name}: {result} has no graph; compute it from x, outside torch.no_grad()")
    return outputs, inputs


def _shaped_like(name: str, v: Tensors, others: Sequence[Tensor], other: str) -> list[Tensor]:
    vectors = as_tensors(name, "v", v)
    if len(vectors) != len(others):
        raise ValueError(f"gradops.{name}: v has {len(vectors)} tensors, but {other} has {len(others)}")
    for k, (vector, like) in enumerate(zip(vectors, others, strict=True)):
        if vector.shape != like.shape:
            raise ValueError(
                f"gradops.{name}: v[{k}] has the shape {list(vector.shape)}, but {other}[{k}] has {list(like.shape)}"
            )
    return vectors
