"""Batches on a shared basis, `build_solver`, and `solve` under a plain `vmap`, against closed forms."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import conductivities
from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.linalg.krylov import solve_bicgstab
from fnm_jax.solvers.batches import job, shared
from fnm_jax.solvers.parametric.basis import SharedBasis
from tests.helpers import LINE

pytestmark = pytest.mark.slow

ZERO_DIRICHLET = fnm.Dirichlet(0)
POINTS = np.linspace(0.01, 0.99, 50)
ROD_SAMPLES = np.random.default_rng(0).uniform(1, 9, (20, 2))


def build_rod(p):
    return fnm.Elliptic(LINE, p[1], reaction=p[0], boundary=ZERO_DIRICHLET)


def evaluate_rod(p, x):
    wavenumber = jnp.sqrt(p[0])
    return p[1] / p[0] * (1 - jnp.cosh(wavenumber * (x - 0.5)) / jnp.cosh(wavenumber / 2))


def compute_errors(values, expected):
    expected = np.asarray(expected)
    return np.sqrt(np.mean((np.asarray(values) - expected) ** 2, axis=1)) / expected.std(axis=1)


@pytest.fixture
def no_eager_solves(monkeypatch):
    """Fail if a member is left to the last stage, which would hide a fault of the shared basis."""
    monkeypatch.setattr(job, "solve_eagerly", lambda *_: pytest.fail("a member was solved on its own"))


@pytest.fixture(scope="module")
def rod_solver():
    return fnm.build_solver(build_rod, ROD_SAMPLES, rtol=1e-7)


def test_bicgstab_solves_each_member_to_its_own_tolerance():
    rng = np.random.default_rng(0)
    matrices = np.eye(30) + 0.1 * rng.standard_normal((3, 30, 30))
    right_sides = rng.standard_normal((3, 30)) * [[1], [1e-30], [0]]
    apply_matrix = lambda matrices, rows: np.einsum("mij,mj->mi", matrices, rows)
    tolerances = np.array([1e-12, 1e-33, 0])
    solutions = solve_bicgstab(apply_matrix, matrices, right_sides, tolerances, 50)
    residuals = right_sides - apply_matrix(matrices, solutions)
    assert (np.linalg.norm(residuals, axis=1) <= tolerances).all()
    assert np.linalg.norm(residuals[1]) > 1e-38


def test_bicgstab_does_not_multiply_for_members_that_have_converged():
    diagonals = np.vstack([np.ones(30), np.linspace(1, 9, 30)])
    row_counts = []

    def apply_matrix(diagonals, rows):
        row_counts.append(len(rows))
        return diagonals * rows

    solutions = solve_bicgstab(apply_matrix, diagonals, np.ones((2, 30)), np.full(2, 1e-10), 50)
    np.testing.assert_allclose(solutions, 1 / diagonals, atol=1e-10)
    assert row_counts[0] == 2
    assert set(row_counts[1:]) == {1}


@pytest.mark.usefixtures("no_eager_solves")
def test_conductivities_agree_with_finite_elements():
    coefficients = conductivities.draw_fourier_coefficients(40, 5)
    batch = fnm.solve_batch(conductivities.build_problem, coefficients, rtol=1e-3)
    assert not batch.result.any()
    members = np.argsort(batch.error_estimate)[[0, 20, -2, -1]]
    expected = conductivities.FiniteElementSolver(4, 20, is_graded=True).solve_members(coefficients[members])
    errors = compute_errors(batch(conductivities.EVALUATION_POINTS)[members], expected)
    assert (errors < batch.error_estimate[members]).all()
    assert (batch.error_estimate[members] < 10 * errors).all()


@pytest.mark.usefixtures("no_eager_solves")
def test_members_that_miss_go_on_together_on_a_wider_basis():
    frequencies = np.concatenate([np.linspace(1, 4, 120), [60, 62, 64, 66, 68]]) * np.pi
    build_problem = lambda k: fnm.Elliptic(
        LINE, lambda x: k**2 * jnp.sin(k * x[0]), boundary=fnm.Dirichlet(lambda x: jnp.sin(k * x[0]))
    )
    batch = fnm.solve_batch(build_problem, frequencies, rtol=1e-7)
    assert not batch.result.any()
    assert batch.neurons[:120].max() < batch.neurons[120:].min()
    assert compute_errors(batch(POINTS), np.sin(np.outer(frequencies, POINTS))).max() < 1e-7


@pytest.mark.usefixtures("no_eager_solves")
def test_materials_with_traced_values():
    def build_problem(k):
        diffusion = fnm.Piecewise([(fnm.Interval(0, 0.5), k)], 1.0)
        return fnm.Elliptic(LINE, diffusion=diffusion, boundary=fnm.Dirichlet(lambda x: x[0]))

    k = np.logspace(-4, 4, 9)
    batch = fnm.solve_batch(build_problem, k, rtol=1e-7, output=lambda u: (u(0.5), u.flux("x0+")))
    np.testing.assert_allclose(batch.outputs[0], 1 / (1 + k), atol=1e-7)
    np.testing.assert_allclose(batch.outputs[1], 2 * k / (1 + k), atol=1e-6)


@pytest.mark.usefixtures("no_eager_solves")
def test_advection_of_either_sign():
    speeds = np.linspace(-12, 12, 8)
    build_problem = lambda b: fnm.Elliptic(LINE, advection=b[None], boundary=fnm.Dirichlet(lambda x: x[0]))
    batch = fnm.solve_batch(build_problem, speeds, rtol=1e-7)
    expected = np.expm1(np.outer(speeds, POINTS)) / np.expm1(speeds)[:, None]
    assert compute_errors(batch(POINTS), expected).max() < 1e-7


@pytest.mark.usefixtures("no_eager_solves")
def test_nonlinear_members():
    evaluate_exact = lambda wall, x: 4 * jnp.arctanh(jnp.exp(-x) * jnp.tanh(wall / 4))
    build_problem = lambda wall: fnm.Energy(
        LINE,
        lambda x, u, du: du @ du / 2 + jnp.cosh(u),
        boundary=fnm.Dirichlet(lambda x: evaluate_exact(wall, x[0])),
    )
    walls = np.linspace(0.5, 4, 8)
    batch = fnm.solve_batch(build_problem, walls, rtol=1e-6)
    assert compute_errors(batch(POINTS), [evaluate_exact(wall, POINTS) for wall in walls]).max() < 1e-6


@pytest.mark.usefixtures("no_eager_solves")
def test_members_are_solved_by_compiled_chunks_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    parameters = np.random.default_rng(1).uniform(1, 9, (50, 2))
    batch = fnm.solve_batch(build_rod, parameters, rtol=1e-6, chunk=32)
    assert compute_errors(batch(POINTS), [evaluate_rod(p, POINTS) for p in parameters]).max() < 1e-6


def test_singular_members_are_flagged_beside_regular_ones():
    reactions = np.array([1.0, 2, 3, 4, 5, 6, -4 * np.pi**2, -1])
    batch = fnm.solve_batch(lambda q: build_rod((q, 1)), reactions, rtol=1e-6)
    assert batch.result.tolist() == [0] * 6 + [fnm.Result.invalid_data, 0]
    assert batch(0.5)[-1] == pytest.approx(1 / np.cos(0.5) - 1, rel=1e-5)
    insulated = fnm.solve_batch(lambda q: fnm.Elliptic(LINE, 1, reaction=q), [1.0, 2, 3, 4, 5, 0], atol=1e-6)
    assert insulated.result.tolist() == [0] * 5 + [fnm.Result.invalid_data]


def test_member_with_an_unresolved_step_is_flagged_beside_smooth_ones(monkeypatch):
    monkeypatch.setattr("fnm_jax.solvers.solve.TracedSolver", lambda *_: pytest.fail("no basis was shared"))

    def compute_result(slope):
        diffusion = lambda x: 2 + jnp.tanh(slope * (x[0] - 0.4))
        return fnm.solve(fnm.Elliptic(LINE, 1, diffusion=diffusion, boundary=ZERO_DIRICHLET)).result

    results = jax.vmap(compute_result)(np.append(np.linspace(1, 3, 15), 1e7))
    assert results.tolist() == [0] * 15 + [fnm.Result.invalid_data]


def test_term_that_no_sample_varies_is_not_ignored():
    parameters = np.column_stack([np.ones(100), np.linspace(1, 2, 100)])
    outlier = np.random.default_rng(0).permutation(100)[-1]
    parameters[outlier, 0] = 5
    batch = fnm.solve_batch(build_rod, parameters, rtol=1e-6)
    assert compute_errors(batch(POINTS), [evaluate_rod(p, POINTS) for p in parameters]).max() < 1e-6


def test_time_limit_ends_the_chunks(monkeypatch):
    """The clock is simulated: each solve of a chunk takes one second."""
    seconds, solve = [0.0], SharedBasis.solve

    def solve_timed(basis, parameters):
        seconds[0] += 1
        return solve(basis, parameters)

    monkeypatch.setattr(job, "time", types.SimpleNamespace(monotonic=lambda: seconds[0]))
    monkeypatch.setattr(SharedBasis, "solve", solve_timed)
    batch = fnm.solve_batch(build_rod, np.tile(ROD_SAMPLES, (500, 1)), chunk=32, time_limit=100)
    assert 100 <= seconds[0] < 150
    assert set(batch.result) == {fnm.Result.successful, fnm.Result.time_reached}


def test_deadline_of_the_growth_leaves_the_members_to_later_stages(monkeypatch):
    monkeypatch.setattr(shared, "SolveMonitor", lambda _: SolveMonitor(1e-9))
    build_problem = lambda k: fnm.Elliptic(LINE, lambda x: k**2 * jnp.sin(k * x[0]), boundary=ZERO_DIRICHLET)
    frequencies = np.pi * np.arange(20.0, 24)
    batch = fnm.solve_batch(build_problem, frequencies, rtol=1e-6, time_limit=1e6)
    assert compute_errors(batch(POINTS), np.sin(np.outer(frequencies, POINTS))).max() < 1e-6


@pytest.mark.usefixtures("float32")
def test_batch_reaches_float64_accuracy_with_x64_off():
    parameters = ROD_SAMPLES.astype(np.float32)
    batch = fnm.solve_batch(build_rod, parameters, rtol=1e-6)
    assert not batch.result.any()
    points = POINTS.astype(np.float32)
    wavenumbers = np.sqrt(parameters[:, :1].astype(float))
    profiles = 1 - np.cosh(wavenumbers * (points.astype(float) - 0.5)) / np.cosh(wavenumbers / 2)
    for values in batch(points), jax.jit(batch)(points):
        assert values.dtype == np.float32
        assert (
            compute_errors(np.asarray(values, float), parameters[:, 1:] / wavenumbers**2 * profiles).max()
            < 1e-6
        )
    np.testing.assert_allclose(batch[3](0.5), batch(0.5)[3], rtol=1e-3)


@pytest.mark.usefixtures("float32")
def test_estimate_of_a_float32_solver_includes_its_rounding():
    solver = fnm.build_solver(build_rod, ROD_SAMPLES[:6], rtol=1e-3)
    rows = ROD_SAMPLES[6:10]
    wavenumbers = np.sqrt(rows[:, :1])
    profiles = 1 - np.cosh(wavenumbers * (POINTS - 0.5)) / np.cosh(wavenumbers / 2)
    solutions = [*map(solver, rows)]
    errors = compute_errors([u(POINTS) for u in solutions], rows[:, 1:] / rows[:, :1] * profiles)
    assert (errors < 2 * np.array([u.error_estimate for u in solutions])).all()


def test_solver_serves_unseen_parameters_and_flags_the_others(rod_solver):
    rows = jnp.array([[0.3, -20], [12, 0], [1e7, 1], [-4 * np.pi**2, 1], [np.nan, 1]])
    evaluate = lambda solver, p: (lambda u: (u(0.5), u.result))(solver(p))
    values, results = jax.jit(jax.vmap(evaluate, (None, 0)))(rod_solver, rows)
    np.testing.assert_allclose(values[:2], [evaluate_rod(p, 0.5) for p in rows[:2]], rtol=1e-7)
    assert np.isnan(values[2:]).all()
    assert (results[2:] != fnm.Result.successful).all()
    assert results[-1] == fnm.Result.invalid_data


def test_solver_has_a_gradient_and_no_second_derivative(rod_solver):
    compute_value = lambda p: rod_solver(p)(0.3)
    gradient = jax.jit(jax.grad(compute_value))
    for p in jnp.array([[4.0, 2.0], [3.0, 0.0]]):
        np.testing.assert_allclose(gradient(p), jax.grad(evaluate_rod)(p, 0.3), rtol=1e-6, atol=1e-12)
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(compute_value), jnp.ones(2))
    assert "callback" not in gradient.lower(jnp.ones(2)).as_text()


def test_derivative_that_the_basis_cannot_resolve_is_nan():
    build_problem = lambda p: fnm.Elliptic(
        LINE, lambda x: 1 + p * 1e5 * jnp.sin(400 * x[0]), boundary=ZERO_DIRICHLET
    )
    solver = fnm.build_solver(build_problem, np.zeros(1), rtol=1e-6)
    value, tangent = jax.jit(lambda p: jax.jvp(lambda p: solver(p)(0.5), (p,), (1.0,)))(0.0)
    assert value == pytest.approx(1 / 8, rel=1e-6)
    assert np.isnan(tangent)


@pytest.mark.parametrize("p", [[1.0], np.ones((2, 2)), {"q": 1.0}, np.ones(2, complex)])
def test_solver_names_an_invalid_row(rod_solver, p):
    with pytest.raises((TypeError, ValueError), match="`p`"):
        rod_solver(p)


def test_build_solver_names_an_invalid_argument():
    with pytest.raises(TypeError, match="`devices`"):
        fnm.build_solver(build_rod, ROD_SAMPLES, devices=jax.devices())
    with pytest.raises(ValueError, match="`parameters`"):
        fnm.build_solver(build_rod, [])


def test_plain_vmap_shares_a_basis_and_differentiates_a_common_value(monkeypatch):
    monkeypatch.setattr("fnm_jax.solvers.solve.TracedSolver", lambda *_: pytest.fail("no basis was shared"))
    sources = ROD_SAMPLES[:, 1]

    def compute_total(q):
        solve = lambda f: fnm.solve(build_rod((q, lambda x: f + 0 * x[0])), rtol=1e-7)(0.3)
        return jax.vmap(solve)(sources).sum()

    expected = jax.value_and_grad(lambda q: evaluate_rod((q, sources.sum()), 0.3))(4.0)
    np.testing.assert_allclose(jax.value_and_grad(compute_total)(4.0), expected, rtol=1e-6)
