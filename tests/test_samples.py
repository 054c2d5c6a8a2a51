"""Problems on `Samples`. Most tests use four dimensions and a small width, to share compiled kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.committor import build_committor_problem
from fnm_jax import Samples

pytestmark = pytest.mark.slow

NORMAL_POINTS = np.random.default_rng(0).standard_normal((5000, 4))
TEST_POINTS = np.random.default_rng(1).standard_normal((5000, 4))
SMALL_SAMPLES = Samples(NORMAL_POINTS[:200])
LEFT_CONDITION = fnm.Dirichlet(0, where=lambda x: x[0] < 0)


def measure_relative_error(u, exact, points):
    expected = np.asarray(jax.vmap(exact)(points))
    return np.sqrt(np.mean((np.asarray(u(points)) - expected) ** 2)) / expected.std()


def assert_error_and_estimate(u, error, max_error):
    assert error < max_error
    assert error / 3 < u.error_estimate < 3 * error


def test_committor_meets_its_tolerance_on_independent_samples():
    problem, exact = build_committor_problem(4, 16000, 0)
    points = problem.domain.points
    u = fnm.solve(fnm.Elliptic(Samples(points[:8000]), boundary=problem.boundary), rtol=3e-2)
    assert_error_and_estimate(u, measure_relative_error(u, exact, points[8000:]), max_error=3e-2)


def test_noise_of_correlated_samples_depends_on_group_count_and_is_reported():
    problem, exact = build_committor_problem(4, 8000, 1)
    points, groups = problem.domain.points, np.repeat(np.arange(800), 10)
    correlated_points = points[groups] + 1e-3 * np.random.default_rng(2).standard_normal(points.shape)
    with pytest.raises(fnm.ConvergenceError, match="More samples are needed") as exception_info:
        fnm.solve(
            fnm.Elliptic(Samples(correlated_points, groups=groups), boundary=problem.boundary),
            rtol=2e-2,
            neurons=8,
        )
    u = exception_info.value.solution
    assert_error_and_estimate(u, measure_relative_error(u, exact, points[800:]), max_error=0.15)


def test_importance_weights_and_matrix_diffusion_define_the_operator():
    """The samples are reweighted to a standard normal density, and their columns are badly scaled."""
    units, wide_points = np.array([1e-5, 1e3, 1, 1]), 1.3 * NORMAL_POINTS
    samples = Samples(
        wide_points * units, weights=np.exp((NORMAL_POINTS**2 - wide_points**2).sum(axis=1) / 2)
    )
    project_point = lambda x: (x[0] / units[0] + x[1] / units[1]) / np.sqrt(2)
    exact = lambda x: 300 + jnp.sin(project_point(x))
    source = lambda x: 2 * exact(x) + jnp.sin(project_point(x)) + project_point(x) * jnp.cos(project_point(x))
    u = fnm.solve(fnm.Elliptic(samples, source, diffusion=np.diag(units**2), reaction=2), rtol=5e-2)
    assert_error_and_estimate(u, measure_relative_error(u, exact, TEST_POINTS * units), max_error=5e-2)


def test_pure_neumann_solution_has_mean_zero_and_energy_norm_measures_gradients():
    """The equation is −∇·(aρ∇u) / ρ = f for a = 2 + sin x₁ and u = x₀."""
    diffusion = lambda x: 2 + jnp.sin(x[1])
    problem = fnm.Elliptic(Samples(NORMAL_POINTS), lambda x: diffusion(x) * x[0], diffusion=diffusion)
    u = fnm.solve(problem, rtol=0.15, norm="energy")
    assert abs(np.mean(u(NORMAL_POINTS))) < 1e-10
    squared_errors = ((u.derivative(TEST_POINTS) - np.eye(1, 4)) ** 2).sum(axis=1)
    assert_error_and_estimate(
        u, np.sqrt(np.average(squared_errors, weights=2 + np.sin(TEST_POINTS[:, 1]))), max_error=0.1
    )


def test_regression_filters_noise_and_estimates_prediction_error():
    exact = lambda x: jnp.tanh(x[0] + x[1])
    noise_free_y = np.asarray(jax.vmap(exact)(NORMAL_POINTS[:1200]))
    y = noise_free_y + 0.3 * np.random.default_rng(3).standard_normal(1200)
    # Add a constant column, a linearly dependent column, and an outlier of zero weight.
    add_columns = lambda x: np.column_stack([x, np.full(len(x), 7), x[:, 0] - x[:, 2]])
    y[0], weights = 1e9, np.arange(1200) > 0
    problem = fnm.Fit.samples(add_columns(NORMAL_POINTS[:1200]).tolist(), y, weights)
    u = fnm.solve(problem)
    assert np.std(u(add_columns(TEST_POINTS)) - jax.vmap(exact)(TEST_POINTS)) < 0.06
    assert (
        u.error_estimate == u.history.error_estimate.min() == pytest.approx(0.3 / noise_free_y.std(), rel=0.2)
    )
    with pytest.raises(fnm.ConvergenceError, match="noise in `y`"):
        fnm.solve(problem, rtol=0.1)


def test_fit_finds_active_subspace_and_respects_options():
    target = lambda x: jnp.sin(x[0] + x[3]) * x[1]
    problem = fnm.Fit(Samples(NORMAL_POINTS[:1200].clip(-2, 2).astype(np.float32)), target)
    u = fnm.solve(problem, rtol=1e-2)
    assert_error_and_estimate(u, measure_relative_error(u, target, TEST_POINTS.clip(-2, 2)), max_error=1e-2)
    first, repeated, other = (fnm.solve(problem, neurons=6, keep="last", key=key) for key in (1, 1, 2))
    assert first.neurons == 6
    assert fnm.solve(problem, neurons=1).error_estimate == pytest.approx(1, rel=0.3)
    assert (first.parameters == repeated.parameters).all() and (first.parameters != other.parameters).any()
    assert fnm.solve(problem, rtol=1e-9, time_limit=1e-3, throw=False).result == fnm.Result.time_reached


def test_stats_report_formulation_and_training_sample_count():
    u = fnm.solve(fnm.Fit(Samples(NORMAL_POINTS[:1200]), lambda x: jnp.tanh(x[0])), neurons=8)
    assert (u.stats["formulation"], u.stats["points"], u.stats["steps"]) == ("empirical risk", 960, 2)


def test_relu_directions_have_unit_norm():
    target = lambda x: jnp.maximum(0, x[0] - x[1] - 0.5) ** 2
    u = fnm.solve(fnm.Fit(Samples(NORMAL_POINTS[:1200]), target), neurons=4, dictionary=fnm.ReLU(2))
    assert measure_relative_error(u, target, TEST_POINTS) < 1e-3
    np.testing.assert_allclose(np.linalg.norm(u.parameters[1:, :-1], axis=1), 1)


def test_constant_solution_succeeds():
    u = fnm.solve(fnm.Elliptic(SMALL_SAMPLES, boundary=fnm.Dirichlet(0.3, where=lambda x: x[0] < 0)))
    np.testing.assert_allclose(u(TEST_POINTS), 0.3)


def test_equal_rows_share_a_group_without_merging_their_groups():
    samples = Samples([[0, 1], [2, 3], [-0.0, 1], [4, 5], [6, 7]], [1, 1, 1, 1, 0], list("aabbc"))
    assert samples.groups.tolist() == [0, 0, 0, 1]
    assert Samples(jnp.array([5, 6, 5])).groups.tolist() == [0, 1, 0]
    assert samples.contains([[4, 5], [6, 7]]).tolist() == [True, False]


def solve_on_small_samples(*source, **options):
    return fnm.solve(fnm.Elliptic(SMALL_SAMPLES, *source, **options))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("`points` must be finite, but row 1", lambda: Samples([[0, 1], [np.nan, 2]])),
        ("`points` must have shape", lambda: Samples(np.zeros((3, 2, 2)))),
        ("`points` must have at least two different", lambda: Samples([[1, 2], [1, 2]])),
        ("`weights` must be zero or positive", lambda: Samples([1, 2], [1, -1])),
        ("`groups` must have one entry", lambda: Samples([1, 2], groups=[0])),
        ("`groups` must tell at least two", lambda: Samples([1, 2], groups=[0, 0])),
        ("`y` must have one entry", lambda: fnm.Fit.samples([1, 2], [[1, 2], [3, 4]])),
        ("takes no `-`", lambda: Samples([1, 2]) - fnm.Interval(0, 1)),
        ("cannot contain Neumann", lambda: solve_on_small_samples(boundary=fnm.Neumann(1))),
        ("`where` must be a predicate", lambda: solve_on_small_samples(boundary=fnm.Dirichlet(0))),
        (
            "selects no sample",
            lambda: solve_on_small_samples(boundary=fnm.Dirichlet(0, where=lambda x: x[0] > 9)),
        ),
        ("an earlier condition", lambda: solve_on_small_samples(boundary=[LEFT_CONDITION, LEFT_CONDITION])),
        (
            "`penalty`",
            lambda: solve_on_small_samples(boundary=fnm.Dirichlet(where=LEFT_CONDITION.where, penalty=1)),
        ),
        ("of order 4", lambda: solve_on_small_samples(order=4)),
        ("`advection`", lambda: solve_on_small_samples(advection=[1, 0, 0, 0])),
        ("`reaction` must be zero or positive", lambda: solve_on_small_samples(reaction=-1)),
        ("no solution.*compatibility condition", lambda: solve_on_small_samples(1)),
        ("`quadrature`", lambda: fnm.solve(fnm.Fit(SMALL_SAMPLES, 1), quadrature=fnm.Sobol(64))),
        ("`method`", lambda: fnm.solve(fnm.Fit(SMALL_SAMPLES, 1), method=fnm.RelaxedGreedy())),
        ("`dictionary`", lambda: fnm.solve(fnm.Fit(SMALL_SAMPLES, 1), dictionary=fnm.Radial())),
    ],
)
def test_invalid_input_raises_value_error_with_cause(message, call):
    with pytest.raises(ValueError, match=message):
        call()
