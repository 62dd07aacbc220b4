"""Report the CUDA kernels' registers and spills, from the log of a build.

python tools/report_registers.py build/cuda-2.14.1/log
"""

import re
import statistics
import subprocess
import sys
from pathlib import Path


def summarise(log: str) -> str:
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", log)]
    if not registers:
        return "No CUDA kernel was compiled in this build."
    properties = re.findall(r"Function properties for (\S+)\n.* (\d+) bytes spill stores", log)
    spills = sorted({(int(size), name) for name, size in properties if size != "0"}, reverse=True)
    names = subprocess.run(["c++filt"], input="\n".join(name for _, name in spills), capture_output=True, text=True)
    headline = (
        f"{len(registers)} CUDA kernels. Registers: median {statistics.median(registers):.0f}, most {max(registers)}. "
        f"Largest stack: {max(map(int, re.findall(r'([0-9]+) bytes stack frame', log)))} bytes a thread. "
        f"Functions that spill: {len(spills)}."
    )
    rows = zip(spills, names.stdout.splitlines(), strict=True)
    return "\n".join([headline, *(f"  {size} bytes: {name}" for (size, _), name in rows)])


if __name__ == "__main__":
    print(summarise(Path(sys.argv[1]).read_text()))
