"""The incomplete gamma functions and their derivatives in mpmath, also for large shapes.

Each function takes a, x, and the orders of its derivative in the two.
"""

from functools import cache

import mpmath as mp


@cache
def _tail_over_density(a, x, lower, precision):
    if lower:
        return x / a * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    # Legendre's continued fraction, by Lentz's method
    fraction = numerators = x - a + 1
    denominators, n = 0, 0
    while n < 2 or abs(numerators * denominators - 1) > 4 * mp.eps:
        n += 1
        above, below = n * (a - n), x - a + 2 * n + 1
        numerators, denominators = below + above / numerators, 1 / (below + above * denominators)
        fraction *= numerators * denominators
    return x / fraction


def _is_lower(a, x):
    """Whether to work from the lower tail. At the switch, the working precision has digits to spare for both."""
    return x < a + 10


def _derivative(function, a, x, order_a, order_x):
    """Central differences, with steps so small that their error is under 1e-30."""
    if order_a:
        step = a / 2**60
        return (
            _derivative(function, a + step, x, order_a - 1, order_x)
            - _derivative(function, a - step, x, order_a - 1, order_x)
        ) / (2 * step)
    if order_x:
        step = min(x, 1) / 2**60
        return (
            _derivative(function, a, x + step, 0, order_x - 1) - _derivative(function, a, x - step, 0, order_x - 1)
        ) / (2 * step)
    return function(a, x)


def _tail(wants_lower):
    def tail(a, x, order_a=0, order_x=0):
        lower = _is_lower(a, x)

        def smaller(a, x):
            return _tail_over_density(a, x, lower, mp.mp.prec) * mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a))

        with mp.workdps(130):
            result = _derivative(smaller, mp.mpf(a), mp.mpf(x), order_a, order_x)
            return result if lower == wants_lower else (order_a + order_x == 0) - result

    return tail


def quantile_slope(a, x, order_a=0, order_x=0):
    lower = _is_lower(a, x)

    def ratio(a, x):
        return _tail_over_density(a, x, lower, mp.mp.prec)

    def slope(a, x):
        return (-1 if lower else 1) * (_derivative(ratio, a, x, 1, 0) + ratio(a, x) * (mp.log(x) - mp.digamma(a)))

    with mp.workdps(130):
        return _derivative(slope, mp.mpf(a), mp.mpf(x), order_a, order_x)


FUNCTIONS = {"lower_tail": _tail(True), "upper_tail": _tail(False), "quantile_slope": quantile_slope}
