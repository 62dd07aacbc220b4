"""The shipped headers compile on their own, and give the kernels' results."""

import inspect
import shutil
import subprocess

import pytest
from helpers import value_and_gradients
from op_table import OPS

import gradops

INCLUDE = ["-std=c++20", "-I", gradops.get_include()]


def call(function, op):
    """On the op's first everyday input. A choice is passed as its index."""
    choices = {"none": 0, "tanh": 1}
    defaults = [p.default for p in inspect.signature(getattr(gradops, op.name)).parameters.values()]
    given = [*(x[0].item() for x in op.operands()), *op.parameters]
    arguments = [choices.get(argument, argument) for argument in given + defaults[len(given) :]]
    rule = "".join(word.capitalize() for word in op.name.split("_"))
    return f"gradops::{function}<gradops::rules::{rule}>({', '.join(map(repr, arguments))})"


def test_each_op_on_the_host(tmp_path):
    (tmp_path / "main.cpp").write_text(f"""
#include <gradops/formulas.h>
#include <cstdio>
void show(double x) {{ std::printf("%a\\n", x); }}
void show(gradops::rules::Partials<double> p) {{ show(p.x), show(p.y); }}
void show(gradops::rules::ThreePartials<double> p) {{ show(p.x), show(p.y), show(p.z); }}
int main() {{ {"".join(f"show({call(function, op)});" for op in OPS for function in ["value", "slope"])} }}
""")
    subprocess.run(["c++", *INCLUDE, "-ffp-contract=off", "-Wall", "-Werror", "main.cpp"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], check=True, capture_output=True, text=True).stdout.split()
    expected = [y[0].item() for op in OPS for y in value_and_gradients(op, op.operands())]
    assert [float.fromhex(text) for text in printed] == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
def test_the_kernel_in_the_docs_compiles(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "building.md").read_text()
    (tmp_path / "kernel.cu").write_text(page.split("```cpp\n")[1].split("```")[0])
    subprocess.run(
        ["nvcc", *INCLUDE, "--fmad=false", "-Werror=all-warnings", "-c", "kernel.cu"], cwd=tmp_path, check=True
    )


def test_fast_math_is_refused():
    command = ["c++", *INCLUDE, "-ffast-math", "-E", "-xc++", "-"]
    result = subprocess.run(command, input="#include <gradops/formulas.h>", capture_output=True, text=True)
    assert "cannot be compiled with fast-math" in result.stderr
