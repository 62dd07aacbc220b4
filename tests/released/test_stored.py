"""What users stored with a release opens whole. tools/store_fixtures.py made the files, one folder for each format."""

import operator
import re
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_runs, ran_on_gradops, value_and_gradients

import gradops

STORED = Path(__file__).with_name("stored")
ALIAS_OF_FORMAT_2 = r"gradops::_(fused_|summed_)"
pytestmark = pytest.mark.filterwarnings("ignore")


def each(pattern):
    return pytest.mark.parametrize("path", sorted(STORED.glob(pattern)), ids=lambda p: f"{p.parent.name}-{p.stem}")


def results_of(path):
    return torch.load(path.with_name("results.pt"))[path.stem]


def test_public_schemas_are_kept():
    """Add new ones to the file at a release. The private ops that stored programs name are tested by those programs."""
    released = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    present = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert [line for line in released if f"gradops::{line}" not in present] == []


def test_every_alias_of_format_2_is_named_by_a_stored_program():
    stored = b"".join(zipfile.ZipFile(path).read(name) for path in STORED.glob("2/*.pt2") for name in graphs_in(path))
    aliases = {name[9:] for name in torch._C._dispatch_get_all_op_names() if re.match(ALIAS_OF_FORMAT_2, name)}
    assert len(aliases) == 35 and [name for name in aliases if f"gradops.{name}.".encode() not in stored] == []


def graphs_in(path):
    return [name for name in zipfile.ZipFile(path).namelist() if name.endswith("model.json")]


def assert_gives_its_results(module, expected):
    """Those of the release. From format 2 on, most programs also have a truth from stock torch or mpmath."""
    leaves = [x.requires_grad_(bool(expected["gradients"])) for x in expected["inputs"]]
    outputs = list(module(*leaves))
    references = [reference for reference in (expected, expected.get("truth")) if reference]
    for reference in references:
        torch.testing.assert_close(outputs, reference["outputs"], rtol=1e-12, atol=1e-14)
    if expected["gradients"]:
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves, materialize_grads=True)
        for reference in references:
            torch.testing.assert_close(gradients, reference["gradients"], rtol=1e-11, atol=1e-13)


@each("*/*.pt2")
def test_an_exported_program_gives_its_results(path):
    program = torch.export.load(path)
    assert any("gradops" in str(node.target) for node in program.graph.nodes)
    assert_gives_its_results(program.module(), results_of(path))


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
@each("*/*.jit")
def test_a_trace_gives_its_results(path):
    module = torch.jit.load(path)
    assert "gradops::" in str(module.graph)
    assert_gives_its_results(module, results_of(path))


@each("*/*.pt2")
def test_an_exported_program_still_compiles(path):
    expected = results_of(path)
    torch.compiler.reset()
    module = torch.export.load(path).module()
    # The release of format 2 left these unused nodes in some programs. They return no tensor, which Dynamo refuses.
    for node in list(module.graph.nodes):
        if path.parent.name == "2" and str(node.target).startswith(("aten.result_type.", "aten.promote_types.")):
            module.graph.erase_node(node)
    module.recompile()
    module = torch.compile(module, fullgraph=True, backend="aot_eager")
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


def effects_of(patch):
    """Which of sqrt and tanh it routes, whether tanh has its exact slope, and whether formulas are rewritten."""
    x = torch.tensor([0.0, 10.0, 100.0], requires_grad=True)
    with patch:
        root, squashed, formula = x[0].sqrt(), x[1].tanh(), torch.log(1 + x[2].exp())
    (0 * root + squashed).backward()
    found = {"sqrt": x.grad[0] == 0, "tanh": ran_on_gradops(squashed), "exact": x.grad[1] > 0, "stable": formula == 100}
    return " ".join(word for word, holds in found.items() if holds)


@each("*/module.pt")
def test_pickled_patches_keep_their_choice_of_ops(path):
    """In format 2, `only` also chose exact tails. Format 1 had no such choice."""
    only_tanh = "tanh exact" if path.parent.name == "2" else "tanh"
    assert list(map(effects_of, torch.load(path, weights_only=False).patches)) == ["sqrt tanh", only_tanh, "tanh"]


def patch_of_format_1(ops):
    patch = gradops.patch.__new__(gradops.patch)
    patch.__setstate__({"_ops": frozenset(ops)})
    return patch


@pytest.mark.parametrize("count", [0, 1, 40, None])
def test_a_patch_of_format_1_means_the_same_with_any_count_of_ops(count):
    """It leaves BCELoss unharmed, and routes even the calls that gain nothing, as it did."""
    words = torch.load(STORED / "1" / "module.pt", weights_only=False).patches[0]._words.split()
    others = [word for word in words if word != "named"]
    assert set(others) <= gradops._patch.names.OPS
    x = torch.tensor([17.0], requires_grad=True)
    with patch_of_format_1(["sigmoid", "inv", *others[:count]]):
        probability, inverse = x.sigmoid(), (x * torch.eye(17)).inverse()
    assert all(y.grad_fn.name().startswith("Gradops") for y in (probability, inverse))
    assert torch.autograd.grad(torch.nn.BCELoss()(probability, torch.zeros(1)), x)[0] == 0  # an exact slope gives 41399


@each("*/objects.pt")
def test_pickled_patches_keep_every_option(path):
    patches = torch.load(path, weights_only=False)["patches"]
    assert {name: effects_of(patch) for name, patch in patches.items()} == {
        "default": "sqrt tanh",
        "nothing": "",
        "only": "tanh exact",
        "only_and_skip": "sqrt",
        "skip": "tanh",
        "exact_tails": "sqrt tanh exact",
        "stabilize": "sqrt tanh stable",
        "all": "tanh exact stable",
    }


@each("*/objects.pt")
def test_a_pickled_patch_keeps_its_rewrites_and_counts_on(path):
    objects = torch.load(path, weights_only=False)
    patch, stored = objects["patches"]["stabilize"], ("log(1 + exp(x))", "softplus", "train.py", 2, 3)
    assert patch.rewrites == objects["rewrites"] == [stored]
    assert str(objects["rewrites"][0]).startswith("train.py:2: ")
    effects_of(patch)
    assert [(rewrite.file, rewrite.count) for rewrite in patch.rewrites] == [("train.py", 3), (__file__, 1)]


@each("*/objects.pt")
def test_a_pickled_audit_keeps_its_findings_and_records_on(path):
    objects = torch.load(path, weights_only=False)
    report = objects["audit"].report
    assert report is objects["report"] and report.findings == objects["findings"]
    assert [(x.op, x.problem, x.file, x.line, x.count, x.sample, x.called_from) for x in report.findings] == [
        ("sqrt", "infinite gradient", "train.py", 2, 2, (0,), None),
        ("tanh", "gradient saturated to 0", "venv/site-packages/<library>", 2, 1, (20,), ("train.py", 1)),
    ]
    assert "gradops.sqrt_with_gradeps" in str(report)
    with objects["audit"]:
        torch.tensor([20.0, 0], requires_grad=True).tanh().sum().backward()  # under its min_share
        torch.ones(1, requires_grad=True).acos().backward()
    assert [finding.op for finding in report.findings] == ["sqrt", "tanh", "acos"]


@each("*/objects.pt")
def test_pickled_modules_keep_their_scopes(path):
    objects, x = torch.load(path, weights_only=False), torch.tensor([20.0])
    slope = value_and_gradients(objects["patched_module"], [x])[1]
    torch.testing.assert_close(slope, x.cosh() ** -2, rtol=1e-6, atol=0)
    assert value_and_gradients(objects["audited_module"], [x])[1] == 0
    assert [finding.op for finding in objects["audited_module"]._scope.report.findings] == ["tanh"]


def test_a_pickled_patch_works_in_a_process_that_made_none():
    script = """
import sys, torch
with torch.load(sys.argv[1], weights_only=False)["patches"]["stabilize"]:
    assert torch.log(1 + torch.tensor(100.0).exp()) == 100
"""
    assert_runs(script, STORED / "2" / "objects.pt")


@each("*/objects.pt")
def test_pickled_distributions(path):
    stats, objects = pytest.importorskip("scipy.stats"), torch.load(path, weights_only=False)
    truths = [stats.gamma(2.5, scale=1 / 3), stats.chi2(2.5), stats.beta(2.5, 3), stats.t(6, 2.5, 3)]
    for distribution, truth in zip(objects["distributions"], truths, strict=True):
        assert type(distribution) is getattr(gradops.distributions, type(distribution).__name__)
        at = torch.tensor(0.375)
        assert [distribution.cdf(at), distribution.icdf(at)] == pytest.approx([truth.cdf(at), truth.ppf(at)], rel=1e-5)
        assert stats.kstest(distribution.rsample((2000,)), truth.cdf).pvalue > 1e-4
    assert stats.kstest(objects["dirichlet"].rsample((2000,))[:, 0], truths[2].cdf).pvalue > 1e-4
    draws = objects["beta_of_one_shape"].rsample((2000,))
    assert draws.dtype == torch.bfloat16 and stats.kstest(draws.float(), stats.beta(2.5, 2.5).cdf).pvalue > 1e-4


@each("*/objects.pt")
def test_pickled_factors(path):
    factors = torch.load(path, weights_only=False)["factors"]
    eigh, svd, polar, solved = (factors[name] for name in ["eigh", "svd", "polar", "solve_ex"])
    a = torch.tensor([[2.0, 1], [1, 2]])
    products = [eigh.eigenvectors * eigh.eigenvalues @ eigh.eigenvectors.mT, svd.U * svd.S @ svd.Vh, polar.U @ polar.P]
    torch.testing.assert_close([*products, a @ solved.result], [a] * 4)


@each("*/*")
def test_a_stored_file_names_no_folder(path):
    with zipfile.ZipFile(path) as archive:
        assert [name for name in archive.namelist() if re.search(rb"/[\w.-]+/[\w.-]+\.py", archive.read(name))] == []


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
