"""Finds the lines of a program that led to a call."""

import functools
import os
import sys
import sysconfig
from types import FrameType
from typing import Any

import torch

Line = tuple[str, int]
_OURS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


@functools.lru_cache(maxsize=1024)
def is_in_torch(file: str) -> bool:
    """Whether the file belongs to torch, to gradops, or to contextlib, which wraps decorated functions."""
    return file.startswith(_OURS) or os.path.basename(file) == "contextlib.py"


@functools.lru_cache(maxsize=1024)
def _is_in_library(file: str) -> bool:
    return file.startswith(_OURS + _STANDARD) or any(folder in file for folder in _INSTALLED)


def line_of_backward(function: Any) -> Line | None:
    """That of an autograd.Function, unless it is torch's or ours."""
    code = getattr(function.backward, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_in_torch(code.co_filename) else None


def call_site() -> Line:
    """The innermost line outside torch and gradops."""
    frame: FrameType = sys._getframe()
    while frame.f_back and is_in_torch(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def own_line(site: Line) -> Line | None:
    """If `site` is in an installed library: the innermost calling line outside all libraries."""
    frame: FrameType | None = sys._getframe() if _is_in_library(site[0]) else None
    while frame and _is_in_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
