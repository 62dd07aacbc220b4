"""cdf and icdf, of gradops' distributions and of torch's under the patch."""

import contextlib
from math import inf

import mpmath as mp
import pytest
import torch
from helpers import value_and_gradients
from torch.autograd import gradcheck, gradgradcheck

import gradops

stats = pytest.importorskip("scipy.stats")

# The parameters, and SciPy's distribution for them.
CASES = {
    "Gamma": ([2.5, 0.7], lambda a, rate: stats.gamma(a, scale=1 / rate)),
    "Chi2": ([3.0], stats.chi2),
    "Beta": ([0.4, 30.0], stats.beta),
    "StudentT": ([4.5, 1.0, 2.0], stats.t),
}
each_name = pytest.mark.parametrize("name", CASES)


@pytest.fixture(params=["gradops", "patched"])
def home(request):
    with gradops.patch() if request.param == "patched" else contextlib.nullcontext():
        yield torch.distributions if request.param == "patched" else gradops.distributions


def doubles(values, device="cpu"):
    return torch.tensor(values, dtype=torch.float64, device=device)


@each_name
def test_values_are_those_of_scipy(device, home, name):
    parameters, of_scipy = CASES[name]
    distribution, p = (
        getattr(home, name)(*doubles(parameters, device)),
        doubles([1e-20, 0.01, 0.5, 0.8, 0.9999], device),
    )
    x = distribution.icdf(p)
    torch.testing.assert_close(x.cpu(), doubles(of_scipy(*parameters).ppf(p.cpu().numpy())), rtol=1e-10, atol=0)
    torch.testing.assert_close(distribution.cdf(x), p, rtol=1e-13, atol=0)


@each_name
@pytest.mark.parametrize("method", ["cdf", "icdf"])
def test_gradients(home, name, method):
    operands = [x.requires_grad_() for x in (doubles([0.02, 0.5, 0.9]), *map(doubles, CASES[name][0]))]
    assert gradcheck(lambda x, *rest: getattr(getattr(home, name)(*rest), method)(x), operands, check_forward_ad=True)


@each_name
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_types_and_shapes(name, dtype):
    distribution = getattr(gradops.distributions, name)(*(torch.full((3,), x, dtype=dtype) for x in CASES[name][0]))
    value = torch.full((2, 1), 0.25, dtype=dtype)
    for y in (distribution.cdf(value), distribution.icdf(value), distribution.expand((2, 3)).icdf(0.25)):
        assert (y.dtype, y.shape) == (dtype, (2, 3))


@each_name
def test_compiles(home, name):
    def round_trip(p, *parameters):
        distribution = getattr(home, name)(*parameters, validate_args=False)
        return distribution.icdf(p) + distribution.cdf(p)

    operands = [torch.tensor([0.1, 0.6]), *torch.tensor(CASES[name][0])]
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradients(compiled, operands), value_and_gradients(round_trip, operands))


def test_the_rate_has_no_effect_at_zero():
    def at_zero(a, rate):
        return gradops.distributions.Gamma(a, rate).cdf(torch.tensor(0.0))

    assert [y.item() for y in value_and_gradients(at_zero, list(torch.tensor([0.5, 1.0])))] == [0, 0, 0]


def test_a_value_outside_the_support_is_refused(home):
    with pytest.raises(ValueError, match="support"):
        home.Beta(2.0, 2.0, validate_args=True).cdf(torch.tensor(1.5))


def test_torch_lacks_them_again_after_the_block_or_if_skipped():
    beta, half = torch.distributions.Beta(2.0, 2.0), torch.tensor(0.5)
    with gradops.patch(skip="betaincinv"):
        assert beta.cdf(half).item() == pytest.approx(0.5)
        for call in [beta.icdf, torch.distributions.Poisson(1.0).cdf]:
            with pytest.raises(NotImplementedError):
                call(half)
    with pytest.raises(NotImplementedError):
        beta.cdf(half)


def student_tail(df, t):
    return mp.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True) / 2


@pytest.mark.parametrize(("df", "t"), [(0.1, -1e30), (1, -1e-9), (3, -0.5), (30, -20), (1e4, -6), (1e6, -0.1)])
def test_student_in_float32(target, df, t):
    df, t = torch.tensor([df, t], dtype=torch.float32, device=target)
    with mp.workdps(80):
        point = mp.mpf(df.item()), mp.mpf(t.item())
        tail, by_df, density = (
            float(mp.diff(student_tail, point, n, h=mp.mpf(10) ** -20)) for n in [(0, 0), (1, 0), (0, 1)]
        )
    got = value_and_gradients(lambda df, t: gradops.distributions.StudentT(df).cdf(t), [df, t])
    assert [y.item() for y in got] == pytest.approx([tail, by_df, density], rel=2e-7, abs=0)
    got = value_and_gradients(
        lambda df, p: gradops.distributions.StudentT(df).icdf(p), [df.double(), doubles(tail, target)]
    )
    assert [y.item() for y in got] == pytest.approx([t.item(), -by_df / density, 1 / density], rel=2e-7, abs=0)


@pytest.mark.parametrize("df", [1, 5, inf])
def test_student_at_its_centre_and_ends(target, df):
    """Written with betainc, the slope at the centre would be 0 times infinity."""
    student = gradops.distributions.StudentT(doubles(df, target))
    top = stats.t.pdf(0, df)
    value, slope = value_and_gradients(student.cdf, [doubles([-inf, 0, inf], target)])
    assert (value.tolist(), slope.tolist()) == ([0, 0.5, 1], [0, pytest.approx(top, rel=1e-14), 0])
    value, slope = value_and_gradients(student.icdf, [doubles([0, 0.5, 1], target)])
    assert (value.tolist(), slope.tolist()) == ([-inf, 0, inf], [inf, pytest.approx(1 / top, rel=1e-14), inf])


@pytest.mark.parametrize("method", ["cdf", "icdf"])
def test_student_has_second_derivatives_except_in_df(method):
    x, df = doubles([0.1, 0.5, 0.7]).requires_grad_(), doubles(4.0)
    assert gradgradcheck(getattr(gradops.distributions.StudentT(df), method), [x])
    y = getattr(gradops.distributions.StudentT(df.requires_grad_()), method)(x).sum()
    with pytest.raises(NotImplementedError, match="StudentT"):
        torch.autograd.grad(torch.autograd.grad(y, df, create_graph=True), df)
