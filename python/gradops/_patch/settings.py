"""A patch's settings are a string of words: the ops to route, and optionally "exact", "named" and "stable"."""

from collections.abc import Iterable

from gradops import _compat
from gradops._extension import _C


def spell(ops: Iterable[str], *, is_exact: bool, is_named: bool, is_stable: bool = False) -> str:
    words = [*sorted(ops), *["stable"] * is_stable]
    return " ".join([*words, *["exact"] * is_exact, *["named"] * is_named]) if words else ""


@_compat.constant_when_compiled  # compilers.py guards the graph on the settings
def has_word(word: str) -> bool:
    return f" {word} " in f" {_C.settings_in_force()} "
