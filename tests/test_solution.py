import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from tests.helpers import LINE, SQUARE, build_neumann_problem, evaluate_smooth_solution, sample_test_points

SOLVE_OPTIONS = {"neurons": 64, "dictionary": fnm.ReLU(3)}


@pytest.fixture(scope="module")
def u():
    return fnm.solve(build_neumann_problem(SQUARE), **SOLVE_OPTIONS)


def test_output_shapes(u):
    chex.assert_shape([u([0.5, 0.5]), u(np.zeros((3, 4, 2))), u(np.zeros((0, 2)))], [(), (3, 4), (0,)])
    chex.assert_shape([u.derivative(np.zeros((3, 2)), order) for order in (1, 2)], [(3, 2), (3, 2, 2)])
    chex.assert_shape([u.coefficients, u.parameters], [(64,), (64, 3)])


def test_output_shapes_in_one_dimension():
    u = fnm.solve(build_neumann_problem(LINE), **SOLVE_OPTIONS)
    chex.assert_shape([u(0.5), u([0.5]), u(np.zeros(4)), u(np.zeros((4, 1)))], [(), (), (4,), (4,)])
    assert u.derivative(0.5) == pytest.approx(
        float(jax.grad(evaluate_smooth_solution)(jnp.array([0.5]))[0]), rel=1e-4
    )


def test_parameters_and_coefficients_reproduce_the_values(u):
    points = sample_test_points(SQUARE, 5)
    preactivations = (points - SQUARE.center) / SQUARE.scale @ u.parameters[:, :-1].T + u.parameters[
        None, :, -1
    ]
    np.testing.assert_allclose(np.maximum(preactivations, 0) ** 3 @ u.coefficients, u(points), rtol=1e-9)


def test_autodiff_agrees_with_derivative(u):
    points = sample_test_points(SQUARE, 5)
    chex.assert_trees_all_close(jax.jit(jax.vmap(jax.grad(u)))(points), u.derivative(points), atol=1e-9)
    chex.assert_trees_all_close(jax.hessian(u)(points[0]), u.derivative(points[0], 2), atol=1e-9)
    chex.assert_trees_all_close(
        u.derivative(points), jax.vmap(jax.grad(evaluate_smooth_solution))(points), atol=1e-2
    )


def test_nan_coordinates_give_nan(u):
    assert np.isnan(u([np.nan, 0.5]))


def test_error_in_each_norm(u):
    perturbed = lambda x: u(x) + x[0] ** 2
    expected_squared_errors = {
        "L2": 1 / 5,
        "H1": 1 / 5 + 4 / 3,
        "H2": 1 / 5 + 4 / 3 + 4,
        "energy": 1 / 5 + 4 / 3,
    }
    for norm, expected_squared_error in expected_squared_errors.items():
        assert u.error(perturbed, norm) == pytest.approx(expected_squared_error**0.5)


def test_history_is_monotone(u):
    history = u.history
    assert (np.diff(history.neurons) > 0).all()
    assert (np.diff(history.energy) < 0).all()
    assert history.energy[-1] == pytest.approx(u.problem.energy(evaluate_smooth_solution), rel=1e-4)
    assert history.at(32).neurons == 32
    assert history.at(32).error_estimate > u.error_estimate


def test_the_same_key_gives_bitwise_equal_solutions(u):
    same_key = fnm.solve(build_neumann_problem(SQUARE), key=jax.random.key(0), **SOLVE_OPTIONS)
    other_key = fnm.solve(build_neumann_problem(SQUARE), key=jax.random.key(1), **SOLVE_OPTIONS)
    chex.assert_trees_all_equal((same_key.coefficients, same_key.parameters), (u.coefficients, u.parameters))
    assert not np.array_equal(other_key.parameters, u.parameters)


def test_new_data_does_not_recompile_the_greedy_loop(u, caplog):
    with jax.log_compiles():
        fnm.solve(build_neumann_problem(SQUARE, lambda x: jnp.cos(x[0] - x[1])), **SOLVE_OPTIONS)
    assert "Compiling" in caplog.text
    assert "run_rounds" not in caplog.text


def test_numpy_false_disables_refinement():
    assert fnm.OrthogonalGreedy(refine=np.False_).refine is False


def test_flux_at_one_of_two_endpoints_with_equal_dirichlet_values():
    problem = fnm.Elliptic(
        LINE, lambda x: jnp.sin(3 * np.pi * x[0]), diffusion=0.5, boundary=fnm.Dirichlet(0)
    )
    assert fnm.solve(problem).flux("x0-") == pytest.approx(-1 / (3 * np.pi), rel=1e-6)
