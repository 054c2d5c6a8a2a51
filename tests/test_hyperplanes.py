"""Ridges along straight fronts and kinks."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.enrichment.singular.hyperplanes import Hyperplane, HyperplaneProposal, HyperplaneRule
from fnm_jax.strong_form.sampling import ErrorIndicator
from tests.helpers import SQUARE, build_screened_problem, compute_relative_error

NORMAL = np.array([0.6, -0.8])


def find_hyperplanes(compute_distances):
    points = np.random.default_rng(0).random((4096, 2))
    squares = np.exp(-((compute_distances(points) / 0.01) ** 2))
    proposal = HyperplaneProposal(SQUARE)
    proposal.update_hyperplanes(ErrorIndicator(points, np.zeros(4096, int), np.ones(4096, bool), squares))
    return proposal.hyperplanes


def test_a_residual_along_a_line_is_located():
    (line,) = find_hyperplanes(lambda points: points @ NORMAL + 0.1)
    assert abs(line.axes[0] @ NORMAL) > 1 - 1e-4
    assert abs(line.origin @ NORMAL + 0.1) < 2e-3


@pytest.mark.parametrize(
    "compute_distances",
    [
        lambda points: np.linalg.norm(points - 0.5, axis=1),
        lambda points: 0 * points[:, 0],
        lambda points: points[:, 1],
    ],
    ids=["peak", "uniform", "boundary"],
)
def test_other_residuals_have_no_hyperplane(compute_distances):
    assert not find_hyperplanes(compute_distances)


def test_the_moved_points_integrate_a_narrow_band():
    line = Hyperplane(np.array([0.3, 0.9]), np.eye(2), 1e-5)
    nodes = HyperplaneRule(fnm.Sobol(2**12), (line,)).interior(SQUARE, np.random.default_rng(0))
    integral = nodes.weights @ np.exp(-(((nodes.points[:, 0] - 0.3) / 1e-5) ** 2))
    assert integral == pytest.approx(np.sqrt(np.pi) * 1e-5, rel=0.05)


@pytest.mark.slow
def test_a_straight_front_is_resolved_by_ridges():
    exact = lambda x: jnp.tanh(50 * (x @ NORMAL + 0.1)) * jnp.cos(x[1])
    u = fnm.solve(build_screened_problem(SQUARE, fnm.Dirichlet(exact), exact), rtol=1e-4, neurons=512)
    assert compute_relative_error(u, exact) < 1e-4
    assert u.stats["neurons"]["tanh"] > 32
