"""`scan`."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradops import _compat
from gradops._extension import ops
from gradops._loops.tracing import check_function, traced


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in _leaves(branch)]
    return [] if tree is None else [tree]


def _shaped_like(tree: Any, leaves: list[Tensor]) -> Any:
    """Takes as many leaves as the tree has from the front of the list."""
    if isinstance(tree, (tuple, list)):
        branches = [_shaped_like(branch, leaves) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return None if tree is None else leaves.pop(0)


def _form_of(tree: Any) -> Any:
    return tuple(_form_of(branch) for branch in tree) if isinstance(tree, (tuple, list)) else tree is not None


def _tensors(tree: Any, what: str) -> list[Tensor]:
    leaves = _leaves(tree)
    for x in leaves:
        if not isinstance(x, Tensor):
            raise TypeError(f"gradops.scan: {what} must be a tensor or a tuple of them, but holds {type(x).__name__}")
    return leaves


def _first_state(x: Any) -> Any:
    """A number keeps all its digits, whatever type the state turns out to have."""
    if not isinstance(x, (int, float, numbers.Real)):
        return x
    return torch.scalar_tensor(float(x), dtype=torch.bool if isinstance(x, bool) else torch.float64, device="cpu")


def _joined(state: Tensor, following: Tensor) -> Tensor:
    """A tensor with the shape and the type that hold both."""
    if state.shape == following.shape and state.dtype == following.dtype:
        return state
    return state | following if state.dtype == following.dtype == torch.bool else state + following


@_compat.never_compiled_alone
def scan(step: Callable[..., Any], state: Any, *inputs: Tensor, dim: int = 0, reverse: bool = False) -> tuple[Any, Any]:
    """Runs `state, output = step(state, *slices)` along a dimension of the inputs, as one op with exact derivatives.

    Returns the last state, and the outputs stacked along `dim`. The Python code of `step` runs only to be recorded, and
    not once for each slice.

    Args:
        step: An elementwise function. It may call functions that have a `slope=`, and read other tensors, which get
            gradients too. Its output is a tensor, a tuple of them, or None.
        state: The state before the first step: a tensor, a number, or a tuple of them.
        inputs: One or more tensors of one length along `dim`. Their slices broadcast with each other and the state.
        dim: The dimension of the time.
        reverse: Runs from the last slice to the first. Each output stays in the place of its slice.
    """
    check_function("gradops.scan", "step", step)
    if not inputs or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError("gradops.scan: the state must be followed by one or more inputs, and each must be a tensor")
    if not isinstance(dim, (int, numbers.Integral)) or isinstance(dim, bool):
        raise TypeError(f"gradops.scan: dim must be an integer, but got {type(dim).__name__}")
    first = _tensors([_first_state(x) for x in _leaves(state)], "the state, unless it is a number,")
    dtype = [*(x.dtype for x in inputs if x.is_floating_point()), torch.get_default_dtype()][0]
    typed = [y if isinstance(x, (Tensor, bool)) else y.to(dtype) for x, y in zip(_leaves(state), first, strict=True)]

    def body() -> tuple[Any, Any]:
        states = typed
        while True:  # again if a step broadcasts or promotes its state
            given = ops._trace_scan.default(states, inputs, dim)
            states = given[: len(first)]
            result = step(_shaped_like(state, list(states)), *given[len(first) :])
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError("gradops.scan: step must return two things, the next state and an output")
            following = _tensors(result[0], "the next state")
            if _form_of(result[0]) != _form_of(state):
                raise TypeError(
                    f"gradops.scan: step must return a state like the one it got, with {len(first)} tensors in the "
                    f"same tuples, but returned one with {len(following)}"
                )
            joined = [_joined(x, y) for x, y in zip(states, following, strict=True)]
            if all(x.shape == y.shape and x.dtype == y.dtype for x, y in zip(states, joined, strict=True)):
                break
            states = joined
        outputs = _tensors(result[1], "the output")
        stacked = list(ops._traced_scan.default(first, inputs, states, following + outputs, dim, bool(reverse)))
        return _shaped_like(state, stacked), _shaped_like(result[1], stacked)

    return traced(body)


scan.__module__ = "gradops"
