"""Every spelling in torch of each op that gradops has, and the calls of it that gradops can take."""

import inspect
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops import _build_info, linalg
from gradops import _signatures as to
from gradops._ops import activations as _activations
from gradops._ops import arithmetic as _arithmetic
from gradops._ops import log_space as _log_space
from gradops._ops import powers as _powers
from gradops._ops import special as _special
from gradops._ops import trigonometric as _trigonometric
from gradops._signatures import Adapter

FLOATS = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_REALS = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DEVICES = ("cpu", "meta", "cuda") if _build_info.CUDA else ("cpu", "meta")
_OPTIONS = (int, float, type(None), str, tuple, list, torch.dtype, torch.SymInt, torch.SymFloat, numbers.Real)
# torch's parser also takes NumPy's names, and some functions have their own.
_KEYWORDS = {
    **dict.fromkeys(["self", "x", "a", "x1", "A"], "input"),
    **dict.fromkeys(["x2", "exponent"], "other"),
    **{"axis": "dim", "keepdims": "keepdim"},
}


def name_of(function: Any) -> str:
    """As a user would write it: `erf` for torch.special.erf, `add` for `__add__`, `tanh` for torch.ops.gradops.tanh."""
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.split(".")[0].strip("_").removeprefix("special_").removeprefix("linalg_")


class Route:
    def __init__(self, op: str, adapter: Adapter) -> None:
        self.op, self.adapter = op, adapter
        code = inspect.unwrap(adapter).__code__
        self.keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """The result from gradops, or None if the call is one for torch."""
        kwargs = kwargs or {}
        if kwargs:
            kwargs = {_KEYWORDS.get(key, key): x for key, x in kwargs.items() if key != "out" or x is not None}
            if any(key not in self.keywords for key in kwargs):
                return None
        try:
            return self.adapter(*args, **kwargs) if are_covered((*args, *kwargs.values())) else None
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise  # no fault of the arguments
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None  # torch takes the call, or raises the error that its callers know


def are_covered(arguments: Iterable[Any]) -> bool:
    """Real dense tensors, of which one is a float: integers alone have no gradient, and torch keeps their type."""
    has_float = False
    for x in arguments:
        if not (_is_covered(x) if isinstance(x, Tensor) else isinstance(x, _OPTIONS)):
            return False
        has_float = has_float or (isinstance(x, Tensor) and x.dtype in FLOATS)
    return has_float


def _is_covered(x: Tensor) -> bool:
    return (
        (type(x) is Tensor or _takes_any_op(type(x)))
        and x.dtype in _REALS
        and (torch.compiler.is_dynamo_compiling() or x.layout is torch.strided)  # it may forbid the question
        and not x.is_nested
        and (x.is_cpu or x.device.type in _DEVICES)
    )


def _takes_any_op(subclass: type[Tensor]) -> bool:
    """A subclass that handles ops itself knows only torch's, unless it is one of torch's that we support."""
    if subclass is torch.nn.Parameter or subclass.__name__ == "DTensor":
        return True
    if subclass.__name__ in ("FakeTensor", "FunctionalTensor"):
        return torch._C._current_graph_task_id() < 0  # within a backward pass, they are a compiler's own
    bases = [base for base in subclass.__mro__ if base not in torch.nn.Parameter.__mro__]
    return not any("__torch_function__" in base.__dict__ or "__torch_dispatch__" in base.__dict__ for base in bases)


ROUTES: dict[Any, Route] = {}
ROUNDED_ROUTES: dict[Any, Route] = {}  # in their place, unless a patch asks for the exact slope


def _functions_named(names: Iterable[str]) -> Iterator[Any]:
    for name in names:
        for namespace in (torch, torch.special, F, Tensor):
            if hasattr(namespace, name):
                yield getattr(namespace, name)


def _add(op: str, adapter: Adapter, *functions: object) -> None:
    ROUTES.update(dict.fromkeys(functions, Route(op, adapter)))


def _add_named(op: str, adapter: Adapter, names: str = "", in_place: Adapter | None = None) -> None:
    """Adds the functions and methods with these names, and their in-place forms: `name_` and `__iname__`."""
    plain = (names or op).split()
    overwriting = [f"__i{name[2:]}" if name.startswith("__") else f"{name}_" for name in plain]
    _add(op, adapter, *_functions_named(plain))
    _add(op, in_place or to.in_place(adapter), *_functions_named(overwriting))


def _add_elementwise() -> None:
    other_names = {
        **{name: f"arc{name[1:]}" for name in ["asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"]},
        **{"neg": "negative __neg__", "abs": "absolute __abs__", "sigmoid": "expit", "log_sigmoid": "logsigmoid"},
        **{"lgamma": "gammaln", "digamma": "psi", "gammainc": "igamma", "gammaincc": "igammac"},
        **{"pow": "__pow__", "mod": "remainder __mod__", "add": "__add__", "sub": "subtract __sub__"},
    }
    ops = {
        name: op
        for module in (_activations, _arithmetic, _log_space, _powers, _special, _trigonometric)
        for name, op in vars(module).items()
    }
    for adapt, names in [
        (to.unary, "neg abs rad2deg deg2rad square log log2 log10 log1p sin cos asin acos atan sinh cosh"),
        (to.unary, "asinh acosh atanh log_sigmoid softsign erf erfinv lgamma digamma sinc erfc erfcx log_ndtr"),
        (to.unary_on_copy, "reciprocal rsqrt expm1 tan tanh sigmoid ndtr exp sqrt"),
        (to.binary, "mod pow logaddexp atan2 gammainc gammaincc xlogy"),
        (to.with_alpha, "add sub"),
    ]:
        for name in names.split():
            _add_named(name, adapt(ops[name]), f"{name} {other_names.get(name, '')}")

    for name in ["reciprocal", "rsqrt", "expm1", "tan", "tanh", "sigmoid", "exp", "sqrt"]:
        spellings, adapter = f"{name} {other_names.get(name, '')}".split(), to.from_output(ops[name])
        ROUNDED_ROUTES.update(dict.fromkeys(_functions_named(spellings), Route(name, adapter)))
        ROUNDED_ROUTES.update(dict.fromkeys(_functions_named([f"{name}_"]), Route(name, to.in_place(adapter))))

    for op, adapter, names in [
        ("mul", to.binary(_arithmetic.mul), "mul multiply __mul__"),
        ("div", to.div, "div divide true_divide __truediv__ __div__"),
    ]:
        _add_named(op, adapter, names, in_place=to.unless_scaling(to.in_place(adapter)))
    _add("add", to.reflected(_arithmetic.add), Tensor.__radd__)
    _add("sub", to.rsub, torch.rsub, Tensor.__rsub__)
    _add("mul", to.reflected(_arithmetic.mul), Tensor.__rmul__)
    _add("div", to.rdiv, Tensor.__rtruediv__)
    _add("mod", to.reflected(_arithmetic.mod), Tensor.__rmod__)
    _add("pow", to.reflected(_powers.pow), Tensor.__rpow__)
    _add_named("hypot", to.hypot)
    _add_named("copysign", to.copysign)
    _add_named("ldexp", to.ldexp)

    # In place, torch's rectifiers give the same, and save the memory that their callers count on.
    _add("relu", to.relu, torch.relu, F.relu, Tensor.relu)
    _add("leaky_relu", to.leaky_relu, F.leaky_relu)
    _add_named("prelu", to.prelu)
    _add_named("clip", to.clamp, "clip clamp")
    _add_named("clip", to.clamp_min, "clamp_min")
    _add_named("clip", to.clamp_max, "clamp_max")
    _add("smooth_l1", to.smooth_l1_loss, F.smooth_l1_loss)
    _add("smooth_l1", to.smooth_l1_kernel, torch._C._nn.smooth_l1_loss)
    _add_named("softplus", to.softplus)
    _add_named("gelu", to.gelu)
    _add_named("mish", to.with_inplace_flag(_activations.mish))
    _add_named("silu", to.with_inplace_flag(_activations.silu))
    _add_named("logit", to.logit)
    _add("polygamma", to.polygamma, torch.polygamma, torch.special.polygamma)
    _add("polygamma", to.polygamma_method, Tensor.polygamma)
    _add("polygamma", to.in_place(to.polygamma_method), Tensor.polygamma_)


def _add_reductions() -> None:
    _add_named("logsumexp", to.logsumexp)
    _add("norm", to.norm, torch.norm)
    _add("norm", to.norm_method, Tensor.norm)
    _add("norm", to.linalg_norm, torch.linalg.norm)
    _add("norm", to.vector_norm, torch.linalg.vector_norm)
    _add("norm", to.matrix_norm, torch.linalg.matrix_norm)
    _add("normalize", to.normalize, F.normalize)


def _add_linear_algebra() -> None:
    for op in (linalg.diag, linalg.tril, linalg.triu):
        _add_named(op.__name__, to.with_diagonal(op))
    _add_named("trace", to.trace)
    _add_named("cross", to.cross)
    _add("cross", to.linalg_cross, torch.linalg.cross)
    _add("inv", to.unary(linalg.inv), torch.linalg.inv, torch.inverse, Tensor.inverse)
    _add("inv", to.inv_ex, torch.linalg.inv_ex)
    _add("solve", to.solve, torch.linalg.solve)
    _add("solve", to.solve_ex, torch.linalg.solve_ex)
    _add("cholesky", to.cholesky, torch.linalg.cholesky, *_functions_named(["cholesky"]))
    _add("cholesky", to.cholesky_ex, torch.linalg.cholesky_ex)
    _add("det", to.unary(linalg.det), torch.linalg.det, torch.det, Tensor.det)
    _add("slogdet", to.linalg_slogdet, torch.linalg.slogdet)
    _add("slogdet", to.slogdet, torch.slogdet, Tensor.slogdet)


_add_elementwise()
ELEMENTWISE = frozenset(route.op for route in ROUTES.values()) - {"prelu", "smooth_l1"}  # as torch spells them
_add_reductions()
_add_linear_algebra()
_add("rsample", to.standard_gamma, torch._standard_gamma)
