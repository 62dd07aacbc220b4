"""Loads the compiled extension, which registers `torch.ops.gradops`."""

import os

import torch

_REBUILD = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder of gradops"

try:
    from gradops._build_info import TORCH_VERSION
except ImportError:
    raise ImportError(f"gradops has not been built: {_REBUILD}") from None
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(f"gradops was built for torch {TORCH_VERSION}, but this is {torch.__version__}: {_REBUILD}")

import gradops._C as _C  # noqa: E402  (it would crash under another torch)

if not _C.instruction_sets():
    raise ImportError(f"gradops was built with GRADOPS_NATIVE=1 on a CPU with other instructions: {_REBUILD}")
if _forced := os.environ.get("GRADOPS_ISA"):
    try:
        _C.use_instruction_set(_forced)
    except ValueError as error:
        raise ImportError(f"gradops: GRADOPS_ISA is set, but {error}") from None

ops = torch.ops.gradops
__all__ = ["_C", "get_include", "ops"]


def get_include() -> str:
    """The folder to put on a C++ or CUDA compiler's include path, for `#include <gradops/formulas.h>`."""
    return os.path.join(os.path.dirname(_C.__file__), "include")
