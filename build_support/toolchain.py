"""Finds the programs that build the extension, and turns away a machine that cannot."""

import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# Clang comes first, since it poses as GCC 4 too.
COMPILERS = {"__clang_major__": ("Clang", 15), "__GNUC__": ("GCC", 11)}


def switch(name: str) -> bool | None:
    """An environment variable that is 1, 0 or not set."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"gradops: {name} must be 0 or 1, but is {value!r}")
    return value == "1" if value else None


def output_of(*command: str) -> str:
    """Empty if the program is missing."""
    try:
        return subprocess.run(command, input="", capture_output=True, text=True).stdout
    except OSError:
        return ""


def from_wheel(package: str, program: str) -> str | None:
    """A program in this Python's own packages, which the PATH lacks unless the environment is activated."""
    files = [file for found in importlib.metadata.distributions(name=package) for file in found.files or []]
    return next((os.path.normpath(file.locate()) for file in files if file.match(f"bin/{program}")), None)


def find_program(name: str) -> str:
    if path := from_wheel(name, name) or shutil.which(name):
        return path
    raise SystemExit(f"gradops: {name} is missing: run `pip install {name}`")


def check_machine() -> None:
    system, processor = platform.system(), platform.machine()
    if system != "Darwin" and (system != "Linux" or processor not in ("x86_64", "aarch64")):
        raise SystemExit(
            f"gradops: builds on Linux for x86-64 and aarch64, and untested on macOS, not on {system} for {processor}"
        )
    compiler = os.environ.get("CXX") or next(filter(shutil.which, ["c++", "g++", "clang++"]), "c++")
    command = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    macros = dict(re.findall(r"#define (\w+) (\d+)", output_of(*command, "-dM", "-E", "-x", "c++", "-")))
    found = [(name, int(macros[macro]), oldest) for macro, (name, oldest) in COMPILERS.items() if macro in macros]
    name, version, oldest = found[0] if found else ("", 0, 1)
    if version < oldest:
        needed = " or ".join(sorted(f"{name} {oldest}+" for name, oldest in COMPILERS.values()))
        fault = f"{name} {version}" if found else "missing, or neither"
        raise SystemExit(f"gradops: needs {needed}, but `{compiler}` is {fault}. Install one, and name it in CXX.")
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise SystemExit(f"gradops: {sys.executable} lacks its headers. On Debian and Ubuntu, install python3-dev.")
