"""Run speed.py in each type, size, layout and instruction set, and print one row for each run."""

import os
import re
import subprocess
import sys
from pathlib import Path

from table import describe_machine

from gradops import _C

SETTINGS = {
    "float64": "--dtype float64",
    "bfloat16": "--dtype bfloat16",
    "float16": "--dtype float16",
    "16 elements": "--side 4",
    "4M elements, two threads": "--side 2048 --threads 2",
    "first operand transposed": "--layout transposed",
    "every second column": "--layout stepped",
    "second operand one row": "--layout row",
    "second operand a number": "--layout number",
}
SUMMARY = re.compile(r"Geometric mean of (\d+): (\S+)x eager torch, (\S+) of the limit. Least: (.*)x\.")


def print_row(name: str, arguments: str, **environment: str) -> None:
    command = [sys.executable, str(Path(__file__).with_name("speed.py")), *arguments.split(), *sys.argv[1:]]
    output = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"| {name} | {' | '.join(SUMMARY.findall(output)[0])} |", flush=True)


def main() -> None:
    print(f"{describe_machine('cpu')}\n")
    print("| setting | ops | speed-up | of the limit | least |\n| --- | ---: | ---: | ---: | --- |")
    for name, arguments in SETTINGS.items():
        print_row(name, arguments)
    if _C.instruction_set() == "avx512":
        print_row("both held to AVX2", "", GRADOPS_ISA="avx2", ATEN_CPU_CAPABILITY="avx2")
    print_row("both without AVX2", "", GRADOPS_ISA="portable", ATEN_CPU_CAPABILITY="default")


if __name__ == "__main__":
    main()
