"""Routes the calls of an existing model to gradops."""

import difflib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import gradops
from gradops import _checkpoint, _modes, distributions
from gradops._composites import COMPOSITES, Composite
from gradops._overrides import Override
from gradops._routes import ROUNDED_ROUTES, ROUTES, Route, are_covered, name_of

_OPS = frozenset(route.op for route in ROUTES.values())
# torch's values and gradients are the same, bit for bit, and its calls cost less.
_ONLY_ON_REQUEST = frozenset({"add", "sub", "neg", "diag", "tril", "triu", "trace"})
_OP_NAMED = {name_of(function): route.op for function, route in ROUTES.items()} | {op: op for op in _OPS}


def _handled_by_name() -> dict[str, list[tuple[object, Route | None, Route | None, Composite | None]]]:
    """Dynamo's guards fail on a table whose keys are the functions themselves."""
    table: dict[str, list[tuple[object, Route | None, Route | None, Composite | None]]] = {}
    for function in {*ROUTES, *COMPOSITES}:
        handlers = ROUTES.get(function), ROUNDED_ROUTES.get(function), COMPOSITES.get(function)
        table.setdefault(function.__name__, []).append((function, *handlers))
    return table


_HANDLED = _handled_by_name()


def _rsample_of(ours: Any, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    names, our_rsample = tuple(ours.arg_constraints), ours.rsample

    def rsample(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if "rsample" in _modes.settings_of(PatchMode) and are_covered([getattr(self, name) for name in names]):
            draw: Tensor = our_rsample(self, *args, **kwargs)
            return draw
        return stock(self, *args, **kwargs)

    return rsample


class PatchMode(_modes.Mode):
    """Its settings are the names of the ops to route, and "exact NAME" for those that take their exact slopes."""

    rank = 0
    installed: ClassVar[list[_modes.Scope]] = []
    overrides = tuple(
        Override(getattr(torch.distributions, name), "rsample", partial(_rsample_of, getattr(distributions, name)))
        for name in ["Gamma", "Beta", "Dirichlet", "StudentT"]
    )

    @_modes.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for function, route, rounded, composite in _HANDLED.get(getattr(func, "__name__", ""), ()):
            if function is not func:
                continue
            if rounded is not None and f"exact {rounded.op}" not in self.settings:
                route = rounded
            result = route(args, kwargs) if route is not None and route.op in self.settings else None
            if result is not None:
                return result
            if composite is not None:
                return composite(self, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


def _ops_named(argument: str, names: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(names, (str, Iterable)):
        raise TypeError(f"gradops.patch: {argument} must be a name or several, but got {names!r}")
    ops = []
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"gradops.patch: {argument} takes names such as 'sqrt', but got {name!r}")
        op = _OP_NAMED.get(name) or _OP_NAMED.get(getattr(getattr(gradops, name, None), "__name__", ""))  # an alias
        if op is None:
            close = difflib.get_close_matches(name, _OPS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it routes {', '.join(sorted(_OPS))}"
            raise ValueError(f"gradops.patch: {argument} names {name!r}, which is no op that it routes; {hint}")
        ops.append(op)
    return frozenset(ops)


class patch(_modes.Scope):
    """Routes torch's functions, Tensor methods, operators, `nn` modules and `rsample` to gradops.

    Use it in a `with` block or as a decorator, for this thread; or call `install()` and `undo()`, for the process.
    `only` and `skip` take the names of ops. Where blocks nest, the innermost decides. A call that gradops does not
    cover goes to torch, and no result changes its shape, type or device.
    """

    _kind = PatchMode

    @_modes.never_compiled_alone
    def __init__(
        self,
        *,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        exact_tails: bool = False,
    ) -> None:
        chosen = _OPS - _ONLY_ON_REQUEST if only is None else _ops_named("only", only)
        self._ops = chosen if skip is None else chosen - _ops_named("skip", skip)
        self._exact = exact_tails or only is not None
        if not torch.compiler.is_dynamo_compiling():
            _checkpoint.carry(PatchMode)

    @property
    def _settings(self) -> frozenset[str]:
        return self._ops | {f"exact {op}" for op in self._ops} if self._exact else self._ops - {"softsign"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 has only the ops. Few of them mean that `only` named them."""
        vars(self).update({"_exact": len(state["_ops"]) < len(_OPS) / 2} | state)

    @_modes.never_compiled_alone
    def __enter__(self) -> "patch":
        _modes.enter(PatchMode, self._settings)
        return self
