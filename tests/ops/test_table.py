"""A rule, a Python function and a table row belong together: none may be missing."""

import inspect
import json
import pickle
import re

import pytest
import reduction_table
import torch
from helpers import assert_runs, assert_same
from linalg_table import CASES
from op_table import BY_NAME, OPS

import gradops

ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
    **{"degrees": "rad2deg", "radians": "deg2rad", "power": "pow", "remainder": "mod", "clamp": "clip"},
    **{"softrelu": "softplus", "gammaln": "lgamma", "gelu_erf": "gelu", "xelu": "leaky_relu"},
}
HELPERS = {"get_include", "flatten", "hvp", "jvp", "jvp_diff", "torch_version", "unflatten_like", "vjp"}


def test_ops_functions_and_rows_match():
    names = {
        name.removeprefix("gradops::").split(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("gradops::")
    }
    rows = {op.name for op in OPS} | set(ALIASES) | {case.name for case in reduction_table.ALL_CASES}
    expected = rows | {f"{name}_backward" for name in rows}
    assert {name for name in names if not name.startswith("_")} == expected | set(gradops.linalg.__all__) | set(
        gradops.inplace.__all__
    )
    assert set(gradops.linalg.__all__) == {case.name + suffix for case in CASES for suffix in ("", "_backward")}
    assert set(gradops.__all__) == expected | {"distributions", "inplace", "linalg"} | HELPERS | {
        "audit",
        "patch",
        "fuse",
        "scan",
        "verify",
        "find_root",
    }
    assert {name for name in vars(gradops) if not name.startswith("_")} == set(gradops.__all__)


def test_front_door_matches_the_schema(op):
    for name in [op.name, f"{op.name}_backward"]:
        function, schema = getattr(gradops, name), getattr(torch.ops.gradops, name).default._schema
        declared = [
            (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty) for a in schema.arguments
        ]
        assert [(p.name, p.default) for p in inspect.signature(function).parameters.values()] == declared
        assert function.__doc__
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(("alias", "name"), ALIASES.items())
def test_alias(alias, name):
    op = BY_NAME[name]
    operands = op.operands()
    arguments, grad = op.arguments(operands), torch.rand_like(operands[0])
    assert getattr(gradops, alias) is getattr(gradops, name)
    assert_same(getattr(torch.ops.gradops, alias)(*arguments), op(*operands))
    assert_same(
        getattr(torch.ops.gradops, f"{alias}_backward")(grad, *arguments),
        getattr(gradops, f"{name}_backward")(grad, *arguments),
    )


def test_backward_takes_keywords_and_defaults():
    x = torch.tensor([0.0, 4.0])
    assert gradops.sqrt_with_gradeps_backward(torch.ones(2), eps=0.5, x=x).tolist() == pytest.approx([1, 0.2])
    assert gradops.clip_backward(torch.ones(2), x, max=1).tolist() == [1, 0]
    assert [y.tolist() for y in gradops.clip_backward(torch.ones(2), x, -1, torch.tensor(1.0))] == [[1, 0], 1]
    with pytest.raises(TypeError, match=r"gradops.tanh_backward takes grad, x"):
        gradops.tanh_backward(x)


CALLS_ON_FREED_STORAGE = """
import itertools, json, sys, torch, gradops
OPTIONS = {"int": 1, "float": 0.5, "number": 0.5, "bool": False, "str": "none", "List[int]": [-1]}

def argument_for(schema, argument, grad):
    kind = str(argument.type)
    kind = kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind
    if argument.name == "normalized_shape":
        return [3]
    if kind != "Tensor":
        return "norm" if (schema.name, argument.name) == ("gradops::_along", "op") else OPTIONS[kind]
    dtype = torch.complex64 if "_complex_" in schema.name and argument.name == "z" else torch.float32
    if argument.name in ("condition", "mask"):
        return torch.ones(200, 3, 3, dtype=torch.bool)
    if "_norm" in schema.name and argument.name in ("weight", "bias", "running_mean", "running_var"):
        return torch.ones(3)
    return torch.eye(3, dtype=dtype, requires_grad=grad).repeat(200, 1, 1).clone()  # no leaf, so it may be overwritten

for schema in torch._C._jit_get_all_schemas():
    if not schema.name.startswith("gradops::") or schema.name == "gradops::_traced_root":  # a marker, with no kernel
        continue
    op = getattr(getattr(torch.ops.gradops, schema.name[9:]), schema.overload_name or "default")
    tensors = [k for k, argument in enumerate(schema.arguments) if str(argument.type) in ("Tensor", "Optional[Tensor]")]
    for freed, left, grad in itertools.product(tensors, [0, 8], [False, True]):
        if (grad and schema.name.endswith("_")) != (sys.argv[1] == "True"):
            continue
        arguments = [argument_for(schema, argument, grad) for argument in schema.arguments]
        arguments[freed].untyped_storage().resize_(left)
        try:
            op(*arguments)
            outcome = "no error"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([op.__name__, schema.arguments[freed].name, left, outcome]))
"""


@pytest.mark.parametrize("records_an_overwrite", [False, True])
def test_freed_storage_is_an_error_in_every_op(records_an_overwrite):
    """FSDP frees and shrinks the storage of tensors that keep their shape. An op that read it might crash."""

    def expected(op, argument, left):
        name, overload = op.split(".")
        if name in ("_constant_in", "_levels_of", "_follows_pole", "_unwrap"):  # they read no element
            return "no error"
        if name.startswith("_complex_") and argument == "z":  # torch refuses to view its parts
            return f"RuntimeError: setStorage: .* out of bounds for storage of size {left}"
        if overload == "each" and argument.startswith("grad_"):
            argument = "grad"
        if name == "_cross_backward" or name.startswith("_complex_"):  # these pass their operands on under other names
            argument = r"\w+"
        return rf"RuntimeError: gradops\.[\w.]+: {argument} needs \d+ bytes, but its storage has {left}\. It was freed"

    calls = [json.loads(line) for line in assert_runs(CALLS_ON_FREED_STORAGE, records_an_overwrite).splitlines()]
    assert [(*call, outcome) for *call, outcome in calls if not re.match(expected(*call), outcome)] == []
    others = [] if records_an_overwrite else [*gradops.__all__, *gradops.linalg.__all__]
    public = {name for name in [*gradops.inplace.__all__, *others] if hasattr(torch.ops.gradops, name)}
    assert public and public <= {op.split(".")[0] for op, *_ in calls}


def test_storage_that_is_freed_before_the_backward_pass():
    x = torch.ones(1000, requires_grad=True)
    y = gradops.sin(x).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"gradops\.sin.*storage"):
        y.backward()
