"""Compares a gradient with that of the same code in float64, and finds the op at which they part."""

from functools import cache
from typing import Any

from torch import Tensor

from gradops import _compat
from gradops._verify.graph import Graph, Place
from gradops._verify.runs import Run


def error_of(got: Tensor | None, truth: Tensor | None) -> float | None:
    if got is None or truth is None or got.shape != truth.shape:
        return None
    return float((got - truth).nan_to_num(0, 0, 0).norm() / truth.nan_to_num(0, 0, 0).norm().clamp_min(1e-300))


def least_accurate(gradients: list[Tensor], truths: list[Tensor], sizes: list[float], eps: float) -> int | None:
    """Among the tensors whose gradients are off by over 1%, or by over 30 roundings of a half type."""
    weights = [float(truth.norm()) * size for truth, size in zip(truths, sizes, strict=True)]
    errors = {}
    for k, (got, truth) in enumerate(zip(gradients, truths, strict=True)):
        error = float((got - truth).norm()) * sizes[k]
        # A gradient that should be 0, as that of a bias before a normalisation, has the rounding of the others.
        if (
            error > max(0.01, 30 * eps) * weights[k]
            and error > min(1000 * eps, 0.1) * max(weights)
            and max(weights) > 0
        ):
            errors[k] = error / (weights[k] + 1e-6 * max(weights))
    return max(errors, key=errors.__getitem__, default=None)


def place_of_loss(graph: Graph, narrow: Run, leaf: Any, error: float) -> Place | None:
    @cache
    def error_at(node: Any, name: str) -> float | None:
        result = graph.makers.get(node)
        twin = result and narrow.results.get(result.key)
        return error_of(getattr(twin, name), getattr(result, name)) if twin else None

    def worst(nodes: list[Any], name: str, least: float) -> Any:
        errors = {node: error_at(node, name) for node in nodes}
        over = {node: x for node, x in errors.items() if x is not None and x > least}
        return max(over, key=over.__getitem__, default=None)

    def size_at(node: Any) -> float:
        gradient = graph.makers[node].gradient if node in graph.makers else None
        return 0 if gradient is None else float(gradient.norm())

    def harm_at(node: Any) -> float:
        """How far its lost digits move the loss, if it has far fewer than its operands."""
        own, before = error_at(node, "value") or 0, [error_at(x, "value") or 0 for x, _ in node.next_functions]
        if (
            own < least / 20
            or min(own, 1) < 30 * max(before, default=0)
            or (result := graph.makers[node]).gradient is None
        ):
            return 0
        return float((result.gradient * (narrow.results[result.key].value - result.value)).nan_to_num(0, 0, 0).norm())

    # Towards the loss for as long as the gradient is wrong. It is made wrong there, unless an earlier value is.
    node, least = leaf, min(error, 1) / 20
    while reader := worst(graph.readers.get(node, []), "gradient", least):
        node = reader
    earlier, pending = {}, list(graph.readers.get(node, []))
    last = max(pending, key=size_at, default=node)
    pending.append(node)
    while pending:
        if (node := pending.pop()) is not None and node not in earlier:
            earlier[node] = harm_at(node)
            pending += [x for x, _ in node.next_functions]
    most = max(earlier.values())
    harmful = [x for x, harm in earlier.items() if harm > most / 10]
    return graph.place_of(min(harmful, key=_compat.number_of_node, default=last))
