"""Outside judges of patch() and audit(): the samples of PyTorch's OpInfo and ModuleInfo databases."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_on_gradops, samples_of
from torch.utils._pytree import tree_leaves, tree_map_only

import gradops
from gradops._patch.names import OPS

pytest.importorskip("expecttest", reason="torch's databases need expecttest")
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore")

ROUTED = """
    neg abs add sub rsub mul div true_divide remainder copysign rad2deg deg2rad ldexp square reciprocal sqrt rsqrt hypot
    pow exp expm1 log log2 log10 log1p logaddexp sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    sigmoid clamp clamp_min clamp_max erf erfinv lgamma digamma polygamma special.polygamma igamma igammac
    __radd__ __rsub__ __rmul__ __rdiv__ __rmod__ __rpow__
    relu leaky_relu prelu smooth_l1_loss logsigmoid softplus softsign mish gelu silu
    logit sinc erfc special.erfcx special.ndtr special.log_ndtr xlogy
    i0 special.i1 special.i0e special.i1e special.ndtri angle
    diag tril triu trace cross linalg.cross linalg.inv linalg.inv_ex linalg.solve linalg.solve_ex cholesky
    linalg.cholesky linalg.cholesky_ex cholesky_solve linalg.det linalg.slogdet
    linalg.eigh linalg.eigvalsh linalg.svd linalg.svdvals svd bmm
    logsumexp norm linalg.norm linalg.vector_norm linalg.matrix_norm
    softmax log_softmax softmin logcumsumexp cosine_similarity cdist cross_entropy binary_cross_entropy_with_logits
    tanhshrink local_response_norm gaussian_nll_loss multilabel_soft_margin_loss normalize
    maximum minimum where masked_fill cumprod layer_norm rms_norm group_norm instance_norm batch_norm ctc_loss
"""
# gradops has no rounding modes or other norms, builds diag of torch's ops, and leaves low thresholds to torch.
NO_NODE_OF_OURS = ["div.floor_rounding", "div.trunc_rounding", "norm.nuc", "norm.inf", "diag", "nn.functional.softplus"]
NO_NODE_OF_OURS += ["angle"]  # only that of a complex tensor is routed
IN_PLACE_IS_TORCHS = ("relu", "tril", "triu", "cumprod", "masked_fill")
# torch's trigamma has only nine digits.
TOLERANCE = {"rtol": 1e-8, "atol": 1e-9, "equal_nan": True}
INFOS = [info for info in op_db if info.name.removeprefix("nn.functional.") in ROUTED.split()]
each_op = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)


def everything():
    return gradops.patch(only=OPS, exact_tails=True)


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def spellings_of(info):
    """Pairs of a function, and whether it works in place."""
    aliases = [info, *(info.aliases or ())]
    plain = [info.operator_variant, *(f for a in aliases for f in (a.op, a.method_variant))]
    in_place = [info.inplace_operator_variant, *(a.inplace_variant for a in aliases)]
    return [(f, False) for f in plain if f] + [(f, True) for f in in_place if f]


def statistics(function, given):
    """The ids of running statistics, which must not require a gradient."""
    has_them = function in (F.batch_norm, F.instance_norm)
    running = [*given[1][:2], given[2].get("running_mean"), given[2].get("running_var")]
    return set(map(id, running)) if has_them else set()


def call(function, sample, scope, in_place=False):
    """The result, and the leaves that it came from. The function gets copies that it may overwrite."""
    given = tree_map_only(torch.Tensor, torch.Tensor.detach, [sample.input, sample.args, sample.kwargs])
    leaves = [
        x.requires_grad_() for x in tree_leaves(given) if is_float(x) and id(x) not in statistics(function, given)
    ]
    first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, given)
    with scope:
        result = function(first, *args, **kwargs)
    assert not in_place or result is first
    return result, leaves, [x for x in tree_leaves([first, args, kwargs]) if is_float(x)]


def gradients(result, leaves):
    outputs = [y for y in tree_leaves(result) if torch.is_tensor(y) and y.requires_grad]
    weights = [torch.linspace(0.5, 1.5, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) for y in outputs]
    return torch.autograd.grad(outputs, leaves, weights, materialize_grads=True) if outputs and leaves else ()


def stock_outcome(function, sample, in_place=False):
    """None where torch refuses the call, and no gradients where it has no formula."""
    try:
        result, leaves, _ = call(function, sample, contextlib.nullcontext(), in_place)
    except (RuntimeError, TypeError):
        return None
    try:
        return result, gradients(result, leaves)
    except RuntimeError:
        return result, None


@each_op
def test_every_spelling_agrees_with_torch(device, info):
    samples = list(samples_of(info, device, torch.float64, requires_grad=info.supports_autograd))
    for function, in_place in spellings_of(info):
        was_routed = []
        for sample in samples:
            if stock := stock_outcome(function, sample, in_place):
                result, leaves, _ = call(function, sample, everything(), in_place)
                was_routed.append(ran_on_gradops(result))
                assert type(result) is type(stock[0])
                torch.testing.assert_close(result, stock[0], **TOLERANCE)
                if stock[1] is not None:
                    torch.testing.assert_close(gradients(result, leaves), stock[1], **TOLERANCE)
        if was_routed and info.full_name not in NO_NODE_OF_OURS:
            assert any(was_routed) != (in_place and info.name.endswith(IN_PLACE_IS_TORCHS)), function


@each_op
def test_every_type_is_kept(info):
    for dtype in info.supported_dtypes("cpu") & {torch.bool, torch.int32, torch.bfloat16, torch.float32, torch.cfloat}:
        for sample in itertools.islice(samples_of(info, "cpu", dtype), 4):
            for autocast in [False, True]:
                with torch.autocast("cpu", enabled=autocast):
                    expected = info.op(sample.input, *sample.args, **sample.kwargs)
                    with everything():
                        got = info.op(sample.input, *sample.args, **sample.kwargs)
                for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
                    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                if dtype.is_complex and info.name.endswith(("abs", "angle", "softsign")):  # which are routed
                    torch.testing.assert_close(got, expected, equal_nan=True)
                elif not sample.kwargs.get("dtype") and not any(
                    map(is_float, tree_leaves([sample.input, sample.args, sample.kwargs]))
                ):
                    assert_same(got, expected)


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_what_torch_lets_a_model_overwrite_may_still_be_overwritten(info, dtype):
    def gradients_after_overwriting(sample, position, scope):
        result, leaves, inputs = call(info.op, sample, scope)
        target = [*tree_leaves(result), *inputs][position]
        target.detach().mul_(1)
        return gradients(result, leaves)

    if dtype not in info.supported_dtypes("cpu"):
        pytest.skip("torch lacks this type")
    for sample in list(samples_of(info, "cpu", dtype))[:3]:
        result, leaves, inputs = call(info.op, sample, everything())
        expected = gradients(result, leaves) if (stock_outcome(info.op, sample) or [0, None])[1] is not None else None
        for position in range(len(tree_leaves(result)) + len(inputs)):
            try:
                gradients_after_overwriting(sample, position, contextlib.nullcontext())
            except RuntimeError:
                continue
            assert_same(gradients_after_overwriting(sample, position, everything()), expected)


def shuffled(x):
    """The same numbers, with the dimensions in a random order in memory."""
    order = torch.randperm(x.dim())
    return (
        x.permute(*order.tolist()).clone(memory_format=torch.contiguous_format).permute(*order.argsort().tolist())
        if x.dim()
        else x
    )


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides_aliasing_and_saved_memory_are_those_of_torch(info, dtype):
    def outcome(function, arguments, scope):
        saved = {}
        first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
        keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({x.data_ptr(): x}) or x, lambda x: x)
        with scope, keep:
            results = tree_leaves(function(first, *args, **kwargs))
        gradients(results, [x for x in tree_leaves(arguments) if is_float(x) and x.requires_grad])  # torch may lack one
        strides = [[y.stride(d) for d in range(y.dim()) if y.size(d) > 1] for y in results if y.numel()]
        return strides, [y._is_view() for y in results], sum(x.nbytes for x in saved.values() if x.dim())

    if dtype not in info.supported_dtypes("cpu"):
        pytest.skip("torch lacks this type")
    for sample in list(samples_of(info, "cpu", dtype))[:40]:
        arguments = tree_map_only(torch.Tensor, shuffled, [sample.input, sample.args, sample.kwargs])
        for x in tree_leaves(arguments):
            if is_float(x):
                x.requires_grad_(bool(torch.rand(()) < 0.7))
        for function in [info.op, *[info.inplace_variant] * bool(info.inplace_variant)]:
            try:
                *expected, allowed = outcome(function, arguments, contextlib.nullcontext())
            except (RuntimeError, TypeError):
                continue
            *got, saved = outcome(function, arguments, gradops.patch())
            if info.name == "cdist":  # torch's is a view of its own temporary
                expected[1] = [False]
            if info.name.endswith(".cross_entropy") and "weight" in sample.kwargs:  # one weight for each label
                allowed += sample.args[0].numel() * dtype.itemsize
            if info.name.endswith(
                ("group_norm", "instance_norm")
            ):  # the bias, which the second repeats for each sample
                allowed += sample.input.shape[:2].numel() * dtype.itemsize
            if info.name.endswith("ctc_loss"):  # the two lengths of each sample
                allowed += 16 * sample.input.size(1)
            assert got == expected, sample
            assert saved <= allowed, sample


@pytest.mark.parametrize("info", [i for i in INFOS if i.error_inputs_func], ids=lambda info: info.full_name)
def test_errors_are_those_of_torch(info):
    def error_of(sample):
        try:
            info.op(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            return type(error), str(error)

    samples = [case.sample_input for case in info.error_inputs("cpu")]
    with everything():
        errors = list(map(error_of, samples))
    assert errors == list(map(error_of, samples))


@each_op
def test_audit_changes_no_bit(info):
    for function, in_place in spellings_of(info)[:: len(spellings_of(info)) - 1 or 1]:
        for sample in itertools.islice(samples_of(info, "cpu", torch.float64), 5):
            stock = stock_outcome(function, sample, in_place)
            if stock and stock[1] is not None:
                result, leaves, _ = call(function, sample, gradops.audit(), in_place)
                assert_same([result, gradients(result, leaves)], list(stock))


def run_module(info, sample, scope):
    torch.manual_seed(0)
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).double()
    given = [sample.forward_input.args, sample.forward_input.kwargs]
    leaves = [x for x in tree_leaves(given) if is_float(x) and x.requires_grad]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, given)
    with scope:
        result = module(*args, **kwargs)
        return [y for y in tree_leaves(result) if torch.is_tensor(y)], gradients(
            result, [*leaves, *module.parameters()]
        )


@pytest.mark.parametrize("info", [i for i in module_db if not i.is_lazy], ids=lambda info: info.name)
def test_modules(info):
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=True, training=True)
    for sample in samples[:4]:
        expected = run_module(info, sample, contextlib.nullcontext())
        values, slopes = run_module(info, sample, everything())
        # The zero rule clears some of the NaNs that LPPool makes of negative inputs.
        slopes = [ours.where(~theirs.isnan(), theirs) for ours, theirs in zip(slopes, expected[1], strict=True)]
        torch.testing.assert_close((values, slopes), expected, **TOLERANCE)
        assert_same(run_module(info, sample, gradops.audit()), expected)
