"""What users stored with a release opens whole. tools/store_fixtures.py made the files, one folder for each format."""

import operator
import re
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import value_and_gradients

import gradops

STORED = Path(__file__).with_name("stored")
pytestmark = pytest.mark.filterwarnings("ignore")


def each(pattern):
    return pytest.mark.parametrize("path", sorted(STORED.glob(pattern)), ids=lambda p: f"{p.parent.name}-{p.stem}")


def results_of(path):
    return torch.load(path.with_name("results.pt"))[path.stem]


def test_released_schemas_are_kept():
    """Exported programs hold private ops too. Add new schemas to the file at a release, and never change a line."""
    released = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    present = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert [line for line in released if f"gradops::{line}" not in present] == []


@each("*/*.pt2")
def test_an_exported_program_gives_its_results(path):
    program, expected = torch.export.load(path), results_of(path)
    assert any("gradops" in str(node.target) for node in program.graph.nodes)
    leaves = [x.requires_grad_() for x in expected["inputs"]]
    outputs = program.module()(*leaves)
    torch.testing.assert_close(list(outputs), expected["outputs"], rtol=1e-12, atol=1e-14)
    if expected["gradients"]:
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves)
        torch.testing.assert_close(gradients, expected["gradients"], rtol=1e-11, atol=1e-13)


@each("*/*.pt2")
def test_an_exported_program_still_compiles(path):
    expected = results_of(path)
    torch.compiler.reset()
    module = torch.compile(torch.export.load(path).module(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(list(module(*expected["inputs"])), expected["outputs"], rtol=1e-12, atol=1e-14)


@each("*/module.pt")
def test_a_pickled_module(path):
    module, expected = torch.load(path, weights_only=False), results_of(path)
    torch.testing.assert_close(module(expected["input"]), expected["output"])
    for name, function in module.functions.items():
        assert function is operator.attrgetter(name.removeprefix("gradops."))(gradops)
    assert module.prior.log_rsample().isfinite() and module.prior.mean == pytest.approx(2 / 3)
    assert (module.factors[0].logabsdet, module.factors[1].info, module.factors[2].info) == (0, 0, 0)
    assert (module.finding.op, module.finding.problem) == ("sqrt", "infinite gradient")


@each("*/module.pt")
def test_pickled_patches_keep_their_choice_of_ops(path):
    def cures(patch):
        x = torch.tensor([0.0, 10.0], requires_grad=True)
        with patch:
            (0 * x[0].sqrt() + x[1].tanh()).backward()
        return x.grad[0].item() == 0, x.grad[1].item() > 0

    everything, only_tanh, no_sqrt = map(cures, torch.load(path, weights_only=False).patches)
    assert (everything[0], only_tanh, no_sqrt[0]) == (True, (False, True), False)


@each("*/*")
def test_a_stored_file_names_no_folder(path):
    with zipfile.ZipFile(path) as archive:
        assert [name for name in archive.namelist() if re.search(rb"/\w+/\w+\.py", archive.read(name))] == []


def test_the_private_backward_ops_of_format_1():
    """A stored training graph may name them. Each tensor was a matrix, and a reduction kept its dimensions."""
    ops, (a, b, grad) = torch.ops.gradops, torch.randn(3, 2, 3, 3, dtype=torch.float64)
    x, lu, pivots, info = ops._solve_ex(a, b, "")
    factors = torch.linalg.lu_factor(a)
    torch.testing.assert_close(
        [lu.mT, pivots, info], [factors.LU, factors.pivots[..., None].double(), 0 * a[:, :1, :1]]
    )
    u, v, number = a[..., :1], b[..., :1], grad[..., :1]
    spd = a @ a.mT + torch.eye(3)
    for got, function, operands, given in [
        (ops._solve_backward(lu, pivots, grad, x, ""), torch.linalg.solve, [a, b], grad),
        ([ops._inv_backward(grad, a.inverse(), "")], torch.inverse, [a], grad),
        ([ops._cholesky_backward(grad, torch.linalg.cholesky(spd), "")], torch.linalg.cholesky, [spd], grad),
        ([ops._cofactors(a, lu, pivots, "")], torch.det, [a], None),
        ([ops._cofactors_ex(a, lu, pivots, "")], torch.det, [a], None),
        ([ops._inverse_transpose(lu, pivots, "")], lambda a: a.slogdet()[1], [a], None),
        (ops._cross_backward(number, u, v, ""), lambda u, v: torch.linalg.cross(u, v, dim=-2), [u, v], number),
        ([ops._norm_backward(a, number, [-1])], lambda a: a.norm(dim=-1, keepdim=True), [a], number),
        ([ops._logsumexp_backward(a, number, [-1])], lambda a: a.logsumexp(-1, True), [a], number),
        ([ops._logsumexp_slope(a, [-1])], lambda a: a.logsumexp(-1), [a], None),
        ([ops._normalize_backward(a, grad, [-1])], lambda a: a / a.norm(dim=-1, keepdim=True), [a], grad),
        (ops._angle_between_backward(a, b, number, [-1]), angle, [a, b], number),
        ([ops._angle_between_slope(a, b, [-1])], lambda a: angle(a, b), [a], None),
    ]:
        torch.testing.assert_close(list(got), value_and_gradients(function, operands, given)[1:])
    with pytest.raises(torch.linalg.LinAlgError, match="its title: the matrix at the batch index"):
        ops._inv(0 * a, "its title")


def angle(u, v):
    return torch.cosine_similarity(u, v, -1).acos()[..., None]
