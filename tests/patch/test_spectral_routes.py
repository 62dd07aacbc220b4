"""What the patch mends in the factorisations, and what it keeps of torch's."""

import pytest
import torch
from helpers import assert_same, ran_on_gradops, value_and_gradients

import gradops


@pytest.mark.parametrize("n", [3, 20])
def test_vectors_keep_their_bits_and_signs(device, n):
    a = torch.randn(4, n, n, device=device, requires_grad=True)
    calls = [torch.linalg.eigh, lambda a: torch.linalg.eigh(a, "U"), lambda a: torch.linalg.svd(a[:, 1:]), torch.svd]
    for call in calls:
        patched = gradops.patch()(call)(a)
        assert ran_on_gradops(patched)
        assert_same(list(patched), list(call(a)))


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1, 1e25])
@pytest.mark.parametrize("n", [5, 17, 40])
@pytest.mark.parametrize("triangle", "LU")
def test_eigh_is_right_where_cusolver_is_not(device, triangle, n, scale):
    noise = torch.randn(n, n, device=device)
    for unit in [torch.ones_like(noise), noise + noise.mT]:
        half = unit.tril() if triangle == "L" else unit.triu()
        values, vectors = gradops.patch()(torch.linalg.eigh)((half * scale).requires_grad_(), triangle)
        torch.testing.assert_close(vectors * (values / scale) @ vectors.mT, unit, atol=1e-5 * n, rtol=0)


def test_the_normal_of_a_round_patch_of_a_plane():
    def tilt(points):
        normal = torch.linalg.eigh(points.mT @ points).eigenvectors[:, 0]
        return normal[0] * normal[2]

    points = torch.tensor([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
    assert value_and_gradients(tilt, [points])[1].isnan().all()
    assert value_and_gradients(gradops.patch()(tilt), [points])[1][:, 2].tolist() == pytest.approx([-0.5, 0, 0.5, 0])


@pytest.mark.parametrize(
    ("call", "shape", "is_routed"),
    [
        (lambda a: a @ a.mT, (200, 3, 3), True),
        (lambda a: a @ a.mT, (64, 3, 3), False),
        (lambda a: a @ a.mT, (64, 16, 16), False),
        (lambda a: a @ a.mT, (64, 3, 17), False),
        (torch.linalg.eigvalsh, (3, 3), True),
        (torch.linalg.svdvals, (8, 16, 5), True),
        (torch.linalg.svdvals, (17, 5), False),
    ],
)
def test_only_calls_that_gain_are_routed(call, shape, is_routed):
    a = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    patched = gradops.patch()(call)
    assert ran_on_gradops(patched(a)) == is_routed
    torch.testing.assert_close(value_and_gradients(patched, [a]), value_and_gradients(call, [a]))


@pytest.mark.parametrize("call", [torch.linalg.svd, torch.linalg.svdvals])
def test_a_nan_gets_the_error_of_torch(call):
    with gradops.patch(), pytest.raises(torch.linalg.LinAlgError, match=r"^linalg\.svd"):
        call(torch.full((3, 3), torch.nan, requires_grad=True))
