"""Read the CUDA kernels of a build with cuobjdump. As a script, it fails if one has too large a stack.

python tools/cuda_binary.py build/cuda-2.14.1
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# At a kernel's first launch the driver reserves its stack for every thread that the GPU can hold: 270,336 on an H100.
MOST_STACK_BYTES = 512


@dataclass(frozen=True)
class Kernel:
    path: Path
    symbol: str
    registers: int
    stack_bytes: int

    def instructions(self) -> list[str]:
        """Its SASS, with the functions that it calls. Each instruction takes 16 bytes."""
        return re.findall(
            r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", cuobjdump("-sass", "-fun", self.symbol, self.path), re.M
        )


def cuobjdump(*arguments: str | Path) -> str:
    program = shutil.which("cuobjdump", path=os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"]))
    if not program:
        raise SystemExit("cuobjdump is not on the PATH. It comes with the CUDA toolkit, and with Triton.")
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout


def plain_names(mangled: list[str]) -> list[str]:
    """Without namespaces, so that a kernel has the same name on a GPU and in the simulator."""
    text = subprocess.run(
        ["c++filt", "-t"], input="\n".join(mangled), check=True, capture_output=True, text=True
    ).stdout
    text = re.sub(r"\w+::| ", "", text).replace("__nv_bfloat16", "BFloat16").replace("__half", "Half")
    return [re.sub(r"^voidkernel<(.*),\w+>\(\w+\)$", r"\1", name) for name in text.splitlines()]


def kernels_in(build: Path) -> dict[str, Kernel]:
    kernels = [
        Kernel(path, symbol, int(registers), int(stack))
        for path in sorted((build / "CMakeFiles" / "kernels_cuda.dir").rglob("*.o"))
        for symbol, registers, stack in re.findall(
            r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage", path)
        )
    ]
    if not kernels:
        raise SystemExit(f"{build} has no CUDA kernels")
    return dict(zip(plain_names([kernel.symbol for kernel in kernels]), kernels, strict=True))


def main() -> int:
    kernels = kernels_in(Path(sys.argv[1]))
    registers = [kernel.registers for kernel in kernels.values()]
    largest = max(kernel.stack_bytes for kernel in kernels.values())
    print(
        f"{len(kernels)} CUDA kernels. Registers: median {statistics.median(registers):.0f}, most {max(registers)}. "
        f"Largest stack: {largest} bytes a thread."
    )
    for name, kernel in kernels.items():
        if kernel.stack_bytes > MOST_STACK_BYTES:
            print(f"{name} has {kernel.stack_bytes} bytes of stack, and may have {MOST_STACK_BYTES}")
    return int(largest > MOST_STACK_BYTES)


if __name__ == "__main__":
    sys.exit(main())
