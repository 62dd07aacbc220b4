"""The Gamma distribution and its relatives, with draws whose first and second derivatives are true.

Each class extends its namesake in `torch.distributions`, changes how it draws, and adds `cdf` and `icdf` where it has
one variable. Draws come from `generator`, or else from torch's own. `log_rsample` gives the logarithm of a draw without
forming the draw, so it never underflows: use it for shapes under about 0.1.
"""

from collections.abc import Sequence as _Sequence

import torch as _torch
from torch import Tensor as _Tensor
from torch import distributions as _stock

from gradops._ops import activations as _activations
from gradops._ops import arithmetic as _arithmetic
from gradops._ops import powers as _powers
from gradops._ops import quantiles as _quantiles
from gradops._ops import sampling as _sampling
from gradops._ops import special as _special
from gradops._ops.calls import Operand as _Operand
from gradops._ops.sampling import Source as _Source

__all__ = ["Beta", "Chi2", "Dirichlet", "Gamma", "StudentT"]


def _check(distribution: _stock.Distribution, value: _Tensor) -> None:
    if distribution._validate_args:
        distribution._validate_sample(value)


class Gamma(_stock.Gamma):
    """A draw moves with `concentration` at a fixed quantile: its slope is `gradops.gamma_implicit_grad`."""

    def rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """A differentiable draw. As in torch it is at least the smallest normal number, with that number's slope."""
        standard = _sampling.standard_gamma(
            self.concentration, self._extended_shape(_torch.Size(sample_shape)), generator
        )
        return _sampling.positive(_arithmetic.div(standard, self.rate), self.concentration.dtype)

    def log_rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """The logarithm of a differentiable draw."""
        standard = _sampling.log_standard_gamma(
            self.concentration, self._extended_shape(_torch.Size(sample_shape)), generator
        )
        return (standard - _powers.log(self.rate.to(standard.dtype))).to(self.concentration.dtype)

    def cdf(self, value: _Tensor) -> _Tensor:
        """The probability of a draw under `value`, differentiable in it and in both parameters."""
        _check(self, value)
        # At 0 the density may be infinite, but the rate has no effect.
        rate = _torch.where(value == 0, self.rate.detach(), self.rate)
        return _special.gammainc(self.concentration, _arithmetic.mul(rate, value))

    def icdf(self, value: _Operand) -> _Tensor:
        """The quantile of the probability `value`, differentiable in it and in both parameters."""
        return _arithmetic.div(_quantiles.gammaincinv(self.concentration, value), self.rate)


class Chi2(_stock.Chi2, Gamma):
    """`Gamma(df / 2, 1 / 2)`, with its `rsample`, `log_rsample`, `cdf` and `icdf`."""


class Dirichlet(_stock.Dirichlet):
    """Gamma draws that are normalised in log space, so that sparse shapes give sparse draws.

    A shape moves its own share at a fixed quantile, and the other shares in proportion.
    """

    def rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """A differentiable draw. As in torch, its entries lie strictly between 0 and 1."""
        shape = self._extended_shape(_torch.Size(sample_shape))
        weights = _sampling.dirichlet_log_weights(self.concentration, shape, generator, is_floored=True)
        return _sampling.inside_unit(weights.softmax(-1), self.concentration.dtype)

    def log_rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """The logarithm of a differentiable draw."""
        shape = self._extended_shape(_torch.Size(sample_shape))
        weights = _sampling.dirichlet_log_weights(self.concentration, shape, generator, is_floored=False)
        return weights.log_softmax(-1).to(self.concentration.dtype)


def _shapes_of(beta: _stock.Beta) -> _Tensor:
    """A shared shape's two gradients nearly cancel, and each may overflow a half type. So they add in float32."""
    pair, shared = beta._dirichlet.concentration, getattr(beta, "_shared", None)  # the patch passes torch's class
    return pair if shared is None else shared.float().unsqueeze(-1).expand_as(pair)


class Beta(_stock.Beta):
    """The sigmoid of the difference of two log-Gamma draws. It moves with the shapes at a fixed quantile."""

    _shared: _Tensor | None = None  # the one tensor that is both shapes

    def __init__(
        self, concentration1: _Tensor | float, concentration0: _Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(concentration1, concentration0, validate_args)
        if concentration1 is concentration0 and isinstance(concentration1, _Tensor):
            self._shared = concentration1 if concentration1.element_size() == 2 else None

    def expand(self, batch_shape: _Sequence[int], _instance: "Beta | None" = None) -> "Beta":
        """The same distribution with a larger batch."""
        expanded: Beta = super().expand(batch_shape, self._get_checked_instance(Beta, _instance))
        expanded._shared = self._shared
        return expanded

    def rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """A differentiable draw. As in torch, it lies strictly between 0 and 1."""
        pair, shape = self._dirichlet.concentration, self._dirichlet._extended_shape(_torch.Size(sample_shape))
        odds = _sampling.beta_log_odds(_shapes_of(self), shape, generator, is_floored=True)
        return _sampling.inside_unit(_sampling.exact_sigmoid(odds), pair.dtype)

    def log_rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """The logarithm of a differentiable draw."""
        pair, shape = self._dirichlet.concentration, self._dirichlet._extended_shape(_torch.Size(sample_shape))
        odds = _sampling.beta_log_odds(_shapes_of(self), shape, generator, is_floored=False)
        return _activations.log_sigmoid(odds).to(pair.dtype)

    def cdf(self, value: _Tensor) -> _Tensor:
        """The probability of a draw under `value`, differentiable in it and in both shapes."""
        _check(self, value)
        return _quantiles.betainc(self.concentration1, self.concentration0, value)

    def icdf(self, value: _Operand) -> _Tensor:
        """The quantile of the probability `value`, differentiable in it and in both shapes."""
        return _quantiles.betaincinv(self.concentration1, self.concentration0, value)


class StudentT(_stock.StudentT):
    """A normal draw over the root of a Gamma draw, which is taken in log space."""

    def rsample(self, sample_shape: _Sequence[int] = (), generator: _Source = None) -> _Tensor:
        """A differentiable draw. Far tails, which only a `df` under about 0.3 reaches, end at the largest number."""
        shape, half_df = self._extended_shape(_torch.Size(sample_shape)), self.df / 2
        log_gamma = _sampling.log_standard_gamma(half_df, shape, generator)
        normal = _sampling.standard_normal(log_gamma, generator)
        spread = _powers.exp((_powers.log(half_df.to(log_gamma.dtype)) - log_gamma) / 2)
        draw = self.loc + _arithmetic.mul(self.scale, _arithmetic.mul(normal, spread))
        largest = _torch.finfo(self.df.dtype).max
        return _activations.clip(draw, -largest, largest).to(self.df.dtype)

    def cdf(self, value: _Tensor) -> _Tensor:
        """The probability of a draw under `value`, differentiable in it and in all three parameters."""
        _check(self, value)
        standard = _arithmetic.div(_arithmetic.sub(value, self.loc), self.scale)
        return _quantiles.student_t_cdf(self.df, standard)

    def icdf(self, value: _Operand) -> _Tensor:
        """The quantile of the probability `value`, differentiable in it and in all three parameters."""
        return self.loc + _arithmetic.mul(self.scale, _quantiles.student_t_icdf(self.df, value))
