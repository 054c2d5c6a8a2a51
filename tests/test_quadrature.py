import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import qmc

import fnm_jax as fnm
from fnm_jax.quadrature import monte_carlo
from fnm_jax.quadrature.automatic import AutomaticRule
from tests.helpers import (
    LINE,
    SQUARE,
    assert_solved,
    build_neumann_problem,
    compute_relative_error,
    fit_convergence_order,
)

pytestmark = pytest.mark.slow

ORDER_TOLERANCE = 0.15
EXPECTED_INTEGRALS = {"interior": (math.e - 1) ** 2, "boundary": 2 * (math.e - 1) * (1 + math.e)}


def compute_rms_error(rule, part, draw_count=1):
    samples = (getattr(rule, part)(SQUARE, np.random.default_rng(seed)) for seed in range(draw_count))
    errors = [
        nodes.weights @ np.exp(nodes.points.sum(axis=1)) - EXPECTED_INTEGRALS[part] for nodes in samples
    ]
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize("part", EXPECTED_INTEGRALS)
@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_gauss_order(nodes, part):
    cells = [2, 4, 8]
    assert (
        fit_convergence_order(cells, [compute_rms_error(fnm.Gauss(n, nodes), part) for n in cells])
        > 2 * nodes - ORDER_TOLERANCE
    )


@pytest.mark.parametrize("part", EXPECTED_INTEGRALS)
@pytest.mark.parametrize(("rule", "order"), [(fnm.MonteCarlo, 0.5), (fnm.Sobol, 1)])
def test_sampling_rule_order(rule, order, part):
    counts = [64, 512, 4096]
    assert (
        fit_convergence_order(counts, [compute_rms_error(rule(n), part, draw_count=40) for n in counts])
        > order - ORDER_TOLERANCE
    )


def test_importance_sampling_from_the_integrand_is_exact():
    sampler = lambda key, count: jnp.sqrt(jax.random.uniform(key, (count, 1)))
    rule = fnm.MonteCarlo(100, sampler=sampler, density=lambda x: 2 * x[0])
    nodes = rule.interior(LINE, np.random.default_rng(0))
    assert nodes.weights @ nodes.points[:, 0] == pytest.approx(0.5)


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=6), st.floats(0.1, 10), st.booleans())
def test_divergence_theorem(corner, size, is_ball):
    corner, rng = np.array(corner), np.random.default_rng(0)
    domain = (
        fnm.Ball(corner, size) if is_ball else fnm.Box(corner, corner + size * np.arange(1, len(corner) + 1))
    )
    interior_nodes, boundary_nodes = (
        AutomaticRule(2**12).interior(domain, rng),
        AutomaticRule(2**12).boundary(domain, rng),
    )
    flux = boundary_nodes.weights @ ((boundary_nodes.points - domain.center) * boundary_nodes.normals).sum(
        axis=1
    )
    assert flux == pytest.approx(len(corner) * domain.volume, rel=1e-3)
    assert interior_nodes.weights.sum() == pytest.approx(domain.volume, rel=1e-3)
    assert domain.contains(interior_nodes.points).all()


@pytest.mark.parametrize("rule", [fnm.MonteCarlo(300), fnm.Gauss(5, 2)], ids=repr)
def test_coarse_rule_returns_best_validated_iterate_with_accurate_estimate(rule):
    u = fnm.solve(build_neumann_problem(SQUARE), neurons=64, dictionary=fnm.ReLU(3), quadrature=rule)
    errors = [compute_relative_error(u.history.at(int(n))) for n in u.history.neurons]
    assert errors[-1] > 2 * min(errors)
    assert_solved(u, below=1.2 * min(errors))


def test_user_rule_is_used_unchanged():
    # The midpoint rule on one cell cannot distinguish x² from the constant ¼.
    u = fnm.solve(fnm.Fit(LINE, lambda x: x[0] ** 2), neurons=1, quadrature=fnm.Gauss(1, 1), keep="last")
    assert u(0.5) == pytest.approx(0.25)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_unscrambled_sobol_digits_are_scipys(dimension):
    digits = monte_carlo.compute_unscrambled_digits(9, dimension)
    indices = np.arange(2**9)
    # SciPy lists the points in Gray code order.
    expected = qmc.Sobol(dimension, scramble=False).random_base2(9)
    np.testing.assert_array_equal(digits[indices ^ indices >> 1] / 2**monte_carlo.SOBOL_BITS, expected)
