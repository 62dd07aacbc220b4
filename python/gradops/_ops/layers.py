"""Normalisation layers with the arguments of `torch.nn.functional`. Their derivatives are right at every order."""

from collections.abc import Sequence

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import call


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`weight (input - mean) / sqrt(variance + eps) + bias`, over the last dimensions. A large mean costs no digits."""
    return call(ops.layer_norm, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`weight input / sqrt(mean(input^2) + eps)`, over the last dimensions. The squares do not overflow."""
    return call(ops.rms_norm, input, normalized_shape, weight, eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As `layer_norm`, over each group of channels of each sample. `weight` and `bias` have one entry per channel."""
    return call(ops.group_norm, input, num_groups, weight, bias, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `layer_norm`, over each channel of each sample. It updates or uses the running statistics as torch does."""
    return call(ops.instance_norm, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `layer_norm`, over each channel of the whole batch. It updates or uses the running statistics as torch does.

    The running statistics get no gradient, and `batch_norm_backward` does not change them.
    """
    return call(ops.batch_norm, input, running_mean, running_var, weight, bias, training, momentum, eps)
