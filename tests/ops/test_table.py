"""A rule, a Python function and a table row belong together: none may be missing."""

import inspect
import pickle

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
    assert set(gradops.__all__) == expected | {"distributions", "inplace", "linalg"} | HELPERS | {"audit", "patch"}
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


def test_freed_storage_is_an_error_in_every_op():
    """FSDP frees and shrinks the storage of tensors that keep their shape."""
    script = """
import itertools, torch, gradops
NUMBERS = {"int": 1, "float": 0.5, "number": 0.5, "bool": False, "str": "none", "List[int]": [-1], "List[float]": []}
named = 0
for schema in torch._C._jit_get_all_schemas():
    if not schema.name.startswith("gradops::"):
        continue
    op = getattr(getattr(torch.ops.gradops, schema.name[9:]), schema.overload_name or "default")
    kinds = [str(argument.type).removeprefix("Optional[").removesuffix("]" * ("Optional" in str(argument.type)))
             for argument in schema.arguments]
    for freed, left, grad in itertools.product(range(len(kinds)), [0, 8], [False, True]):
        if kinds[freed] != "Tensor":
            continue
        arguments = [torch.eye(3).repeat(20_000, 1, 1).requires_grad_(grad) if kind == "Tensor" else NUMBERS[kind]
                     for kind in kinds]
        arguments[freed].untyped_storage().resize_(left)
        try:
            op(*arguments)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            named += "gradops." in str(error) and "storage" in str(error)
print(named)
"""
    assert int(assert_runs(script)) > 2000


def test_storage_that_is_freed_before_the_backward_pass():
    x = torch.ones(1000, requires_grad=True)
    y = gradops.sin(x).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"gradops\.sin.*storage"):
        y.backward()
