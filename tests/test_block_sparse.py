"""Least squares by block elimination, against a dense solve."""

import numpy as np
import pytest

from fnm_jax.linalg.block_sparse import OrthonormalGroup, solve_least_squares

EQUATION_COUNT = 300


def build_system(condition_number=1.0):
    """Return groups of different sizes that share equations at random, and their dense matrix."""
    rng = np.random.default_rng(0)
    groups, columns = [], []
    for size in rng.integers(1, 12, 14):
        indices = np.sort(rng.choice(EQUATION_COUNT, 25, replace=False))
        mixing = (
            np.linalg.qr(rng.standard_normal((size, size)))[0] * np.geomspace(1, condition_number, size)[None]
        )
        rows = mixing @ rng.standard_normal((size, len(indices)))
        groups.append(OrthonormalGroup.from_rows(indices, rows, np.full(size, 1e-15)))
        columns.append(np.zeros((EQUATION_COUNT, size)))
        columns[-1][indices] = rows.T
    return groups, np.hstack(columns)


def test_the_solution_and_the_residual_match_a_dense_solve():
    groups, matrix = build_system()
    target = np.random.default_rng(1).standard_normal(EQUATION_COUNT)
    unknowns, residual = solve_least_squares(groups, target, lambda: None)
    expected = np.linalg.lstsq(matrix, target)[0]
    np.testing.assert_allclose(np.concatenate(unknowns), expected, atol=1e-11)
    np.testing.assert_allclose(residual, target - matrix @ expected, atol=1e-11)


def test_ill_conditioned_groups_lose_no_digits():
    groups, matrix = build_system(condition_number=1e12)
    target = matrix @ np.random.default_rng(1).standard_normal(matrix.shape[1])
    unknowns, _ = solve_least_squares(groups, target, lambda: None)
    assert np.linalg.norm(target - matrix @ np.concatenate(unknowns)) < 1e-14 * np.linalg.norm(target)


def test_a_null_space_across_groups_does_not_break_the_factorization():
    rows = np.array([[1.0, 2.0, 2.0]])
    group = OrthonormalGroup.from_rows(np.arange(3), rows, np.full(1, 1e-15))
    unknowns, residual = solve_least_squares([group, group], 4 * rows[0], lambda: None)
    assert np.sum(unknowns) == pytest.approx(4, abs=1e-13)
    assert np.abs(residual).max() < 1e-13
