"""What the benchmarks share: the tests' op table, and their common options."""

import argparse
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from gradops import _C

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import cuda_table as cuda_table
import gamma_truth as gamma_truth
import linalg_table as linalg_table
import op_table as op_table
import reduction_table as reduction_table
import spectral_truth as spectral_truth
import truth as truth


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--ops", nargs="+", choices=op_table.BY_NAME, default=op_table.BY_NAME, metavar="OP")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    return parser


def chosen_ops(options: argparse.Namespace) -> list[Any]:
    return [op_table.BY_NAME[name] for name in options.ops]


def describe_machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # a virtual machine's name may not tell the generation
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {_C.instruction_set()}, torch {torch.__version__}"
