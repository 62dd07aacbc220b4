"""Count the vector arithmetic of forward + backward in the AVX2 kernels. Needs valgrind and objdump, on x86-64."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from speed import training_step
from table import op_table

from gradops import _C

OPS_BY_BOUND = {
    "The divider": "rsqrt",
    "A division for each term of a sum": "trigamma polygamma",
    "The divider and a polynomial": "asin acos atan atan2 asinh acosh",
    "One logarithm": "log log2 log10 log1p logit atanh",
    "An exponential, or an angle's reduction, in each pass": "ldexp expm1 sigmoid tanh sin cos tan silu mish sinh cosh",
    "More than one polynomial in a pass": "log_sigmoid erf xlogy ndtr softplus erfc erfinv digamma sinc logaddexp "
    "erfcx gelu lgamma log_ndtr",
    "A logarithm in twice the precision, in each pass": "pow",
}
NAMES = " ".join(OPS_BY_BOUND.values()).split()
VECTORS, LANES = 1024, 8
DIVISION, OTHER = "Divisions and roots", "Other arithmetic"


def run_each_op() -> None:
    torch.set_num_threads(1)
    _C.use_instruction_set("avx2")
    for name in NAMES:
        op = op_table.BY_NAME[name]
        step = training_step(op, op.operands((VECTORS * LANES,), torch.float32))
        os.getppid()  # callgrind ends a profile at each call, so every second profile is one step
        step()
        os.getppid()


def arithmetic_by_address() -> dict[int, str]:
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", _C.__file__], text=True)
    return {
        int(address, 16): DIVISION if mnemonic.startswith(("vdiv", "vsqrt")) else OTHER
        for address, mnemonic in re.findall(r"^ *([0-9a-f]+):\s+(v\w+) .*%ymm", listing, re.MULTILINE)
        if not re.match(r"vp?(mov[adu]|maskmov|broadcast)", mnemonic)
    }


def count(profile: Path, kinds: dict[int, str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    in_gradops = False
    for line in profile.read_text().splitlines():
        if line.startswith("ob="):
            in_gradops = line.endswith(Path(_C.__file__).name) and "gradops" in Path(line).parent.name
        elif in_gradops and line.startswith("0x"):
            address, executions = line.split()
            if kind := kinds.get(int(address, 16)):
                totals[kind] += int(executions)
    if not totals:
        raise RuntimeError(f"{profile.name} shows no vector arithmetic in gradops")
    return totals


def main() -> None:
    kinds = arithmetic_by_address()
    with tempfile.TemporaryDirectory() as folder:
        options = "--dump-before=getppid --dump-instr=yes --dump-line=no --compress-pos=no --compress-strings=no"
        valgrind = ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={folder}/profile", *options.split()]
        subprocess.run([*valgrind, sys.executable, __file__, "--under-valgrind"], check=True)
        profiles = sorted(Path(folder).glob("profile.*"), key=lambda path: int(path.suffix[1:]))
        counts = {name: count(profile, kinds) for name, profile in zip(NAMES, profiles[1::2], strict=True)}

    print(f"avx2; instructions for {LANES} float32 elements\n")
    print(f"| Bound | Ops | {DIVISION} | {OTHER} |\n| --- | --- | ---: | ---: |")
    for bound, names in OPS_BY_BOUND.items():
        cells = [bound, ", ".join(f"`{name}`" for name in names.split())]
        for kind in (DIVISION, OTHER):
            each = [round(counts[name][kind] / VECTORS) for name in names.split()]
            cells.append(" to ".join(map(str, sorted({min(each), max(each)}))))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    run_each_op() if "--under-valgrind" in sys.argv else main()
