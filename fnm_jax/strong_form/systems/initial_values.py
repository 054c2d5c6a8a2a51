"""The constant from which Newton's method starts on a nonlinear system."""

import numpy as np

from fnm_jax.problems.systems.problem import LinearRows, SystemProblem
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.strong_form.scales import ERROR_PHASE
from fnm_jax.strong_form.systems.scales import compute_symbol_magnitudes
from fnm_jax.strong_form.systems.structure import build_constant_jets

# The values that are tried for a component without Dirichlet data, if the equations do not fix it at 0.
TRIAL_VALUES = 10.0 ** np.arange(-9, 10)
# A constant is fixed if its terms of order 0 are at least this fraction of some row.
MIN_STIFFNESS_FRACTION = 0.1


def choose_initial_values(problem: SystemProblem, points: np.ndarray, nodes: Nodes) -> np.ndarray:
    """Return the mean of each component's Dirichlet data, or else a value at which the equations are regular.

    Args:
        problem: the nonlinear system.
        points: a few interior points, of shape (points, d).
        nodes: boundary nodes on every part that has a condition.
    """
    is_boundary = np.ones(len(nodes.points), bool)
    weights = problem.select_essential(nodes) * nodes.weights
    has_data = weights.any(axis=1)
    values = (weights * problem.sample_essential_values(nodes, is_boundary)).sum(axis=1)
    values /= np.where(has_data, weights.sum(axis=1), 1)
    wavenumbers = ERROR_PHASE / problem.domain.half_widths[None]

    def sample_rows(values: np.ndarray) -> tuple[LinearRows, LinearRows]:
        get_state = lambda x, order: build_constant_jets(values, x.T, order)
        boundary_rows = problem.sample_boundary_rows(nodes, nodes.points, is_boundary, get_state)
        return problem.sample_interior_rows(points, get_state), boundary_rows

    def measure_stiffness(values: np.ndarray, component: int) -> float:
        """Return the largest share that order 0 has of the terms on `component` in any row."""
        blocks = (rows.weights[:, [component]] for rows in sample_rows(values))
        shares = (abs(block[:, :, 0]) / compute_symbol_magnitudes(block, wavenumbers) for block in blocks)
        return max(np.nan_to_num(share).max() for share in shares)

    with np.errstate(all="ignore"):
        interior_rows = sample_rows(values)[0]
        if not (np.isfinite(interior_rows.target).all() and interior_rows.weights[:, :, 1:].any()):
            values = np.where(values == 0, 1.0, values)
        for component in np.flatnonzero(~has_data).tolist():
            # A law such as radiation has no stiffness at 0. A pressure has none at any value.
            trials = np.where(np.arange(len(values)) == component, TRIAL_VALUES[:, None], values)
            if not measure_stiffness(values, component) and measure_stiffness(values + 1, component):
                stiff = (row for row in trials if measure_stiffness(row, component) > MIN_STIFFNESS_FRACTION)
                values = next(stiff, values)
    return values
