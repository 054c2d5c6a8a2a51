"""The incremental factorization and the greedy selection, against NumPy."""

import numpy as np
import pytest

from fnm_jax.enrichment.block_greedy import build_pool, take_greedy_step
from fnm_jax.linalg.incremental_qr import IncrementalQR, ProjectedRows

BLOCK_SIZE = 16


def solve_by_numpy(rows, target, regularization):
    matrix = np.vstack([rows.T, np.diag(regularization)])
    unknowns = np.linalg.lstsq(matrix, np.pad(target, (0, len(rows))))[0]
    return unknowns, np.linalg.norm(matrix @ unknowns - np.pad(target, (0, len(rows))))


@pytest.mark.parametrize("unknown_count", [1, 5, 40])
def test_regularized_least_squares_agree_with_numpy(unknown_count):
    rng = np.random.default_rng(unknown_count)
    rows, target = rng.standard_normal((48, 256)), rng.standard_normal(256)
    rows[2], regularization = 0, rng.uniform(1, 30, 48)
    qr, projected = IncrementalQR(target), ProjectedRows((), rows)
    indices = np.where(np.arange(48) < unknown_count, np.arange(48), 48)
    for block_indices in indices.reshape(-1, BLOCK_SIZE):
        projected = qr.project(projected)
        qr = qr.append(projected, block_indices, regularization)
    expected, residual_norm = solve_by_numpy(rows[:unknown_count], target, regularization[:unknown_count])
    np.testing.assert_allclose(
        np.concatenate(qr.solve()), np.pad(expected, (0, 48 - unknown_count)), atol=1e-14
    )
    assert np.linalg.norm(qr.residual) == pytest.approx(residual_norm)


def test_selection_takes_the_largest_drop_given_all_earlier_neurons():
    rng = np.random.default_rng(0)
    # Correlated rows, on which ranking by the correlation with the residual would choose otherwise.
    rows = rng.standard_normal((48, 256)) + 3 * rng.standard_normal((48, 4)) @ rng.standard_normal((4, 256))
    target, pool = rng.standard_normal(256), build_pool([[rows]], 1e-15, 0.0)
    qr, selected = IncrementalQR(target), []
    for count in BLOCK_SIZE, 5:
        min_supports = np.where(np.isin(np.arange(48), selected), np.inf, 0)
        qr, indices = take_greedy_step(qr, pool, min_supports, count, BLOCK_SIZE)
        assert (np.asarray(indices[count:]) == 48).all()
        selected += np.asarray(indices[:count]).tolist()
    expected = []
    while len(expected) < len(selected):
        measure_residual = lambda index: np.linalg.lstsq(rows[[*expected, index]].T, target)[1][0]
        expected.append(min(set(range(48)) - set(expected), key=measure_residual))
    assert selected == expected


def test_selection_skips_rows_that_are_concentrated_zero_or_not_finite():
    rows = np.random.default_rng(0).standard_normal((48, 256))
    rows[0], rows[1], rows[2, 7] = np.eye(256)[0], 0, np.nan
    target = 100 * np.eye(256)[0]
    qr, indices = take_greedy_step(
        IncrementalQR(target), build_pool([[rows]], 1e-15, 0.0), np.full(48, 6.0), 16, 16
    )
    assert min(indices) > 2
    assert np.isfinite(qr.solve()[0]).all()


def test_block_of_targets_is_fitted_and_drives_the_selection():
    rng = np.random.default_rng(1)
    rows, targets = rng.standard_normal((48, 256)), rng.standard_normal((3, 256))
    pool = build_pool([[rows]], 1e-15, 0.0)
    qr, first = take_greedy_step(IncrementalQR(targets[0]), pool, np.zeros(48), BLOCK_SIZE, BLOCK_SIZE)
    min_supports = np.where(np.isin(np.arange(48), first), np.inf, 0)
    qr, second = take_greedy_step(qr.replace_targets(targets), pool, min_supports, BLOCK_SIZE, BLOCK_SIZE)
    selected = np.concatenate([first, second])
    measure_residual = lambda index: np.linalg.lstsq(rows[[*first, index]].T, targets.T)[1].sum()
    assert second[0] == min(set(range(48)) - set(first.tolist()), key=measure_residual)
    expected = np.linalg.lstsq(rows[selected].T, targets.T)[0].T
    np.testing.assert_allclose(np.hstack(qr.solve()), expected, atol=1e-13)
    factor = qr.build_factor()
    np.testing.assert_allclose(factor @ factor.T, rows[selected] @ rows[selected].T, atol=1e-10)
