"""Decides whether to build the GPU kernels, with which nvcc, and for which GPUs."""

import os
import shutil
import sys

from find_torch import Torch
from toolchain import from_wheel, output_of, switch

WHEELS = "cuda-toolkit[nvcc,cccl]"  # the extra `nvcc` brings nvvm, crt and the runtime, of the same release
# torch reads TORCH_CUDA_ARCH_LIST, or else looks at the GPUs that are present. With neither, the build serves every GPU
# from Volta on that this torch does. Code for the oldest of a generation runs on all of it, and PTX on later ones.
ARCHITECTURE_FLAGS = """
import os, torch
from torch.utils.cpp_extension import _get_cuda_arch_flags
if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
    numbers = [int(name.split("_")[1].rstrip("af")) for name in torch._C._cuda_getArchFlags().split()]
    oldest = {number // 10: number % 10 for number in sorted(numbers, reverse=True) if number >= 70}
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(f"{major}.{oldest[major]}" for major in sorted(oldest)) + "+PTX"
print(";".join(_get_cuda_arch_flags()))
"""


def wanted_cuda(torch: Torch) -> str | None:
    """The release of CUDA to build for."""
    wanted = switch("GRADOPS_CUDA")
    if wanted and not torch.cuda:
        raise SystemExit(f"gradops: GRADOPS_CUDA=1, but torch {torch.version} was built without CUDA")
    return None if wanted is False else torch.cuda


def find_nvcc(cuda: str) -> str | None:
    """The first that has the same major version."""
    homes = [f"{home}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    folders = [*homes, *os.get_exec_path()] if homes else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    found = [*(shutil.which("nvcc", path=folder) for folder in folders), from_wheel("nvidia-cuda-nvcc", "nvcc")]
    return next((x for x in found if x and f"release {cuda.split('.')[0]}." in output_of(x, "--version")), None)


def wheels_for(cuda: str) -> str | None:
    """Before CUDA 13, the wheel that is named for nvcc holds only ptxas."""
    return f"{WHEELS}=={cuda}.*" if int(cuda.split(".")[0]) >= 13 else None


def no_nvcc(cuda: str) -> SystemExit:
    """An error, since pip would hide a warning, and the ops would then be missing on the GPU."""
    pip, wheels = "uv pip" if "UV" in os.environ else "pip", wheels_for(cuda)
    cure = f'Run `{pip} install "{wheels}"`' if wheels else f"Install NVIDIA's CUDA Toolkit {cuda} and set CUDA_HOME"
    return SystemExit(
        f"gradops: torch has CUDA {cuda}, but no nvcc of that major version is under CUDA_HOME or on the PATH.\n"
        f"{cure}, or set GRADOPS_CUDA=0 to build with no GPU kernels."
    )


def cuda_requirements(torch: Torch | None) -> list[str]:
    if torch is None:  # the torch that pip is about to fetch pins the release
        return [WHEELS] if sys.platform == "linux" and switch("GRADOPS_CUDA") is not False else []
    if not (cuda := wanted_cuda(torch)) or find_nvcc(cuda):
        return []
    if wheels := wheels_for(cuda):
        return [wheels]
    raise no_nvcc(cuda)


def cuda_options(torch: Torch) -> dict[str, object]:
    """For CMake."""
    if not (cuda := wanted_cuda(torch)):
        return {"GRADOPS_CUDA": False}
    if not (nvcc := find_nvcc(cuda)):
        raise no_nvcc(cuda)
    flags = torch.python.ask(ARCHITECTURE_FLAGS)
    return {"GRADOPS_CUDA": True, "CMAKE_CUDA_COMPILER": nvcc, "GRADOPS_CUDA_ARCH_FLAGS": flags}
