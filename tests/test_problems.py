"""Each problem type and boundary condition, in the weak form, against an independent reference solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.published import build_cube, build_laplacian
from tests.helpers import (
    LINE,
    SQUARE,
    assert_solved,
    build_neumann_problem,
    build_screened_problem,
    evaluate_smooth_solution,
)

pytestmark = pytest.mark.slow

gradient = jax.grad(evaluate_smooth_solution)


def solve_with_relu(problem, neurons=64):
    return fnm.solve(problem, neurons=neurons, dictionary=fnm.ReLU(problem.half_order + 2))


def test_mixed_conditions_by_name_and_predicate():
    boundary = [
        fnm.Dirichlet(evaluate_smooth_solution, where=["x0-", "x1-"]),
        fnm.Neumann(lambda x: gradient(x)[0], where="x0+"),
        fnm.Robin(3, lambda x: gradient(x)[1] + 3 * evaluate_smooth_solution(x), where=lambda x: x[1] == 1),
    ]
    assert_solved(solve_with_relu(build_screened_problem(SQUARE, boundary)), below=3e-4)


def test_dirichlet_on_a_ball():
    assert_solved(
        solve_with_relu(
            build_screened_problem(fnm.Ball([0.2, 0], 0.8), fnm.Dirichlet(evaluate_smooth_solution))
        ),
        below=2e-3,
    )


@pytest.mark.parametrize("representation", ["scalar", "matrix", "multi-index"])
def test_variable_diffusion(representation):
    a_00 = lambda x: 2 + jnp.sin(3 * x[0] * x[1])
    a_11 = lambda x: 1 + x[0] ** 2
    matrix, diffusion = {
        "scalar": (lambda x: a_00(x) * jnp.eye(2), a_00),
        "matrix": (lambda x: jnp.array([[a_00(x), x[0] / 2], [x[0] / 2, a_11(x)]]), None),
        "multi-index": (
            lambda x: jnp.diag(jnp.array([a_00(x), a_11(x)])),
            {(1, 0): a_00, (0, 1): a_11},
        ),
    }[representation]
    flux = lambda x: matrix(x) @ gradient(x)
    source = jax.jit(lambda x: (1 + x[1]) * evaluate_smooth_solution(x) - jnp.trace(jax.jacfwd(flux)(x)))
    problem = fnm.Elliptic(
        SQUARE,
        source,
        diffusion=diffusion or matrix,
        reaction=lambda x: 1 + x[1],
        boundary=fnm.Neumann(field=flux),
    )
    assert_solved(solve_with_relu(problem), below=3e-4)


def test_pure_neumann_gives_the_solution_of_zero_mean():
    exact = lambda x: jnp.prod(jnp.cos(jnp.pi * x))
    assert_solved(
        solve_with_relu(fnm.Elliptic(SQUARE, lambda x: 2 * jnp.pi**2 * exact(x))), exact, below=1e-3
    )


def test_clamped_plate_matches_the_tabulated_deflection():
    plate = fnm.Elliptic(SQUARE, 1, order=4, boundary=fnm.Clamped())
    # At this width a lower ReLU power has an error of up to 5e-4, depending on the key.
    u = fnm.solve(plate, neurons=128, dictionary=fnm.ReLU(6))
    assert u([0.5, 0.5]) == pytest.approx(0.00126532, rel=2e-4)


def test_beam_with_a_slope_at_one_end_and_a_moment_at_the_other():
    exact = lambda x: jnp.exp(2 * x[0])
    boundary = [
        fnm.Clamped(1, slope=-2, where="x0-"),
        fnm.Dirichlet(exact, where="x0+"),
        fnm.Neumann(lambda x: 4 * exact(x), derivative=1, where="x0+"),
    ]
    assert_solved(
        solve_with_relu(fnm.Elliptic(LINE, lambda x: 16 * exact(x), order=4, boundary=boundary)),
        exact,
        below=1e-7,
    )


@pytest.mark.parametrize(("dimension", "form", "max_error"), [(1, "weak", 1e-6), (2, "residual", 1e-3)])
def test_order_six(dimension, form, max_error):
    exact = lambda x: jnp.sin(2 * x[0] + x[-1]) * jnp.exp(x[0])
    source = jax.jit(lambda x: -build_laplacian(build_laplacian(build_laplacian(exact)))(x))
    problem = fnm.Elliptic(build_cube(dimension), source, order=6, boundary=fnm.Clamped(exact))
    u = fnm.solve(problem, rtol=max_error / 2, method=fnm.OrthogonalGreedy(form=form))
    assert_solved(u, exact, below=max_error)


def test_clamped_penalty_is_the_mixed_problem():
    # ½∫u″² − u + Σ (u² + u′²) / 2δ is minimized by a quartic, computed here from its natural conditions.
    delta = 0.05
    differentiate_monomial = lambda j, k, x: np.polynomial.Polynomial.basis(j).deriv(k)(x)
    evaluate_conditions = lambda j: [
        residual
        for x, n in ((0, -1), (1, 1))
        for residual in (
            -n * differentiate_monomial(j, 3, x) + differentiate_monomial(j, 0, x) / delta,
            n * differentiate_monomial(j, 2, x) + differentiate_monomial(j, 1, x) / delta,
        )
    ]
    lower = np.linalg.solve(
        np.array([evaluate_conditions(j) for j in range(4)]).T, -np.array(evaluate_conditions(4)) / 24
    )
    exact = lambda x: jnp.polyval(np.append(lower, 1 / 24)[::-1], x[0])
    u = solve_with_relu(fnm.Elliptic(LINE, 1, order=4, boundary=fnm.Clamped(penalty=delta)))
    assert u.error(exact) < 1e-9


def test_fit():
    assert_solved(solve_with_relu(fnm.Fit(SQUARE, evaluate_smooth_solution)), below=1e-3)


def test_six_dimensions():
    assert_solved(solve_with_relu(build_neumann_problem(build_cube(6))), below=5e-2)


def test_nonlinear_energy():
    exact = lambda x: 4 * jnp.arctanh(jnp.exp(-x[0]) * jnp.tanh(1.0))
    density = lambda x, u, du: du @ du / 2 + jnp.cosh(u)
    problem = fnm.Energy(fnm.Interval(0, 5), density, boundary=fnm.Dirichlet(exact))
    assert_solved(fnm.solve(problem, rtol=1e-6, dictionary=fnm.ReLU(3)), exact, below=1e-6)


@pytest.mark.parametrize("value", [0, 300])
def test_constant_solution_meets_a_relative_tolerance(value):
    u = fnm.solve(fnm.Elliptic(LINE, boundary=fnm.Dirichlet(value)), rtol=1e-6, dictionary=fnm.ReLU(3))
    np.testing.assert_allclose(u(np.linspace(0, 1, 9)), value, atol=1e-9)


def test_energy_of_a_function():
    problem = fnm.Elliptic(LINE, 3, diffusion=2, reaction=6, boundary=fnm.Robin(4, 5, where="x0+"))
    assert problem.energy(lambda x: x[0]) == pytest.approx(1 + 1 - 1.5 + 2 - 5)


def test_float32(float32):
    u = solve_with_relu(build_screened_problem(SQUARE, fnm.Dirichlet(evaluate_smooth_solution)))
    assert u([0.5, 0.5]).dtype == np.float32
    assert_solved(u, below=2e-3)


def test_smooth_numpy_source_is_not_partitioned_at_its_zeros():
    u = fnm.solve(fnm.Elliptic(LINE, lambda x: np.cos(3 * np.pi * x[0])), rtol=1e-8)
    assert u.network.subdomains is None
    assert u(0.1) == pytest.approx(np.cos(0.3 * np.pi) / (3 * np.pi) ** 2, rel=1e-7)


@pytest.mark.parametrize(
    "domain",
    [fnm.Ball([0] * 500, 1), fnm.Ball([0] * 500, 100), fnm.Box([0] * 400, [10] * 400)],
    ids=["underflow", "overflow", "box"],
)
def test_volume_outside_the_float_range_is_rejected(domain):
    with pytest.raises(ValueError, match="volume of the `domain`"):
        fnm.Fit(domain, 1)


def test_symmetry_is_validated_relative_to_the_local_diffusion():
    diffusion = fnm.Piecewise([(fnm.Ball([0, 0], 0.5), [[1, 0.5], [0, 1]])], 1e7)
    with pytest.raises(ValueError, match="`diffusion` must be symmetric"):
        fnm.Elliptic(fnm.Box([0, 0], [1, 1]), diffusion=diffusion).energy(0)
