"""The incomplete beta function and the quantiles of the normal, Gamma and Beta distributions, in mpmath.

Each of FUNCTIONS takes its arguments, and then the orders of its derivative in them.
"""

from functools import cache

import gamma_truth
import mpmath as mp


def _enough_digits(*shapes):
    """The logarithms of the density cancel by the size of a large shape, and a tail's complement by a small one."""
    return mp.workdps(50 + int(2 * max(abs(mp.log10(shape)) for shape in shapes)))


def _slope(function, x):
    step = x / 2**45
    return (function(x + step) - function(x - step)) / (2 * step)


def _density_of_logit(a, b, u):
    log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
    return mp.exp(-a * mp.log1p(mp.exp(-u)) - b * mp.log1p(mp.exp(u)) - log_beta)


def _lower_beta_tail(a, b, u):
    """The continued fraction 26.5.8 of Abramowitz and Stegun, by Lentz's method."""
    x, fraction, numerators, denominators, n = 1 / (1 + mp.exp(-u)), 1, 1, 0, 0
    while n < 2 or n % 2 == 0 or abs(numerators * denominators - 1) > 4 * mp.eps:
        n += 1
        m = n // 2
        above = x * (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) / ((a + n - 1) * (a + n))
        numerators, denominators = 1 + above / numerators, 1 / (1 + above * denominators)
        fraction *= numerators * denominators
    return _density_of_logit(a, b, u) / (a * fraction)


def _beta_tails(a, b, u):
    """Both, at the logit u."""
    if mp.exp(u) < (a + 1) / (b + 1):
        return (lower := _lower_beta_tail(a, b, u)), 1 - lower
    return 1 - (upper := _lower_beta_tail(b, a, -u)), upper


def _beta_with_slopes(a, b, u):
    """The lower tail and its partials. The last is in u."""
    lower, upper = _beta_tails(a, b, u)
    side, sign = (0, 1) if lower < upper else (1, -1)
    by_a, by_b = _slope(lambda a: _beta_tails(a, b, u)[side], a), _slope(lambda b: _beta_tails(a, b, u)[side], b)
    return lower, sign * by_a, sign * by_b, _density_of_logit(a, b, u)


def _solve(tails, density, p, u, scale):
    """Newton's method on the smaller tail's logarithm, which is concave. A step at most doubles the one before."""
    side, sign, target = (0, 1, mp.log(p)) if p < 0.5 else (1, -1, mp.log(1 - p))
    for _ in range(3000):
        tail = tails(u)[side]
        step = sign * (target - mp.log(tail)) * tail / density(u)
        if abs(step) < 1e-20 * min(scale, 1):
            return u + step
        step = max(-scale, min(scale, step))
        u, scale = u + step, max(2 * abs(step), min(scale, 1))
    raise ArithmeticError("no root was found")


def _beta_logit(a, b, p):
    start, scale = mp.log((a + 1) / (b + 1)), 2 * mp.sqrt(1 / (a + 1) + 1 / (b + 1))
    return _solve(lambda u: _beta_tails(a, b, u), lambda u: _density_of_logit(a, b, u), p, start, scale)


@cache
def ndtri(p):
    if not 0 < p < 1:
        raise ValueError("p is no probability")
    with mp.workdps(60):
        return _solve(lambda z: (mp.ncdf(z), mp.ncdf(-z)), mp.npdf, mp.mpf(p), 0, 1)


@cache
def betainc(a, b, x):
    """The value and the partials, as in the next two."""
    with _enough_digits(a, b):
        a, b, x = map(mp.mpf, (a, b, x))
        *others, by_u = _beta_with_slopes(a, b, mp.log(x / (1 - x)))
        return *others, by_u / (x * (1 - x))


@cache
def betaincinv(a, b, p):
    with _enough_digits(a, b):
        a, b, p = map(mp.mpf, (a, b, p))
        u = _beta_logit(a, b, p)
        (_, by_a, by_b, by_u), x, y = _beta_with_slopes(a, b, u), 1 / (1 + mp.exp(-u)), 1 / (1 + mp.exp(u))
        return x, -by_a * x * y / by_u, -by_b * x * y / by_u, x * y / by_u


@cache
def gammaincinv(a, p):
    def tails(u):
        return gamma_truth.FUNCTIONS["lower_tail"](a, mp.exp(u)), gamma_truth.FUNCTIONS["upper_tail"](a, mp.exp(u))

    def density(u):
        return mp.exp(a * u - mp.exp(u) - mp.loggamma(a))

    with _enough_digits(a):
        a, p = mp.mpf(a), mp.mpf(p)
        u = _solve(tails, density, p, mp.log(a + 1), 1 / mp.sqrt(a + 1))
        return mp.exp(u), gamma_truth.quantile_slope(a, mp.exp(u)), mp.exp(u) / density(u)


def _with_orders(function):
    def derivative(*arguments):
        point, orders = list(arguments[: len(arguments) // 2]), list(arguments[len(arguments) // 2 :])
        k = next((k for k, order in enumerate(orders) if order), -1)
        if sum(orders) < 2:
            return function(*point)[k + 1]
        orders[k] -= 1
        with mp.workdps(100):
            step = (min(point[k], 1 - point[k]) if k == len(point) - 1 else point[k]) / 2**35
            above, below = (derivative(*point[:k], point[k] + s, *point[k + 1 :], *orders) for s in (step, -step))
            return (above - below) / (2 * step)

    return derivative


FUNCTIONS = {
    name: _with_orders(function)
    for name, function in [("beta_tail", betainc), ("beta_quantile", betaincinv), ("gamma_quantile", gammaincinv)]
}
