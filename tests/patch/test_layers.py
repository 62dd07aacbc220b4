"""torch's fused layers under the patch: the derivatives that they lack or get wrong, and vmap."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, needs_jit, value_and_gradients
from patching import STOCK
from reduction_table import LAYER_CASES
from torch import func, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gradops

each_case = pytest.mark.parametrize("case", LAYER_CASES, ids=str)


def layer_of(case):
    return lambda *operands: getattr(F, case.name)(*case.arguments(*operands))


def along_a_line(function, starts, directions, transforms):
    line = lambda t: function(*(x + t * d for x, d in zip(starts, directions, strict=True)))  # noqa: E731
    for transform in transforms:
        line = transform(line)
    return line(starts[0].new_tensor(0.1))


def three_orders(function, operands):
    leaves = [x.detach().requires_grad_() for x in operands]
    total, results = function(*leaves).sin().sum(), []
    for order in range(3):
        results += torch.autograd.grad(total, leaves, create_graph=order < 2, materialize_grads=True)
        total = sum(y.square().mean() for y in results[-len(leaves) :])
    return results


@each_case
@pytest.mark.parametrize("order", [2, 3])
def test_every_nesting_of_modes(device, case, order):
    line = [case.operands(2, device=device) for _ in range(2)]
    expected = along_a_line(case.in_torch, *line, [func.jacrev] * order)
    for transforms in itertools.product([func.jacrev, func.jacfwd], repeat=order):
        with gradops.patch():
            torch.testing.assert_close(along_a_line(layer_of(case), *line, transforms), expected)


@each_case
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda *xs: checkpoint(f, *xs, use_reentrant=False)], ids=["plain", "checkpoint"]
)
def test_three_backward_passes_after_the_block(device, case, wrap):
    operands = case.operands(2, device=device)
    got = three_orders(gradops.patch()(wrap(layer_of(case))), operands)
    torch.testing.assert_close(got, three_orders(case.in_torch, operands))


@each_case
def test_gradcheck(device, case):
    operands = case.operands(1, device=device, grad=True)
    with gradops.patch():
        assert gradcheck(layer_of(case), operands, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(layer_of(case), operands, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(5), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_plain_step_is_torchs(device, layer, dtype):
    x, grad = torch.randn(2, 3, 4, 5, 5, device=device).to(dtype)
    x, layers = x.contiguous(memory_format=torch.channels_last), [copy.deepcopy(layer).to(device) for _ in range(2)]
    with torch.autocast(device, torch.bfloat16):
        got, expected = (
            value_and_gradients(lambda x, f=f: f(x).mul_(grad), [x]) for f in (gradops.patch()(layers[0]), layers[1])
        )
    assert_same([got, layers[0].state_dict()], [expected, layers[1].state_dict()])
    assert got[0].stride() == expected[0].stride()


def test_running_statistics_are_updated_once_in_forward_mode(device):
    x, layers = torch.randn(6, 3, device=device), [nn.BatchNorm1d(3).to(device) for _ in range(2)]
    layers[0](x)
    with gradops.patch(), torch.autograd.forward_ad.dual_level():
        layers[1](torch.autograd.forward_ad.make_dual(x, x))
    assert_same(*(layer.state_dict() for layer in layers))


def test_a_penalty_on_a_layer_with_a_large_mean():
    x, weights = torch.randn(2, 4, 16)
    x += 1e4

    def penalty(x):
        (slope,) = torch.autograd.grad(F.layer_norm(x, (16,)), x, weights.to(x.dtype), create_graph=True)
        return slope.square().sum()

    got = gradops.patch()(value_and_gradients)(penalty, [x])
    torch.testing.assert_close(
        [y.double() for y in got], value_and_gradients(penalty, [x.double()]), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("scope", [STOCK, gradops.patch()], ids=["imported", "patched"])
def test_the_layers_compile_and_export(device, scope):
    class Layers(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[0]

    norms = [nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.RMSNorm(5)]
    model, x = Layers(*norms, nn.LSTM(5, 3)).to(device), torch.randn(3, 4, 5, device=device)
    twins = [copy.deepcopy(model) for _ in range(2)]
    expected = [*value_and_gradients(model, [x]), model[0].running_mean]
    torch.compiler.reset()
    with scope:
        exported = torch.export.export(twins[0], (x,)).module()
        results = [[*value_and_gradients(exported, [x]), exported.get_buffer("0.running_mean")]]
        results += [[*value_and_gradients(torch.compile(twins[1], backend="aot_eager"), [x]), twins[1][0].running_mean]]
    torch.testing.assert_close(results, [expected] * 2, rtol=1e-3, atol=1e-3)


def test_rms_norm_keeps_its_fused_kernel(gpu):
    assert "RmsNorm" in F.rms_norm(torch.ones(2, 8, device=gpu, requires_grad=True), (8,)).grad_fn.name()


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_product_that_underflows(device, backend):
    function, x = lambda x: x.cumprod(0)[2], torch.tensor([1e-30, 1e-20, 1e-5], device=device)
    with gradops.patch():
        _, gradient = value_and_gradients(torch.compile(function, backend=backend) if backend else function, [x])
    torch.testing.assert_close(gradient.cpu(), torch.tensor([1e-25, 1e-35, 0]), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3), nn.LayerNorm(3), nn.RMSNorm(3), nn.GRU(3, 3)], ids=str
)
@needs_jit
def test_a_layer_can_be_traced(layer):
    x = torch.randn(2, 3, 3)
    torch.testing.assert_close(gradops.patch()(torch.jit.trace)(layer, x)(x), layer(x))


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 2),
    "deep lstm": lambda: nn.LSTM(3, 3, 2, bidirectional=True, batch_first=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 2, 2, bias=False, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 2, batch_first=True),
    "relu": lambda: nn.RNN(3, 2, 2, nonlinearity="relu"),
}
each_network = pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")


def joined(outputs):
    return torch.cat(
        [y.flatten() for y in torch.utils._pytree.tree_leaves(outputs) if y is not None and y.is_floating_point()]
    )


@each_network
@pytest.mark.parametrize("is_packed", [False, True])
def test_higher_derivatives_of_a_recurrent_layer(device, make, is_packed):
    """In float64 on the CPU, torch computes the layer op by op."""
    layer, x = make(), torch.randn(4, 4, 3)

    def function(x, *parameters):
        given = pack_padded_sequence(x, [3, 4, 1, 3], enforce_sorted=False) if is_packed else x
        return joined(func.functional_call(layer, dict(zip(names, parameters, strict=True)), (given,)))

    names, parameters = zip(*layer.named_parameters(), strict=True)
    expected = three_orders(function, [y.double() for y in (x, *parameters)])
    layer.to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got = three_orders(gradops.patch()(function), [y.to(device) for y in (x, *parameters)])
    for ours, exact in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=0, atol=1e-4 * exact.abs().max().item())


@each_network
def test_a_recurrent_layer_under_transforms(device, make):
    layer, x = make().to(device), torch.randn(5, 4, 2, 3, device=device)
    parameters, close = dict(layer.named_parameters()), {"rtol": 1e-4, "atol": 1e-5}
    loss = lambda parameters, x: joined(func.functional_call(layer, parameters, (x,))).sin().sum()  # noqa: E731
    with torch.backends.cudnn.flags(enabled=False):
        each = [torch.autograd.grad(loss(parameters, sample), list(parameters.values())) for sample in x]
        jacobian = torch.autograd.functional.jacobian(lambda x: layer(x)[0], x[0])
        values = torch.stack([layer(sample)[0] for sample in x])
    with gradops.patch():
        got = func.vmap(func.grad(loss), (None, 0))(parameters, x)
        torch.testing.assert_close(list(got.values()), list(map(torch.stack, zip(*each, strict=True))), **close)
        torch.testing.assert_close(func.vmap(lambda x: layer(x)[0])(x), values, **close)
        torch.testing.assert_close(func.jacfwd(lambda x: layer(x)[0])(x[0]), jacobian, **close)
        torch.testing.assert_close(func.jacrev(lambda x: layer(x)[0])(x[0]), jacobian, **close)


def test_a_plain_step_of_an_lstm_is_torchs(device):
    layer, x = nn.LSTM(8, 16, 2).to(device), torch.randn(5, 3, 8, device=device)
    assert_same(*(value_and_gradients(lambda x, f=f: joined(f(x)), [x]) for f in (gradops.patch()(layer), layer)))


def test_dropout_between_recurrent_layers_keeps_its_mask(device):
    layer, x = nn.LSTM(3, 8, 2, dropout=0.5).to(device), torch.randn(5, 2, 3, device=device, requires_grad=True)
    with gradops.patch():
        total = layer(x)[0].sum()
    (plain,), (recorded,) = (
        torch.autograd.grad(total, x, retain_graph=True, create_graph=flag) for flag in (False, True)
    )
    torch.testing.assert_close(recorded, plain)


def ctc_of(device, reduction="mean", are_joined=False, **options):
    targets = torch.tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0]], device=device)
    targets = targets[targets != 0] if are_joined else targets
    return lambda x: F.ctc_loss(x.log_softmax(-1), targets, (6, 4, 5), (3, 2, 0), reduction=reduction, **options)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("are_joined", [False, True])
def test_ctc_loss(device, reduction, are_joined):
    loss, x = ctc_of(device, reduction, are_joined), torch.randn(4, 6, 3, 4, dtype=torch.float64, device=device)
    expected = [torch.stack(column) for column in zip(*(value_and_gradients(loss, [y]) for y in x), strict=True)]
    with gradops.patch():
        torch.testing.assert_close([func.vmap(loss)(x), func.vmap(func.grad(lambda x: loss(x).sum()))(x)], expected)
        assert gradcheck(loss, [x[0].requires_grad_()], check_forward_ad=True, nondet_tol=1e-12)
        assert gradgradcheck(loss, [x[0].requires_grad_()], fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss_of_a_target_that_is_too_long(device, zero_infinity):
    x, targets = (
        torch.randn(3, 2, 4, device=device).log_softmax(-1),
        torch.tensor([[1, 1, 2], [1, 2, 3]], device=device),
    )
    lengths = torch.tensor([3, 3])
    loss = lambda x: F.ctc_loss(x, targets, lengths, lengths, reduction="none", zero_infinity=zero_infinity)  # noqa: E731
    value, gradient = value_and_gradients(loss, [x])
    with gradops.patch():
        torch.testing.assert_close(func.vmap(loss)(x[None])[0], value)
        (recorded,) = torch.autograd.grad(loss(x.requires_grad_()).sum(), x, create_graph=True)
    assert_same(recorded.isnan().any(2).any(0), gradient.isnan().any(2).any(0))
    torch.testing.assert_close(recorded[:, int(not zero_infinity) :], gradient[:, int(not zero_infinity) :])
