"""Makes torch.compile and torch.export follow the patch in force."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from gradops import _compat
from gradops._after_import import after_import
from gradops._scopes.switch import Switch


def follow(switch: Switch, routed: Collection[str], in_graph: list[Callable[..., None]]) -> None:
    """`routed` has the full names of the ATen ops with routes. A graph may call the functions `in_graph`."""
    after_import("torch._dynamo", lambda: _follow_in_compile(switch, in_graph))
    after_import("torch.fx.experimental.proxy_tensor", lambda: _follow_in_export(switch, routed))


def _follow_in_compile(switch: Switch, in_graph: list[Callable[..., None]]) -> None:
    """Dynamo records torch's ops, and the backend's trace routes them. So the caches of both depend on the settings."""

    def guard_for(settings: str) -> Callable[[object], bool]:
        return lambda _: bool(switch.in_force() == settings)

    def around_backend(add_guard: Callable[..., None], compile: Callable[[], Any]) -> Any:
        settings, blocks, tag = switch.in_force(), switch.blocks_here(), torch.compiler.config.cache_key_tag
        add_guard(guard_for(settings), "gradops.patch() has the same settings")
        try:
            with torch.compiler.config.patch(cache_key_tag=f"{tag} gradops.patch {settings}" if settings else tag):  # type: ignore[attr-defined]
                return compile()
        finally:
            for block in switch.blocks_here():  # left open by a trace that failed
                if block not in blocks:
                    switch.end(block.owner)

    for function in in_graph:
        torch.compiler.allow_in_graph(torch.fx.node.has_side_effect(function))
    _compat.wrap_backend_calls(around_backend)
    _compat.guard_compiled_code(guard_for(switch.off), "gradops.patch() is off")


def _follow_in_export(switch: Switch, routed: Collection[str]) -> None:
    """Export records a call before it reaches the patch's kernels, so offer the call to those kernels first."""

    def offer(op: Any, args: Any, kwargs: Any) -> Any:
        return _compat.call_with_dispatch_key(op, "TESTING_ONLY_GenericMode", args, kwargs)

    _compat.intercept_export(lambda op: op.name() in routed and switch.in_force(), offer)
