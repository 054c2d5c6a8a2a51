"""Tests that a traced solve flags the data that an eager solve refuses, and reports no false success."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from tests.helpers import LINE, SQUARE

pytestmark = pytest.mark.slow

PI = np.pi
ZERO_DIRICHLET = fnm.Dirichlet(0)
POINTS = np.linspace(0, 1, 201)
INVALID = fnm.Result.invalid_data


def build_rod(reaction, source=1):
    return fnm.Elliptic(LINE, source, reaction=reaction, boundary=ZERO_DIRICHLET)


def compute_relative_errors(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2, axis=-1)) / expected.std(axis=-1)


@pytest.mark.parametrize("options", [{"rtol": 1e-4}, {}], ids=["tolerance", "fixed width"])
def test_resonant_members_of_a_batch_are_flagged(options):
    """The source is orthogonal to the modes of 4π² and 16π², so their residuals converge to zero."""
    reactions = -(PI**2) * np.array([4, 16, 1, 4.5, 0.01])
    u = jax.vmap(lambda q: fnm.solve(build_rod(q), neurons=48, **options))(reactions)
    batch = fnm.solve_batch(build_rod, reactions, neurons=48, **options)
    assert u.result.tolist() == batch.result.tolist() == [INVALID, INVALID, INVALID, 0, 0]
    k = np.sqrt(-reactions[3:, None])
    expected = (np.cos(k * (POINTS - 0.5)) / np.cos(k / 2) - 1) / k**2
    assert (compute_relative_errors(u(POINTS)[3:], expected) < 1e-4).all()


def test_weakly_excited_near_resonance_is_solved_or_flagged():
    """The first level fits the slow mode to a small residual, and cannot represent the resonant one."""

    def solve_member(mode, detuning):
        source = lambda x: jnp.sin(PI * x[0]) + 1e-7 * jnp.sin(mode * PI * x[0])
        return fnm.solve(build_rod(-((mode * PI) ** 2) * (1 + detuning), source), rtol=1e-4, throw=False)

    modes, detunings = (grid.ravel() for grid in np.meshgrid([3.0, 14, 25, 200], [1e-2, 1e-4, 1e-6, 0]))
    u = jax.vmap(solve_member)(modes, detunings)
    is_solvable = (modes < 200) & (detunings > 0)
    assert (u.result == 0).tolist() == is_solvable.tolist()
    modes, detunings = modes[is_solvable, None], detunings[is_solvable, None]
    expected = np.sin(PI * POINTS) / (1 - modes**2 * (1 + detunings))
    expected -= 1e-7 * np.sin(modes * PI * POINTS) / (modes**2 * detunings)
    errors = compute_relative_errors(u(POINTS)[is_solvable], expected / PI**2)
    assert (errors < np.minimum(1e-4, 2 * u.error_estimate[is_solvable])).all()


def test_estimate_bounds_the_error_at_random_negative_reactions():
    rng = np.random.default_rng(0)
    modes = rng.integers(1, 30, 64)
    k = PI * (modes + rng.choice([-1, 1], 64) * 10 ** rng.uniform(-5, -0.3, 64))
    u = jax.vmap(lambda q: fnm.solve(build_rod(q, lambda x: x[0]), rtol=1e-4))(-(k**2))
    expected = (np.sin(k[:, None] * POINTS) / np.sin(k[:, None]) - POINTS) / k[:, None] ** 2
    assert not u.result.any()
    assert (compute_relative_errors(u(POINTS), expected) < 2 * u.error_estimate).all()


def test_near_resonance_in_a_square_is_flagged_unless_resolved():
    def solve_member(eigenvalue):
        source = lambda x: jnp.sin(PI * x).prod() + 1e-5 * jnp.sin(PI * x * np.array([14, 15])).prod()
        problem = fnm.Elliptic(SQUARE, source, reaction=-eigenvalue * PI**2, boundary=ZERO_DIRICHLET)
        return fnm.solve(problem, rtol=1e-3, neurons=256)

    u = jax.vmap(solve_member)(np.array([421 * (1 + 1e-4), 421, 5, 3.5]))
    assert (u.result == 0).tolist() == [False, False, False, True]
    assert u[3]([0.5, 0.5]) == pytest.approx(-1 / (1.5 * PI**2), rel=1e-3)


@pytest.mark.parametrize("options", [{"rtol": 1e-4}, {}], ids=["tolerance", "fixed width"])
def test_incompatible_neumann_data_is_flagged(options):
    """The ripple is balanced and unresolved, so its residual hides a smaller imbalance."""

    def solve_member(imbalance, ripple):
        source = lambda x: jnp.exp(x[0]) + imbalance + ripple * jnp.cos(60 * PI * x[0])
        problem = fnm.Elliptic(LINE, source, boundary=fnm.Neumann((1 - np.e) / 2))
        return fnm.solve(problem, neurons=32, **options).result

    members = np.array([[0, 0], [1, 0], [-1e-3, 0], [1e-6, 0], [0, 1e-3], [1e-6, 1e-3]])
    results = jax.vmap(solve_member)(*members.T)
    assert results[0] == 0
    assert (results == INVALID).tolist() == (members[:, 0] != 0).tolist()


def test_invalid_coefficients_and_singular_advection_are_flagged():
    def solve_member(diffusion, robin, velocity):
        source = lambda x: PI**2 * jnp.cos(PI * x[0]) - velocity * PI * jnp.sin(PI * x[0])
        problem = fnm.Elliptic(
            LINE, source, diffusion=diffusion, advection=velocity, boundary=fnm.Robin(robin)
        )
        return fnm.solve(problem, rtol=1e-4, neurons=32).result

    members = np.array([[1.0, 1, 2], [1, 0, 0], [-1, 1, 0], [0, 1, 0], [1, -1, 0], [1, 0, 2]])
    assert jax.vmap(solve_member)(*members.T).tolist() == [0, 0, INVALID, INVALID, INVALID, INVALID]


def test_a_resonance_of_coupled_components_is_flagged():
    """The sum of the components has the reaction −`coupling`, and the source does not excite its mode."""

    def solve_member(coupling):
        residual = lambda x, u, du, d2u: d2u[:, 0, 0] + coupling * u[::-1] + jnp.sin(PI * x[0])
        problem = fnm.Equation(LINE, residual, components=2, boundary=ZERO_DIRICHLET)
        return fnm.solve(problem, rtol=1e-4, neurons=64)

    u = jax.vmap(solve_member)(PI**2 * np.array([4, 3]))
    assert (u.result == 0).tolist() == [False, True]
    np.testing.assert_allclose(u[1](0.5), -1 / (2 * PI**2), rtol=1e-4)


def test_gradient_of_an_indefinite_problem():
    solve_center = lambda q: fnm.solve(build_rod(q), rtol=1e-6, neurons=48)(0.5)
    compute_exact = lambda q: (1 - 1 / jnp.cos(jnp.sqrt(-q) / 2)) / q
    np.testing.assert_allclose(jax.grad(solve_center)(-30.0), jax.grad(compute_exact)(-30.0), rtol=1e-5)
