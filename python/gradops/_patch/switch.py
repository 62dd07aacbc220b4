"""Connects the blocks and installations of all patches to the kernels in the dispatcher."""

import threading
from typing import Any

from gradops import _compat
from gradops._extension import _C
from gradops._patch import compilers, functions, rewrites
from gradops._patch.coverage import accepts
from gradops._scopes import checkpoint
from gradops._scopes.switch import Block, Switch


class _Patches(Switch):
    off = ""

    def changed(self, known: str | None = None) -> None:
        tally = None if known is None else tally_of(self.open[0].owner)
        _C.settings_changed(not self.open and not self.installed, known, tally)

    def count_recomputation(self, change: int) -> None:
        _C.count_recomputation(change)

    def in_force(self) -> str:
        return _C.settings_in_force()


PATCHES = _Patches()
_start_lock, _has_started = threading.RLock(), False


def _owner_of(block: Block | None) -> object:
    return block.owner if block else next(reversed(PATCHES.installed), None)


@_compat.never_compiled_alone
def tally_of(owner: Any) -> _C.Tally | None:
    """It is made here, since Dynamo traces the patch's constructor. Other owners of blocks have none."""
    if getattr(owner, "_tally", False) is None:
        vars(owner).setdefault("_tally", _C.Tally())
    return getattr(owner, "_tally", None)


@_compat.never_compiled_alone
def _find_settings(may_inherit: bool) -> tuple[str | None, bool, _C.Tally | None]:
    """Called from C++ when its cached settings may be stale. The flag says whether it may cache the answer."""
    block, may_be_cached = PATCHES.innermost()
    settings = block.settings if block else None if may_inherit else PATCHES.installed_here()
    return settings, may_be_cached, None if settings == PATCHES.off and not block else tally_of(_owner_of(block))


def begin_in_graph(settings: str) -> None:
    """Begins a block in a compiled graph. Dynamo also runs it to infer its result, and that run must have no effect."""
    if not _compat.is_inferring_a_node():
        PATCHES.begin(settings, begin_in_graph)


def end_in_graph() -> None:
    if not _compat.is_inferring_a_node():
        PATCHES.end(begin_in_graph)


@_compat.constant_when_compiled  # so that Dynamo runs it, if the first patch is in compiled code
def start() -> None:
    """Hooks into Python code of torch. This waits for the first patch, so that importing gradops replaces nothing."""
    global _has_started
    if _has_started:
        return
    with _start_lock:
        if _has_started:
            return  # type: ignore[unreachable]
        _compat.forget_cached_dispatch([*_ROUTED, *_FOLLOWED])
        functions.replace_all(PATCHES)
        checkpoint.carry(PATCHES)
        compilers.follow(PATCHES, frozenset(_ROUTED), [begin_in_graph, end_in_graph])
        _has_started = True


@_compat.never_compiled_alone
def _note_rewrite(formula: str, cure: str, may_be_traced: bool) -> None:
    rewrites.count(getattr(_owner_of(PATCHES.innermost()[0]), "_rewrites", None), formula, cure, may_be_traced)


# Register the kernels at import: by the first patch, other threads may be calling these ops.
_ROUTED, _FOLLOWED = _C.start_routing(_find_settings, accepts, _note_rewrite)
