"""Test, score and time a build on a GPU, and write a report. `./dev gpu` builds, and then runs this.

It needs only torch and pytest. The checks may take two thirds of the time, and the timings take the rest.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from report_registers import summarise

ROOT = Path(__file__).resolve().parents[1]
Command = list[str]


def checks(rehearses: bool) -> list[Command]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "--maxfail=20", "-p", "no:cacheprovider", "-k", "cuda"]
    if rehearses:  # the GPU's tests are left out, but each file is imported
        return [pytest, ["benchmarks/accuracy.py", "--device", "cpu", "--points", "5"]]
    return [
        *([*pytest, str(path.relative_to(ROOT))] for path in sorted((ROOT / "tests").rglob("test_*.py"))),
        *(
            ["benchmarks/accuracy.py", "--device", "cuda", "--points", "200", "--dtype", dtype]
            for dtype in ["float32", "float64", "float16", "bfloat16"]
        ),
    ]


def timings(rehearses: bool) -> list[Command]:
    """The most telling first, since the last may be cut off."""
    device, side, batch, shrink = ("cpu", 16, 4, 256) if rehearses else ("cuda", 4096, 16384, 1)
    return [
        f"benchmarks/{script} --device {device} --seconds {0 if rehearses else 0.05}".split()
        for script in [
            f"speed.py --side {side}",
            "speed.py --side 64",
            f"reduction_speed.py --shrink {shrink}",
            f"gamma_speed.py --side {side // 2}",
            f"linalg_speed.py --batch {batch}",
        ]
    ]


def run(arguments: Command, deadline: float) -> tuple[bool, str]:
    """Whether a Python command succeeded, and its section of the report."""
    start = time.monotonic()
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    try:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, timeout=deadline - start
        )
        output = result.stdout + result.stderr
        succeeded = result.returncode == 0 or ("pytest" in arguments and result.returncode == 5)  # 5: none selected
    except subprocess.TimeoutExpired as timeout:
        succeeded, output = False, (timeout.stdout or b"") + b"\nStopped: the time was up."
    title = f"{'ok' if succeeded else 'FAILED'} in {time.monotonic() - start:.0f} s: python {' '.join(arguments)}"
    text = output.decode(errors="replace").strip()
    print(title if succeeded else f"{title}\n{text[-2000:]}", flush=True)
    return succeeded, f"\n## {title}\n\n```\n{text}\n```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / "gpu.md")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the run, in brief")
    parser.add_argument("--seconds", type=int, default=400, help="the time that the build has left for all this")
    options = parser.parse_args()
    deadline, rehearses = time.monotonic() + options.seconds, options.device == "cpu"
    if not rehearses and not torch.cuda.is_available():
        parser.error("torch sees no GPU, so every test would be skipped; `--device cpu` rehearses the run")

    log = ROOT / "build" / "gpu" / "log"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with options.report.open("w") as report:

        def record(succeeded: bool, section: str) -> None:
            outcomes.append(succeeded)
            print(section, end="", file=report, flush=True)  # so that a run that is killed leaves a report too

        registers = summarise(log.read_text() if log.exists() else "")
        print(f"# gradops on {options.device}\n\n```\n{registers}\n```", file=report, flush=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            running = [pool.submit(run, command, deadline - options.seconds / 3) for command in checks(rehearses)]
            for finished in as_completed(running):
                record(*finished.result())
        for command in timings(rehearses):  # alone on the machine
            record(*run(command, deadline))
    print(f"Wrote {options.report}")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
