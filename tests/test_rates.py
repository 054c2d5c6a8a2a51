"""Proven convergence rates. A measured order may fall short of its rate by ORDER_TOLERANCE."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.published import build_cosine_problem, build_cube, build_fourth_order_problem
from tests.helpers import LINE, fit_convergence_order

pytestmark = pytest.mark.slow

ORDER_TOLERANCE = 0.15
BY_CORRELATION = fnm.OrthogonalGreedy(selection="correlation")


@pytest.mark.parametrize(
    ("case", "k", "method"),
    [
        (build_cosine_problem(1, 1, -1), 2, BY_CORRELATION),
        (build_cosine_problem(2, 1), 2, BY_CORRELATION),
        (build_cosine_problem(3, 1), 3, None),
        (build_fourth_order_problem(build_cube(1, -1), lambda x: (1 - x[0] ** 2) ** 4), 3, None),
    ],
    ids=["1D", "2D", "3D", "order 4"],
)
def test_orthogonal_rate(case, k, method):
    problem, exact = case
    d, m = problem.domain.dimension, problem.half_order
    history = fnm.solve(problem, neurons=128, dictionary=fnm.ReLU(k), method=method).history
    widths = [16, 32, 64, 128]
    errors = [history.at(n).error(exact, f"H{m}") for n in widths]
    assert fit_convergence_order(widths, errors) > 1 / 2 + (2 * (k - m) + 1) / (2 * d) - ORDER_TOLERANCE


def test_penalty_error_is_of_order_delta_on_a_smooth_problem():
    exact, deltas = lambda x: jnp.sin(jnp.pi * x[0]), np.array([1e-1, 1e-2, 1e-3])
    source = lambda x: jnp.pi**2 * exact(x)
    problems = (fnm.Elliptic(LINE, source, boundary=fnm.Dirichlet(0, penalty=delta)) for delta in deltas)
    errors = [fnm.solve(p, neurons=64, dictionary=fnm.ReLU(3)).error(exact, "H1") for p in problems]
    np.testing.assert_allclose(errors, np.pi * deltas, rtol=1e-2)  # δ times the flux
    assert fit_convergence_order(1 / deltas, errors) > 1 - ORDER_TOLERANCE


def test_penalty_error_is_at_most_of_order_root_delta_with_a_singular_flux():
    exact, deltas = lambda x: jnp.real((x[0] + 1j * x[1]) ** 0.75), np.array([3e-1, 1e-1, 3e-2])
    problems = (fnm.Elliptic(build_cube(2), boundary=fnm.Dirichlet(exact, penalty=delta)) for delta in deltas)
    errors = [fnm.solve(p, neurons=64, dictionary=fnm.ReLU(3)).error(exact, "H1") for p in problems]
    assert fit_convergence_order(1 / deltas, errors) > 1 / 2 - ORDER_TOLERANCE
