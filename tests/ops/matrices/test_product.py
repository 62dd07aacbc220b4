"""linalg.matmul on random shapes, on both sides of size 16."""

import pytest
import torch
from helpers import value_and_gradients

from gradops import linalg

pytest.importorskip("hypothesis")
from hypothesis import given, settings
from hypothesis import strategies as st


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 18), min_size=3, max_size=3), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_matmul_is_that_of_torch(sizes, rank_a, rank_b, by_columns):
    m, k, n = sizes
    operands = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 19, m, k)[-rank_a:], (1, 19, n, k)[-rank_b:])]
    if rank_b > 1:
        operands[1] = operands[1].mT if by_columns else operands[1].mT.contiguous()
    expected = value_and_gradients(torch.matmul, operands)
    torch.testing.assert_close(value_and_gradients(linalg.matmul, operands), expected)
    torch.testing.assert_close(list(linalg.matmul_backward(torch.ones_like(expected[0]), *operands)), expected[1:])


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("shared_first", [False, True])
def test_a_masked_matrix_adds_nothing_to_a_shared_one(device, size, shared_first):
    def product(batch, shared):
        return (linalg.matmul(shared, batch) if shared_first else linalg.matmul(batch, shared))[1:]

    batch, shared = torch.randn(4, size, size, device=device), torch.randn(size, size, device=device)
    expected = value_and_gradients(product, [batch, shared])
    batch[0, 1, 1] = torch.nan
    torch.testing.assert_close(value_and_gradients(product, [batch, shared]), expected)


@pytest.mark.parametrize("shapes", [[(3, 2, 18), (18, 4)], [(2, 18), (2, 3, 18, 4)]], ids=str)
def test_second_derivatives_with_a_shared_large_matrix(shapes):
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(linalg.matmul, operands, check_fwd_over_rev=True, fast_mode=True)
