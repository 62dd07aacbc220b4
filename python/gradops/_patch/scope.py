import sys
from collections.abc import Iterable
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._extension import _C
from gradops._patch import switch
from gradops._patch.calls import Calls, read
from gradops._patch.names import DEFAULT_OPS, ops_named
from gradops._patch.rewrites import Counts, Rewrite, listed
from gradops._patch.settings import spell
from gradops._scopes.scope import Scope

_DEFAULT = spell(DEFAULT_OPS, is_exact=False, is_named=False, is_stable=True)


class patch(Scope):
    """Routes torch's functions, Tensor methods, operators, `nn` modules and `rsample` to gradops.

    Use it in a `with` block or as a decorator, for this thread; or call `install()` and `undo()`, for the process.
    `only` and `skip` take the names of ops. Where blocks nest, the innermost decides. A call that gradops does not
    cover goes to torch, and no result changes its shape, strides, type or device.

    `sigmoid`, `tanh` and the other saturating ops take their slopes from their rounded outputs, as in torch. With
    `exact_tails=True` they take their exact slopes, unless later code may divide by `1 - sigmoid(x)`.

    Where a whole formula such as `log(1 + exp(x))` overflows or loses its digits, it is computed in its stable form.
    `stabilize=False` turns that off, and so does `only=()`.
    """

    _switch = switch.PATCHES
    _rewrites: Counts | None = None
    _tally: _C.Tally | None = None

    @_compat.never_compiled_alone
    def __init__(
        self,
        *,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        exact_tails: bool = False,
        stabilize: bool | None = None,
    ) -> None:
        self._words, self._rewrites = _DEFAULT, {}
        if only is not None or skip is not None or exact_tails or stabilize is not None:
            chosen = DEFAULT_OPS if only is None else ops_named("only", only)
            ops = chosen if skip is None else chosen - ops_named("skip", skip)
            is_stable = bool(ops if stabilize is None else stabilize)
            self._words = spell(ops, is_exact=bool(exact_tails), is_named=only is not None, is_stable=is_stable)
        switch.start()

    @property
    def rewrites(self) -> list[Rewrite]:
        """The formulas that were rescued. Each has a `formula`, its `cure`, a `file`, a `line` and a `count`."""
        return listed(self._rewrites or {})

    @property
    def calls(self) -> Calls:
        """For each op, the calls so far that were `routed`, and those `left` to torch by reason. Prints as a table."""
        return read(self._tally) if self._tally else Calls()

    @property
    def _settings(self) -> str:
        return self._words

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tally"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also loads pickles of format 1, which has only `_ops`. It always routed those, and had no `exact_tails`."""
        if "_ops" in state:
            state = {"_words": spell(state["_ops"], is_exact=False, is_named=True)}
        vars(self).update(state)
        switch.start()

    def _end_in_graph(self) -> None:
        switch.end_in_graph()

    @_compat.never_compiled_alone
    def __enter__(self) -> "patch":
        if is_dynamo_compiling():
            switch.begin_in_graph(self._words)
        else:
            self._switch.begin(self._words, self, sys._getframe(1))
        return self
