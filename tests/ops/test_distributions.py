"""The samplers: their laws, their unbiased derivatives, and their place in torch."""

import pickle
from math import inf, nan

import mpmath as mp
import pytest
import torch
from helpers import assert_same, value_and_gradients
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from truth import computed

from gradops import distributions as dist

SHAPES = [1e-4, 1e-2, 0.3, 0.99, 1, 2.5, 8, 100, 1e4, 1e6]
TYPES = [torch.float32, torch.float64]
DRAWS = 100_000
# Each as a function of one tensor of shapes, which works for torch's classes too.
FAMILIES = {
    "Gamma": lambda home, a: home.Gamma(a, a + 1),
    "Chi2": lambda home, a: home.Chi2(a),
    "Beta": lambda home, a: home.Beta(a, a + 1),
    "Dirichlet": lambda home, a: home.Dirichlet(a),
    "StudentT": lambda home, a: home.StudentT(a + 2, a, a),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(autouse=True)
def _validation():
    """Loading the compiler turns validation off for the whole process."""
    torch.compiler.reset()
    torch.distributions.Distribution.set_default_validate_args(True)


def assert_uniform(quantiles):
    assert pytest.importorskip("scipy.stats").kstest(quantiles, "uniform").pvalue > 1e-4


def assert_mean(samples, exact):
    samples = samples.double()
    rounding = 3e-6 * samples.abs().mean()
    assert abs(samples.mean() - float(exact)) < 4.5 * samples.std() / len(samples) ** 0.5 + rounding


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("a", SHAPES)
def test_law_of_gamma(target, a, dtype):
    special = pytest.importorskip("scipy.special")
    gamma = dist.Gamma(torch.tensor(a, dtype=dtype, device=target), 3.0)
    log_x = gamma.log_rsample((DRAWS,)).cpu().double() + torch.tensor(3.0).double().log()
    # Where x underflows, P(a, x) = x^a / gamma(a + 1).
    far = (a * log_x - special.gammaln(a + 1)).exp()
    assert_uniform(torch.where(log_x < -100, far, torch.from_numpy(special.gammainc(a, log_x.exp().numpy()))))
    if a >= 0.3:
        assert_uniform(special.gammainc(a, 3 * gamma.rsample((DRAWS,)).cpu().double().numpy()))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("a", SHAPES)
def test_laws_of_the_others(device, a, dtype):
    stats, shape = pytest.importorskip("scipy.stats"), torch.tensor(a, dtype=dtype, device=device)
    b = max(a, 2)  # keeps the mass away from 1, where the type has no digits

    def draws(tensor):
        return tensor.cpu().double().numpy()

    def beta_quantiles(log_x):
        log_x = log_x.cpu().double()
        far = (a * log_x - float(mp.log(a * mp.beta(a, b)))).exp()
        return torch.where(log_x < -100, far, torch.from_numpy(stats.beta.cdf(log_x.exp().numpy(), a, b)))

    beta, dirichlet = dist.Beta(shape, shape.new_tensor(b)), dist.Dirichlet(shape.new_tensor([a, b / 4, 3 * b / 4]))
    assert_uniform(beta_quantiles(beta.log_rsample((DRAWS,))))
    assert_uniform(beta_quantiles(dirichlet.log_rsample((DRAWS,))[:, 0]))
    if a >= 0.3:
        assert_uniform(beta_quantiles(beta.rsample((DRAWS,)).log()))
        assert_uniform(beta_quantiles(dirichlet.rsample((DRAWS,))[:, 0].log()))
        assert_uniform(stats.chi2.cdf(draws(dist.Chi2(shape).rsample((DRAWS,))), a))
        assert_uniform(stats.t.cdf(draws(dist.StudentT(shape, 1.0, 2.0).rsample((DRAWS,))), a, 1, 2))


def test_neighbours_and_successive_calls_are_independent(device):
    gamma = dist.Gamma(torch.full((DRAWS,), 0.7, device=device), 1.0)
    first, second = gamma.log_rsample(), gamma.log_rsample()
    rows = torch.stack([first, second, first.roll(1), first.roll(2), first.roll(16), first.roll(1024)])
    assert (torch.corrcoef(rows).cpu() - torch.eye(6)).abs().max() < 4.5 / DRAWS**0.5


# A statistic of one draw for each shape, its expectation, and the smallest shape at which 100,000 draws resolve it.
STATISTICS = {
    "log Gamma": (lambda a: dist.Gamma(a, 2.0).log_rsample(), lambda a: mp.digamma(a) - mp.log(2), 0),
    "Gamma squared": (lambda a: dist.Gamma(a, 1.0).rsample() ** 2, lambda a: a * (a + 1), 1e-2),
    "Gamma in both": (lambda a: dist.Gamma(a, a + 1).rsample(), lambda a: a / (a + 1), 1e-2),
    "log Chi2": (lambda a: dist.Chi2(a).log_rsample(), lambda a: mp.digamma(a / 2) + mp.log(2), 0),
    "Beta": (lambda a: dist.Beta(a, 3.0).rsample(), lambda a: a / (a + 3), 1e-2),
    "log Beta": (lambda a: dist.Beta(a, 3.0).log_rsample(), lambda a: mp.digamma(a) - mp.digamma(a + 3), 0),
    "log Dirichlet": (
        lambda a: dist.Dirichlet(torch.stack([a, 2 * a, a], -1)).log_rsample()[:, 0],
        lambda a: mp.digamma(a) - mp.digamma(4 * a),
        0,
    ),
    "Dirichlet": (
        lambda a: dist.Dirichlet(torch.stack([a, a + 1, a + 2], -1)).rsample()[:, 0],
        lambda a: a / (3 * a + 3),
        1e-2,
    ),
    "log StudentT": (
        lambda a: dist.StudentT(a).rsample().abs().log(),
        lambda a: (mp.digamma(0.5) - mp.digamma(a / 2) + mp.log(a)) / 2,
        0.99,
    ),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", STATISTICS)
def test_first_and_second_derivatives_are_unbiased(device, name, dtype):
    statistic, expectation, smallest = STATISTICS[name]
    for a in (a for a in SHAPES if a >= smallest):
        if name == "Beta" and a > 1e4 and dtype == torch.float32:
            continue  # the draws round to 1
        shapes = [torch.full((DRAWS,), a, dtype=dtype, device=device)]
        with mp.workdps(40):
            for order, samples in enumerate([*computed(statistic, shapes, 1), *computed(statistic, shapes, 2)]):
                assert_mean(samples, mp.diff(expectation, mp.mpf(a), order))


def test_log_draws_have_the_slope_of_the_draws(target):
    a = 10 ** torch.linspace(-1, 5, 500, dtype=torch.float64, device=target)
    for order in [1, 2]:
        torch.manual_seed(0)
        direct = computed(lambda a: dist.Gamma(a, 1.0).log_rsample(), [a], order)
        torch.manual_seed(0)
        torch.testing.assert_close(
            direct, computed(lambda a: dist.Gamma(a, 1.0).rsample().log(), [a], order), rtol=1e-9, atol=1e-15
        )


def test_sparse_dirichlet_draws_are_sparse(device):
    draws = dist.Dirichlet(torch.full((4,), 1e-4, device=device)).rsample((10_000,))
    assert (draws.amax(-1) > 0.99).float().mean() > 0.995
    assert (draws.argmax(-1).bincount() - 2500).abs().max() < 200


@pytest.mark.parametrize("dtype", [*TYPES, torch.float16, torch.bfloat16], ids=str)
def test_is_its_namesake(device, family, dtype):
    a = torch.tensor([[0.5, 2, 9], [1e-3, 1, 4]], dtype=dtype, device=device)
    ours = pickle.loads(pickle.dumps(family(dist, a))).expand((5, *family(dist, a).batch_shape))
    stock = family(torch.distributions, a).expand(ours.batch_shape)
    assert isinstance(ours, type(stock))
    assert type(ours).__module__ == dist.__name__
    for draw in [ours.rsample((4,)), ours.sample((4,))]:
        assert (draw.shape, draw.dtype, draw.device) == (stock._extended_shape((4,)), dtype, a.device)
    assert ours.rsample((0,)).numel() == 0
    if dtype in TYPES:
        assert ours.log_prob(draw).isfinite().all()  # which also validates the support
        assert_same(ours.log_prob(draw), stock.log_prob(draw))
        if not isinstance(ours, dist.StudentT):
            torch.testing.assert_close(
                torch.distributions.kl_divergence(ours, stock), torch.zeros(ours.batch_shape).to(a), atol=1e-3, rtol=0
            )


def test_a_generator_of_its_own(device, family):
    law, state = family(dist, torch.full((50,), 0.7, device=device)), torch.get_rng_state()
    first, again, other = (law.rsample((), torch.Generator(device).manual_seed(seed)) for seed in [1, 1, 2])
    assert_same([first, torch.get_rng_state()], [again, state])
    assert not torch.equal(first, other)


def test_invalid_shapes(device, family):
    for bad in [-3.0, nan]:
        with pytest.raises(ValueError, match="to satisfy the constraint"):
            family(dist, torch.tensor([bad, 1], device=device))


def test_unvalidated_shapes_end_the_rejection_loop(target):
    gamma = dist.Gamma(torch.tensor([nan, -1, 0, inf, 3e38], device=target), 1.0, validate_args=False)
    assert_same(gamma.rsample().cpu(), torch.tensor([nan, nan, torch.finfo().tiny, inf, 3e38]))
    with pytest.raises(TypeError, match="must have a float type"):
        dist.Gamma(torch.tensor(2), 1.0).rsample()


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def test_a_seed_gives_the_same_draws_at_any_thread_count(device, family):
    distribution, before, draws = (
        family(dist, torch.rand(70_000, device=device) * 3 + 0.01),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in [1, 3]:
            torch.set_num_threads(threads)
            draws.append(seeded(distribution.rsample))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*draws, rtol=0 if not isinstance(distribution, dist.Dirichlet) else 1e-6, atol=0)
    assert not torch.equal(draws[0], distribution.rsample())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_draw(device, family, reentrant):
    def loss(a):
        return family(dist, a).rsample().square().sum()

    a = torch.tensor([0.5, 3.0], device=device, requires_grad=True)
    seeded(lambda: checkpoint(loss, a, use_reentrant=reentrant)).backward()
    assert_same(a.grad, seeded(value_and_gradients, loss, [a])[1])


def test_randomness_modes_of_vmap(device, family):
    def draw(a):
        return family(dist, a).rsample()

    a = torch.full((4, 3), 2.0, device=device)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(draw)(a)
    assert_same(seeded(func.vmap(draw, randomness="same"), a), seeded(draw, a[0]).expand(4, 3))
    assert func.vmap(draw, randomness="different")(a).unique().numel() == 12
    assert func.vmap(lambda _: draw(a[0]), randomness="different")(a).unique().numel() == 12


def test_forward_and_reverse_modes_agree(device, family):
    def loss(a):
        return family(dist, a).rsample().square().sum()

    a = torch.tensor([0.4, 3.0, 20.0], dtype=torch.float64, device=device)
    hessian = seeded(torch.autograd.functional.hessian, loss, a)
    assert hessian.diagonal().all()
    forward = lambda f: func.jacfwd(f, randomness="same")  # noqa: E731
    for transformed in [forward(func.jacrev(loss)), forward(forward(loss)), func.jacrev(forward(loss))]:
        torch.testing.assert_close(seeded(transformed, a), hessian)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_keeps_two_draws_apart(device, family, backend):
    torch.distributions.Distribution.set_default_validate_args(False)  # it branches on values

    def two_draws(a):
        distribution = family(dist, a)
        return torch.stack([distribution.rsample(), distribution.rsample()])

    compiled = torch.compile(two_draws, backend=backend, fullgraph=True, dynamic=True)
    a = torch.full((50,), 2.0, dtype=torch.float64, device=device)
    assert torch.cat([compiled(a), compiled(a)]).unique().numel() == 200
    with torch._inductor.config.patch(fallback_random=True):  # or Inductor draws from a generator of its own
        torch.compiler.reset()
        grad = torch.rand(2, 50, dtype=torch.float64, device=device)
        torch.testing.assert_close(
            seeded(value_and_gradients, compiled, [a], grad), seeded(value_and_gradients, two_draws, [a], grad)
        )


@pytest.mark.parametrize("expands", [False, True])
def test_a_shared_tiny_shape_in_float16(expands):
    """Each of its two gradients overflows float16 for some draws. By symmetry, their sum has the mean 0."""
    shape = torch.full((DRAWS,), 1e-3, dtype=torch.float16, requires_grad=True)
    beta = dist.Beta(shape, shape)
    (beta.expand((1, DRAWS)) if expands else beta).rsample().sum().backward()
    gradient = shape.grad.double()
    assert gradient.mean().abs() < 5 * gradient.std() / DRAWS**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_draws_at_a_subnormal_shape(family, dtype):
    shape = torch.full((1000, 2), torch.finfo(dtype).tiny / 4, dtype=dtype)
    assert family(dist, shape).sample().isfinite().all()


@pytest.mark.parametrize("shapes", [(1, 1), (0.3, 2), (20, 5), (1, 1, 1), (0.5, 3, 40, 1)], ids=str)
def test_a_draw_moves_as_that_of_torch_does(device, shapes):
    """So its gradient has no larger variance. torch approximates the same slope to some three digits."""
    a = torch.tensor(shapes, dtype=torch.float64, device=device).repeat(2000, 1).requires_grad_()
    grad = torch.randn_like(a)
    draws = [dist.Dirichlet(a).rsample()]
    if len(shapes) == 2:
        share = dist.Beta(*a.unbind(-1)).rsample()
        draws.append(torch.stack([share, 1 - share], -1))
    for x in draws:
        slopes = torch._dirichlet_grad(x.detach(), a.detach(), a.detach().sum(-1, True).expand_as(a))
        expected = slopes * (grad - (x.detach() * grad).sum(-1, True))
        assert (torch.autograd.grad(x, a, grad)[0] - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_draws_in_float64_need_that_type(dtype):
    types = set()

    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            types.update(x.dtype for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    a = torch.tensor([0.2, 3.0], dtype=dtype, requires_grad=True)
    with Types():
        dist.Gamma(a, 1.0).rsample((4,)).sum().backward()
    assert torch.float32 in types and torch.float64 not in types
