"""The simulator catches the faults that it is trusted to catch."""

import subprocess
from pathlib import Path

import torch

EXPECTED = {
    "barrier": "63,",
    "race": "varies,",
    "early exit": "CUDA simulator: not all threads reach the barrier",
    "two barriers": "CUDA simulator: the threads wait at different barriers",
    "partial shuffle": "CUDA simulator: not all threads reach the barrier",
    "shuffles": f"{sum(range(16, 32))},",
    "too much shared memory": "CUDA simulator: invalid configuration",
    "misaligned": "CUDA simulator: misaligned address",
    "coalesced": "0, 16 sectors",
    "strided": "0, 128 sectors",
}


def test_faulty_kernels(pytestconfig, tmp_path):
    root = pytestconfig.rootpath / "csrc"
    sources = [
        Path(__file__).with_name("faulty_kernels.cpp"),
        *(root / "backends" / "simulator" / name for name in ["grid.cpp", "fiber.cpp"]),
    ]
    includes = ["-I", root, "-I", Path(torch.__path__[0]) / "include"]
    subprocess.run(["c++", "-std=c++20", *includes, *sources], cwd=tmp_path, check=True)
    lines = subprocess.run([tmp_path / "a.out"], check=True, capture_output=True, text=True).stdout.splitlines()
    outcomes = dict(line.split(": ", 1) for line in lines)
    assert {name: outcome[: len(EXPECTED[name])] for name, outcome in outcomes.items()} == EXPECTED
