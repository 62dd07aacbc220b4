"""Makes torch.utils.checkpoint recompute as it first computed, wherever backward is called.

torch restores autocast and the random state for a recomputation, but not the function modes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils import checkpoint

from gradops import _modes


class _Recomputation:
    """The attribute in which torch keeps the function to run again. It adds the settings of the first run."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.restored: dict[type[_modes.Mode], bool] = {}  # False for a kind that is turned off instead

    def __set__(self, holder: object, function: Callable[..., Any]) -> None:
        settings = {kind: _modes.settings_of(kind) for kind, is_restored in self.restored.items() if is_restored}
        vars(holder).update({self.name: function, "gradops_settings": settings})

    def __get__(self, holder: object, owner: object = None) -> Any:
        if holder is None:
            return self
        function, first = vars(holder)[self.name], vars(holder).get("gradops_settings", {})

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as blocks:
                for kind in list(self.restored):
                    if _modes.settings_of(kind) != first.get(kind, ()):
                        blocks.enter_context(_modes.Block(kind, first.get(kind, ())))
                return function(*args, **kwargs)

        return recompute


_REENTRANT, _NOT_REENTRANT = _Recomputation("run_function"), _Recomputation("recompute_fn")


def carry(kind: type[_modes.Mode], *, only_if_differentiated: bool = False) -> None:
    """Carries a kind of mode over from now on. There is no undo, since a graph may outlive any block.

    Only a reentrant checkpoint differentiates what it recomputes. The other kind takes the saved tensors from it.
    """
    _REENTRANT.restored[kind] = True
    _NOT_REENTRANT.restored[kind] = not only_if_differentiated
    checkpoint.CheckpointFunction._backward_cls.run_function = _REENTRANT  # type: ignore[attr-defined]
    checkpoint._CheckpointFrame.recompute_fn = _NOT_REENTRANT  # type: ignore[attr-defined]
