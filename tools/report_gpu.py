"""Test, score and time a build on a GPU. `./dev gpu` builds, and then runs this.

It prints each failure and figure as it comes, and keeps them in a report. It needs only torch and pytest.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = "python -m pytest -q --tb=no --fail-aloud --maxfail=20 -p no:cacheprovider"


@dataclass(frozen=True)
class Stage:
    commands: list[str]
    share: float  # of the time that is left, at most
    is_timed: bool = False  # so that its commands run one by one


def selections_of_tests() -> list[str]:
    """A process for each file. Those that compile or call mpmath come first, and the longest are split."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    parts = {"test_accuracy": 6, "test_range": 2, "test_fusion": 4, "test_compile": 3, "test_compilers": 3}
    files.sort(key=lambda x: (x.stem not in parts, "compil" not in x.read_text()))
    return [
        f"-k cuda {path.relative_to(ROOT)}" + (f" --part {part}/{count}" if count > 1 else "")
        for path in files
        for count in [parts.get(path.stem, 1)]
        for part in range(1, count + 1)
    ]


def stages(rehearses: bool) -> dict[str, Stage]:
    """Correctness comes first, and then the most telling figures, since the last may be cut off."""
    device, side, batch, shrink, grow = ("cpu", 16, 4, 256, 1) if rehearses else ("cuda", 4096, 16384, 1, 16)
    sanitizers = [
        f"compute-sanitizer --tool {tool} --kernel-name kns=gradops --error-exitcode 1 "
        f"{PYTEST} tests/cuda/test_paths.py -k {test}"
        for tool in ["memcheck", "racecheck", "synccheck"]
        for test in ["test_elementwise_layouts", "test_summed_gradients", "normalize", "test_solve"]
    ]
    kernels = [
        "gpu_calls.py",
        f"fused_formulas.py --size {side * side}",
        "loops.py scan",
        "loops.py root",
        f"speed.py --side {side}",
        f"speed.py --side {side} --dtype bfloat16 --ops relu sigmoid tanh silu gelu gelu-tanh mish softplus exp mul",
        f"speed.py --side {side} --layout row --ops add mul div",
        f"reduction_speed.py --shrink {shrink} --grow {grow}",
        f"linalg_speed.py --batch {batch}",
        f"linalg_speed.py --batch 1 --ops solve --columns {batch * 4} --sizes 3 16",
        "speed.py --side 64",
        f"gamma_speed.py --side {side // 2}",
    ]
    steps = ["training_steps.py --eager"] + ["training_steps.py"] * (not rehearses)

    def timed(scripts: list[str]) -> list[str]:
        return [f"python benchmarks/{x} --device {device} --seconds {0 if rehearses else 0.03}" for x in scripts]

    return {
        "tests": Stage(
            [f"python -m gradops selftest --device {device}", "python tools/cuda_binary.py build/gpu"]
            + [f"{PYTEST} {x}" for x in (["-k cuda tests"] if rehearses else selections_of_tests())],
            share=0.55,
        ),
        "sanitizer": Stage([] if rehearses else sanitizers, share=0.3),
        "kernels": Stage(timed(kernels), share=0.6, is_timed=True),
        "steps": Stage(timed([f"{x} --grow {grow}" for x in steps]), share=1, is_timed=True),
    }


def run(command: str, deadline: float, report: TextIO) -> bool:
    start, lines = time.monotonic(), []
    words = ["env", *(sys.executable if word == "python" else word for word in command.split())]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    if "compute-sanitizer" in words:  # with torch's cache, a read past a tensor would stay within an allocation
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    status = None
    if start < deadline:
        with subprocess.Popen(
            words,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdout
            timer = threading.Timer(deadline - start, os.killpg, [process.pid, signal.SIGKILL])
            timer.start()
            for line in process.stdout:
                lines.append(line)
                if "pytest" not in words or re.match(r"FAILED|ERROR|=========", line):
                    print(line, end="", flush=True)
            timer.cancel()
        status = process.returncode
    succeeded = status == 0 or ("pytest" in words and status == 5)  # 5: no test was selected
    outcome = "ok" if succeeded else "CUT OFF" if time.monotonic() >= deadline else "FAILED"
    title = f"{outcome} in {time.monotonic() - start:.0f} s: {command.replace(PYTEST, 'pytest')}"
    print(title, flush=True)
    print(f"\n## {title}\n\n```\n{''.join(lines).strip()}\n```", file=report, flush=True)
    return succeeded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / "gpu.md")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the run, in brief")
    parser.add_argument("--stage", nargs="+", choices=stages(False), default=list(stages(False)), help="run only these")
    parser.add_argument("--seconds", type=int, default=400, help="the time that the build has left for all this")
    options = parser.parse_args()
    end, rehearses = time.monotonic() + options.seconds, options.device == "cpu"
    if not rehearses and not torch.cuda.is_available():
        parser.error("torch sees no GPU, so every test would be skipped; `--device cpu` rehearses the run")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with options.report.open("w") as report:
        print(f"# gradops on {options.device}", file=report, flush=True)
        for name in options.stage:
            stage, now = stages(rehearses)[name], time.monotonic()
            deadline = end if name == options.stage[-1] else now + stage.share * (end - now)
            print(f"=== {name}, for up to {deadline - now:.0f} s", flush=True)
            with ThreadPoolExecutor(1 if stage.is_timed else len(os.sched_getaffinity(0))) as pool:
                outcomes = {command: pool.submit(run, command, deadline, report) for command in stage.commands}
            failures += [command for command, outcome in outcomes.items() if not outcome.result()]
    print(f"Wrote {options.report}. {len(failures)} commands failed or were cut off.", *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
