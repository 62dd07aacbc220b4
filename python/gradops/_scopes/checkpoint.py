"""Makes torch.utils.checkpoint recompute as it first computed, wherever backward is called.

torch restores autocast and the random state for a recomputation, but knows nothing of our settings.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradops import _compat
from gradops._scopes.switch import Switch


class _Recomputation:
    """A descriptor for the attribute in which torch keeps the function to recompute. It restores our settings."""

    name: str

    def __init__(self) -> None:
        self.restored: dict[Switch, bool] = {}  # False: that switch is turned off during recomputation

    def __set__(self, holder: object, function: Callable[..., Any]) -> None:
        settings = {switch: switch.in_force() for switch, is_restored in self.restored.items() if is_restored}
        vars(holder).update({self.name: function, "gradops_settings": settings})

    def __get__(self, holder: object, owner: object = None) -> Any:
        if holder is None:
            return self
        function, first = vars(holder)[self.name], vars(holder).get("gradops_settings", {})

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as blocks:
                for switch in list(self.restored):
                    switch.count_recomputation(1)
                    blocks.callback(switch.count_recomputation, -1)
                    if switch.in_force() != first.get(switch, switch.off):
                        switch.begin(first.get(switch, switch.off), blocks)
                        blocks.callback(switch.end, blocks)
                return function(*args, **kwargs)

        return recompute


_REENTRANT, _NOT_REENTRANT = _Recomputation(), _Recomputation()


def carry(switch: Switch, *, only_if_differentiated: bool = False) -> None:
    """Makes checkpoints restore the settings of `switch`. There is no undo, since a graph may outlive any block.

    Only a reentrant checkpoint differentiates what it recomputes. A non-reentrant one just takes the saved tensors.
    """
    _REENTRANT.restored[switch] = True
    _NOT_REENTRANT.restored[switch] = not only_if_differentiated
    for attribute, (owner, name) in zip([_REENTRANT, _NOT_REENTRANT], _compat.recomputed_functions(), strict=True):
        attribute.name = name
        setattr(owner, name, attribute)
