"""Solves whose data has a feature that falls between uniform points."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import trust
from benchmarks.manufactured_features import generate_feature_case
from benchmarks.manufactured_shapes import generate_shape_case
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.strong_form.analysis import analyze_strong_form

pytestmark = pytest.mark.slow

CENTER = np.array([0.37, 0.58, 0.45, 0.3])
SQUARE = fnm.Box([0, 0], [1, 1])
CUBE = fnm.Box([0, 0, 0], [1, 1, 1])
ZERO = fnm.Dirichlet(0)


def is_in_cube(x, side):
    return jnp.all(jnp.abs(x - CENTER[: len(x)]) < side / 2)


def evaluate_gaussian(x, deviation=1 / 800):
    """Evaluate a Gaussian whose integral is 1 in 2D."""
    squared_distance = jnp.sum((x - CENTER[: len(x)]) ** 2)
    return jnp.exp(-squared_distance / (2 * deviation**2)) / (2 * np.pi * deviation**2)


def test_a_small_square_source():
    source = lambda x: jnp.where(is_in_cube(x, 1 / 200), 200.0**2, 0.0)
    u = fnm.solve(fnm.Elliptic(SQUARE, source, boundary=ZERO))
    assert u([0.5, 0.5]) == pytest.approx(0.2010, abs=1e-4)


def test_a_small_cubic_source():
    source = lambda x: jnp.where(is_in_cube(x, 1 / 40), 40.0**3, 0.0)
    u = fnm.solve(fnm.Elliptic(CUBE, source, boundary=ZERO), rtol=3e-2)
    assert u([0.5, 0.5, 0.5]) == pytest.approx(0.35641, rel=1e-3)


@pytest.mark.parametrize("options", [{"rtol": 1e-4}, {"neurons": 512}], ids=["rtol", "neurons"])
def test_a_narrow_gaussian_source(options):
    u = fnm.solve(fnm.Elliptic(SQUARE, lambda x: 1 + evaluate_gaussian(x), boundary=ZERO), **options)
    assert u([0.5, 0.5]) == pytest.approx(0.2746, abs=2e-4)


def test_a_narrow_sink_absorbs_what_the_greens_function_predicts():
    u = fnm.solve(fnm.Elliptic(SQUARE, 1, reaction=evaluate_gaussian, boundary=ZERO))
    points = CENTER[:2] + np.random.default_rng(0).standard_normal((4096, 2)) / 800
    absorbed_power = float(np.mean(u(points)))
    # Without the sink the value is 0.07367, and a unit source at CENTER adds 0.20096.
    assert u([0.5, 0.5]) == pytest.approx(0.07367 - 0.20096 * absorbed_power, abs=5e-5)
    assert absorbed_power > 0.03


def test_a_thin_film():
    diffusion = lambda x: jnp.where((x[0] > 0.37) & (x[0] < 0.37 + 1e-5), 1e-5, 1.0)
    boundary = [fnm.Dirichlet(1, where="x0-"), fnm.Dirichlet(0, where="x0+")]
    u = fnm.solve(fnm.Elliptic(SQUARE, diffusion=diffusion, boundary=boundary))
    assert u([0.5, 0.5]) == pytest.approx(0.25, abs=1e-4)


def test_a_heated_patch_on_a_cube():
    heater = fnm.Neumann(50.0**2, where=lambda x: is_in_cube(x[:2], 1 / 50) & (x[2] > 0.5))
    u = fnm.solve(fnm.Elliptic(CUBE, boundary=[fnm.Dirichlet(0, where="x2-"), heater]), rtol=1e-2)
    bottom_points = np.random.default_rng(0).random((4096, 3)) * [[1, 1, 0]]
    assert -float(u.derivative(bottom_points)[:, 2].mean()) == pytest.approx(-1, abs=2e-2)


def test_a_dirichlet_patch_on_a_cube():
    electrode = fnm.Dirichlet(1, where=lambda x: is_in_cube(x[:2], 1 / 50) & (x[2] > 0.5))
    u = fnm.solve(fnm.Elliptic(CUBE, boundary=[fnm.Dirichlet(0, where="x2-"), electrode]), rtol=1e-2)
    assert u([*CENTER[:2], 1]) == pytest.approx(1, abs=1e-2)
    # The flux into a half space is 2π · 0.3668 · the side. The cube's walls add a few percent.
    assert u([0.5, 0.5, 0.5]) == pytest.approx(np.pi * 0.3668 / 50, rel=5e-2)


def test_a_small_source_enters_the_compatibility_condition():
    with pytest.raises(ValueError, match="compatibility condition"):
        fnm.solve(fnm.Elliptic(SQUARE, lambda x: evaluate_gaussian(x, 1e-4)))


def test_the_weak_form_names_a_feature_that_it_misses():
    problem = fnm.Elliptic(fnm.Interval(0, 1), lambda x: 1 + evaluate_gaussian(x, 1e-6), boundary=ZERO)
    message = r"`source` has a feature of width .* at x = \[0.3[67]\d*\]"
    with pytest.raises(fnm.ConvergenceError, match=message) as error:
        fnm.solve(problem, neurons=8, method=fnm.OrthogonalGreedy(form="weak"))
    assert error.value.solution.result != fnm.Result.successful
    assert error.value.solution.error_estimate >= 1


def test_a_feature_in_four_dimensions_is_named():
    problem = fnm.Fit(fnm.Box([0] * 4, [1] * 4), lambda x: x[0] + evaluate_gaussian(x, 1e-3))
    with pytest.raises(fnm.ConvergenceError, match="`target` has a feature"):
        fnm.solve(problem, rtol=1e-2, method=fnm.OrthogonalGreedy())


def test_a_traced_solve_refuses_a_peak():
    solve = lambda value: fnm.solve(fnm.Elliptic(SQUARE, evaluate_gaussian, boundary=fnm.Dirichlet(value)))
    with pytest.raises(ValueError, match="`source` has a feature"):
        jax.eval_shape(lambda value: solve(value).error_estimate, 1.0)


@pytest.mark.parametrize("index", range(3))
def test_trust(index):
    trial = trust.run_trial(generate_feature_case(0, index), "L2", 1e-2)
    assert trial.successful
    assert not trial.is_false_success


@pytest.mark.parametrize(
    "build_source",
    [
        lambda p: lambda x: p[0] * jnp.where(is_in_cube(x, 1 / 200), 1.0, 0.0),
        lambda p: lambda x: evaluate_gaussian(x - p + CENTER[:2]),
    ],
    ids=["traced amplitude", "traced position"],
)
def test_a_small_feature_in_traced_data_is_refused(build_source):
    solve = lambda p: fnm.solve(fnm.Elliptic(SQUARE, build_source(p), boundary=ZERO))([0.5, 0.5])
    with pytest.raises(ValueError, match="`source` depends on traced values and has a feature of width"):
        jax.jit(solve)(CENTER[:2])


def test_a_batch_resolves_a_feature_whose_width_is_a_parameter():
    build_problem = lambda width: fnm.Elliptic(SQUARE, lambda x: evaluate_gaussian(x, width), boundary=ZERO)
    batch = fnm.solve_batch(build_problem, np.array([1 / 400, 1 / 800]), rtol=1e-3)
    np.testing.assert_allclose(batch([0.5, 0.5]), 0.2010, atol=3e-4)


def test_an_inclusion_that_a_hole_cuts_is_a_subdomain():
    analysis = analyze_strong_form(generate_shape_case(11, 42).problem, np.inf, True, 1e-4)
    assert "diffusion" in [feature.name for feature in analysis.enclosed_features]
    assert analysis.has_interfaces


def test_a_named_remainder_of_a_masked_shape_is_a_feature():
    cells = [[0, *np.cumsum(steps)] for steps in itertools.permutations([1, 2, 4])]
    dented = fnm.Mesh(list(np.ndindex(2, 2, 2)), cells) - fnm.Ball([0.4, 0.5, 2.9999], 2, name="dent")
    (feature,) = find_small_features(fnm.Elliptic(dented, boundary=fnm.Dirichlet(1, where="dent")))
    np.testing.assert_allclose(feature.center, [0.4, 0.5, 1], atol=0.02)
    assert feature.is_hidden
    assert feature.is_compact
