"""Test, score and time a build on a GPU, and write a report. `./dev gpu` builds, and then runs this.

It needs only torch and pytest. The checks may take two thirds of the time, and the timings take the rest.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report_registers import summarise

ROOT = Path(__file__).resolve().parents[1]


def run(arguments: list[str], deadline: float) -> tuple[bool, str]:
    """Whether a Python command succeeded, and its section of the report."""
    seconds = max(round(deadline - time.monotonic()), 1)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    try:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, timeout=seconds
        )
        output = result.stdout + result.stderr
        succeeded = result.returncode == 0 or ("pytest" in arguments and result.returncode == 5)  # 5: none selected
    except subprocess.TimeoutExpired as timeout:
        succeeded, output = False, (timeout.stdout or b"") + f"\nStopped after {seconds} s.".encode()
    title = f"{'ok' if succeeded else 'FAILED'}: python {' '.join(arguments)}"
    print(title, flush=True)
    return succeeded, f"## {title}\n\n```\n{output.decode(errors='replace').strip()}\n```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / "gpu.md")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the run")
    parser.add_argument("--seconds", type=int, default=400, help="the time that the build has left for all this")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    device = ["--device", options.device]

    pytest = ["-m", "pytest", "-q", "--tb=short", "--maxfail=20", "-p", "no:cacheprovider", "-k", options.device]
    checks = [[*pytest, f"tests/{path.name}"] for path in sorted((ROOT / "tests").glob("test_*.py"))]
    checks += [
        ["benchmarks/accuracy.py", *device, "--points", "200", "--dtype", dtype]
        for dtype in ["float32", "float64", "float16", "bfloat16"]
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda arguments: run(arguments, deadline - options.seconds / 3), checks))
    side = "4096" if options.device == "cuda" else "256"
    for script, *arguments in [  # alone on the machine
        ["speed", "--side", side],
        ["speed", "--side", "64"],
        ["gamma_speed", "--side", side],
        ["linalg_speed"],
        ["reduction_speed"],
    ]:
        results.append(run([f"benchmarks/{script}.py", *arguments, *device, "--seconds", "0.05"], deadline))

    log = ROOT / "build" / "gpu" / "log"
    registers = summarise(log.read_text() if log.exists() else "")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text(
        "\n".join([f"# gradops on {options.device}\n", f"{registers}\n", *(text for _, text in results)])
    )
    print(f"Wrote {options.report}")
    return int(not all(succeeded for succeeded, _ in results))


if __name__ == "__main__":
    sys.exit(main())
