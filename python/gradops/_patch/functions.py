"""Replacements for the few functions that torch writes in Python, of ops that are too small to route one by one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from gradops import distributions
from gradops._extension import ops
from gradops._ops.activations import softsign
from gradops._patch.coverage import is_plain_float
from gradops._patch.settings import has_word
from gradops._scopes.overrides import CodeOverride, Override


def _rsample(ours: Any, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    names, our_rsample = tuple(ours.arg_constraints), ours.rsample

    def rsample(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        takes_call = has_word("rsample") and all(is_plain_float(getattr(self, name)) for name in names)
        draw: Tensor = (our_rsample if takes_call else stock)(self, *args, **kwargs)
        return draw

    return rsample


def _takes(op: str, x: Any) -> bool:
    """A torch function mode sees the call first, and then makes it again."""
    return isinstance(x, Tensor) and has_word(op) and not has_torch_function([x]) and is_plain_float(x)


def _normalize(stock: Callable[..., Tensor], input: Tensor, p: Any, dim: Any, eps: Any, out: Any) -> Tensor:
    is_usual = p == 2 and isinstance(dim, int) and isinstance(eps, float) and eps > 0 and out is None
    if not (is_usual and _takes("normalize", input) and -input.dim() <= dim < input.dim()):
        return stock(input, p, dim, eps, out)
    if input.is_cuda and input.itemsize == 2 and torch.is_autocast_enabled("cuda"):
        input = input.float()
    # Where eps rounds to 0, torch gives NaN at the zero vector. Here that gives 0.
    least_divisor = 0.0 if input.dtype == torch.float16 and eps <= 2**-25 else eps
    unit: Tensor = ops._rows_normalize_from_output.default(
        input, [dim % input.dim() - input.dim()], True, least_divisor
    )
    return unit


def _softsign(stock: Callable[..., Tensor], input: Tensor) -> Tensor:
    """torch's slope comes from the rounded quotient, so the exact one has the hazard of an exact tail."""
    return softsign(input) if has_word("exact") and _takes("softsign", input) else stock(input)


OVERRIDES = (
    *(
        Override(getattr(torch.distributions, name), "rsample", partial(_rsample, getattr(distributions, name)))
        for name in ["Gamma", "Beta", "Dirichlet", "StudentT"]
    ),
    CodeOverride(F.normalize, _normalize),
    CodeOverride(F.softsign, _softsign),
)
