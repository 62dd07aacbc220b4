"""A list of tensors as one vector, and back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradops._helpers.jacobian import Tensors, as_tensors


def flatten(tensors: Tensors) -> Tensor:
    """The elements of all the tensors, in order, as one new vector. It is differentiable."""
    parts = [tensor.reshape(-1) for tensor in as_tensors("flatten", "tensors", tensors)]
    return torch.cat(parts) if parts else torch.empty(0)


def unflatten_like(vector: Tensor, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Views of `vector` that are shaped like `tensors`: the inverse of `flatten`.

    `vector` has one dimension, or is a single row or column. ValueError if the sizes differ.
    """
    likes = as_tensors("unflatten_like", "tensors", tensors)
    if not isinstance(vector, Tensor):
        raise TypeError(f"gradops.unflatten_like: vector must be a tensor, but is a {type(vector).__name__}")
    if sum(size != 1 for size in vector.shape) > 1:
        raise ValueError(f"gradops.unflatten_like: vector must have one dimension, but has {list(vector.shape)}")
    total = sum(like.numel() for like in likes)
    if vector.numel() != total:
        raise ValueError(f"gradops.unflatten_like: vector has {vector.numel()} elements, but the tensors have {total}")
    views, start = [], 0
    for like in likes:  # not `split`, whose views refuse in-place ops under autograd
        views.append(vector.view(-1).narrow(0, start, like.numel()).view(like.shape))
        start += like.numel()
    return views
