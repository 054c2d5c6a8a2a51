"""Eigenproblems and time-dependent problems on the dictionary of products, against closed forms."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.products import build_exit_time_problem, build_oscillator_problem, compute_survival
from benchmarks.published import build_cube
from fnm_jax.discretization.separable.options import FORMULATION, SeparableOptions
from fnm_jax.linalg.trains.networks import extract_function
from fnm_jax.solvers import eigenproblem, product_sequences
from tests.test_products import CUBE, PRODUCT, ZERO, assert_accurate

pytestmark = pytest.mark.slow


def test_the_ground_state_of_coupled_oscillators():
    problem, frequencies = build_oscillator_problem(4)
    pairs = fnm.solve_eigenproblem(problem, 1, rtol=1e-6)
    error = abs(pairs.values[0] / frequencies.sum() - 1)
    assert pairs.functions[0].stats["formulation"] == FORMULATION
    assert error <= pairs.error_estimate <= min(1e-6, 5 * error)


def test_multiple_and_zero_eigenvalues_with_orthonormal_functions():
    lengths = np.array([1, 0.6, 2, 2, 1.5])
    pairs = fnm.solve_eigenproblem(fnm.Elliptic(fnm.Box(0 * lengths, lengths)), 5, mass=2, rtol=1e-7)
    expected = np.pi**2 / 2 * np.array([0, 1 / 4, 1 / 4, 1 / 2.25, 1 / 2])
    np.testing.assert_allclose(pairs.values, expected, rtol=1e-7, atol=1e-9)
    functions = [extract_function(u.network) for u in pairs.functions]
    distances = [[first.subtract(second).compute_norm() for first in functions] for second in functions]
    np.testing.assert_allclose(lengths.prod() * np.square(distances), 1 - np.eye(5), atol=1e-6)


def test_a_cuboid_is_solved_by_products_and_by_collocation_if_they_miss(monkeypatch):
    lengths = np.array([1, 1.3, 0.8])
    problem = fnm.Elliptic(fnm.Box(0 * lengths, lengths), boundary=ZERO)
    pairs = fnm.solve_eigenproblem(problem, 2, rtol=1e-8)
    assert pairs.functions[0].stats["formulation"] == FORMULATION
    np.testing.assert_allclose(pairs.values, np.pi**2 * ([[1, 1, 1], [1, 4, 1]] @ lengths**-2), rtol=1e-8)
    monkeypatch.setattr(product_sequences, "AUTOMATIC_OPTIONS", SeparableOptions(max_rank=1))
    monkeypatch.setattr(eigenproblem, "_solve_concretely", lambda *_: "collocation")
    coupled = fnm.Elliptic(problem.domain, reaction=lambda x: 300 * x[0] * x[1], boundary=ZERO)
    assert fnm.solve_eigenproblem(coupled, 1, rtol=1e-8) == "collocation"


def test_a_variable_mass():
    # On (1, e), −u″ = λu/x² has the eigenvalues ¼ + k²π². The other axes have natural conditions.
    problem = fnm.Elliptic(fnm.Box([1, 0], [np.e, 0.1]), boundary=fnm.Dirichlet(0, where=["x0-", "x0+"]))
    pairs = fnm.solve_eigenproblem(problem, 2, mass=lambda x: x[0] ** -2, rtol=1e-8, dictionary=PRODUCT)
    np.testing.assert_allclose(pairs.values, 0.25 + np.pi**2 * np.array([1, 4]), rtol=1e-8)


def test_the_heat_equation_from_incompatible_data():
    problem = fnm.Elliptic(build_cube(8, -1), boundary=ZERO)
    trajectory = fnm.solve_transient(problem, 1, [1, 1.05, 1.5], rtol=1e-5)
    assert_accurate(trajectory.at(1.05), functools.partial(compute_survival, 0.05), 1e-5, max_overestimate=3)
    assert_accurate(trajectory.at(1.5), functools.partial(compute_survival, 0.5), 1e-5)
    point = np.full((1, 8), 0.3)
    between = extract_function(trajectory.at(1.1).network).evaluate(point)
    np.testing.assert_allclose(between, compute_survival(0.1, point), rtol=1e-4)


def test_a_source_in_time_has_an_accurate_center():
    u = fnm.solve_transient(build_exit_time_problem(30), 0, [0, 0.2], rtol=1e-2).at(0.2)
    times, center = np.linspace(0.001, 0.199, 100), np.zeros((1, 30))
    expected = 0.2 * np.mean([compute_survival(time, center) for time in times])
    assert extract_function(u.network).evaluate(center) == pytest.approx(expected, rel=2e-2)


def test_a_rank_limit_in_time_is_no_false_success():
    problem = fnm.Elliptic(CUBE, 1, boundary=ZERO)
    with pytest.raises(fnm.ConvergenceError):
        fnm.solve_transient(problem, 0, [0, 0.1], rtol=1e-3, neurons=1)


def test_a_source_and_boundary_values_in_time():
    boundary = [fnm.Dirichlet(2, where="x0-"), fnm.Dirichlet(3, where="x0+")]
    problem = fnm.Elliptic(CUBE, lambda x: np.pi**2 * jnp.sin(np.pi * x[0]), boundary=boundary)
    trajectory = fnm.solve_transient(problem, lambda x: 2 + x[0], [0, 0.2], mass=2, rtol=1e-6)
    expected = lambda x: 2 + x[:, 0] + np.sin(np.pi * x[:, 0]) * (1 - np.exp(-0.1 * np.pi**2))
    assert_accurate(trajectory.at(0.2), expected, 1e-6)


def test_advection_and_a_variable_mass_in_time():
    # u = exp(x₀) v turns uₜ − Δu + 2∂₀u = 0 into vₜ − Δv + v = 0. The mass multiplies the whole equation.
    mass = lambda x: 2 + x[0] * x[1]
    advection = lambda x: jnp.array([2 * mass(x) + x[1], x[0]])
    problem = fnm.Elliptic(build_cube(2, -1), diffusion=mass, advection=advection, boundary=ZERO)
    options = {"mass": mass, "rtol": 1e-4, "dictionary": PRODUCT}
    trajectory = fnm.solve_transient(problem, lambda x: jnp.exp(x[0]), [0, 0.1, 0.3], **options)
    for time in 0.1, 0.3:
        expected = lambda x, time=time: np.exp(x[:, 0] - time) * compute_survival(time, x)
        assert_accurate(trajectory.at(time), expected, 1e-4)


@pytest.mark.parametrize(
    ("message", "solve"),
    [
        ("`shift`", functools.partial(fnm.solve_eigenproblem, shift=50.0)),
        (
            "`initial_velocity`",
            functools.partial(fnm.solve_transient, initial=1, times=[0, 1], initial_velocity=0),
        ),
    ],
)
def test_unsupported_options_are_refused(message, solve):
    with pytest.raises(ValueError, match=message):
        solve(fnm.Elliptic(CUBE, boundary=ZERO), dictionary=PRODUCT)
