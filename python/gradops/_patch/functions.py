"""Replacements for the few functions that torch writes in Python, and that the routes of their ops cannot serve.

A model may have imported such a function by name, so it keeps its identity and gets new code. That code stays, since
swapping it for each block would cost a small training step several percent. It calls the old code if no patch is on.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import parallel_apply
from torch.overrides import has_torch_function

from gradops import _compat, distributions
from gradops._extension import _C, ops
from gradops._ops.activations import softsign
from gradops._patch import calls
from gradops._patch.coverage import is_plain_float
from gradops._patch.settings import has_word
from gradops._scopes.switch import Switch


def _has_plain_parameters(distribution: Any, ours: Any) -> bool:
    return all(is_plain_float(getattr(distribution, name)) for name in ours.arg_constraints)


@_compat.constant_when_compiled
def _is_routed_on_device(is_cuda: bool, op: str, elements: int) -> bool:
    return _C.is_routed_on_device(is_cuda, op, elements)


def _suits_device(distribution: Any, ours: Any, sample_shape: Any) -> bool:
    is_cuda = getattr(distribution, next(iter(ours.arg_constraints))).is_cuda
    draws = -1 if torch.compiler.is_compiling() else math.prod([*sample_shape, *distribution.batch_shape])
    op = "Dirichlet" if ours is distributions.Dirichlet else "rsample"
    return _is_routed_on_device(is_cuda, op, draws if type(draws) is int else -1)


def _rsample(ours: Any, stock: Any, self: Any, sample_shape: Any = (), **options: Any) -> Any:
    takes_call = has_word("rsample") and _has_plain_parameters(self, ours) and _suits_device(self, ours, sample_shape)
    return (ours.rsample if calls.count("rsample", takes_call) else stock)(self, sample_shape, **options)


def _missing_method(method: str, rules: dict[str, str], stock: Any, self: Any, value: Any) -> Any:
    """Only a class that has no such method of its own gets here. `rules` has the op behind each of ours."""
    for name, rule in rules.items():
        ours = getattr(distributions, name)
        if (
            isinstance(self, getattr(torch.distributions, name))
            and has_word(rule)
            and _has_plain_parameters(self, ours)
        ):
            return getattr(ours, method)(self, value)
    return stock(self, value)


def _takes(op: str, x: Any) -> bool:
    """A torch function mode sees the call first, and then makes it again."""
    return isinstance(x, Tensor) and has_word(op) and not has_torch_function([x]) and is_plain_float(x)


def _is_for_compiler(x: Tensor, dim: int) -> bool:
    """As Request::leaves_rows_to_compiler decides for the other row ops."""
    is_compiling = torch.compiler.is_compiling() or _C.is_compiling()  # in torch 2.11 the first is Dynamo's alone
    if not is_compiling or torch.compiler.is_exporting() or has_word("named") or has_word("exact"):
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # the compiler has loaded it

    return not (x.is_cpu and statically_known_true(x.size(dim) <= _C.LONGEST_COMPILED_NORM))


def _normalize(
    stock: Callable[..., Tensor], input: Tensor, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Tensor:
    are_numbers = isinstance(p, (int, float)) and isinstance(dim, int) and isinstance(eps, float)  # and no fx proxies
    is_usual = are_numbers and p == 2 and eps > 0 and out is None
    fits = is_usual and _takes("normalize", input) and -input.dim() <= dim < input.dim()
    if not calls.count("normalize", fits and _is_routed_on_device(input.is_cuda, "normalize", -1)):
        return stock(input, p, dim, eps, out)
    if _is_for_compiler(input, dim):
        in_torch: Tensor = ops._normalize_in_torch.default(input, dim, eps)
        return in_torch
    if input.is_cuda and input.itemsize == 2 and torch.is_autocast_enabled("cuda"):
        input = input.float()
    # Where eps rounds to 0, torch gives NaN at the zero vector. Here that gives 0.
    least_divisor = 0.0 if input.dtype == torch.float16 and eps <= 2**-25 else eps
    unit: Tensor = ops._along.default(input, "normalize_from_output", [dim], True, least_divisor)
    return unit


def _softsign(stock: Callable[..., Tensor], input: Tensor) -> Tensor:
    """torch's slope comes from the rounded quotient, so the exact one has the hazard of an exact tail."""
    return softsign(input) if has_word("exact") and _takes("softsign", input) else stock(input)


def _parallel_apply(switch: Switch, stock: Any, modules: Any, *args: Any, **kwargs: Any) -> Any:
    """The threads of nn.DataParallel get the caller's block, as they get its grad mode and its autocast."""
    block, _ = switch.innermost()
    if block is None:
        return stock(modules, *args, **kwargs)

    def in_block(module: Any, /, *inputs: Any, **options: Any) -> Any:
        switch.begin(block.settings, block.owner)
        try:
            return module(*inputs, **options)
        finally:
            switch.end(block.owner)

    return stock([partial(in_block, module) for module in modules], *args, **kwargs)


# The new code. It runs among the globals of torch's module, where these names are given their values.
_gradops_rsample: Any = None
_gradops_cdf: Any = None
_gradops_icdf: Any = None
_gradops_normalize: Any = None
_gradops_softsign: Any = None
_gradops_parallel_apply: Any = None


def _rsample_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_rsample(*args, **kwargs)


def _cdf_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_cdf(*args, **kwargs)


def _icdf_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_icdf(*args, **kwargs)


def _normalize_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_normalize(*args, **kwargs)


def _softsign_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_softsign(*args, **kwargs)


def _parallel_apply_code(*args: Any, **kwargs: Any) -> Any:
    return _gradops_parallel_apply(*args, **kwargs)


def _replace(function: Any, with_code: Any, handler: Any) -> Any:
    """Returns a copy of the function as it was, which is also the handler's first argument."""
    if function.__closure__ or not function.__globals__["__name__"].startswith("torch."):
        warnings.warn(f"gradops.patch cannot route {function.__qualname__}, which is not torch's own", stacklevel=1)
        return None
    stock = wraps(function)(FunctionType(function.__code__, function.__globals__, None, function.__defaults__))
    del stock.__wrapped__
    function.__globals__[f"_gradops_{function.__name__}"] = partial(handler, stock)
    function.__signature__ = inspect.signature(function)
    function.__code__ = with_code.__code__.replace(co_name=function.__name__)
    return stock


def replace_all(switch: Switch) -> None:
    _replace(inspect.unwrap(parallel_apply), _parallel_apply_code, partial(_parallel_apply, switch))
    for name in ["Gamma", "Beta", "Dirichlet", "StudentT"]:
        ours, rsample = getattr(distributions, name), inspect.unwrap(getattr(torch.distributions, name).rsample)
        _replace(rsample, _rsample_code, partial(_rsample, ours))
    for method, code, rules in [
        ("cdf", _cdf_code, {"Beta": "betainc", "StudentT": "betainc"}),
        ("icdf", _icdf_code, {"Gamma": "gammaincinv", "Beta": "betaincinv", "StudentT": "betaincinv"}),
    ]:
        _replace(getattr(torch.distributions.Distribution, method), code, partial(_missing_method, method, rules))
    for found, code, handler in [(F.normalize, _normalize_code, _normalize), (F.softsign, _softsign_code, _softsign)]:
        function = inspect.unwrap(found)
        if stock := _replace(function, code, handler):
            function.__wrapped__ = stock  # TorchScript reads the source through it
