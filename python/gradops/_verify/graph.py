"""The autograd graph of a run, and the line that each of its nodes answers for."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradops import _compat
from gradops._scopes.sites import Line, line_of_backward
from gradops._verify.runs import Result, Run

Edge = tuple[Any, int]
Gradients = Sequence[Tensor | None]


class Place(NamedTuple):
    op: str
    site: Line
    called_from: Line | None


class Graph:
    def __init__(self, run: Run, loss: Tensor) -> None:
        self.loss = loss
        self.results: dict[Edge, Result] = {}
        self.makers: dict[Any, Result] = {}
        for result in run.results.values():
            if result.edge and (result.edge not in self.results or self.results[result.edge].op == "detach"):
                self.results[result.edge] = self.makers[result.edge[0]] = result
        self.readers: dict[Any, list[Any]] = {loss.grad_fn: []}
        pending: list[Any] = [loss.grad_fn]
        while pending:
            for source, _ in (node := pending.pop()).next_functions:
                if source is not None:
                    pending += [source] * (source not in self.readers)
                    self.readers.setdefault(source, []).append(node)

    def backward(
        self, tensors: list[Tensor], visit: Callable[[Any, Gradients, Gradients], None] | None = None
    ) -> list[Tensor]:
        """Keeps the gradient of each result. `visit` gets each node, what it sends on, and what it got."""

        def after(node: Any, emitted: Gradients, incoming: Gradients) -> None:
            with torch.no_grad():
                emitted, incoming = ([x if x is None else x.to_dense() for x in xs] for xs in (emitted, incoming))
                for k, grad in enumerate(incoming):
                    if result := self.results.get((node, k)):
                        result.gradient = grad
                if visit:
                    visit(node, emitted, incoming)

        hooks = [node.register_hook(partial(after, node)) for node in self.readers if node.next_functions]
        try:
            # With the other leaves, a node also runs if all the tensors are cut off before it.
            others = {x for node in self.readers if (x := getattr(node, "variable", None)) is not None} - set(tensors)
            return gradients_of(self.loss, [*tensors, *others])[: len(tensors)]
        finally:
            for hook in hooks:
                hook.remove()

    def origin_of(self, node: Any) -> Any:
        """For a node within a derivative that the loss takes, the one that was differentiated."""
        while (maker := self.makers.get(node)) and maker.made_for is not None and maker.made_for is not node:
            node = maker.made_for
        return node

    def place_of(self, node: Any) -> Place | None:
        node = self.origin_of(node)
        maker = self.makers.get(node)
        if isinstance(node, BackwardCFunction):
            function = _compat.function_of_node(node)
            if line := line_of_backward(function):
                return Place(function.__name__, line, maker.called_from if maker else None)
            return Place(function.__name__, maker.site, maker.called_from) if maker else None
        return place_of(maker) if maker else None


def place_of(result: Result) -> Place:
    return Place(re.sub(r"^(native|linalg|rows)_|_from_output$", "", result.op), result.site, result.called_from)


def gradients_of(loss: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach().to_dense() for x in torch.autograd.grad(loss, tensors, materialize_grads=True)]
