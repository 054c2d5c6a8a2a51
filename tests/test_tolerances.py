"""Solves to a tolerance, and the errors that are raised when they do not converge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import practical, trust
from benchmarks.cases import TOLERANCE_CASES, build_poisson_problem
from benchmarks.manufactured import generate_case
from benchmarks.published import build_cube
from tests.helpers import (
    LINE,
    SQUARE,
    assert_solved,
    build_neumann_problem,
    build_screened_problem,
    compute_relative_error,
    evaluate_smooth_solution,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["T1", "T4", "T5", "T6", "T12"])
def test_benchmark_cases_meet_their_tolerance(name):
    problem, exact = TOLERANCE_CASES[name].build_problem()
    assert (
        compute_relative_error(fnm.solve(problem, rtol=TOLERANCE_CASES[name].rtol), exact)
        <= TOLERANCE_CASES[name].rtol
    )


def test_oblique_ridge_directions_in_30d():
    directions = np.random.default_rng(1).standard_normal((2, 30)) / np.sqrt(30)
    problem, exact = build_poisson_problem(
        build_cube(30), lambda x: jnp.sin(3 * directions[0] @ x) + (directions[1] @ x) ** 3
    )
    assert compute_relative_error(fnm.solve(problem, rtol=1e-7), exact) <= 1e-7


def test_variable_projection_halves_the_neuron_count():
    exact = lambda x: jnp.log(2 + x[0] * x[1] + x[2] * x[3] ** 2)
    problem = fnm.Fit(build_cube(4), exact)
    unrefined, refined = (
        fnm.solve(problem, rtol=1e-2, method=fnm.OrthogonalGreedy(refine)) for refine in (None, True)
    )
    assert compute_relative_error(refined, exact) <= 1e-2
    assert 2 * refined.neurons <= unrefined.neurons


@pytest.mark.parametrize("index", range(4))
def test_error_estimate_is_reliable_on_manufactured_cases(index):
    case = generate_case(0, index, dimensions=[1, 2])
    trial = trust.run_trial(case, ["L2", "energy"][index % 2], 1e-4)
    assert trial.successful
    assert not trial.is_false_success
    assert trial.error / 5 <= trial.estimate <= 5 * trial.error + 1e-12


def test_zero_flux_gives_the_solution_of_zero_mean():
    exact = lambda x: evaluate_smooth_solution(x) - evaluate_smooth_solution(1 - x)
    source = lambda x: -jnp.trace(jax.hessian(exact)(x))
    u = fnm.solve(fnm.Elliptic(SQUARE, source, boundary=fnm.Neumann(field=jax.grad(exact))), rtol=1e-9)
    assert compute_relative_error(u, exact) <= 1e-9


def test_an_offset_does_not_reduce_the_relative_error():
    exact = lambda x: 300 + 1e-3 * evaluate_smooth_solution(x)
    assert compute_relative_error(fnm.solve(fnm.Fit(SQUARE, exact), rtol=1e-6), exact) <= 1e-6


@pytest.mark.parametrize("value", [0, 300])
def test_a_constant_solution_succeeds_at_the_rounding_floor(value):
    u = fnm.solve(fnm.Elliptic(SQUARE, boundary=fnm.Dirichlet(value)), rtol=1e-8)
    assert u([0.3, 0.6]) == pytest.approx(value, abs=1e-10)


@pytest.mark.parametrize(
    "feature",
    [lambda r: jnp.exp(-((125 * r) ** 2) / 2), lambda r: jnp.where(r < 1 / 120, 1.0, 0.0)],
    ids=["Gaussian", "indicator"],
)
def test_the_smallest_documented_feature_is_detected(feature):
    target = lambda x: evaluate_smooth_solution(x) + feature(jnp.linalg.norm(x - jnp.array([0.47, 0.55])))
    method = fnm.OrthogonalGreedy(form="residual")
    u = fnm.solve(fnm.Fit(SQUARE, target), rtol=1e-4, neurons=100, method=method, throw=False)
    center = jnp.array([0.47, 0.55])
    assert u.result != fnm.Result.successful or abs(u(center) - target(center)) < 1e-2


def test_a_narrow_peak_adds_gaussians_to_the_ridges():
    exact = lambda x: evaluate_smooth_solution(x) + 1 / (1 + 2000 * jnp.sum((x - 0.4) ** 2))
    u = fnm.solve(fnm.Fit(SQUARE, exact), rtol=1e-5)
    assert set(np.unique(u.parameters[:, 0])) == {0, 1}
    assert compute_relative_error(u, exact) <= 1e-5
    np.testing.assert_allclose(u.derivative([0.41, 0.4]), jax.grad(exact)(jnp.array([0.41, 0.4])), atol=0.05)


@pytest.mark.parametrize(
    ("options", "max_error"),
    [
        ({"dictionary": fnm.ReLU(4)}, 1e-3),
        ({"dictionary": fnm.Tanh() | fnm.Radial()}, 1e-5),
        ({"quadrature": fnm.Gauss(4, 6)}, 1e-5),
    ],
    ids=str,
)
def test_explicit_residual_form(options, max_error):
    problem, method = (
        build_screened_problem(SQUARE, fnm.Dirichlet(evaluate_smooth_solution)),
        fnm.OrthogonalGreedy(form="residual"),
    )
    u = fnm.solve(problem, neurons=96, method=method, **options)
    assert u.neurons <= 96
    assert_solved(u, below=max_error)


def build_two_material_problem(dimension):
    diffusion = lambda x: jnp.where(x[0] < 0.4, 1.0, 100.0)
    boundary = [fnm.Dirichlet(0, where="x0-"), fnm.Neumann(1, where="x0+")]
    exact = lambda x: jnp.minimum(x[0], 0.4) + jnp.maximum(x[0] - 0.4, 0) / 100
    return fnm.Elliptic(build_cube(dimension), diffusion=diffusion, boundary=boundary), exact


@pytest.mark.parametrize("rtol", [1e-2, 1e-4])
def test_a_jump_in_the_weak_form_is_never_a_false_success(rtol):
    problem, exact = build_two_material_problem(1)
    u = fnm.solve(problem, rtol=rtol, method=fnm.OrthogonalGreedy(form="weak"), throw=False)
    assert_solved(u, exact, below=rtol if u.result == fnm.Result.successful else 1e-2)


@pytest.mark.parametrize("dimension", [1, 2])
def test_a_planar_interface_is_detected(dimension):
    problem, exact = build_two_material_problem(dimension)
    assert compute_relative_error(fnm.solve(problem, rtol=1e-8), exact) <= 1e-8


def test_the_residual_form_rejects_a_sinusoidal_interface():
    diffusion = lambda x: jnp.where(x[1] < 0.5 + 0.1 * jnp.sin(5 * x[0]), 1.0, 100.0)
    problem = fnm.Elliptic(SQUARE, 1, diffusion=diffusion, boundary=fnm.Dirichlet(0))
    with pytest.raises(ValueError, match="`diffusion` may jump only"):
        fnm.solve(problem, method=fnm.OrthogonalGreedy(form="residual"))


def test_discontinuous_source():
    exact = lambda x: 0.245 * x[0] - jnp.maximum(x[0] - 0.3, 0) ** 2 / 2
    problem = fnm.Elliptic(LINE, lambda x: jnp.where(x[0] > 0.3, 1.0, 0.0), boundary=fnm.Dirichlet(0))
    assert compute_relative_error(fnm.solve(problem, rtol=1e-8), exact) <= 1e-8


@pytest.mark.parametrize(
    ("options", "result", "message"),
    [
        ({"rtol": 1e-18}, "rounding_reached", "float64"),
        ({"rtol": 1e-12, "neurons": 80}, "width_reached", "Raise `neurons`"),
        ({"rtol": 1e-12, "time_limit": 1e-3}, "time_reached", "`time_limit`"),
    ],
)
def test_convergence_error_has_the_cause_and_the_best_solution(options, result, message):
    with pytest.raises(fnm.ConvergenceError, match=message) as exception_info:
        fnm.solve(build_neumann_problem(LINE if result == "rounding_reached" else SQUARE), **options)
    u = exception_info.value.solution
    assert u.result.name == result
    assert f"{u.error_estimate:.1e}" in str(exception_info.value)
    assert compute_relative_error(u) / 5 < u.error_estimate < 1e-2


def test_float32_meets_a_loose_tolerance_and_is_reported_for_a_tight_one(float32):
    problem, exact = TOLERANCE_CASES["T1"].build_problem()
    assert compute_relative_error(fnm.solve(problem, rtol=1e-4), exact) <= 1e-4
    with pytest.raises(fnm.ConvergenceError, match="jax_enable_x64"):
        fnm.solve(problem, rtol=1e-9)


def test_float32_meets_the_default_tolerance_on_a_cube_a_beam_and_a_ring(float32):
    practical_problems = [
        (case.build_problem(), case.exact) for case in map(practical.PRACTICAL_CASES.get, ["U1", "U10"])
    ]
    for problem, exact in TOLERANCE_CASES["T3"].build_problem(), *practical_problems:
        assert compute_relative_error(fnm.solve(problem), exact) <= 1e-4


def test_variation_below_the_rounding_floor_is_not_accepted_as_a_constant(float32):
    with pytest.raises(fnm.ConvergenceError, match="jax_enable_x64"):
        fnm.solve(fnm.Elliptic(LINE, 2e-4, boundary=fnm.Dirichlet(300)))
    assert fnm.solve(fnm.Elliptic(LINE, 600, reaction=2))(0.5) == pytest.approx(300, rel=1e-5)


def test_the_same_key_gives_bitwise_equal_coefficients():
    first, second = (fnm.solve(build_neumann_problem(SQUARE), rtol=1e-6, key=3) for _ in range(2))
    np.testing.assert_array_equal(first.coefficients, second.coefficients)
