"""Generate csrc/math/fitted.h: every fitted polynomial, table and many-digit constant.

python tools/fit_coefficients.py

The last digits of a long table vary with the machine's LAPACK. The error that is stated above it does not.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np
from minimax import Function, Weight, shortest_fit

mp.mp.dps = 60
HEADER = Path(__file__).parents[1] / "csrc" / "math" / "fitted.h"
BITS = {"float": 24, "double": 53}
HALF_TOLERANCE = 2.0**-15  # a sixteenth to a thirty-second of float16's last place
Interval = tuple[float, float]


def relative(x: mp.mpf, y: mp.mpf) -> mp.mpf:
    return 1 / y


@dataclass(frozen=True)
class Fit:
    """`weight(x, function(x))` turns the polynomial's error into the relative error of the final result."""

    name: str
    meaning: str
    function: Function
    interval: Interval
    weight: Weight = relative
    tolerance: float = 0.3  # in rounding errors: 2^-24 or 2^-53
    double_interval: Interval | None = None
    double_tolerance: float | None = None
    types: tuple[str, ...] = ("float", "double")
    shorter_for_halves: bool = True


def odd_tail(name: str, function: Function, end: float, tolerance: float = 0.3) -> Fit:
    """The P of f(r) = r + r^3 P(r^2)."""
    return Fit(
        f"{name}_tail",
        f"({name}(r) - r) / r^3 at x = r^2",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        (0, end**2),
        lambda z, y: z / (1 + z * y),
        tolerance,
    )


def even_tail(name: str, function: Function, end: float) -> Fit:
    """The P of f(r) = 1 + r^2 P(r^2)."""
    meaning = f"({name}(r) - 1) / r^2 at x = r^2"
    return Fit(
        f"{name}_tail", meaning, lambda z: (function(mp.sqrt(z)) - 1) / z, (0, end**2), lambda z, y: z / (1 + z * y)
    )


def plain_tail(name: str, meaning: str, function: Function, interval: Interval, **options: Any) -> Fit:
    """The P of f(x) = x + x^2 P(x)."""
    tail = lambda x: (function(x) - x) / x**2  # noqa: E731
    return Fit(name, f"({meaning} - x) / x^2", tail, interval, lambda x, y: x / (1 + x * y), **options)


def atanh_tail(z: mp.mpf) -> mp.mpf:
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def atanh_far_tail(z: mp.mpf) -> mp.mpf:
    return (atanh_tail(z) - mp.mpf(2) / 3) / z


def scaled_normal_tail(t: mp.mpf) -> mp.mpf:
    a = 8 / (1 - t) - 4
    return (a + 4) * mp.ncdf(-a) * mp.exp(a * a / 2)


def scaled_normal_loss(t: mp.mpf) -> mp.mpf:
    a = 8 / (1 - t) - 4
    return (a + 4) ** 2 * (mp.npdf(a) - a * mp.ncdf(-a)) * mp.exp(a * a / 2)


def sinc_slope_ratio(z: mp.mpf) -> mp.mpf:
    return (mp.cospi(mp.sqrt(z)) - mp.sincpi(mp.sqrt(z))) / z


def gelu_slope_ratio(t: mp.mpf) -> mp.mpf:
    a = 8 / (1 - t) - 4
    return (mp.ncdf(-a) - a * mp.npdf(a)) * mp.exp(a * a / 2) / (GELU_TURN - a)


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erfinv_slope_ratio(w: mp.mpf) -> mp.mpf:
    return mp.sqrt(mp.pi) / 2 * mp.exp(mp.erfinv(mp.sqrt(-mp.expm1(-w))) ** 2 - w)


def erfinv_fits(name: str, meaning: str, ratio: Function) -> list[Fit]:
    """sqrt(w) ends at 3.993 in float and at 6.004 in double; the tails are centred on 3.25 and 4.25."""
    return [
        Fit(f"{name}_centre", f"{meaning} at w = x + 3.125", lambda x: ratio(x + 3.125), (-3.125, 3.125), tolerance=3),
        Fit(
            f"{name}_tail",
            f"{meaning} at sqrt(w) = x + 3.25",
            lambda x: ratio((x + 3.25) ** 2),
            (-0.75, 0.75),
            tolerance=3,
            types=("float",),
        ),
        Fit(
            f"{name}_tail",
            f"{meaning} at sqrt(w) = x + 4.25",
            lambda x: ratio((x + 4.25) ** 2),
            (-1.75, 1.76),
            tolerance=3,
            types=("double",),
        ),
    ]


def ndtri_tail(name: str, meaning: str, function: Callable[[mp.mpf, mp.mpf], mp.mpf]) -> Fit:
    """Of a function of w and the quantile's size, from the end of erfinv's tail to the least p."""

    def at(x: mp.mpf) -> mp.mpf:
        w = mp.exp(x + 4)
        log_p = mp.log(-mp.expm1(mp.log1p(-mp.exp(-w)) / 2) / 2)
        return function(w, mp.findroot(lambda y: mp.log(mp.ncdf(-y)) - log_p, mp.sqrt(2 * w)))

    meaning = f"{meaning}, with w = -log(4 p (1 - p)), at log(w) = x + 4"
    return Fit(name, meaning, at, (-1.3, 0.63), tolerance=1, double_interval=(-0.42, 2.62), shorter_for_halves=False)


def stirling_tail(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def digamma_tail(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.digamma(x) - mp.log(x) + 0.5 / x) / z


HALF_LN2 = 0.3475  # ln 2 / 2, and room for the low part of a wide argument
EIGHTH_TURN = 0.794  # pi / 4, and 1% for the rounded 2 / pi
LOG_RANGE = (2**-0.5 - 1, 2**0.5 - 1)
ATANH_RANGE = (0, (3 - 2 * 2**0.5) ** 2)
GELU_TURN = mp.findroot(lambda a: mp.ncdf(-a) - a * mp.npdf(a), 0.75)
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)

FITS = [
    plain_tail("exp_tail", "expm1(x)", mp.expm1, (-HALF_LN2, HALF_LN2)),
    Fit("exp2_tail", "(2^x - 1) / x", lambda x: (2**x - 1) / x, (-0.5, 0.5), lambda x, y: x / 2**x),
    odd_tail("sinh", mp.sinh, HALF_LN2),
    even_tail("cosh", mp.cosh, HALF_LN2),
    plain_tail("log1p_tail", "log1p(x)", mp.log1p, LOG_RANGE, tolerance=0.55, types=("float",)),
    plain_tail("log1p_unit_tail", "log1p(x)", mp.log1p, (0, 1), tolerance=0.55, types=("float",)),
    Fit(
        "atanh_tail",
        "2 (atanh(s) - s) / s^3 at x = s^2",
        atanh_tail,
        ATANH_RANGE,
        lambda z, y: z / 2,
        types=("double",),
    ),
    Fit("atanh_third_tail", "2 (atanh(s) - s) / s^3 at x = s^2", atanh_tail, (0, 1 / 9), lambda z, y: z / 2),
    Fit(
        "atanh_far_tail",
        "2 (atanh(s) - s - s^3 / 3) / s^5 at x = s^2",
        atanh_far_tail,
        ATANH_RANGE,
        lambda z, y: z * z / 2,
        tolerance=0.2 / 104,  # exp multiplies it by up to the log of the smallest subnormal
        double_tolerance=0.2 / 745,
        shorter_for_halves=False,
    ),
    Fit(
        "atanh_half_tail",
        "2 (atanh(s) - s - s^3 / 3) / s^5 at x = s^2",
        atanh_far_tail,
        (0, 0.25),
        tolerance=1,
        shorter_for_halves=False,
    ),
    odd_tail("sin", mp.sin, EIGHTH_TURN),
    even_tail("cos", mp.cos, EIGHTH_TURN),
    odd_tail("tan", mp.tan, EIGHTH_TURN, tolerance=0.4),
    plain_tail("sin_squared_tail", "sin(sqrt(x))^2", lambda z: mp.sin(mp.sqrt(z)) ** 2, (0, EIGHTH_TURN**2)),
    Fit("sinc_slope_ratio", "sinc'(r) / r at x = r^2", sinc_slope_ratio, (0, 0.25), tolerance=1),
    odd_tail("asin", mp.asin, 0.5),
    odd_tail("atan", mp.atan, 1),
    Fit(
        "inverse_cbrt_seed",
        "(1 + x)^(-1/3)",
        lambda x: 1 / mp.cbrt(1 + x),
        LOG_RANGE,
        tolerance=2**14,
        double_tolerance=2**34,
        shorter_for_halves=False,
    ),
    Fit(
        "log_erfc_tail",
        "-log(erfc(x)) / x - 1",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        (0, 4),
        lambda x, y: x * mp.erfc(x) / mp.erf(x),
        double_interval=(0, 6),
    ),
    Fit(
        "scaled_normal_tail",
        "(a + 4) ndtr(-a) exp(a^2 / 2) at x = (a - 4) / (a + 4)",
        scaled_normal_tail,
        (-1, 1),
        tolerance=2,
    ),
    Fit(
        "scaled_normal_loss",
        "(a + 4)^2 (pdf(a) - a ndtr(-a)) exp(a^2 / 2) at x = (a - 4) / (a + 4)",
        scaled_normal_loss,
        (-1, 1),
        tolerance=4,
    ),
    Fit(
        "gelu_slope_ratio",
        "gelu'(-a) exp(a^2 / 2) / (its root - a) at x = (a - 4) / (a + 4)",
        gelu_slope_ratio,
        (-1, 0.58),
        tolerance=2,
        double_interval=(-1, 0.82),
    ),
    *erfinv_fits("erfinv", "erfinv(p) / p, with w = -log(1 - p^2),", erfinv_ratio),
    *erfinv_fits("erfinv_slope", "erfinv'(p) (1 - p^2), with w = -log(1 - p^2),", erfinv_slope_ratio),
    ndtri_tail("ndtri_tail", "|ndtri(p)| / sqrt(w)", lambda w, y: y / mp.sqrt(w)),
    ndtri_tail("ndtri_slope_tail", "ndtri'(p) 4 p (1 - p) sqrt(w)", lambda w, y: mp.exp(-w) * mp.sqrt(w) / mp.npdf(y)),
    Fit(
        "lgamma_near_two",
        "lgamma(x + 2) / (x (x + 1))",
        lambda x: mp.loggamma(x + 2) / (x * (x + 1)),
        (-1, 1),
        tolerance=2,
    ),
    Fit(
        "stirling_tail",
        "a (lgamma(a) - Stirling's formula) at x = 1 / a^2",
        stirling_tail,
        (0, 1 / 9),
        lambda z, y: mp.sqrt(z),
        1,
    ),
    Fit(
        "inverse_gamma_excess",
        "1 / |gamma(x - 2.625)| - 1",
        lambda x: -mp.rgamma(x - 2.625) - 1,
        (-0.275, 0.425),
        lambda x, y: 8,  # the result is of the order of 1/8
        tolerance=1,
    ),
    Fit(
        "digamma_near_two",
        "digamma(x + 2) / (x + 2 - its root)",
        lambda x: mp.digamma(x + 2) / (x + 2 - DIGAMMA_ROOT),
        (-1, 1),
        tolerance=1,
    ),
    Fit(
        "digamma_tail",
        "a^2 (digamma(a) - log(a) + 1 / (2 a)) at x = 1 / a^2",
        digamma_tail,
        (0, 1 / 9),
        lambda z, y: z,
        1,
    ),
    Fit(
        "trigamma_tail",
        "(trigamma(1 / v + 1/2) - v) / v^3 at x = v^2",
        lambda z: (mp.psi(1, 1 / mp.sqrt(z) + 0.5) / mp.sqrt(z) - 1) / z,
        (0, 4 / 9),
        lambda z, y: z,
        tolerance=1,
    ),
]

CONSTANTS = {
    "Ln2": mp.ln2,
    "Log2E": 1 / mp.ln2,
    "Log10E": 1 / mp.ln10,
    "Root2": mp.sqrt(2),
    "Cbrt2": mp.cbrt(2),
    "TwoOverRootPi": 2 / mp.sqrt(mp.pi),
    "InverseRootTwoPi": 1 / mp.sqrt(2 * mp.pi),
    "HalfLogTwoPi": mp.log(2 * mp.pi) / 2,
}
WIDE_CONSTANTS = {
    "Pi": mp.pi,
    "Log10Of2": mp.log10(2),
    "TwoThirds": mp.mpf(2) / 3,
    "DigammaRoot": DIGAMMA_ROOT,
    "GeluTurn": GELU_TURN,
    "GeluLinear": mp.sqrt(8 / mp.pi),
    "GeluCubic": mp.sqrt(8 / mp.pi) * mp.mpf("0.044715"),
}


def literal(x: mp.mpf, kind: str = "double") -> str:
    return f"{np.float32(float(x)):.9g}" if kind != "double" else repr(float(x))


def pieces(x: mp.mpf, widths: list[int]) -> list[mp.mpf]:
    """x as a sum of numbers with the given counts of bits."""
    parts: list[mp.mpf] = []
    for width in widths:
        rest = x - sum(parts)
        with mp.workprec(width):
            parts.append(+rest)
    return parts


def constants() -> list[str]:
    lines = [f"constexpr double k{name} = {literal(x)};" for name, x in CONSTANTS.items()]
    lines += ["", "// The nearest double and the rest, for wide_constant."]
    lines += [
        f"constexpr double k{name} = {literal(x)}, k{name}Rest = {literal(x - float(x))};"
        for name, x in WIDE_CONSTANTS.items()
    ]
    lines += [
        "",
        "// Sums whose parts suit the precision. kLn2Head is short, so that any exponent multiplies it exactly.",
    ]
    sums = [
        (["Ln2Head", "Ln2Tail"], pieces(+mp.ln2, [16, 24]), pieces(+mp.ln2, [42, 53])),
        (["HalfPi1", "HalfPi2", "HalfPi3"], pieces(mp.pi / 2, [24] * 3), pieces(mp.pi / 2, [53] * 3)),
    ]
    for columns in sums:
        for name, single, double in zip(*columns, strict=True):
            lines.append(
                f"template <class V> constexpr double k{name} = V::is_single ? {literal(single)} : {literal(double)};"
            )
    return lines


def array(name: str, entries: list[str]) -> str:
    return f"static constexpr double {name}[] = {{{', '.join(entries)}}};"


def two_over_pi_digits(kind: str, count: int) -> list[str]:
    """Signed digits, so that a product with a whole significand leaves a bit to spare."""
    digits, base = [], 2 ** (BITS[kind] - 1)
    with mp.workprec(1500):
        rest = 2 / mp.pi
        for _ in range(count):
            digits.append(literal(mp.nint(rest) / base))
            rest = (rest - mp.nint(rest)) * base
    return digits


def tables() -> list[str]:
    counts = {"float": 10, "double": 24}  # five from the first that counts at the largest exponent
    return [
        "\n// 2 / pi is the sum of these times epsilon^(index - 1). Each is a multiple of epsilon, of at most 1/2.",
        "template <class V> constexpr int kTwoOverPiDigits = V::is_single ? {} : {};".format(*counts.values()),
        "template <class V> GRADOPS_INLINE double two_over_pi_digit(int index) {",
        *(array(f"{kind}s", two_over_pi_digits(kind, count)) for kind, count in counts.items()),
        "return V::is_single ? floats[index] : doubles[index];\n}",
        "\n// B_2k / (2k)! for k = index.",
        "GRADOPS_INLINE double bernoulli_over_factorial(int index) {",
        array("entries", [literal(mp.bernoulli(2 * k) / mp.factorial(2 * k)) for k in range(9)]),
        "return entries[index];\n}",
    ]


def branch(fit: Fit, kind: str) -> str:
    double = kind == "double"
    interval = (double and fit.double_interval) or fit.interval
    tolerance = (double and fit.double_tolerance) or fit.tolerance
    unit = 2.0 ** -BITS["double" if double else "float"]
    coefficients, error = shortest_fit(
        fit.function, fit.weight, interval, HALF_TOLERANCE if kind == "half" else tolerance * unit
    )
    print(f"{fit.name:24} {kind:6} {len(coefficients):2} terms, error {error / unit:.2g}")
    return (
        f"// on [{interval[0]:.4g}, {interval[1]:.4g}], error {error / unit:.3g}\n"
        f"return polynomial(x, {', '.join(literal(c, kind) for c in coefficients)});"
    )


def function(name: str, among: list[Fit]) -> list[str]:
    fits = [fit for fit in among if fit.name == name]
    bodies = [branch(fit, kind) for fit in fits for kind in fit.types]
    body = bodies[0] if len(bodies) == 1 else "if constexpr (V::is_single) {{\n{}\n}} else {{\n{}\n}}".format(*bodies)
    if "float" in fits[0].types and fits[0].shorter_for_halves:
        rest = body if len(bodies) > 1 else f"{{\n{body}\n}}"
        body = f"if constexpr (V::is_for_halves) {{\n{branch(fits[0], 'half')}\n}} else {rest}"
    comments = [f"// {fit.meaning}" + (f", in {fit.types[0]}" if len(fit.types) == 1 else "") for fit in fits]
    return ["", *comments, f"template <class V> GRADOPS_INLINE V {name}(V x) {{", body, "}"]


def functions(fits: list[Fit]) -> list[str]:
    return [line for name in dict.fromkeys(fit.name for fit in fits) for line in function(name, fits)]


def write(header: Path, lines: list[str]) -> None:
    header.write_text("\n".join(lines))
    subprocess.run(["clang-format", "-i", header], check=True)


def main() -> None:
    lines = [
        "// Generated by tools/fit_coefficients.py. Do not edit.",
        '#pragma once\n\n#include "basic.h"\n\nnamespace gradops::math {\n',
        *constants(),
        *tables(),
        "\n// Each error is the fit's share of the final result's relative error, in units of 2^-24 or 2^-53.",
        "namespace fitted {",
        *functions(FITS),
        "\n}  // namespace fitted\n}  // namespace gradops::math\n",
    ]
    write(HEADER, lines)


if __name__ == "__main__":
    main()
