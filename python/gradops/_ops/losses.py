"""Fused losses with the arguments of `torch.nn.functional`. Neither a tiny loss nor its gradient rounds to 0."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import call


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log_softmax(input)` at the class indices `target`, or weighted by the probabilities `target`.

    It makes no tensor of the logits' size but their gradient. An ignored row may hold anything. A label that is out of
    range raises on the CPU, and gives NaN on a GPU. `cross_entropy_backward` gives no gradient for `weight`.
    """
    return call(
        ops.cross_entropy, input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`weight ((1 - target) softplus(input) + pos_weight target softplus(-input))`.

    An infinite logit that agrees with its target has the loss 0. The backward op gives no gradient for the weights.
    """
    return call(
        ops.binary_cross_entropy_with_logits, input, target, weight, size_average, reduce, reduction, pos_weight
    )
