"""The text of a rule's kernel in Triton's kernels: nvcc's PTX of csrc/compiled/triton.h, rewritten as inline assembly.

That keeps the roundings of the eager kernels, which Triton's own division and fused products would not.
"""

import re
from functools import cache

import torch

from gradops._integrations.inductor.conditions import HEADERS

# The index of the rule, the grad mask, the type, and the body.
_FUNCTION = re.compile(r"^\.func [^\n]*for_triton\w*?Li(\d+)ELi(\d)E([fd])E\w*\([^)]*\)\s*\{(.*?)^\}", re.M | re.S)
_TABLE = re.compile(r"^\.(?:global|const) [^;=]*? ([\w$]+)\[\d+\] = [^;]*;", re.M)


@cache
def _family(name: str) -> tuple[dict[tuple[int, int, str], str], dict[str, str]]:
    """Its functions, and the declarations of its tables."""
    text = re.sub(r"//.*", "", (HEADERS / "compiled" / f"{name}.triton.ptx").read_text())
    functions = {
        (int(index), int(grad_mask), letter): body for index, grad_mask, letter, body in _FUNCTION.findall(text)
    }
    return functions, {table[1]: table[0] for table in _TABLE.finditer(text)}


@cache
def assembly(family: str, index: int, grad_mask: int, dtype: torch.dtype) -> str:
    """The result is $0, and the arguments follow. The braces give each copy its own registers, labels and tables."""
    functions, tables = _family(family)
    body, move = functions[index, grad_mask, _letter(dtype)], f"mov.b{8 * dtype.itemsize}"
    body = " ".join([*(declaration for name, declaration in tables.items() if name in body), body, "done:"])
    body = body.replace("$", "_")  # Triton would take it for an operand
    body = re.sub(r"%(?=\w)", "%own_", body)  # or they would hide the operands, which have the same kind of name
    body = re.sub(r"ld\.param\.\w+\s+(%\w+), \[\w+_param_(\d)\]", lambda m: f"{move} {m[1]}, ${int(m[2]) + 1}", body)
    body = re.sub(r"st\.param\.\w+\s+\[func_retval0(?:\+0)?\]", f"{move} $0", body)
    body = re.sub(r"\bret;", "bra done;", body)
    return f"{{ {' '.join(body.split())} }}"


def constraints(count: int, dtype: torch.dtype) -> str:
    return "=" + ",".join(_letter(dtype) * (1 + count))


def _letter(dtype: torch.dtype) -> str:
    """Both name mangling and inline assembly spell the types so."""
    return "d" if dtype == torch.float64 else "f"
