"""Loads the compiled extension, which registers `torch.ops.gradops`."""

import os
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload

_REBUILD = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder of gradops"

try:
    from gradops._build_info import TORCH_VERSION
except ImportError:
    raise ImportError(f"gradops has not been built: {_REBUILD}") from None
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(f"gradops was built for torch {TORCH_VERSION}, but this is {torch.__version__}: {_REBUILD}")

from gradops import _C  # noqa: E402  (it would crash under another torch)

if _forced := os.environ.get("GRADOPS_ISA"):
    try:
        _C.use_instruction_set(_forced)
    except ValueError as error:
        raise ImportError(f"gradops: GRADOPS_ISA is set, but {error}") from None

ops = torch.ops.gradops


def get_include() -> str:
    """The folder to put on a C++ or CUDA compiler's include path, for `#include <gradops/formulas.h>`."""
    return os.path.join(os.path.dirname(_C.__file__), "include")


def kernel_names() -> list[tuple[str, str]]:
    """The name and the overload of all the ops below, which take some time to look up."""
    return [*_C.pointwise_ops(), *((name, "") for name in _C.matrix_ops() + _C.reduction_ops())]


def find_op(name: str, overload: str = "") -> "OpOverload":
    op: OpOverload = getattr(getattr(ops, name), overload or "default")
    return op


def pointwise_ops() -> list["OpOverload"]:
    """Every overload that has kernels. Each broadcasts its tensors and works element by element."""
    return [find_op(name, overload) for name, overload in _C.pointwise_ops()]


def matrix_ops() -> list["OpOverload"]:
    """The same for the ops whose tensors are batches of matrices."""
    return [find_op(name) for name in _C.matrix_ops()]


def reduction_ops() -> list["OpOverload"]:
    """The same for the reductions. They keep the dimensions that their last argument lists, counted from the end."""
    return [find_op(name) for name in _C.reduction_ops()]
