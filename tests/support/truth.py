"""Exact values and derivatives from mpmath, and the error of computed ones in units in the last place."""

import hashlib
import itertools
import math
import os
import pickle
import random
from functools import cache, partial
from pathlib import Path

import gamma_truth
import mpmath as mp
import quantile_truth
import sympy
import torch

SUPPORT = Path(__file__).parent
SYMBOLS = dict(zip("xyz", sympy.symbols("x y z", real=True), strict=True))


FUNCTIONS = gamma_truth.FUNCTIONS | quantile_truth.FUNCTIONS


class Numerical(sympy.Function):
    """The number of one of FUNCTIONS, its arguments, and the orders of its derivatives in them."""

    def fdiff(self, argindex):
        arguments = list(self.args)
        arguments[argindex - 1 + len(arguments) // 2] += 1
        return Numerical(*arguments)


class NormalQuantile(sympy.Function):
    def fdiff(self, argindex):
        return sympy.sqrt(2 * sympy.pi) * sympy.exp(self**2 / 2)


class NormalCdf(sympy.Function):
    """SymPy would turn erfc(-x) into 2 - erfc(x), which cancels."""

    def fdiff(self, argindex):
        return sympy.exp(-(self.args[0] ** 2) / 2) / sympy.sqrt(2 * sympy.pi)


NUMERICAL = {name: partial(lambda k, *xs: Numerical(k, *xs, *[0] * len(xs)), k) for k, name in enumerate(FUNCTIONS)}


@cache
def exact_functions(op, order):
    """Order 1: the value and the slopes. Higher orders: every partial of that order."""
    variables = list(SYMBOLS.values())[: len(op.domains)]
    value = sympy.sympify(op.formula, SYMBOLS | NUMERICAL | {"ndtr": NormalCdf, "ndtri": NormalQuantile})
    partials = [sympy.sympify(text, SYMBOLS) for text in op.slopes] or [value.diff(v) for v in variables]
    for step in range(2, order + 1):
        stated = step == 2 and op.curvature
        partials = [sympy.sympify(stated, SYMBOLS) if stated else p.diff(v) for p in partials for v in variables]
    modules = [
        {"NormalCdf": mp.ncdf, "NormalQuantile": quantile_truth.ndtri},
        {"Numerical": lambda k, *rest: list(FUNCTIONS.values())[k](*rest)},
        "mpmath",
    ]
    return [sympy.lambdify(variables, f, modules) for f in ([value, *partials] if order == 1 else partials)]


def computed(function, operands, order):
    """What autograd gives for the same list."""
    operands = [x.detach().requires_grad_() for x in operands]
    results = [value := function(*operands)]

    def slopes(y):
        if not y.requires_grad:
            return [torch.zeros_like(y)] * len(operands)
        return torch.autograd.grad(y, operands, torch.ones_like(y), create_graph=order > 1, materialize_grads=True)

    for _ in range(order):
        results = [slope for y in results for slope in slopes(y)]
    return [y.detach().clone() for y in ([value, *results] if order == 1 else results)]


def hard_points(op, dtype, count, order, seed):
    """Inputs of everyday size, where exp leaves the range, next to small whole numbers, and of any size."""
    info, rng = torch.finfo(dtype), random.Random(f"{op} {seed}")
    reach = math.log(info.max) if order == 1 else math.log(info.max) / 4
    signed = lambda size: rng.choice([-1, 1]) * size  # noqa: E731
    kinds = itertools.cycle(
        [
            lambda: rng.uniform(-1, 1) * rng.choice([1, 4, 12, 40]),
            lambda: rng.uniform(-1.1, 1.1) * math.log(info.max),
            lambda: signed(rng.choice([1, 1, 1, 2, 3, 9])) + signed(info.eps ** rng.random()),
            lambda: signed(math.exp(rng.uniform(-reach, reach))),
        ]
    )
    points = []
    for _ in range(200 * count):
        kind = next(kinds)
        point = [(kind if rng.random() < 0.7 else next(kinds))() for _ in op.domains]
        point = torch.tensor(point, dtype=torch.float64).to(dtype).tolist()
        inside = all(low < x < high and abs(x) >= info.tiny for x, (low, high) in zip(point, op.domains, strict=True))
        on_pole_or_kink = any(x.is_integer() and -20 < x < 5 for x in point)
        if inside and not on_pole_or_kink:
            points.append(point)
        if len(points) == count:
            break
    return points


def _size_beside(function, point):
    """The smaller size of a function a quarter unit to either side, or 0 if neither is in its domain."""
    sizes = []
    for shift in (-0.25, 0.25):
        try:
            sizes.append(abs(mp.mpf(function(*(x + shift for x in point)))))
        except (TypeError, ValueError, ZeroDivisionError):
            continue
    return min(sizes, default=0)


@cache
def _folder_of_tables():
    """Any change to the code that computes them starts a new one."""
    code = b"".join(path.read_bytes() for path in sorted(SUPPORT.glob("*.py"))) + mp.__version__.encode()
    folder = SUPPORT.parents[1] / "build" / "truths" / hashlib.sha256(code).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def exact_table(op, dtype, order, count, seed=0):
    """compute_table(), once for all processes and runs."""
    path = _folder_of_tables() / f"{op} {dtype} {order} {count} {seed}"
    if not path.exists():
        draft = path.with_name(f"draft {os.getpid()}")
        draft.write_bytes(pickle.dumps(compute_table(op, dtype, order, count, seed)))
        draft.replace(path)
    return pickle.loads(path.read_bytes())


def compute_table(op, dtype, order, count, seed):
    """The points, and for each output the exact results with the size that their errors are relative to.

    That is the result's own size, with two exceptions. No formula has a relative error bound at a
    root, so there it is the size nearby. Partials of a higher order share the size of the largest.
    """
    points, functions, rows = hard_points(op, dtype, count, order, seed), exact_functions(op, order), []
    with mp.workdps(op.digits if dtype == torch.float64 else min(op.digits, 150)):
        for point in ([mp.mpf(x) for x in point] for point in points):
            values = [mp.mpf(mp.re(function(*point))) for function in functions]
            sizes = [abs(value) if order == 1 else max(map(abs, values)) for value in values]
            if op.has_roots or order > 1:
                sizes = [max(size, _size_beside(f, point)) for size, f in zip(sizes, functions, strict=True)]
            rows.append(list(zip(values, sizes, strict=True)))
    return points, list(zip(*rows, strict=True))


def ulps(got, exact, size, dtype):
    """A result under the smallest normal number may be flushed to zero; one over the largest may be infinite."""
    info = torch.finfo(dtype)
    if math.isnan(got):
        return math.inf
    if abs(exact) < info.tiny and abs(got) <= info.tiny:
        return 0.0
    got, exact = (min(max(x, -info.max), info.max) for x in (got, exact))
    exponent = math.frexp(min(max(size, info.tiny), info.max))[1]
    return float(abs(mp.fsub(got, exact, prec=200)) / mp.ldexp(info.eps, exponent - 1))


def worst_error(op, function, dtype, order, count, device="cpu", seed=0):
    """The largest error in ulps over all outputs, and where it is."""
    points, columns = exact_table(op, dtype, order, count, seed)
    operands = [torch.tensor(column, dtype=dtype, device=device) for column in zip(*points, strict=True)]
    return max(
        (ulps(got, *exact, dtype), f"output {k} at {point} is {got}, not {mp.nstr(exact[0], 18)}")
        for k, (results, column) in enumerate(zip(computed(function, operands, order), columns, strict=True))
        for point, got, exact in zip(points, results.tolist(), column, strict=True)
    )


def budget(op, dtype, order):
    if dtype.itemsize == 2:
        return 1 if order == 1 else 4
    return op.ulps if order == 1 else 256
