"""The patch's kernels for cholesky_solve, and for the gradient of one matrix that is too large for a SIMD lane."""

import pytest
import torch
from helpers import ran_on_gradops

import gradops


def system(batch, n, columns, dtype=torch.float64):
    torch.manual_seed(n)
    a = torch.randn(*batch, n, n + 3, dtype=dtype)
    return (a @ a.mT / n).requires_grad_(), torch.randn(*batch, n, columns, dtype=dtype, requires_grad=True)


def solved(a, b, upper):
    return torch.cholesky_solve(b, torch.linalg.cholesky(a, upper=upper), upper)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    "shape", [((), 1, 1), ((37,), 3, 2), ((2, 3), 16, 16), ((), 17, 1), ((3,), 29, 5), ((), 48, 16)], ids=str
)
def test_against_a_general_solver(target, shape, upper):
    if target != "cpu":
        pytest.skip("these routes are for the CPU")
    a, b = system(*shape)
    grad = torch.randn_like(b)
    truth = torch.linalg.solve((a + a.mT) / 2, b)
    with gradops.patch() as patch:
        x = solved(a, b, upper)
    assert ran_on_gradops(x) and patch.calls["cholesky"].routed == 1
    assert x.stride() == solved(a, b, upper).stride()
    torch.testing.assert_close(x, truth, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(*(torch.autograd.grad(y, (a, b), grad) for y in (x, truth)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("n", [20, 48])
def test_float32_is_as_accurate_as_torch(n):
    def gradient(dtype):
        a, b = (x.detach().to(dtype).requires_grad_() for x in system((), n, 2, torch.float32))
        return torch.autograd.grad(solved(a, b, False).square().sum(), a)[0].double()

    truth, stock = gradient(torch.float64), gradient(torch.float32)
    assert (gradops.patch()(gradient)(torch.float32) - truth).norm() <= 2 * (stock - truth).norm()


@pytest.mark.parametrize("n", [3, 18])
def test_every_mode(n):
    a, b = system((), n, 2)
    with gradops.patch():
        function = lambda a, b: solved(a + a.mT, b, False)  # noqa: E731
        assert torch.autograd.gradcheck(
            function, (a, b), check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(function, (a, b), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("n", [3, 18])
def test_a_masked_system_gets_no_gradient(n, create_graph):
    a, b = system((2,), n, 1)
    factor = torch.linalg.cholesky(a).detach()
    expected = torch.autograd.grad(torch.cholesky_solve(b, factor.requires_grad_())[0].sum(), (b, factor))
    factor.data[1] = 0
    with gradops.patch():
        got = torch.autograd.grad(torch.cholesky_solve(b, factor)[0].sum(), (b, factor), create_graph=create_graph)
    torch.testing.assert_close(got, expected)
