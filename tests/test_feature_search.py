"""The search for small features, without any solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.inputs.intervals import IntervalEvaluation, may_be_sharp
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.problems.features.problem_search import find_small_features

pytestmark = pytest.mark.slow

CENTER = np.array([0.37, 0.58, 0.45, 0.3, 0.6])
MATRIX = np.array([[1.0, -2.0], [0.5, 3.0]])


def build_cube(dimension):
    return fnm.Box([0] * dimension, [1] * dimension)


def compute_squared_distance(x):
    return jnp.sum((x - CENTER[: len(x)]) ** 2)


def is_in_cube(x, side):
    return jnp.all(jnp.abs(x - CENTER[: len(x)]) < side / 2)


def evaluate_peak(x):
    return jnp.exp(-1e8 * compute_squared_distance(x))


BOUNDED_FUNCTIONS = {
    "trigonometric": lambda x: (
        jnp.sin(9 * x[0]) * jnp.cos(7 * x[1]) + jnp.tan(x[0]) + jnp.arctan2(x[1], x[0])
    ),
    "algebraic": lambda x: (x @ x) ** 0.3 / (x[0] - 0.1) + x[1] ** -3 + jnp.sqrt(jnp.abs(x).prod()),
    "contraction": lambda x: x @ MATRIX @ x + jnp.outer(x, x[::-1]).T.cumsum(0).max(),
    "steps": lambda x: (
        jnp.where((x[0] <= x[1]) | ~(x[0] > 0.2), x[0] % 0.3, jnp.floor(4 * x[1])) + x.argmin()
    ),
    "indexing": lambda x: jnp.stack([x[1], x[0], x[1] ** 2])[np.array([2, 0])] * jnp.clip(x, -0.2, 0.4),
    "derivative": lambda x: jax.hessian(lambda y: jnp.tanh(y[0] * y[1]) * jax.nn.softplus(y[0]))(x),
    "scan": lambda x: jax.lax.scan(lambda total, row: (total * x[0] + row @ x, total), 1.0, MATRIX)[1],
}


@pytest.mark.parametrize("name", BOUNDED_FUNCTIONS)
def test_bounds_contain_the_values(name):
    function, rng = BOUNDED_FUNCTIONS[name], np.random.default_rng(0)
    lower = rng.uniform(-1, 1, (2, 512))
    upper = lower + rng.uniform(0, 0.7, lower.shape) ** 2
    points = rng.uniform(lower, upper)
    program = trace_pointwise(function, 2)
    expected = np.moveaxis(jax.jit(jax.vmap(function))(points.T), 0, -1)
    np.testing.assert_allclose(IntervalEvaluation(program, points, points, 8).output.lower, expected, 1e-9)
    bounds = IntervalEvaluation(program, lower, upper, 8).output
    assert (bounds.lower - 1e-12 <= expected).all()
    assert (expected <= bounds.upper + 1e-12).all()


def test_a_trigonometric_polynomial_is_cleared_without_evaluation():
    assert not may_be_sharp(trace_pointwise(lambda x: jnp.sin(np.pi * x).prod() + x[0] ** 3 / 2, 2))


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
def test_a_small_cube_is_located_exactly(dimension):
    source = lambda x: jnp.where(is_in_cube(x, 1e-4), 1e4, 0.0)
    (feature,) = find_small_features(fnm.Elliptic(build_cube(dimension), source))
    np.testing.assert_allclose(feature.region.lower, CENTER[:dimension] - 5e-5, rtol=1e-13)
    np.testing.assert_allclose(feature.region.upper, CENTER[:dimension] + 5e-5, rtol=1e-13)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_small_ball_is_located_exactly(dimension):
    diffusion = lambda x: 2 + jnp.sin(x[0]) + (compute_squared_distance(x) < 1e-6)
    (feature,) = find_small_features(fnm.Elliptic(build_cube(dimension), diffusion=diffusion))
    assert feature.name == "diffusion"
    assert feature.region.radius == pytest.approx(1e-3, rel=1e-10)


PEAKS = {
    "gaussian": lambda x: 1 + evaluate_peak(x),
    "weak": lambda x: 100 * jnp.sin(5 * x[0]) + evaluate_peak(x),
    "expanded": lambda x: jnp.exp(-1e6 * (x @ x - 2 * CENTER[:2] @ x + CENTER[:2] @ CENTER[:2])),
    "hat": lambda x: jnp.maximum(0, 1 - 1e4 * jnp.linalg.norm(x - CENTER[:2])),
    "rational": lambda x: 1 / (1 + 1e8 * compute_squared_distance(x)) ** 2,
    "sigmoid": lambda x: jax.nn.sigmoid(1e5 * (1e-3 - jnp.linalg.norm(x - CENTER[:2]))),
    "laplacian": lambda x: jnp.trace(jax.hessian(lambda y: jnp.sin(3 * y[0]) + evaluate_peak(y))(x)),
    "python": lambda x: 1.0 if np.all(np.abs(x - CENTER[:2]) < 1 / 400) else 0.0,
    "numpy": lambda x: 1 + np.exp(-1e6 * ((x[0] - 0.37) ** 2 + (x[1] - 0.58) ** 2)),
    "piecewise": fnm.Piecewise([(fnm.Ball([0.4, 0.6], 0.2), evaluate_peak)], 0),
}


@pytest.mark.parametrize("name", PEAKS)
def test_a_peak_is_found(name):
    (feature,) = find_small_features(fnm.Elliptic(build_cube(2), PEAKS[name]))
    assert feature.is_compact
    assert np.linalg.norm(feature.center - CENTER[:2]) < feature.widths.min() / 2


def test_each_of_several_peaks_is_found():
    centers = np.random.default_rng(0).random((12, 2))
    centers[0] = 0.5  # a sample point of the search
    source = lambda x: jnp.exp(-1e8 * jnp.sum((x[None] - centers) ** 2, axis=1)).sum()
    features = find_small_features(fnm.Elliptic(build_cube(2), source))
    located = np.array([feature.center for feature in features])
    np.testing.assert_allclose(np.sort(located, axis=0), np.sort(centers, axis=0), atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x[0] < 0.37, 1, jnp.where(x[0] < 0.37001, 1e-5, 1)),
        lambda x: 3 + jnp.tanh(1e6 * (x[0] - 0.3)) - jnp.tanh(1e6 * (x[0] - 0.3001)),
        lambda x: jnp.where(jnp.abs(x[0] + 0.3 * x[1] - 0.5) < 1e-5, 1e-5, 1),
        lambda x: jnp.where(jnp.abs(compute_squared_distance(x) - 0.05) < 1e-5, 1e-5, 1),
    ],
    ids=["nested", "smooth", "oblique", "ring"],
)
def test_a_film_is_found_and_is_not_compact(function):
    features = find_small_features(fnm.Elliptic(build_cube(2), diffusion=function))
    assert features
    assert not any(feature.is_compact for feature in features)


ROLES = {
    "reaction": lambda: fnm.Elliptic(build_cube(2), reaction=evaluate_peak),
    "advection": lambda: fnm.Elliptic(build_cube(2), advection=lambda x: x * evaluate_peak(x)),
    "target": lambda: fnm.Fit(fnm.Ball([0, 0], 1) - fnm.Ball([0, 0], 0.2), evaluate_peak),
    "density": lambda: fnm.Energy(build_cube(2), lambda x, u, du: du @ du / 2 - evaluate_peak(x) * u),
    "value": lambda: fnm.Elliptic(fnm.Box([0, 0], [1, 0.58]), boundary=fnm.Dirichlet(evaluate_peak)),
    "coefficient": lambda: fnm.Elliptic(fnm.Box([0.37, 0], [1, 1]), boundary=fnm.Robin(evaluate_peak)),
    "flux": lambda: fnm.Elliptic(
        fnm.Box([0, 0, 0], [1, 1, 0.45]),
        boundary=fnm.Neumann(fnm.Piecewise([(fnm.Box(CENTER[:3] - 1e-3, CENTER[:3] + 1e-3), 1)], 0)),
    ),
    "where": lambda: fnm.Elliptic(
        fnm.Ball([0, 0, 0], np.linalg.norm(CENTER[:3])),
        boundary=fnm.Dirichlet(1, where=lambda x: compute_squared_distance(x) < 1e-6),
    ),
}


@pytest.mark.parametrize("name", ROLES)
def test_every_argument_is_searched(name):
    problem = ROLES[name]()
    problem.validate_boundary()
    (feature,) = find_small_features(problem)
    assert feature.name == name
    np.testing.assert_allclose(feature.center, CENTER[: len(feature.center)], atol=1e-3)


VISIBLE_DATA = {
    "large ball": lambda x: 1 + x[0] + (compute_squared_distance(x) < 0.1),
    "wide peak": lambda x: jnp.exp(-200 * compute_squared_distance(x)),
    "pole": lambda x: compute_squared_distance(x) ** -0.25,
    "kink": lambda x: jnp.abs(x[0] - 0.6 * x[1]),
    "rounding noise": lambda x: jnp.trace(jax.hessian(lambda y: jnp.log(y @ y))(x)),
    "exterior peak": lambda x: evaluate_peak(x - 1),
    "python": lambda x: 1.0 if x[0] + x[1] < 0.7 else 0.0,
}


@pytest.mark.parametrize("name", VISIBLE_DATA)
def test_visible_data_has_no_feature(name):
    assert not find_small_features(fnm.Elliptic(build_cube(2), VISIBLE_DATA[name]))


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_tolerance_of_a_predicate_is_no_feature(dimension):
    boundary = fnm.Dirichlet(0, where=lambda x: jnp.isclose(x[0], 1))
    assert not find_small_features(fnm.Elliptic(build_cube(dimension), boundary=boundary))


INDIRECT_PEAKS = {
    "cond": lambda x: jax.lax.cond(compute_squared_distance(x) < 1e-10, lambda: 2.0, lambda: 1.0),
    "scatter": lambda x: evaluate_peak(jnp.zeros(2).at[np.arange(2)].add(x)),
    "interpolation": lambda x: jnp.interp(x[0], np.arange(3.0), np.ones(3)) + evaluate_peak(x),
}


@pytest.mark.parametrize("name", INDIRECT_PEAKS)
def test_a_peak_is_found_beside_a_primitive_that_has_no_interval_rule(name):
    (feature,) = find_small_features(fnm.Elliptic(build_cube(2), INDIRECT_PEAKS[name]))
    np.testing.assert_allclose(feature.center, CENTER[:2], atol=1e-4)
