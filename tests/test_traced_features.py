"""Small features whose width or position is known only inside a trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.solvers.traced.features import detect_traced_features
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from tests.helpers import LINE, SQUARE

pytestmark = pytest.mark.slow

ZERO = fnm.Dirichlet(0)
INVALID = fnm.Result.invalid_data


def evaluate_peak(x, center, width):
    """Evaluate a Gaussian whose integral is 1 in 1D."""
    return jnp.exp(-np.pi * jnp.sum((x - center) ** 2) / width**2) / width


def detect_features(build_problem, widths):
    """Return for each of `widths` which of 8 random positions are flagged."""
    detect = lambda *row: detect_traced_features(PartitionedProblem(build_problem(*row)).traced_problem)
    centers = np.random.default_rng(0).uniform(0.2, 0.8, (8 * len(widths), 2))
    return np.reshape(jax.jit(jax.vmap(detect))(centers, np.repeat(widths, 8)), (-1, 8))


def build_density_with_a_peak(center, width):
    """The wide step and the pole are no small features. The domain's size is traced too."""
    load = lambda x: jnp.tanh((x[0] - center[1]) / width) + jnp.log(x @ x) + evaluate_peak(x, center, width)
    domain = fnm.Box(jnp.zeros(2), 1 + center / 10)
    return fnm.Energy(domain, lambda x, u, du: du @ du / 2 - load(x) * u, boundary=ZERO)


def build_patch_on_a_sphere(center, width):
    direction = jnp.append(center - 0.5, 0.3)
    is_in_patch = lambda x: jnp.sum((x - direction / jnp.linalg.norm(direction)) ** 2) < width**2
    return fnm.Elliptic(fnm.Ball([0, 0, 0], 1), reaction=1, boundary=fnm.Neumann(1, where=is_in_patch))


@pytest.mark.parametrize("build_problem", [build_density_with_a_peak, build_patch_on_a_sphere])
def test_only_small_features_are_flagged(build_problem):
    is_flagged = detect_features(build_problem, np.array([0.5, 0.25, 1e-2, 1e-4, 1e-6]))
    assert not is_flagged[:2].any()
    assert is_flagged[2:].all()


def build_rod(parameters):
    """Only a member with two small parameters has a narrow peak."""
    width = 1e-6 + parameters @ parameters
    return fnm.Elliptic(LINE, lambda x: 1 + evaluate_peak(x, 0.37, width), boundary=ZERO)


def test_a_traced_solve_flags_a_narrow_peak():
    solve = lambda parameters: fnm.solve(build_rod(parameters), rtol=1e-3, neurons=32)
    assert jax.vmap(solve)(np.array([[0, 0.8], [0, 0]])).result.tolist() == [0, INVALID]


def test_a_batch_resolves_a_peak_of_a_member_that_is_not_extreme():
    angles = np.arange(7.0)
    parameters = np.vstack([0.8 * np.column_stack([np.cos(angles), np.sin(angles)]), [0, 0]])
    batch = fnm.solve_batch(build_rod, parameters, rtol=1e-3)
    assert batch(0.5)[-1] == pytest.approx(1 / 8 + 0.37 / 2, rel=1e-3)


def test_two_traced_values_of_a_fixed_patch_do_not_cancel():
    def solve(inner, outer):
        source = lambda x: jnp.where(jnp.all(jnp.abs(x - 0.37) < 1e-3), inner, outer)
        return fnm.solve(fnm.Elliptic(SQUARE, source, boundary=ZERO)).result

    with pytest.raises(ValueError, match="`source` depends on traced values and has a feature"):
        jax.eval_shape(solve, 1e5, 1.0)


def test_a_traced_integral_is_nan_if_it_would_miss_a_peak():
    u = jax.jit(lambda: fnm.solve(fnm.Fit(LINE, 1.0)))()
    integrate = lambda width: u.integrate(lambda x, u: u + evaluate_peak(x, 0.37, width), rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(integrate)(np.array([0.1, 1e-3, 1e-7])), [2, 2, np.nan], rtol=1e-6)
    assert np.isnan(integrate(1e-7))
