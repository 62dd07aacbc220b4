"""Comparisons with the release of torch."""

import operator
import re

import torch

_SYMBOLS = {">": "gt", ">=": "ge", "<": "lt", "<=": "le", "==": "eq", "!=": "ne"}


def torch_version(mode: str, version: int | str | tuple[int, ...]) -> bool:
    """Whether the installed torch is `mode` `version`, as in `torch_version(">=", "2.13")`.

    `mode` is one of `> >= < <= == !=` or `gt ge lt le eq ne`. Only the parts given are compared, so on 2.13 both
    `(">=", 2)` and `("<=", 2)` hold. Local and pre-release tags are ignored, on both sides.
    """
    if mode not in (*_SYMBOLS, *_SYMBOLS.values()):
        modes = " ".join([*_SYMBOLS, *_SYMBOLS.values()])
        raise ValueError(f"gradops.torch_version: mode must be one of {modes}, but got {mode!r}")
    wanted = _parts(version)
    installed = _parts(str(torch.__version__)) + (0,) * len(wanted)
    return bool(getattr(operator, _SYMBOLS.get(mode, mode))(installed[: len(wanted)], wanted))


def _parts(version: object) -> tuple[int, ...]:
    if isinstance(version, str):
        if release := re.match(r"\s*v?(\d+(\.\d+)*)", version):
            return tuple(map(int, release[1].split(".")))
        raise ValueError(f"gradops.torch_version: version must start with a number, but got {version!r}")
    parts = tuple(version) if isinstance(version, tuple | list) else (version,)
    if not all(isinstance(part, int) and not isinstance(part, bool) for part in parts):  # the float 2.10 is 2.1
        raise TypeError(f"gradops.torch_version: version must be an int, a tuple of ints or a string, not {version!r}")
    if not parts or min(parts) < 0:
        raise ValueError(f"gradops.torch_version: version needs one part or more, none negative, but got {version!r}")
    return parts
