"""The layers of the architecture page hold."""

import ast
import graphlib
import re

import pytest

# From the lowest. A folder may include from itself and from those before it.
LAYERS = [
    "math",
    "rules",
    "kernels",
    "backends",
    "ops/core",
    "ops/autograd",
    "ops/pointwise",
    "ops/rows",
    "ops/matrices",
]
LAYERS += ["ops/released", "ops/formulas", "ops/patch"]


def test_each_folder_includes_only_lower_ones(pytestconfig):
    root, checked = pytestconfig.rootpath / "csrc", 0
    for height, layer in enumerate(LAYERS):
        for path in (root / layer).rglob("*.*"):
            for included in re.findall(r'#include "(\w+/[^"]*)"', path.read_text()):
                checked += 1
                assert not included.startswith(tuple(f"{higher}/" for higher in LAYERS[height + 1 :])), path
                assert not (path.parent.name == "cpu" and "cuda" in included), path
    assert checked > 100


def test_the_package_has_no_import_cycle(pytestconfig):
    root = pytestconfig.rootpath / "python"
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }

    def imports_of(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gradops"):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    if name not in ("gradops._C", "gradops._build_info"):  # these two come from the build
                        yield name if name in paths else node.module

    order = graphlib.TopologicalSorter({name: set(imports_of(path)) for name, path in paths.items()})
    try:
        assert len(list(order.static_order())) > 30
    except graphlib.CycleError as error:
        pytest.fail(str(error))
