"""Finds the lines of a program that led to a call."""

import functools
import os
import sysconfig
from types import CodeType
from typing import Any

import torch

from gradops._extension import _C

Line = tuple[str, int]
Frame = tuple[CodeType, int]  # with the offset of an instruction
_OURS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


@functools.lru_cache(maxsize=1024)
def is_in_torch(file: str) -> bool:
    """Whether the file belongs to torch, to gradops, or to contextlib, which wraps decorated functions."""
    return file.startswith(_OURS) or os.path.basename(file) == "contextlib.py"


def _is_in_library(file: str) -> bool:
    return file.startswith(_OURS + _STANDARD) or any(folder in file for folder in _INSTALLED)


def line_of_backward(function: Any) -> Line | None:
    """That of an autograd.Function, unless it is torch's or ours."""
    code = getattr(function.backward, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_in_torch(code.co_filename) else None


_OF_TORCH, _OF_LIBRARY, _OF_USER = range(3)


def _rank_of(file: str) -> int:
    return _OF_TORCH if is_in_torch(file) else _OF_LIBRARY if _is_in_library(file) else _OF_USER


def calling_frames() -> tuple[Frame, Frame | None]:
    """The innermost outside torch and gradops. If that is in an installed library, also the innermost outside all."""
    return _C.calling_frames(_rank_of, _OF_USER)


def line_of(frame: Frame) -> Line:
    return frame[0].co_filename, _C.line_at(*frame)


def call_site() -> Line:
    """The innermost line outside torch and gradops."""
    return line_of(_C.calling_frames(_rank_of, _OF_LIBRARY)[0])
