"""The text of a rule's kernel in Inductor's C++ loops. csrc/compiled/loops.h has the functions that it calls."""

import re
from collections.abc import Sequence

import torch

from gradops import _C
from gradops._integrations.inductor import compat, conditions


def template_arguments(rule: _C.Rule, grad_mask: int, dtype: torch.dtype) -> str:
    element = "double" if dtype == torch.float64 else "float"
    return f"gradops::rules::{rule.family}, /* {rule.name} */ {rule.index}, {grad_mask}, {element}"


# As for torch's own ops, a square or a root is computed again sooner than stored.
_CHEAP = tuple({f"gradops::rules::{rule.family}," for rule in _C.rules() if rule.is_light or rule.family == "roots"})


def is_costly(template: str) -> bool:
    return not template.startswith(_CHEAP)


# Inductor's code for these suits any number of registers.
_MOVES = {"get_index", "load", "store", "store_reduction", "constant", "to_dtype"}
_ARITHMETIC = {"add", "sub", "mul", "truediv", "neg", "square", "sum", "inline_asm_elementwise"}


def registers_for(loop: compat.Loop) -> int:
    """A polynomial is a chain of dependent instructions, so one register at a time leaves the multipliers idle."""
    is_plain = loop.operations <= _MOVES | _ARITHMETIC and loop.dtypes == {torch.float32}
    if not is_plain or not any(map(is_costly, loop.assembly)):
        return 1
    if loop.length is None:
        return 1 if loop.is_nested else 4
    # The idle lanes of the last iteration may add a sixteenth to the work.
    return next((count for count in (4, 2) if -loop.length % (count * loop.lanes) <= loop.length / 16), 1)


def call(template: str, arguments: Sequence[object], are_vectors: bool) -> str:
    function = "on_vectors" if are_vectors else "on_scalars"
    return f"gradops::compiled::{function}<{template}>({', '.join(map(str, arguments))})"


def with_includes(source: str) -> str:
    """Inductor caches a library by its source, so that names the build."""
    families = sorted(set(re.findall(r"gradops::rules::(\w+)", source)))
    headers = ["compiled/loops.h", *(f"rules/{family}.h" for family in families)]
    includes = "".join(f'#include "{conditions.HEADERS / header}"\n' for header in headers)
    return f"// gradops {conditions.build_id()}\n{includes}{source}" if families else source
