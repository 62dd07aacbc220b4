"""Generate csrc/math/bessel_fitted.h: the polynomials of the Bessel functions, and Debye's series of log_iv.

python tools/fit_bessel.py
"""

from functools import cache, partial
from pathlib import Path

import mpmath as mp
import numpy as np
from fit_coefficients import BITS, Fit, functions, literal, write
from minimax import Function
from numpy.polynomial import Polynomial

HEADER = Path(__file__).parents[1] / "csrc" / "math" / "bessel_fitted.h"
WAVES_START = 3  # further out, the polynomials around 0 would cancel by more than a factor of 5
DEBYE_START = {"float": 12, "double": 32}  # the series' terms fall to exp(-2 h), and 8 or 15 then reach an ulp


def scaled_i(order: int, a: mp.mpf) -> mp.mpf:
    return mp.besseli(order, a) * mp.exp(-a)


def i1e_slope(a: mp.mpf) -> mp.mpf:
    return scaled_i(0, a) - scaled_i(1, a) * (1 + 1 / a)


I1E_PEAK = mp.findroot(i1e_slope, 1.5)


def modified(name: str, meaning: str, function: Function, halves: int) -> list[Fit]:
    """The function's fall is taken out. A single polynomial would be as long as these two together."""
    return [
        Fit(
            f"{name}_{part}",
            f"{meaning} / w^({halves}/2) at x = w - {centre}, where w = 4 / (a + 4)",
            lambda x, centre=centre: function(4 / (x + centre) - 4) / mp.sqrt(x + centre) ** halves,  # type: ignore[misc]
            (low - centre, high - centre),
            tolerance=2,
            shorter_for_halves=False,
        )
        for part, low, centre, high in [("near", 0.25, 0.5625, 1), ("far", 0, 0.125, 0.25)]
    ]


def oscillating(name: str, order: int, derivative: int) -> list[Fit]:
    """Near 0 a power series. Beyond, a wave whose height and phase change slowly (Abramowitz and Stegun, 9.2.17)."""
    quarter_turns, is_odd = order - derivative, (order - derivative) % 2
    at_zero = mp.mpf(1) / 2**order

    def near(z: mp.mpf) -> mp.mpf:
        return (mp.besselj(order, mp.sqrt(z), derivative) / mp.sqrt(z) ** is_odd - at_zero) / z

    def argument(z: mp.mpf) -> mp.mpf:
        return WAVES_START / mp.sqrt((z + 1) / 2)

    @cache
    def wave(z: mp.mpf) -> mp.mpc:
        a = argument(z)
        hankel = mp.mpc(mp.besselj(order, a, derivative), mp.bessely(order, a, derivative))
        return hankel * mp.sqrt(a) * mp.expj(mp.pi * (2 * quarter_turns + 1) / 4 - a)

    def phase(z: mp.mpf) -> mp.mpf:
        return mp.arg(wave(z)) * argument(z)

    far = f"at x = {2 * WAVES_START**2} / a^2 - 1"
    fit = partial(Fit, tolerance=1, shorter_for_halves=False)
    series = f"({name}(a){' / a' * is_odd} - {float(at_zero):g}) / a^2 at x = a^2"
    return [
        fit(f"{name}_near", series, near, (0, WAVES_START**2), lambda z, y: z * (1 + z) / at_zero),
        fit(f"{name}_height", f"sqrt(a) times the height {far}", lambda z: abs(wave(z)), (-1, 1)),
        fit(f"{name}_phase", f"a times the phase's lead {far}", phase, (-1, 1), lambda z, y: 1 / argument(z)),
    ]


FITS = [
    *modified("i0e", "i0e(a)", lambda a: scaled_i(0, a), 1),
    *modified("i1e", "i1e(a) / a", lambda a: scaled_i(1, a) / a, 3),
    *modified("i0e_slope", "i0e'(a)", lambda a: scaled_i(1, a) - scaled_i(0, a), 3),
    *modified("i1e_slope", "i1e'(a) / (kI1ePeak - a)", lambda a: i1e_slope(a) / (I1E_PEAK - a), 5),
    *oscillating("j0", 0, 0),
    *oscillating("j1", 1, 0),
    *oscillating("j1_slope", 1, 1),
]

Q = Polynomial([mp.mpf(0), mp.mpf(1)])


def along_log_x(term: Polynomial, power: int) -> Polynomial:
    """x d/dx of term(q) / h^power, over (1 - q) / h^power. Here h^2 = v^2 + x^2, and q = v^2 / h^2."""
    return -power * term - 2 * Q * term.deriv()


def debye_series(count: int) -> dict[str, tuple[str, list[Polynomial]]]:
    """The terms of 1 / h, 1 / h^2 and so on. They follow from x y' + y^2 = h^2 for y = x (log I)'."""
    ys = [Q**0]  # of h, 1, 1 / h, ...
    for k in range(1, count + 2):
        ys.append(-((1 - Q) * along_log_x(ys[-1], k - 2) + sum(ys[j] * ys[k - j] for j in range(1, k))) / 2)
    slopes = [y // (1 - Q) for y in ys[2:]]
    values = [Polynomial([-mp.mpf(c) / (k + 2 * j) for j, c in enumerate(s.coef)]) for k, s in enumerate(slopes, 1)]
    curvatures = [along_log_x(y, k) - s for k, (y, s) in enumerate(zip(ys[2:], slopes, strict=True), 1)]
    return {
        "debye_value": ("The rest of log I", values),
        "debye_slope": ("Its derivative in x, times h^2 / x", slopes),
        "debye_curvature": ("Its second derivative, times h^2", curvatures),
    }


def debye_branch(terms: list[Polynomial], kind: str, tolerance: float) -> str:
    """It ends before the first term that stays under the tolerance, in rounding errors."""
    nodes = [mp.mpf(q) for q in np.linspace(0, 1, 50)]
    sizes = [max(abs(term(q)) for q in nodes) / DEBYE_START[kind] ** k for k, term in enumerate(terms, 1)]
    count = next(k for k, size in enumerate(sizes) if size < tolerance * 2.0 ** -BITS[kind])
    rows = [f"polynomial(q, {', '.join(literal(c, kind) for c in term.coef)})" for term in terms[count - 1 :: -1]]
    return "\n".join([f"V y = {rows[0]};", *(f"y = fma(y, w, {row});" for row in rows[1:]), "return y * w;"])


def debye_functions() -> list[str]:
    lines = [
        "\n// Debye's series (Abramowitz and Stegun, 9.7.7) in w = 1 / h and q = v^2 / h^2, for h >= kDebyeStart.",
        "template <class V> constexpr double kDebyeStart = V::is_single ? {} : {};".format(*DEBYE_START.values()),
    ]
    # The value and x times the slope are of the size of h. The curvature's budget is the widest.
    for (name, (meaning, terms)), tolerance in zip(debye_series(20).items(), [1, 8, 16], strict=True):
        single, double = (debye_branch(terms, kind, tolerance) for kind in BITS)
        body = f"if constexpr (V::is_single) {{\n{single}\n}} else {{\n{double}\n}}"
        lines.append(f"\n// {meaning}\ntemplate <class V> GRADOPS_INLINE V {name}(V q, V w) {{\n{body}\n}}")
    return lines


def main() -> None:
    lines = [
        "// Generated by tools/fit_bessel.py. Do not edit.",
        '#pragma once\n\n#include "basic.h"\n\nnamespace gradops::math::fitted {\n',
        f"constexpr double kI1ePeak = {literal(I1E_PEAK)}, kI1ePeakRest = {literal(I1E_PEAK - float(I1E_PEAK))};",
        f"constexpr double kWavesStart = {WAVES_START};",
        "\n// Each error is the fit's share of the final result's error, in units of 2^-24 or 2^-53.",
        *functions(FITS),
        *debye_functions(),
        "\n}  // namespace gradops::math::fitted\n",
    ]
    write(HEADER, lines)


if __name__ == "__main__":
    main()
