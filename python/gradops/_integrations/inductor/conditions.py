"""Whether the ops may fuse. Where they may not, compiled code calls their kernels."""

import hashlib
import os
import re
import warnings
from functools import cache
from pathlib import Path

import torch
from torch._inductor import config

from gradops import _build_info
from gradops._extension import _C, get_include

HEADERS = Path(get_include(), "gradops")


def is_wanted() -> bool:
    return os.environ.get("GRADOPS_FUSE") != "0"


def can_fuse(device: torch.device) -> bool:
    if not is_wanted():
        return False
    if device.type == "cuda":
        return _build_info.CUDA and config.cuda_backend == "triton"
    if device.type != "cpu" or config.cpu_backend != "cpp":
        return False
    # The formulas count on each rounding that they spell out.
    if config.cpp.enable_unsafe_math_opt_flag or config.cpp.enable_floating_point_contract_flag not in ("off", False):
        warn_once("Inductor is set to compile with fast-math or contraction, which would cost them their accuracy")
        return False
    if re.search(r"""["\\\n]|'''""", str(HEADERS)):
        warn_once(f"C++ cannot include a header from {str(HEADERS)!r}")
        return False
    return True


@cache
def warn_once(reason: str) -> None:
    warnings.warn(f"gradops' ops do not fuse under torch.compile, because {reason}", stacklevel=1)


@cache
def build_id() -> str:
    """Changes with anything that a compiled graph may depend on."""
    digest = hashlib.sha256(Path(_C.__file__).read_bytes() + bytes(HEADERS))  # its code names that folder
    for path in sorted([*HEADERS.rglob("*.*"), *Path(__file__).resolve().parents[2].rglob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]
