"""Builds the extension with CMake, against the torch that will load it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DESCRIBE_TORCH = """
print(json.dumps({"version": torch.__version__, "folder": torch.__path__[0], "cuda": torch.version.cuda}))
"""
# torch reads TORCH_CUDA_ARCH_LIST, or else looks at the GPUs that are present. With neither, the build serves every GPU
# from Volta on that this torch does. Code for the oldest of a generation runs on all of it, and PTX on later ones.
ARCHITECTURE_FLAGS = """
from torch.utils.cpp_extension import _get_cuda_arch_flags
if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
    numbers = [int(name.split("_")[1].rstrip("af")) for name in torch._C._cuda_getArchFlags().split()]
    oldest = {number // 10: number % 10 for number in sorted(numbers, reverse=True) if number >= 70}
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(f"{major}.{oldest[major]}" for major in sorted(oldest)) + "+PTX"
print(";".join(_get_cuda_arch_flags()))
"""


def ask_torch(script: str, environment: dict[str, str]) -> str:
    """The last line that a script prints in a Python of its own."""
    command = [sys.executable, "-c", f"import json, os, torch{script}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"gradops: a question to torch failed:\n{result.stderr}")
    return result.stdout.splitlines()[-1]


def find_torch() -> dict[str, Any] | None:
    """The torch of the environment that is being installed into, or else of the build's own.

    pip isolates a build through these two variables, so a Python without them sees the user's packages.
    """
    isolated = "pip-build-env" in os.environ.get("PYTHONPATH", "")
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in [outside, dict(os.environ)] if isolated else [dict(os.environ)]:
        with contextlib.suppress(RuntimeError):
            return {**json.loads(ask_torch(DESCRIBE_TORCH, environment)), "environment": environment}
    return None


def switch(name: str) -> bool | None:
    """An environment variable that is 1, 0 or not set."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"gradops: {name} must be 0 or 1, but is {value!r}")
    return value == "1" if value else None


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def cuda_options(torch: dict[str, Any]) -> dict[str, object]:
    wanted, nvcc = switch("GRADOPS_CUDA"), find_nvcc()
    if wanted and not torch["cuda"]:
        raise SystemExit(f"gradops: GRADOPS_CUDA=1, but torch {torch['version']} was built without CUDA")
    if wanted and not nvcc:
        raise SystemExit("gradops: GRADOPS_CUDA=1, but nvcc is neither on the PATH nor under CUDA_HOME")
    if wanted is False or not (torch["cuda"] and nvcc):
        return {"GRADOPS_CUDA": False}
    return {
        "GRADOPS_CUDA": True,
        "CMAKE_CUDA_COMPILER": nvcc,
        "GRADOPS_TORCH_CUDA": torch["cuda"],
        "GRADOPS_CUDA_ARCH_FLAGS": ask_torch(ARCHITECTURE_FLAGS, torch["environment"]),
    }


def pybind11_headers(torch: dict[str, Any]) -> str:
    """Those of the pybind11 package, or else the copy in torch, which serves a machine with no network."""
    try:
        import pybind11
    except ImportError:
        return f"{torch['folder']}/include"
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


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        torch = TORCH or find_torch()
        if torch is None:
            raise SystemExit("gradops: install torch first, since the extension is built against it")
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        # A folder that outlives pip's temporary ones keeps rebuilds incremental.
        folder = Path(os.environ.get("GRADOPS_BUILD_DIR") or ROOT / "build" / f"torch-{torch['version']}")
        options = {
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
            "Python_EXECUTABLE": sys.executable,
            "GRADOPS_PYBIND11_INCLUDE": pybind11_headers(torch),
            "GRADOPS_TORCH_DIR": torch["folder"],
            **cuda_options(torch),
            **{name: bool(switch(name)) for name in ("GRADOPS_CUDA_SIMULATOR", "GRADOPS_SANITIZE", "GRADOPS_WERROR")},
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *definitions], check=True)
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        module.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / module.name, module)
        record = f"# Written by setup.py.\nTORCH_VERSION = {torch['version']!r}\nCUDA = {options['GRADOPS_CUDA']}\n"
        for package in (
            {module.parent, ROOT / "python" / "gradops"} if self.editable_mode or self.inplace else {module.parent}
        ):
            (package / "_build_info.py").write_text(record)
            copy_headers(folder, package / "include" / "gradops")


TORCH = find_torch()
setup(
    ext_modules=[Extension("gradops._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if TORCH else ["torch>=2.11"],
)
