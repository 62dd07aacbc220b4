"""Store exported programs and pickles, with their results, for tests/released/test_stored.py.

Run it once for each release, with that release installed and the oldest supported torch, whose files every later torch
reads. Never run it again for a folder that exists: those files stand for what users have on their disks.

Beside the release's results it stores a truth that owes nothing to gradops, from stock torch or mpmath. It also adds
the release's schemas to schemas.txt, and prints the new ops that no program holds.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import itertools
import math
import random
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mpmath as mp
import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.fx.experimental.proxy_tensor import make_fx

import gradops
from gradops import inplace, linalg

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "support"))
from op_table import BY_NAME, OPS  # noqa: E402
from truth import exact_functions  # noqa: E402

ops = torch.ops.gradops
Function = Callable[..., Any]


class Program(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        return flat(self.function(x, y, a))


def flat(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [y for result in results for y in flat(result)]


def joined(functions: Iterable[Function]) -> Function:
    listed = list(functions)
    return lambda *inputs: flat(function(*inputs) for function in listed)


def direct(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """Each kind of op. The views hold only while the results keep their layout.

    The in-place ops get constants, since they decompose into a copy that torch cannot differentiate.
    """
    return [
        *(gradops.tanh(x), gradops.softplus(x, 2), gradops.gelu(x, "tanh"), gradops.polygamma(2, x)),
        *(gradops.hypot(x, y), gradops.pow(x, 3), gradops.pow(2, x), gradops.add(x, y, 2), gradops.gammainc(x, y)),
        *(gradops.clip(x, 0.3), gradops.clip(x, y / 2, y)),
        *(inplace.mul_((x > 0.5).double(), 3), inplace.exp_((x > 0.5).double()), linalg.diag(x[0])),
        *(gradops.norm(x), gradops.norm(x, 1, True), gradops.normalize(x, 0), gradops.logsumexp(x, -1)),
        *(gradops.angle_between(x, y), linalg.cross(x, y), linalg.trace(a), linalg.tril(a)),
        *(linalg.inv(a).view(-1), *linalg.inv_ex(a), linalg.solve(a, x), linalg.solve(a, a * a).view(-1)),
        *(*linalg.solve_ex(a, x), *linalg.gesv(x, a), linalg.cholesky(a).view(-1), *linalg.cholesky_ex(a, True)),
        *(linalg.potrf(a), linalg.det(a), *linalg.slogdet(a)),
    ]


def private(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """The ops that the graph of a backward pass holds."""
    x, y, a = x.detach(), y.detach(), a.detach()
    u, v, grad = x[..., None], y[..., None], y[:, :1]
    lu, pivots, _ = ops._lu(a, "")
    results = [
        *(ops._exp_from_output_backward(y, x), ops._sqrt_from_output_backward(y, x), ops._times(x, y)),
        *(ops._hypot_backward_xy(y, x, y), ops._div_backward_y(y, x, y), ops._gamma_path(x, y)),
        *(op(x, [-1]) for op in (ops._norm, ops._normalize, ops._logsumexp, ops._logsumexp_slope)),
        *(ops._norm_backward(x, grad, [-1]), ops._logsumexp_backward(x, grad, [-1])),
        *(op(x, y, [-1]) for op in (ops._normalize_backward, ops._angle_between, ops._angle_between_slope)),
        ops._angle_between_backward(x, y, grad, [-1]),
        *(op(a, "") for op in (ops._lu, ops._inv, ops._inv_ex, ops._cholesky, ops._cholesky_ex, ops._trace)),
        *(op(a, lu, pivots, "") for op in (ops._det, ops._slogdet, ops._cofactors, ops._cofactors_ex)),
        *(op(a, u, "") for op in (ops._solve, ops._solve_ex)),
        *(ops._inv_backward(a * a, a, ""), ops._cholesky_backward(a * a, a.tril(), "")),
        *(ops._solve_backward(lu, pivots, u, v, ""), ops._inverse_transpose(lu, pivots, "")),
        *(ops._cross(u, v, ""), ops._cross_backward(u * v, u, v, "")),
    ]
    return flat(results)


def stock(x: Tensor, y: Tensor, a: Tensor, *, needs_zero_rule: bool = True) -> list[Tensor]:
    hidden = F.mish(x @ a[0]).tanh() * y.sigmoid() / x.norm(dim=-1, keepdim=True)
    masked = torch.where(x > 0.5, (x - 0.5 if needs_zero_rule else (x - 0.5).abs()).sqrt(), 0)
    return [F.normalize(hidden), masked, hidden.logsumexp(0), torch.linalg.solve(a, hidden), a.det(), a.inverse()]


@dataclasses.dataclass
class Case:
    """Two functions of x, y and a with the same results. The second does without gradops."""

    ours: Function
    truth: Function


def labels_of(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0]) % 3


def constant_like(x: Tensor) -> Tensor:
    """Not `x.detach()`, since a decomposed program loses that call."""
    return (torch.arange(x.numel(), dtype=x.dtype).square() % 7).view(x.shape) / 8 + 0.125


def of_eigenvalues(function: Function) -> Function:
    def of_matrix(a: Tensor, *options: float) -> Any:
        values, vectors = torch.linalg.eigh(a)
        return vectors * function(values, *options)[..., None, :] @ vectors.mT

    return of_matrix


def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    return u @ vh, vh.mT * values[..., None, :] @ vh


def nearest_rotation(a: Tensor) -> Any:
    u, _, vh = torch.linalg.svd(a)
    return torch.cat([u[..., :-1], u[..., -1:] * a.detach().det().sign()[..., None, None]], -1) @ vh


def distances(x: Tensor, y: Tensor) -> Tensor:
    """torch.cdist has no second derivative."""
    return (x[:, None] - y).square().sum(-1).sqrt()


def symmetric(a: Tensor) -> Tensor:
    return (a + a.mT) / 2


def large(a: Tensor) -> Tensor:
    """Beyond the size of the kernels."""
    return torch.eye(17, dtype=a.dtype) + F.pad(a[0], (7, 7, 7, 7)) / 8


# The name of a row op or a matrix op, its stock version, and its arguments.
CALLS: list[tuple[str, Function, Function]] = [
    ("softmax", torch.softmax, lambda x, y, a: (x, 0)),
    ("log_softmax", torch.log_softmax, lambda x, y, a: (x, -1)),
    ("logcumsumexp", torch.logcumsumexp, lambda x, y, a: (x, 0)),
    ("logsumexp", torch.logsumexp, lambda x, y, a: (x, 1)),
    ("norm", lambda x, dim: x.norm(dim=dim), lambda x, y, a: (x, 1)),
    ("normalize", lambda x, dim: F.normalize(x, dim=dim), lambda x, y, a: (x, 0)),
    ("angle_between", lambda u, v: F.cosine_similarity(u, v).acos(), lambda x, y, a: (x, y - 1)),
    ("angle_between", lambda u, v: F.cosine_similarity(u, v).acos(), lambda x, y, a: (x, constant_like(y) - 1)),
    ("cosine_similarity", F.cosine_similarity, lambda x, y, a: (x, y, 0)),
    ("cdist", distances, lambda x, y, a: (x, y)),
    ("cross_entropy", F.cross_entropy, lambda x, y, a: (x, labels_of(x))),
    (
        "cross_entropy",
        F.cross_entropy,
        lambda x, y, a: (x, labels_of(x), constant_like(y[0]), None, 1, None, "sum", 0.25),
    ),
    ("cross_entropy", F.cross_entropy, lambda x, y, a: (x, y, None, None, -100, None, "none")),
    ("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, lambda x, y, a: (x, y / 2)),
    (
        "binary_cross_entropy_with_logits",
        F.binary_cross_entropy_with_logits,
        lambda x, y, a: (-x, y / 2, constant_like(y[0]), None, None, "none", constant_like(y)),
    ),
    ("abs", torch.abs, lambda x, y, a: (torch.complex(x, y),)),
    ("angle", torch.angle, lambda x, y, a: (torch.complex(-x, y),)),
    ("linalg.matmul", torch.matmul, lambda x, y, a: (a, a.tril())),
    ("linalg.eigh", torch.linalg.eigh, lambda x, y, a: (symmetric(a), "U")),
    ("linalg.eigvalsh", torch.linalg.eigvalsh, lambda x, y, a: (symmetric(a),)),
    ("linalg.svd", torch.linalg.svd, lambda x, y, a: (x, False)),
    ("linalg.svdvals", torch.linalg.svdvals, lambda x, y, a: (x,)),
    ("linalg.sym_sqrtm", of_eigenvalues(torch.sqrt), lambda x, y, a: (symmetric(a),)),
    ("linalg.sym_logm", of_eigenvalues(torch.log), lambda x, y, a: (symmetric(a),)),
    ("linalg.sym_expm", of_eigenvalues(torch.exp), lambda x, y, a: (symmetric(a) / 8,)),
    ("linalg.sym_powm", of_eigenvalues(torch.pow), lambda x, y, a: (symmetric(a), -0.75)),
    ("linalg.polar", polar, lambda x, y, a: (x,)),
    ("linalg.nearest_rotation", nearest_rotation, lambda x, y, a: (-a.tril(),)),
    ("linalg.cross", torch.linalg.cross, lambda x, y, a: (x, y)),
    ("linalg.inv", torch.linalg.inv, lambda x, y, a: (a,)),
    ("linalg.solve", torch.linalg.solve, lambda x, y, a: (a, x)),
    ("linalg.solve", torch.linalg.solve, lambda x, y, a: (a, a.tril())),
    ("linalg.solve", torch.linalg.solve, lambda x, y, a: (constant_like(a) + 3 * torch.eye(3), x)),
    ("linalg.solve", torch.linalg.solve, lambda x, y, a: (constant_like(a) + 3 * torch.eye(3), a)),
    ("linalg.cholesky", torch.linalg.cholesky, lambda x, y, a: (symmetric(a),)),
    ("linalg.det", torch.linalg.det, lambda x, y, a: (a / 4,)),
    ("linalg.det", torch.linalg.det, lambda x, y, a: (large(a),)),
    ("linalg.slogdet", torch.linalg.slogdet, lambda x, y, a: (a,)),
]


def public(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), gradops)


def value_case(name: str, stock: Function, arguments: Function) -> Case:
    def call(function: Function, *inputs: Tensor) -> list[Tensor]:
        has_free_signs = name in ("linalg.eigh", "linalg.svd")
        return [y * y if has_free_signs else y for y in flat(function(*arguments(*inputs)))]

    return Case(functools.partial(call, public(name)), functools.partial(call, stock))


def backward_case(name: str, stock: Function, arguments: Function, *, of_each_output: bool) -> Case:
    """The public backward op. The gradient of an output is its cube, which follows its sign."""

    def grads_of(outputs: Any) -> list[Tensor]:
        return [y.detach() ** 3 for y in flat(outputs)[: None if of_each_output else 1]]

    def ours(*inputs: Tensor) -> list[Tensor]:
        given = arguments(*(x.detach() for x in inputs))
        grads = grads_of(public(name)(*given))
        return flat(public(f"{name}_backward")(grads if of_each_output else grads[0], *given))

    def truth(*inputs: Tensor) -> Sequence[Tensor]:
        given = arguments(*(x.detach().requires_grad_() for x in inputs))
        given = [x.clone() if isinstance(x, Tensor) else x for x in given]  # one may be made from another
        grads = grads_of(outputs := flat(stock(*given)))
        operands = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        return torch.autograd.grad(outputs[: len(grads)], operands, grads)

    return Case(ours, truth)


def backward_cases() -> Iterator[Case]:
    for name, stock, arguments in CALLS:
        if name not in ("angle_between", "linalg.solve", "linalg.slogdet"):  # a constant operand or first output
            yield backward_case(name, stock, arguments, of_each_output=False)
        if name in ("linalg.eigh", "linalg.svd", "linalg.polar"):
            yield backward_case(name, stock, arguments, of_each_output=True)


# Plain torch for the patch to route. Each has second derivatives.
ROUTED: list[Function] = [
    *(lambda x, y, a, f=f: f(x) for f in [torch.exp, torch.expm1, torch.sqrt, torch.rsqrt, torch.reciprocal]),
    *(lambda x, y, a, f=f: f(x - 0.5) for f in [torch.tan, torch.tanh, torch.sigmoid, torch.abs, F.softsign]),
    *(lambda x, y, a, f=f: f(x, 0) for f in [torch.softmax, torch.log_softmax, torch.logsumexp, torch.logcumsumexp]),
    *(lambda x, y, a, p=p: x**p for p in [3, -2, 2.5]),
    lambda x, y, a: torch.special.ndtri(x / 2),
    lambda x, y, a: x * y[0] / y[:, :1],
    lambda x, y, a: x.clamp(y / 2, y) * x.clamp(min=y) * x.clamp(max=y),
    lambda x, y, a: F.smooth_l1_loss(x, y, reduction="none", beta=0.25),
    lambda x, y, a: F.binary_cross_entropy_with_logits(x, y / 2),
    lambda x, y, a: F.cross_entropy(x, labels_of(x), label_smoothing=0.1),
    lambda x, y, a: F.normalize(x) * x.norm(dim=0),
    lambda x, y, a: F.cosine_similarity(x, y) + F.cosine_similarity(x, constant_like(y) - 1),
    lambda x, y, a: torch.linalg.eigh(symmetric(a))[1].square(),
    lambda x, y, a: torch.linalg.svd(x, full_matrices=False)[2].square(),
    lambda x, y, a: torch.linalg.eigvalsh(symmetric(a)) + torch.linalg.svdvals(a.tril()),
    lambda x, y, a: torch.linalg.cholesky(symmetric(a)) + a.inverse() + a.slogdet()[1][:, None, None],
    lambda x, y, a: F.scaled_dot_product_attention(x[None], y[None], y[None]),
]

# An unstable formula, mostly where it fails as written, and a stable form in stock torch.
UNSTABLE = [
    Case(lambda x, y, a: torch.log(1 + (x + 800).exp()), lambda x, y, a: x + 800),
    Case(lambda x, y, a: torch.log(1 - (x + 40).sigmoid()), lambda x, y, a: F.logsigmoid(-x - 40)),
    Case(lambda x, y, a: (x + 800).exp().sum(1).log(), lambda x, y, a: (x + 800).logsumexp(1)),
    Case(lambda x, y, a: (e := (x + 800).exp()) / e.sum(1, True), lambda x, y, a: (x + 800).softmax(1)),
    Case(
        lambda x, y, a: (x - 800 * labels_of(x)[:, None]).softmax(0).log(),
        lambda x, y, a: (x - 800 * labels_of(x)[:, None]).log_softmax(0),
    ),
    Case(lambda x, y, a: (x * 1e-200).square().sum(1).sqrt() * 1e200, lambda x, y, a: x.norm(dim=1)),
    Case(lambda x, y, a: ((x * 1e-20).exp() - 1) * 1e20, lambda x, y, a: x),
    Case(lambda x, y, a: (x + 800).cosh().log(), lambda x, y, a: x + 800 - math.log(2)),
    Case(lambda x, y, a: (a * 1e-120).det().log(), lambda x, y, a: (a * 1e-120).slogdet()[1]),
    Case(lambda x, y, a: F.cosine_similarity(x, y - 1).acos(), lambda x, y, a: F.cosine_similarity(x, y - 1).acos()),
    Case(lambda x, y, a: polar(x)[0], lambda x, y, a: polar(x)[0]),
]


def only_slope(y: Tensor) -> Tensor:
    return y - y.detach()


# Each value rounds to 0, and each slope is near 1 where torch's is 0.
SATURATED = [
    Case(lambda x, y, a: ((x + 20).tanh() - 1) * 1e17, lambda x, y, a: only_slope((-2 * x - 40).exp()) * -2e17),
    Case(lambda x, y, a: ((x + 40).sigmoid() - 1) * 1e17, lambda x, y, a: only_slope((-x - 40).exp()) * -1e17),
    Case(lambda x, y, a: ((x - 40).expm1() + 1) * 1e17, lambda x, y, a: only_slope((x - 40).exp()) * 1e17),
]


def draws(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """Whether the mean of each sampler is right. Another release or device may draw other numbers."""
    x, y, family = x.detach()[0] + 1, y.detach()[0] + 2, gradops.distributions
    found = []
    for distribution in [
        family.Gamma(x, y),
        family.Chi2(x),
        family.Beta(x, y),
        family.Dirichlet(x),
        family.StudentT(y + 4, x, y),
    ]:
        error = distribution.rsample((2500,)).mean(0) - distribution.mean
        found.append(error.abs() < 8 * distribution.stddev / 50)
    return found


def distribution_case(name: str, parameters: Function, density: Function, lowest: float) -> Case:
    """`cdf` against the integral of the density, and `icdf` as its inverse."""

    def ours(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        distribution = getattr(gradops.distributions, name)(*parameters(x[0], y[0]))
        return [distribution.cdf(x[1] / 2), distribution.icdf(distribution.cdf(x[2] / 2))]

    def truth(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        points = torch.stack([x[1] / 2, *parameters(x[0], y[0])], 1).tolist()
        areas = [mp.quad(functools.partial(density, *given), [lowest, end]) for end, *given in points]
        return [x.new_tensor([float(area) for area in areas]), x[2].detach() / 2]

    return Case(ours, truth)


DISTRIBUTIONS = [
    distribution_case(
        "Gamma", lambda x, y: (x + 1, y), lambda k, r, t: r**k * t ** (k - 1) * mp.exp(-r * t) / mp.gamma(k), 0
    ),
    distribution_case(
        "Beta", lambda x, y: (x + 1, y + 1), lambda p, q, t: t ** (p - 1) * (1 - t) ** (q - 1) / mp.beta(p, q), 0
    ),
    distribution_case(
        "StudentT",
        lambda x, y: (x + 2,),
        lambda n, t: (1 + t * t / n) ** (-(n + 1) / 2) / mp.sqrt(n) / mp.beta(0.5, n / 2),
        -math.inf,
    ),
]


def gradient_of(function: Function, order: int) -> Function:
    """As a training step takes it, and for the second order a gradient penalty."""

    def gradient(*inputs: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = flat(function(*leaves))
        for left in reversed(range(order)):
            loss = sum((y.atan().sum() for y in results), torch.zeros(()))
            found = torch.autograd.grad(loss, leaves, create_graph=left > 0, allow_unused=True)
            results = [y for y in found if y is not None]
        return results

    return gradient


def tangent_of(function: Function) -> Function:
    return lambda *inputs: func.jvp(function, inputs, tuple(x.cos() for x in inputs))[1]


def derivative_cases(cases: Sequence[Case]) -> Iterator[Case]:
    for derive in (lambda f: gradient_of(f, 1), lambda f: gradient_of(f, 2), tangent_of):
        yield from (Case(derive(case.ours), derive(case.truth)) for case in cases)


def elementwise_case(op: Any, order: int) -> Case:
    """A derivative in a fixed direction. Order 0 is the value, and the public backward op."""
    direction = [1, -0.5, 0.25][: len(op.domains)]

    def operands_of(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        operands = []
        for k, (low, high) in enumerate(op.domains):
            near_1 = (x, y, x)[k][k].detach()
            spread = 5 * near_1 - 3 if low < -20 and high > 4 else near_1 * 0.75
            operands.append(near_1 + 1 if low == 1 else -near_1 if high == 0 else spread)
        return operands

    def ours(*inputs: Tensor) -> list[Tensor]:
        operands = [x.requires_grad_(order > 0) for x in operands_of(*inputs)]
        result = op(*operands)
        if order == 0:
            return [torch.stack([result, *op.backward(torch.ones_like(result), *operands)])]
        # As in a network, the incoming gradient is differentiated too. That gives the order before.
        weight = torch.ones_like(result, requires_grad=True)
        result = result * weight
        for _ in range(order):
            *slopes, before = torch.autograd.grad(
                result.sum(), [*operands, weight], create_graph=True, materialize_grads=True
            )
            result = sum((w * slope for w, slope in zip(direction[1:], slopes[1:], strict=True)), slopes[0])
        return [torch.stack([before, result])]

    def truth(*inputs: Tensor) -> list[Tensor]:
        points = torch.stack(operands_of(*inputs), 1).tolist()

        def partials(order: int) -> Tensor:
            with mp.workdps(40):
                exact = [[float(f(*map(mp.mpf, point))) for point in points] for f in exact_functions(op, order)]
            return inputs[0].new_tensor(exact)

        def directed(order: int) -> Tensor:
            weights = [math.prod(factors) for factors in itertools.product(direction, repeat=order)]
            return inputs[0].new_tensor(weights) @ partials(order)[-len(weights) :] if order else partials(1)[0]

        return [torch.stack([directed(order - 1), directed(order)]) if order else partials(1)]

    return Case(ours, truth)


def number_case() -> Case:
    """The overloads for a Python number."""
    op = BY_NAME["gammaincinv"]

    def ours(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        shape, p, one = (x.new_full((), number) for number in (1.5, 0.25, 1))
        values = [op(shape, 0.25), op(1.5, p)]
        return [torch.stack([*values, *op.backward(one, shape, 0.25), *op.backward(one, 1.5, p)])]

    def truth(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        with mp.workdps(40):
            value, *slopes = (float(f(mp.mpf(1.5), mp.mpf(0.25))) for f in exact_functions(op, 1))
        return [x.new_tensor([value, value, *slopes])]

    return Case(ours, truth)


# Ops that only eager code calls, or only another op.
UNTRACED = [
    Case(
        lambda x, y, a: ops._total_rows_label_loss(x, labels_of(x), y.detach().sum(1), [-1], False, 1),
        lambda x, y, a: F.cross_entropy(x, labels_of(x), ignore_index=1, reduction="none") @ y.detach().sum(1),
    ),
    Case(
        lambda x, y, a: ops._total_rows_mixed_loss(
            x, y, torch.ones_like(x), labels_of(x), y.detach().sum(1), [-1], False, -1, 0.75, 0.25 / 3, 0
        ),
        lambda x, y, a: F.cross_entropy(x, y, reduction="none", label_smoothing=0.25) @ y.detach().sum(1),
    ),
    Case(lambda x, y, a: ops._complex_abs(torch.complex(x, y)), lambda x, y, a: x.hypot(y)),
    Case(lambda x, y, a: ops._complex_angle(torch.complex(x, y)), lambda x, y, a: y.atan2(x)),
    Case(lambda x, y, a: ops._complex_abs_backward(x, torch.complex(x, y)).imag, lambda x, y, a: x * y / x.hypot(y)),
    Case(
        lambda x, y, a: ops._complex_angle_backward(x, torch.complex(x, y)).imag,
        lambda x, y, a: x * x / (x * x + y * y),
    ),
]


def written_formula(inputs: int, outputs: int) -> Case:
    """A text for an arity that no derivative here has. Output k is input k, in a cycle, times the sine of the last."""
    steps = [f"sin 0 ${inputs - 1}", *(f"mul 0 ${k % inputs} ${inputs}" for k in range(outputs))]
    text = "; ".join([str(inputs), *steps, "return " + " ".join(f"${inputs + 1 + k}" for k in range(outputs))])
    op = getattr(ops, f"_fused_{inputs}_to_{outputs}")
    return Case(
        lambda x, y, a: op(*[*x, *y][:inputs], text),
        lambda x, y, a: [[*x, *y][k % inputs] * [*x, *y][inputs - 1].sin() for k in range(outputs)],
    )


def released_ops() -> dict[str, Any]:
    names = [name.removeprefix("gradops::") for name in torch._C._dispatch_get_all_op_names() if "gradops::" in name]
    return {name: functools.reduce(getattr, f"{name}.default".split(".")[:2], ops) for name in sorted(names)}


def pointwise_calls(chosen: Sequence[Any]) -> Function:
    """Numbers between 0 and 1 suit all these ops."""

    def calls(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        rows, numbers = (x * 0.75).unbind(), {"int": 2, "float": 1.5, "number": 0.5}
        return [
            torch.stack(flat(op(*(numbers.get(str(of.type)) or rows[k] for k, of in enumerate(op._schema.arguments)))))
            for op in chosen
        ]

    return calls


def mixed_case(seed: int) -> Case:
    """A random chain of both modes, each in some of the operands and directions. This reaches the rarer arities."""

    def derivative(function: Function, count: int, x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        rng = random.Random(seed)
        spare = (torch.sin(x[0] * (k + 1)) * 0.4 + 0.5 for k in itertools.count())
        arguments = list(itertools.islice(spare, count))
        function, outputs = joined([function]), 1
        for _ in range(rng.randint(1, 4)):
            some = lambda n: sorted(rng.sample(range(n), rng.randint(1, min(n, 5))))  # noqa: E731
            is_reverse, moved, kept = rng.random() < 0.6, some(len(arguments)), some(outputs)
            function = differentiated(function, len(arguments), moved, kept, is_reverse=is_reverse)
            arguments += itertools.islice(spare, len(kept if is_reverse else moved))
            outputs = len(moved if is_reverse else kept)
        return [torch.stack(function(*arguments))]

    ours, stock, count = MIXED[seed % len(MIXED)]
    return Case(functools.partial(derivative, ours, count), functools.partial(derivative, stock, count))


MIXED: list[tuple[Function, Function, int]] = [
    (gradops.sin, torch.sin, 1),
    (gradops.square, torch.square, 1),
    (gradops.mul, torch.mul, 2),
    (gradops.div, torch.div, 2),
    (gradops.xlogy, lambda x, y: x * y.log(), 2),
    (ops._logit_loss, lambda x, t, w: (1 - t) * F.softplus(x) + w * t * F.softplus(-x), 3),
]


def differentiated(function: Function, count: int, moved: list[int], kept: list[int], *, is_reverse: bool) -> Function:
    """The derivative of the outputs `kept` in the arguments `moved`. Its directions follow the `count` arguments."""

    def derivative(*arguments: Tensor) -> Any:
        def of_moved(*values: Tensor) -> tuple[Tensor, ...]:
            outputs = function(*(values[moved.index(k)] if k in moved else arguments[k] for k in range(count)))
            return tuple(outputs[k] for k in kept)

        at, directions = tuple(arguments[k] for k in moved), arguments[count:]
        return func.vjp(of_moved, *at)[1](directions) if is_reverse else func.jvp(of_moved, at, directions)[1]

    return derivative


def names_in(graph: torch.fx.Graph) -> set[str]:
    """What a later release has to know: the ops, those that their strings name, and each step of a formula."""
    names = set()
    for node in graph.nodes:
        if (op := str(node.target)).startswith("gradops."):
            names.add(op.removeprefix("gradops.").removesuffix(".default"))
            for text in (argument for argument in node.args if isinstance(argument, str)):
                names |= set(re.findall(r"; (\w+ \d)", text)) if "_fused_" in op else {f"{op}: {text}"}
    return names


def traced_if_new(cases: Iterable[Case], inputs: Sequence[Tensor], known: set[str], scope: Any = None) -> list[Case]:
    """The graphs of those cases that hold a name which no earlier one does."""
    chosen = []
    for case in cases:
        with scope or contextlib.nullcontext():
            module = make_fx(Program(case.ours))(*inputs)
        module.graph.eliminate_dead_code()
        if new := names_in(module.graph) - known:
            known |= new
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)
            module.recompile()
            chosen.append(Case(module.forward, case.truth))
    return chosen


def without_paths(archive: bytes) -> bytes:
    """An exported program holds the stack trace of each op, and so do a trace's debug files."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json"):
                content = re.sub(rb'"stack_trace": "(\\.|[^"\\])*"', b'"stack_trace": ""', content)
            if not name.endswith(".debug_pkl"):
                target.writestr(name, content)
    return result.getvalue()


def store(save: Function, thing: object, path: Path) -> None:
    save(thing, buffer := io.BytesIO())
    path.write_bytes(without_paths(buffer.getvalue()))


def packed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As views of one tensor for each type, since each storage is a file of its own."""
    pieces = {}
    for dtype in {x.dtype for x in tensors}:
        alike = [x.detach().flatten() for x in tensors if x.dtype == dtype]
        pieces[dtype] = iter(torch.cat(alike).split([len(x) for x in alike]))
    return [next(pieces[x.dtype]).view(x.shape) for x in tensors]


def results_of(function: Function, inputs: Sequence[Tensor], has_gradients: bool) -> dict[str, Any]:
    leaves = [x.clone().requires_grad_(has_gradients) for x in inputs]
    outputs = function(*leaves)
    loss = sum((y.sin().sum() for y in outputs), torch.zeros(()))
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
    return {"inputs": inputs, "outputs": packed(outputs), "gradients": packed(gradients)}


def store_programs(folder: Path, held: set[str], new: set[str]) -> dict[str, Any]:
    x, y, square = torch.rand(4, 3).double() + 0.1, torch.rand(4, 3).double() + 0.1, torch.randn(4, 3, 3).double()
    inputs, results = (x, y, square @ square.mT + torch.eye(3)), {}

    def add(
        name: str, cases: Sequence[Case] | Function, scope: Any = None, *, gradients: bool = True, forms: str = ""
    ) -> None:
        """A bare function has no truth. `forms` may ask for a "decomposed" program and a "jit" trace too."""
        module = Program(cases if callable(cases) else joined(case.ours for case in cases))
        with scope or contextlib.nullcontext():
            programs = {name: torch.export.export(module, inputs)}
            trace = torch.jit.trace(module, inputs, strict=False, check_trace=False) if "jit" in forms else None
        if "decomposed" in forms:
            programs[f"{name}_decomposed"] = programs[name].run_decompositions()
        truth = None if callable(cases) else results_of(joined(case.truth for case in cases), inputs, gradients)
        for key, program in programs.items():
            held.update(names_in(program.graph))
            store(torch.export.save, program, folder / f"{key}.pt2")
            # A stable formula decomposes into a copy that torch cannot differentiate.
            has_gradients = gradients and key != "stabilized_decomposed"
            results[key] = results_of(program.module(), inputs, has_gradients) | {"truth": truth}
        if trace is not None:
            store(torch.jit.save, trace, folder / f"{name}_traced.jit")
            results[f"{name}_traced"] = results_of(trace, inputs, gradients) | {"truth": truth}

    values, routed = [value_case(*call) for call in CALLS], [Case(function, function) for function in ROUTED]
    add("direct", direct, forms="decomposed")
    add("private", private)
    add("rows_and_matrices", values, forms="decomposed jit")
    add("backward_ops", [*backward_cases(), number_case()], gradients=False, forms="decomposed")
    add("elementwise", [elementwise_case(op, 0) for op in OPS], gradients=False)
    add("distributions", DISTRIBUTIONS, gradients=False)
    add("draws", [Case(draws, lambda x, y, a: [x[0] == x[0]] * 5)], gradients=False)
    add(
        "patched",
        [Case(stock, functools.partial(stock, needs_zero_rule=False)), *routed],
        gradops.patch(),
        forms="decomposed jit",
    )
    add("exact_tails", [*SATURATED, *routed], gradops.patch(exact_tails=True), forms="decomposed")
    add("stabilized", UNSTABLE, gradops.patch(stabilize=True), forms="decomposed")

    graphs = traced_if_new(derivative_cases(values), inputs, held)
    graphs += traced_if_new(derivative_cases(routed), inputs, held, gradops.patch())
    stable = (Case(gradient_of(case.ours, 1), gradient_of(case.truth, 1)) for case in UNSTABLE)
    graphs += traced_if_new(stable, inputs, held, gradops.patch(stabilize=True))
    add("backward_graphs", graphs, gradients=False)
    higher = (elementwise_case(op, order) for order in (1, 2, 3) for op in OPS if order <= op.highest_order)
    add("higher_orders", traced_if_new(higher, inputs, held), gradients=False)
    add("mixed_modes", traced_if_new(map(mixed_case, range(600)), inputs, held), gradients=False)

    paths = gradient_of(lambda x, y, a: [op(x, constant_like(y)) for op in (ops._gamma_path, ops._log_gamma_path)], 2)
    add("paths_of_draws", traced_if_new([Case(paths, paths)], inputs, set())[0].ours, gradients=False)

    left = {name: op for name, op in released_ops().items() if name in new - held}
    arities = [re.findall(r"\d", name) for name in left if name.startswith("_fused_")]
    add("untraced", [*UNTRACED, *(written_formula(*map(int, arity)) for arity in arities)])
    rest = [op for name, op in left.items() if name not in held and torch.Tag.pointwise in op.tags]
    add("other_pointwise", pointwise_calls(rest), gradients=False)
    return results


def in_script(source: str, file: str = "train.py", **names: object) -> dict[str, Any]:
    """Findings and rewrites name the file of their call."""
    exec(compile(source, file, "exec"), namespace := {"torch": torch, **names})
    return namespace


def store_module(folder: Path) -> dict[str, Any]:
    layer: Any = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, activation=gradops.mish)
    layer.functions = {
        f"{home.__name__}.{name}": getattr(home, name)
        for home in (gradops, linalg, inplace, gradops.distributions)
        for name in home.__all__
        if callable(getattr(home, name))
    }
    layer.prior = gradops.distributions.Gamma(torch.tensor(2.0), torch.tensor(3.0))
    layer.patches = [gradops.patch(), gradops.patch(only="tanh"), gradops.patch(skip="sqrt")]
    layer.factors = [linalg.slogdet(torch.eye(2)), linalg.inv_ex(torch.eye(2)), linalg.cholesky_ex(torch.eye(2))]
    with gradops.audit() as report:
        in_script("torch.zeros((), requires_grad=True).sqrt().backward()")
    (layer.finding,) = report.findings
    store(torch.save, layer, folder / "module.pt")
    x = torch.randn(3, 4)
    return {"module": {"input": x, "output": layer(x).detach()}}


def store_objects(folder: Path) -> None:
    patches = {
        "default": gradops.patch(),
        "nothing": gradops.patch(only=()),
        "only": gradops.patch(only=["sigmoid", "tanh"]),
        "only_and_skip": gradops.patch(only=["sqrt", "tanh"], skip="tanh"),
        "skip": gradops.patch(skip="sqrt"),
        "exact_tails": gradops.patch(exact_tails=True),
        "stabilize": gradops.patch(stabilize=True),
        "all": gradops.patch(only=["sqrt", "tanh"], skip="sqrt", exact_tails=True, stabilize=True),
    }
    with patches["stabilize"]:
        in_script("for _ in range(3):\n    torch.log(1 + torch.ones(1).exp())")
    audit = gradops.audit(min_share=0.75)
    with audit:
        in_script("for _ in range(2):\n    torch.zeros(1, requires_grad=True).sqrt().backward()")
        library = in_script("def squash(x):\n    return x.tanh()", "venv/site-packages/<library>")
        in_script("squash(torch.tensor([20.0], requires_grad=True)).backward()", squash=library["squash"])
    a, p, q, family = torch.tensor([[2.0, 1], [1, 2]]), torch.tensor(2.5), torch.tensor(3.0), gradops.distributions
    half = torch.tensor(2.5, dtype=torch.bfloat16)
    objects = {
        "patches": patches,
        "rewrites": patches["stabilize"].rewrites,
        "audit": audit,
        "report": audit.report,
        "findings": audit.report.findings,
        "patched_module": gradops.patch(exact_tails=True)(nn.Tanh()),
        "audited_module": gradops.audit()(nn.Tanh()),
        "distributions": [family.Gamma(p, q), family.Chi2(p), family.Beta(p, q), family.StudentT(q + 3, p, q)],
        "dirichlet": family.Dirichlet(torch.stack([p, q])),
        "beta_of_one_shape": family.Beta(half, half),
        "factors": {name: public(f"linalg.{name}")(a) for name in ("eigh", "svd", "polar")}
        | {"solve_ex": linalg.solve_ex(a, a)},
    }
    store(torch.save, objects, folder / "objects.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one in tests/released/stored/, named after the format")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(False)  # export cannot trace those checks
    listing = folder.parents[1] / "schemas.txt"
    before = set(listing.read_text().splitlines())
    schemas = {name: str(op._schema).removeprefix("gradops::") for name, op in released_ops().items()}
    new = {name for name, schema in schemas.items() if schema not in before}
    held: set[str] = set()
    store(torch.save, store_programs(folder, held, new) | store_module(folder), folder / "results.pt")
    store_objects(folder)
    listing.write_text("".join(f"{line}\n" for line in sorted(before | set(schemas.values()))))
    print("New, and in no program:", *sorted(new - held))


if __name__ == "__main__":
    main()
