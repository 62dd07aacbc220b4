"""Compare nvcc's PTX for the rules with the CPU's code: python -m tools.ptx_check [family ...]"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .instructions import UnknownPtxError
from .translate import translate

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "ptx"
COMPILER = os.environ.get("CXX") or "c++"
CACHED_COMPILER = ["ccache", COMPILER] if shutil.which("ccache") else [COMPILER]  # ccache does not keep nvcc's PTX
# Those of the build's flags that decide a result.
CXX_FLAGS = ["-std=c++20", "-DNDEBUG", "-ffp-contract=off", "-fno-math-errno"]
NVCC_FLAGS = ["-std=c++20", "-DNDEBUG", "--fmad=false", "-arch=compute_90", "-ccbin", COMPILER]
# PTX's integers wrap around.
C_FLAGS = ["-O0", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-Werror=implicit-function-declaration"]
MOST_SECONDS = 600  # a wrong loop may never end


class CommandError(Exception):
    """A program failed."""


@dataclass
class Outcome:
    compared: int = 0
    differences: tuple[str, ...] = ()
    error: str = ""


def run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=MOST_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(error) from error
    if done.returncode:
        raise CommandError(f"{' '.join(map(str, command))} ended with status {done.returncode}\n{done.stderr}")
    return done.stdout


def families_in(csrc: Path) -> list[str]:
    return sorted({header.stem for header in csrc.glob("rules/*.h")} - {"rule", "evaluate"})


def build_comparison(family: str, csrc: Path) -> Path:
    ptx, c, gpu, cpu, program = (BUILD / (family + end) for end in [".ptx", ".c", ".gpu.o", ".cpu.o", ""])
    probes = [f"-I{csrc}", f"-DGRADOPS_FAMILY={family}", f'-DGRADOPS_RULES="rules/{family}.h"', f"{HERE}/probes.cpp"]
    run("nvcc", *NVCC_FLAGS, "-x", "cu", "-ptx", *probes, "-o", ptx)
    c.write_text(translate(ptx.read_text()))
    run(*CACHED_COMPILER, *C_FLAGS, f"-I{HERE}", "-x", "c", "-c", c, "-o", gpu)
    run(*CACHED_COMPILER, *CXX_FLAGS, "-Og", "-c", *probes, "-o", cpu)
    run(COMPILER, BUILD / "compare.o", gpu, cpu, "-o", program)
    return program


def check(family: str, csrc: Path) -> Outcome:
    try:
        *differences, count = run(build_comparison(family, csrc)).splitlines()
    except UnknownPtxError as error:
        return Outcome(error=f"unknown PTX: {error}")
    except CommandError as error:
        return Outcome(error=str(error))
    return Outcome(int(count), tuple(differences))


def report(family: str, outcome: Outcome) -> None:
    counts = f"{outcome.compared} functions, {len(outcome.differences)} differ"
    print(f"{family}: {outcome.error or counts}", *outcome.differences, sep="\n  ", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.ptx_check", description=__doc__)
    parser.add_argument("families", nargs="*", help="all by default")
    parser.add_argument("--csrc", type=Path, default=ROOT / "csrc", help="the sources to check")
    options = parser.parse_args()
    csrc = options.csrc.resolve()
    known = families_in(csrc)
    if not known:
        parser.error(f"{csrc} has no rules")
    if not set(options.families) <= set(known):
        parser.error(f"the families are {', '.join(known)}")
    families = sorted(set(options.families)) or known

    BUILD.mkdir(parents=True, exist_ok=True)
    try:
        run("nvcc", "--version")
        run(*CACHED_COMPILER, *CXX_FLAGS, "-O1", f"-I{csrc}", "-c", HERE / "compare.cpp", "-o", BUILD / "compare.o")
    except CommandError as error:
        sys.exit(str(error))

    compared = differing = unchecked = 0
    with ThreadPoolExecutor(2) as pool:
        for family, outcome in zip(families, pool.map(lambda name: check(name, csrc), families), strict=True):
            report(family, outcome)
            compared += outcome.compared
            differing += len(outcome.differences)
            unchecked += bool(outcome.error)
    print(f"{compared} functions compared, {differing} differ; {unchecked} of {len(families)} families not checked")
    return 1 if differing or unchecked else 0


if __name__ == "__main__":
    sys.exit(main())
