"""The layers of the architecture page hold."""

import ast
import graphlib
import re

import pytest

# From the lowest. A folder may include from itself and from those before it.
LAYERS = ["math", "rules", "compiled", "formulas.h", "kernels", "backends/backend.h"]
LAYERS += [f"backends/{name}" for name in ["cpu", "cuda", "simulator"]]
LAYERS += [
    f"ops/{name}"
    for name in ["core", "autograd", "graph", "pointwise", "singular", "loops", "rows", "matrices", "pairs", "released"]
]
LAYERS += [*(f"ops/patch/{name}" for name in ["torch_variants", "stabilize", "routes", "intercept"]), "ops/fuse"]
LAYERS += ["audit", "passes", "module.cpp"]
# The build writes these headers, each of which lists a folder.
GENERATED = {"families.h": "rules", "all_rules.h": "rules", "all_rows.h": "kernels", "all_matrices.h": "kernels"}


def includes(root):
    """Each file with each header of ours that it includes, found as the compiler finds it. Both are relative."""
    for path in sorted(root.rglob("*.*")):
        for opening, name in re.findall(r'^\s*#\s*include\s*(["<])([^">]+)', path.read_text(), re.MULTILINE):
            places = [path.parent / name, root / name] if opening == '"' else [root / name]
            header = next((place.resolve() for place in places if place.is_file()), root / GENERATED.get(name, name))
            if header.exists() or opening == '"':
                assert header.exists(), f"{path} includes {name}, which is nowhere"
                yield path.relative_to(root), header.relative_to(root)


def height_of(path):
    heights = [height for height, layer in enumerate(LAYERS) if path.is_relative_to(layer)]
    assert heights, f"{path} is in no layer"
    return heights[0]


def is_forbidden(path, header):
    return height_of(header) > height_of(path)


def test_each_folder_includes_only_lower_ones(pytestconfig):
    found = list(includes((pytestconfig.rootpath / "csrc").resolve()))
    assert [f"{path} includes {header}" for path, header in found if is_forbidden(path, header)] == []
    assert {height_of(path) for path, _ in found} == set(range(len(LAYERS)))


@pytest.mark.parametrize(
    ("path", "spelling", "header"),
    [
        ("math/a.h", '"rules/b.h"', "rules/b.h"),
        ("math/a.h", "<rules/b.h>", "rules/b.h"),
        ("math/a.h", '"../rules/b.h"', "rules/b.h"),
        ("math/a.h", '"all_rules.h"', "rules/b.h"),
        ("math/registers/a.h", '"../../rules/b.h"', "rules/b.h"),
        ("ops/core/a.h", '"ops/core/../patch/routes/b.h"', "ops/patch/routes/b.h"),
        ("backends/cpu/a.h", '"../cuda/b.h"', "backends/cuda/b.h"),
        ("backends/cuda/a.h", '"backends/simulator/b.h"', "backends/simulator/b.h"),
    ],
)
def test_a_forbidden_include_is_seen_in_any_spelling(tmp_path, path, spelling, header):
    for name, text in {path: f"#include {spelling}\n", header: ""}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert [is_forbidden(*pair) for pair in includes(tmp_path.resolve())] == [True]


def folder_of(module):
    """A module at the top level counts as a folder of its own."""
    return module.split(".")[1]


@pytest.mark.parametrize("unit", [str, folder_of], ids=["modules", "folders"])
def test_the_package_has_no_import_cycle(pytestconfig, unit):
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

    order = graphlib.TopologicalSorter()
    for name, path in paths.items():
        if name != "gradops":
            order.add(unit(name), *{unit(other) for other in imports_of(path)} - {unit(name)})
    try:
        assert len(list(order.static_order())) > 10
    except graphlib.CycleError as error:
        pytest.fail(str(error))
