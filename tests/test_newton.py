"""Newton's method and the Levenberg–Marquardt loop, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from fnm_jax.linalg.levenberg_marquardt import LevenbergMarquardt
from fnm_jax.linalg.newton import Newton

parametrize_tracing = pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "traced"])


def find_root(function, start, is_traced, max_steps=30, max_backtracking_steps=10, **options):
    """Run `Newton` on `function`, with the residual norm as the merit function."""
    newton = Newton(max_steps, max_backtracking_steps, is_traced=is_traced, **options)

    def solve(point):
        return newton.solve(
            point,
            compute_step=lambda x: -jnp.linalg.solve(jax.jacfwd(function)(x), function(x)),
            apply_step=lambda x, step, length: x + length * step,
            is_improvement=lambda x, trial: jnp.linalg.norm(function(trial)) < jnp.linalg.norm(function(x)),
            is_converged=lambda x, trial: jnp.linalg.norm(trial - x) < 1e-10,
        )

    return (jax.jit(solve) if is_traced else solve)(jnp.asarray(start, float))


@parametrize_tracing
def test_newton_reproduces_herons_iterates_and_reports_the_step_limit(is_traced):
    result = find_root(lambda x: x**2 - 2, [1.0], is_traced, max_steps=3)
    assert result.point[0] == pytest.approx(577 / 408, rel=1e-14)
    assert not result.converged


@parametrize_tracing
def test_newton_intersects_a_circle_and_a_parabola(is_traced):
    result = find_root(lambda x: jnp.array([x @ x - 1, x[1] - x[0] ** 2]), [2.0, 3.0], is_traced)
    ordinate = (np.sqrt(5) - 1) / 2
    np.testing.assert_allclose(result.point, [np.sqrt(ordinate), ordinate], rtol=1e-14)
    assert result.converged


@parametrize_tracing
def test_newton_converges_at_an_exact_root_although_the_merit_cannot_decrease(is_traced):
    assert find_root(lambda x: x - 3, [3.0], is_traced).converged


@parametrize_tracing
@pytest.mark.parametrize(("factor", "length"), [(0.5, 1 / 4), (0.1, 1 / 10)])
def test_backtracking_accepts_the_first_length_that_lowers_the_merit(is_traced, factor, length):
    # The full step from 3 is −10 arctan 3 = −12.5. Only lengths below 0.48 reduce |x|.
    result = find_root(jnp.arctan, [3.0], is_traced, 1, 2, backtracking_factor=factor)
    assert result.point[0] == pytest.approx(3 - length * 10 * np.arctan(3), rel=1e-13)


@parametrize_tracing
def test_backtracking_converges_where_full_steps_diverge(is_traced):
    result = find_root(jnp.arctan, [3.0], is_traced)
    assert result.converged
    assert abs(result.point[0]) < 1e-15


@parametrize_tracing
def test_a_failed_line_search_returns_the_last_accepted_iterate(is_traced):
    result = find_root(jnp.arctan, [3.0], is_traced, max_backtracking_steps=1)
    assert not result.converged
    assert result.point[0] == 3


@parametrize_tracing
def test_backtracking_rejects_a_step_to_nan(is_traced):
    result = find_root(jnp.log, [10.0], is_traced)
    assert result.converged
    assert result.point[0] == pytest.approx(1, rel=1e-14)


@parametrize_tracing
def test_an_equation_without_a_root_does_not_converge(is_traced):
    result = find_root(lambda x: x**2 + 1, [0.7], is_traced)
    assert not result.converged
    assert abs(result.point[0]) < 0.7


def test_a_shortened_step_never_signals_convergence():
    result = Newton(3, 5).solve(
        0.0,
        compute_step=lambda x: 1.0,
        apply_step=lambda x, step, length: x + length * step,
        is_improvement=lambda x, trial: trial - x < 0.2,
        is_converged=lambda x, trial: trial - x < 0.6,
    )
    assert (result.point, result.converged) == (3 / 8, False)


def test_members_of_a_vmap_converge_independently():
    result = jax.vmap(lambda square: find_root(lambda x: x**2 - square, [0.7], True))(
        jnp.array([2.0, -1.0, 1e4])
    )
    np.testing.assert_array_equal(result.converged, [True, False, True])
    np.testing.assert_allclose(result.point[::2, 0], [np.sqrt(2), 100], rtol=1e-14)


def minimize_squares(loop, residual, jacobian, start, damping):
    def take_step(x, matrix, damping):
        return x - np.linalg.solve(matrix.T @ matrix + damping * np.eye(len(x)), matrix.T @ residual(x))

    objective = lambda x: residual(x) @ residual(x)
    return loop.minimize(
        np.array(start), damping, objective=objective, linearize=jacobian, take_step=take_step
    )


def test_levenberg_marquardt_minimizes_the_rosenbrock_function():
    residual = lambda x: np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])
    jacobian = lambda x: np.array([[-20 * x[0], 10], [-1, 0]])
    point, _ = minimize_squares(LevenbergMarquardt(100), residual, jacobian, [-1.2, 1.0], 1e-2)
    np.testing.assert_allclose(point, 1, rtol=1e-10)


def test_levenberg_marquardt_matches_scipy_on_a_fit_with_a_nonzero_residual():
    times = np.linspace(0, 2, 30)
    values = 2 * np.exp(-1.5 * times) + 0.05 * np.random.default_rng(0).standard_normal(30)
    residual = lambda x: x[0] * np.exp(x[1] * times) - values
    jacobian = lambda x: np.exp(x[1] * times)[:, None] * np.column_stack([times**0, x[0] * times])
    point, _ = minimize_squares(LevenbergMarquardt(100), residual, jacobian, [1.0, 0.0], 1.0)
    expected = scipy.optimize.least_squares(residual, [1.0, 0.0], xtol=1e-14, ftol=1e-14, gtol=1e-14).x
    np.testing.assert_allclose(point, expected, rtol=1e-6)


def replay_trials(loop, trials, **options):
    """Minimize f(x) = x from 10 with scripted `trials`. Return the point, the damping and those tried."""
    dampings = []

    def take_step(point, model, damping):
        dampings.append(damping)
        return trials[len(dampings) - 1]

    point, damping = loop.minimize(
        10.0, 1.0, objective=float, linearize=lambda x: None, take_step=take_step, **options
    )
    return point, damping, dampings


@pytest.mark.parametrize(
    ("loop", "trials", "expected"),
    [
        (LevenbergMarquardt(2), [11, np.nan, 9, 8], (8, 6.25, [1, 5, 25, 12.5])),
        (LevenbergMarquardt(3, min_damping=0.4), [9, 8, 7], (7, 0.4, [1, 0.5, 0.4])),
        (LevenbergMarquardt(9, max_rejected_steps=2), [9, 9, 12], (9, 0.5, [1, 0.5, 2.5])),
        (LevenbergMarquardt(9), [9, 11, None], (9, 0.5, [1, 0.5, 2.5])),
    ],
    ids=["rejected steps", "min_damping", "max_rejected_steps", "no step"],
)
def test_damping_schedule(loop, trials, expected):
    assert replay_trials(loop, trials) == expected


def test_only_consecutive_small_decreases_end_the_loop():
    is_small_decrease = lambda before, after: before - after < 0.5
    trials = [9.9, 8, 7.9, 7.8, 1]
    assert replay_trials(LevenbergMarquardt(9), trials, is_small_decrease=is_small_decrease)[0] == 7.8
