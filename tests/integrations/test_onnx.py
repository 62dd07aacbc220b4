"""torch.onnx.export, against onnxruntime."""

import io

import pytest
import torch
import torch.nn.functional as F
from op_table import OPS

import gradops
from gradops import inplace, linalg

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

UNTRANSLATED = {"erfinv", "gamma", "lgamma", "digamma", "trigamma", "polygamma", "lbeta"}
UNTRANSLATED |= {"gammainc", "gammaincc", "gamma_implicit_grad", "ndtri", "gammaincinv", "betainc", "betaincinv"}
UNTRANSLATED |= {"i0", "i1", "i0e", "i1e", "bessel_j0", "bessel_j1", "log_iv"}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def export(model, operands, dynamo=True, **options):
    model = model if isinstance(model, torch.export.ExportedProgram) else Model(model).eval()
    if dynamo:
        return torch.onnx.export(model, tuple(operands), verbose=False, **options).model_proto
    torch.onnx.export(model, tuple(operands), file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def assert_runs_like(exported, function, operands, names=None):
    assert {node.domain for node in exported.graph.node} == {""}
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    results = session.run(
        None, {x.name: given.numpy() for x, given in zip(session.get_inputs(), operands, strict=True)}
    )
    got, expected = [torch.as_tensor(y) for y in results], list(function(*operands))
    names = names or range(len(got))
    torch.testing.assert_close(*(dict(zip(names, ys, strict=True)) for ys in (got, expected)), rtol=3e-5, atol=1e-6)


def test_every_elementwise_op_that_has_a_translation():
    ops = [op for op in OPS if op.name not in UNTRANSLATED]

    def every_op(*operands):
        given = iter(operands)
        return [op(*(next(given) for _ in op.domains)) for op in ops]

    operands = [x for op in ops for x in op.operands((200,), torch.float32)]
    operands = [x * (1 + k / 1000) for k, x in enumerate(operands)]  # the table gives both operands one seed
    assert_runs_like(export(every_op, operands), every_op, operands, list(map(str, ops)))


def test_tails_numbers_integers_and_other_spellings():
    def model(x, whole):
        tails = [gradops.softplus(x), gradops.log_ndtr(x), gradops.log_cosh(x), gradops.log_sigmoid(x)]
        tails += [gradops.hypot(x * 1e30, 1e30), gradops.logaddexp(x, x), gradops.expm1(x * 1e-9) * 1e9]
        numbers = [gradops.div(2, x), gradops.add(x, 1, 3), gradops.clip(x, max=1), gradops.clip(x, -x.abs() / 2, 1.0)]
        integers = [gradops.mod(whole, -3), gradops.bitwise_right_shift(whole, 2), gradops.sin(whole)]
        integers += [gradops.bitwise_left_shift(whole, 3), gradops.mul(whole, x)]
        overwritten = x * 2
        inplace.atan_(overwritten)
        return [*tails, *numbers, *integers, overwritten, torch.ops.gradops.arctan(x), torch.ops.gradops.xelu(x)]

    operands = [torch.tensor([-200, -30, -3, 0.5, 30, 200]), torch.tensor([-9, -4, 0, 1, 5, 11])]
    assert_runs_like(export(model, operands), model, operands)


def test_rows_and_matrices_of_any_batch_size():
    def model(x, y):
        rows = [gradops.norm(x), gradops.norm(x, -1), gradops.normalize(x * (y[..., :1] > 0)), gradops.logsumexp(x, 1)]
        rows += [gradops.softmax(x), gradops.log_softmax(x, 1), gradops.logcumsumexp(x, 1), gradops.cdist(x, y)]
        rows += [gradops.cosine_similarity(x, y), gradops.binary_cross_entropy_with_logits(x, y.sigmoid())]
        rows += [gradops.cross_entropy(x.flatten(1), y.flatten(1).argmax(1))]
        rows += [gradops.maximum(x, y), gradops.where(y > 0, x, 2.0), gradops.masked_fill(x, y > 0, 2)]
        rows += [gradops.layer_norm(x, (3,), y[0, 0]), gradops.rms_norm(x, (3,), eps=0.1), gradops.instance_norm(x)]
        matrices = [linalg.det(x), *linalg.slogdet(x), linalg.trace(x), linalg.tril(x), linalg.triu(x, 1)]
        return [*rows, gradops.angle_between(x, y), *matrices, linalg.cross(x, y[0]), linalg.diag(x[0])]

    exported = export(model, torch.randn(2, 4, 3, 3).clone(), dynamic_shapes=[({0: "batch"}, {0: "batch"})])
    assert_runs_like(exported, model, list(torch.randn(2, 6, 3, 3)))


def stock_network():
    layer = torch.nn.Linear(4, 4)

    def network(x):
        h = F.gelu(layer(x)).sigmoid() * F.normalize(x, dim=-1).tanh()
        return [h / h.norm(dim=-1, keepdim=True), F.softplus(h).pow(3).logsumexp(-1), h.abs().clamp(max=x)]

    model = Model(network)
    model.layer = layer
    return model


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_patch_does_not_change_the_graph(dynamo):
    model, x = stock_network(), torch.randn(3, 4)
    with gradops.patch():
        patched = export(model, [x], dynamo)
        assert x.clone().requires_grad_().tanh().grad_fn.name().startswith("Gradops")
    stock = export(model, [x], dynamo)
    assert [node.op_type for node in patched.graph.node] == [node.op_type for node in stock.graph.node]
    assert_runs_like(patched, torch.no_grad()(model), [x])


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_model_with_its_own_block_and_direct_ops(dynamo):
    network, x = stock_network(), torch.randn(3, 4)

    def function(x):
        with gradops.patch():
            return [*network(x), gradops.mish(x), gradops.normalize(x), gradops.log_ndtr(x)]

    model = Model(function)
    model.network = network
    assert_runs_like(export(model, [x], dynamo), torch.no_grad()(model), [x])


@pytest.mark.parametrize("decompose", [False, True])
def test_a_program_that_was_exported_under_the_patch(decompose):
    model, x = stock_network(), torch.randn(3, 4)
    with gradops.patch():
        program = torch.export.export(model, (x,))
    assert "gradops" in str(program)
    assert_runs_like(export(program.run_decompositions() if decompose else program, [x]), torch.no_grad()(model), [x])


@pytest.mark.parametrize(
    ("name", "function", "dynamo"),
    [
        ("lgamma", gradops.lgamma, True),
        ("inv", linalg.inv, True),
        ("polygamma", lambda x: gradops.polygamma(2, x), False),
        ("tanh_backward", lambda x: gradops.tanh_backward(x, x), False),
    ],
)
def test_an_op_with_no_translation_is_refused_by_name(name, function, dynamo):
    with pytest.raises(RuntimeError, match=f"gradops.{name} cannot be exported, because ONNX has no translation of it"):
        export(function, [torch.eye(2) + 1], dynamo)
