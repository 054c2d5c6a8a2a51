"""Solves with data on a grid, against closed forms and scikit-fem."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import grids
from benchmarks.grids import EVALUATION_POINTS, UNIT_SQUARE
from fnm_jax.solvers import grid
from fnm_jax.solvers.options import validate_options

pytestmark = pytest.mark.slow

FROZEN_FILE = Path(__file__).parent / "format_2" / "splines.npz"
IMAGE = np.where(np.random.default_rng(0).random((16, 16)) < 0.5, 3.0, 12.0)
LINE = fnm.Interval(2, 5)


def compute_relative_error(values, expected):
    return np.sqrt(np.mean((values - expected) ** 2)) / np.std(expected)


@pytest.fixture(scope="module")
def image_solution():
    return fnm.solve(grids.build_image_problem(IMAGE, "nearest"), rtol=1e-2)


def test_image_matches_finite_elements(image_solution):
    pytest.importorskip("skfem")
    u = image_solution
    expected = grids.compute_image_reference(IMAGE, "nearest", subdivision=3)
    assert compute_relative_error(u(EVALUATION_POINTS), expected) < u.error_estimate
    assert u.stats["formulation"] == "Galerkin on a grid"


def test_integrals_use_the_cells(image_solution):
    u = image_solution
    energy = u.integrate(lambda x, _, du: u.problem.diffusion(x) * du @ du, rtol=1e-12)
    assert energy == pytest.approx(u.integrate(lambda x, value: value, rtol=1e-12), rel=1e-3)
    assert u.flux(rtol=1e-12) == pytest.approx(-1)


def test_solution_survives_saving(image_solution, tmp_path):
    image_solution.save(tmp_path / "u.npz")
    loaded = fnm.load(tmp_path / "u.npz")
    np.testing.assert_array_equal(loaded(EVALUATION_POINTS), image_solution(EVALUATION_POINTS))
    assert fnm.solve(image_solution.problem, rtol=1e-2, start=loaded).neurons == loaded.neurons


def test_frozen_file_has_the_closed_form():
    """The file holds the solution of −(au′)′ = 0, with a = 1, 2, 4 on the thirds of `LINE`."""
    x = np.linspace(2, 5, 13)
    np.testing.assert_allclose(fnm.load(FROZEN_FILE)(x), np.interp(x, [2, 3, 4, 5], [0, 4, 6, 7]), atol=1e-9)


@pytest.mark.parametrize("change", [{"degree": 2}, {"degree": -1}, {"knots": []}, {"knots": [[1, 0] * 9]}])
def test_damaged_record_is_rejected(change, tmp_path):
    with np.load(FROZEN_FILE) as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].tobytes())
    assert header["version"] == 2
    header["elements"][0] |= change
    np.savez(tmp_path / "u.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(ValueError, match="is damaged"):
        fnm.load(tmp_path / "u.npz")


def test_estimate_covers_a_checkerboard_of_high_contrast():
    """Kellogg's solution converges so slowly that the change between levels is far below the error."""
    contrast = 100
    exponent = 4 / np.pi * np.arctan(contrast**-0.5)

    def evaluate_exact(x):
        y = x - 0.5
        angle = exponent * (jnp.arctan2(abs(y[1]), abs(y[0])) - np.pi / 4)
        profile = jnp.where((y[0] > 0) == (y[1] > 0), jnp.cos(angle), jnp.sin(angle) * contrast**0.5)
        return jnp.where(y[1] > 0, 1, -1) * (y @ y) ** (exponent / 2) * profile

    diffusion = fnm.GridField([[contrast, 1], [1, contrast]], UNIT_SQUARE, "nearest")
    problem = fnm.Elliptic(UNIT_SQUARE, diffusion=diffusion, boundary=fnm.Dirichlet(evaluate_exact))
    with pytest.raises(fnm.ConvergenceError, match="touch at a corner") as failure:
        fnm.solve(problem, rtol=4e-2, neurons=64)
    u = failure.value.solution
    error = compute_relative_error(u(EVALUATION_POINTS), jax.jit(jax.vmap(evaluate_exact))(EVALUATION_POINTS))
    assert 4e-2 < error < u.error_estimate < 5 * error


def test_periodic_advection_with_robin_and_neumann_faces():
    box = fnm.Box([1e3, -2], [1e3 + 3, -1.5])
    profile = fnm.GridField([1, 3, 2], fnm.Interval(-2, -1.5))
    velocity = np.array([20.0, -5.0])
    evaluate_exact = lambda x: jnp.sin(2 * np.pi * x[0] / 3) * jnp.exp(x[1]) + 300
    evaluate_flux = lambda x: profile(x[1]) * jax.grad(evaluate_exact)(x)

    def evaluate_source(x):
        return velocity @ jax.grad(evaluate_exact)(x) - jnp.trace(jax.jacfwd(evaluate_flux)(x))

    boundary = [
        fnm.Periodic(0),
        fnm.Neumann(field=evaluate_flux, where="x1-"),
        fnm.Robin(7, lambda x: 7 * evaluate_exact(x) + evaluate_flux(x)[1], where="x1+"),
    ]
    diffusion = lambda x: profile(x[1])
    problem = fnm.Elliptic(box, evaluate_source, diffusion=diffusion, advection=velocity, boundary=boundary)
    u = jax.jit(lambda: grid.solve_on_grid(problem, validate_options(1e-3), 0))()
    points = box.lower + (box.upper - box.lower) * EVALUATION_POINTS
    assert compute_relative_error(u(points), jax.jit(jax.vmap(evaluate_exact))(points)) < 1e-5


def test_fit_reproduces_voxels(float32):
    box = fnm.Box([0, 0, 0], [1e-6, 2e-6, 1e-6])
    voxels = np.random.default_rng(0).random((6, 7, 8))
    fit_voxels = lambda values: grid.solve_on_grid(
        fnm.Fit(box, fnm.GridField(values, box, "nearest")), validate_options(), 0
    )
    centers = (np.indices(voxels.shape).reshape(3, -1).T + 0.5) / voxels.shape * box.upper
    np.testing.assert_allclose(
        jax.jit(lambda values: fit_voxels(values)(centers))(voxels), voxels.ravel(), atol=1e-5
    )


def test_members_have_their_own_level_and_result():
    """Without a Dirichlet condition, one hot and one cold pixel among 40 drive a flux between them."""
    balanced = np.eye(40)[7] - np.eye(40)[29]
    sources = np.array([balanced, balanced, balanced, abs(balanced)])
    ramps = np.array([[1.0, 1.0], [1.0, 30.0], [1.0, -1.0], [1.0, 1.0]])

    def solve_member(source, ramp):
        diffusion = lambda x: jnp.interp(x[0], np.array([2.0, 5.0]), ramp)
        problem = fnm.Elliptic(LINE, fnm.GridField(source, LINE, "nearest"), diffusion=diffusion)
        return fnm.solve(problem, rtol=1e-5, neurons=256)

    u = jax.vmap(solve_member)(sources, ramps)
    assert u.result.tolist() == 2 * [fnm.Result.successful] + 2 * [fnm.Result.invalid_data]
    assert u.neurons[0] < u.neurons[1]
    x = np.linspace(2, 5, 40 * 200 + 1)
    values = np.asarray(u(x))
    assert np.isnan(values[2:]).all()
    flux = -np.interp(x, np.linspace(2, 5, 41), np.cumulative_sum(balanced, include_initial=True) * 3 / 40)
    for member in range(2):
        slopes = flux / np.interp(x, [2, 5], ramps[member])
        expected = np.cumulative_sum((slopes[1:] + slopes[:-1]) / 2 * np.diff(x), include_initial=True)
        assert compute_relative_error(values[member], expected - np.trapezoid(expected, x) / 3) < 1e-5
    assert u[1].as_solution().stats["neurons"] == {"spline": u.neurons[1]}


def test_gradient_in_every_role_matches_a_central_difference():
    def compute_output(parameters):
        source, diffusion, reaction, velocity, value, robin = (fnm.GridField(row, LINE) for row in parameters)
        boundary = [fnm.Dirichlet(value, where="x0-"), fnm.Robin(robin, source, where="x0+")]
        problem = fnm.Elliptic(
            LINE, source, diffusion=diffusion, reaction=reaction, advection=velocity, boundary=boundary
        )
        return grid.solve_on_grid(problem, validate_options(1e-10, throw=False), 0)(3.3)

    parameters, direction = 1 + np.random.default_rng(0).random((2, 6, 4))
    differentiate = jax.jit(jax.value_and_grad(compute_output))
    assert "callback" not in differentiate.lower(parameters).as_text()
    gradient = differentiate(parameters)[1]
    for step in 1e-4 * np.eye(6)[:, :, None] * direction:
        difference = (differentiate(parameters + step)[0] - differentiate(parameters - step)[0]) / 2
        assert np.vdot(gradient, step) == pytest.approx(float(difference), rel=1e-4)


@pytest.mark.parametrize(
    ("transform", "is_searched"),
    [(lambda value: jnp.exp(1 - 2 * value), False), (lambda value: jnp.exp(-1e8 * value**2), True)],
)
def test_function_of_a_grid_is_searched_only_if_it_can_form_a_new_peak(transform, is_searched):
    def compute_result(values):
        field = fnm.GridField(values, LINE)
        problem = fnm.Elliptic(LINE, lambda x: transform(field(x)), boundary=fnm.Dirichlet(0))
        return grid.solve_on_grid(problem, validate_options(), 0).result

    assert ("_detect_feature" in str(jax.make_jaxpr(compute_result)(np.ones(4)))) == is_searched


def test_batch_and_built_solver_take_a_grid():
    def build_problem(cells):
        diffusion = fnm.GridField(cells, fnm.Interval(0, 1), "nearest")
        return fnm.Elliptic(fnm.Interval(0, 1), diffusion=diffusion, boundary=fnm.Dirichlet(lambda x: x[0]))

    cells = np.random.default_rng(0).uniform(1, 9, (3, 8))
    expected = (1 / cells[:, :4]).sum(axis=1) / (1 / cells).sum(axis=1)
    batch = fnm.solve_batch(build_problem, cells, rtol=1e-6)
    np.testing.assert_allclose(batch(0.5), expected, rtol=1e-6)
    assert batch[0].stats["formulation"] == "Galerkin on a grid"
    u = jax.jit(fnm.build_solver(build_problem, cells[:2], rtol=1e-6))(cells[2])
    assert u(0.5) == pytest.approx(expected[2], rel=1e-6)
    assert u.neurons == batch.neurons[2]
