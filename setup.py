"""Builds the extension with CMake, against the torch that will load it."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

from cuda_toolkit import cuda_options  # noqa: E402
from find_torch import Torch, find_torch, no_torch  # noqa: E402
from toolchain import check_machine, find_program, switch  # noqa: E402
from wheel_metadata import metadata  # noqa: E402

VERSION = re.findall(r'^__version__ = "(.+)"', (ROOT / "python" / "gradops" / "__init__.py").read_text(), re.M)[0]
SWITCHES = ["GRADOPS_CUDA_SIMULATOR", "GRADOPS_NATIVE", "GRADOPS_SANITIZE", "GRADOPS_WERROR"]


@functools.cache
def target_torch() -> Torch:
    check_machine()
    if torch := find_torch():
        return torch
    raise no_torch()


def pybind11_headers(torch: Torch) -> str:
    """Those of the pybind11 package, or else the copy in torch, which serves a machine with no network."""
    try:
        import pybind11
    except ImportError:
        return f"{torch.folder}/include"
    return str(pybind11.get_include())


def copy_headers(build: Path, target: Path) -> None:
    """Those that need no torch, for gradops.get_include(), and what torch.compile needs."""
    shutil.rmtree(target, ignore_errors=True)
    for folder in ["math", "rules", "compiled"]:
        shutil.copytree(ROOT / "csrc" / folder, target / folder)
    for header in [ROOT / "csrc" / "formulas.h", build / "generated" / "all_rules.h"]:
        shutil.copy(header, target)
    for assembly in build.glob("CMakeFiles/for_triton.dir/**/*.ptx"):
        shutil.copy(assembly, target / "compiled")


def run_cmake(folder: Path, options: dict[str, object]) -> None:
    cmake = find_program("cmake")
    # In a folder that it has configured, CMake ignores a new CXX, and forgets all options at a new nvcc.
    stamp, compilers = folder / "compilers.txt", f"{os.environ.get('CXX')} {options.get('CMAKE_CUDA_COMPILER')}"
    fresh = ["--fresh"] if stamp.exists() and stamp.read_text() != compilers else []
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(compilers)
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    for arguments in (
        [*fresh, "-G", "Ninja", "-S", str(ROOT), "-B", str(folder), *definitions],
        ["--build", str(folder), "--parallel", os.environ.get("MAX_JOBS") or str(cores)],
    ):
        if subprocess.run([cmake, *arguments]).returncode != 0:
            raise SystemExit("gradops: the build failed, for the reason above")


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        torch = target_torch()
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        # A folder that outlives pip's temporary ones keeps rebuilds incremental.
        folder = Path(os.environ.get("GRADOPS_BUILD_DIR") or ROOT / "build" / f"torch-{torch.version}")
        options = {
            "CMAKE_MAKE_PROGRAM": find_program("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "GRADOPS_PYBIND11_INCLUDE": pybind11_headers(torch),
            "GRADOPS_TORCH_DIR": torch.folder,
            **cuda_options(torch),
            **{name: bool(switch(name)) for name in SWITCHES},
        }
        run_cmake(folder, options)
        module.parent.mkdir(parents=True, exist_ok=True)
        module.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / module.name, module)
        record = f"# Written by setup.py.\nTORCH_VERSION = {torch.version!r}\nCUDA = {options['GRADOPS_CUDA']}\n"
        for package in (
            {module.parent, ROOT / "python" / "gradops"} if self.editable_mode or self.inplace else {module.parent}
        ):
            (package / "_build_info.py").write_text(record)
            copy_headers(folder, package / "include" / "gradops")


makes_wheel = not {"dist_info", "bdist_wheel", "editable_wheel"}.isdisjoint(sys.argv)
setup(
    ext_modules=[Extension("gradops._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    **metadata(VERSION, target_torch() if makes_wheel else None, from_sdist=(ROOT / "PKG-INFO").exists()),
)
