"""Engineering problems, solved with the default options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import interpolate, special

import fnm_jax as fnm
from benchmarks import trust
from benchmarks.manufactured_shapes import generate_shape_case
from benchmarks.practical import PRACTICAL_CASES
from benchmarks.published import build_cube
from tests.helpers import LINE, SQUARE, assert_solved, compute_relative_error

pytestmark = pytest.mark.slow

ZERO_DIRICHLET = fnm.Dirichlet(0)
UNIT_DROP_CONDITIONS = [fnm.Dirichlet(0, where="x0-"), fnm.Dirichlet(1, where="x0+")]


@pytest.mark.parametrize("name", PRACTICAL_CASES)
def test_benchmark_cases_meet_their_tolerance(name):
    case = PRACTICAL_CASES[name]
    u = fnm.solve(case.build_problem(), rtol=case.rtol, norm=case.norm)
    assert case.exact or case.reference_values
    if case.exact:
        assert compute_relative_error(u, case.exact) <= case.rtol
    for compute_quantity, value, rtol in case.reference_values:
        assert compute_quantity(u) == pytest.approx(value, rel=rtol)


@pytest.mark.parametrize("index", [10, 14, 17, 33])
def test_error_estimate_is_reliable_on_random_shapes(index):
    trial = trust.run_trial(generate_shape_case(0, index), ["L2", "energy"][index % 2], 1e-4)
    assert trial.successful
    assert not trial.is_false_success
    assert trial.is_well_estimated


def test_discontinuous_dirichlet_data():
    conditions = [fnm.Dirichlet(1, where="x1+"), fnm.Dirichlet(0, where=["x0-", "x0+", "x1-"])]
    assert fnm.solve(fnm.Elliptic(SQUARE, boundary=conditions), rtol=1e-6)([0.5, 0.5]) == pytest.approx(
        0.25, abs=1e-6
    )


def test_mixed_conditions_on_one_edge():
    exact = lambda x: jnp.sqrt(x[0] + 1j * x[1]).real
    is_insulated = lambda x: (x[0] > 0) & (x[1] == 0)
    problem = fnm.Elliptic(
        fnm.Box([-1, 0], [1, 1]), boundary=fnm.Dirichlet(exact, where=lambda x: ~is_insulated(x))
    )
    assert_solved(fnm.solve(problem, rtol=1e-6), exact, below=1e-6)


def test_checkerboard_conductivity_is_the_geometric_mean():
    squares = [(fnm.Box([0, 0], [1, 1]), 4), (fnm.Box([-1, -1], [0, 0]), 4)]
    u = fnm.solve(
        fnm.Elliptic(build_cube(2, -1), diffusion=fnm.Piecewise(squares, 1), boundary=UNIT_DROP_CONDITIONS),
        rtol=1e-4,
    )
    assert u.flux("x0+") == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("layer_diffusion", [1e-6, 1e6])
def test_thin_high_contrast_layer_from_a_python_conditional(layer_diffusion):
    diffusion = lambda x: layer_diffusion if 0.4 < x[0] < 0.41 else 1.0
    u = fnm.solve(fnm.Elliptic(SQUARE, diffusion=diffusion, boundary=UNIT_DROP_CONDITIONS), rtol=1e-7)
    flux = 1 / (0.99 + 0.01 / layer_diffusion)
    exact = lambda x: flux * (x[0] + jnp.clip(x[0] - 0.4, 0, 0.01) * (1 / layer_diffusion - 1))
    assert compute_relative_error(u, exact) <= 1e-7
    assert u.flux("x0+") == pytest.approx(flux, rel=1e-5)


def test_a_piecewise_solution_supports_transformations_and_boundary_points():
    u = fnm.solve(PRACTICAL_CASES["U8-Piecewise"].build_problem(), rtol=1e-6)
    points = jnp.array([[0.3, 0.2], [0.3, 0.8], [1.0, 1.0], [1 + 1e-9, 0.9]])
    derivatives = jax.jit(jax.vmap(jax.grad(u)))(points)[:, 1]
    np.testing.assert_allclose(derivatives, 200 / np.array([1.38, 400, 400, 400]), rtol=1e-3)
    np.testing.assert_allclose(jax.jit(u)(points), u(points))


def test_a_point_load_of_infinite_energy():
    load, image = np.array([0.5, 0]), np.array([2.0, 0])
    exact = lambda x: jnp.log(0.5 * jnp.linalg.norm(x - image) / jnp.linalg.norm(x - load)) / (4 * jnp.pi)
    u = fnm.solve(
        fnm.Elliptic(fnm.Ball([0, 0], 1), fnm.PointLoad(load, 1), diffusion=2, boundary=ZERO_DIRICHLET),
        rtol=1e-7,
    )
    assert compute_relative_error(u, exact) <= 1e-7
    assert u.flux() == pytest.approx(-1)


def test_anisotropic_materials():
    layers = fnm.Piecewise([(fnm.Box([0, 0], [0.5, 1]), np.diag([2.0, 9.0]))], 1)
    u = fnm.solve(fnm.Elliptic(SQUARE, diffusion=layers, boundary=UNIT_DROP_CONDITIONS), rtol=1e-6)
    assert u.flux("x0+") == pytest.approx(4 / 3, rel=1e-6)


def test_zero_flux_across_materials_gives_the_solution_of_zero_mean():
    diffusion = fnm.Piecewise([(fnm.Interval(0, 0.5), 1)], 4)
    u = fnm.solve(fnm.Elliptic(LINE, diffusion=diffusion, boundary=fnm.Neumann(field=[1])), rtol=1e-8)
    assert (
        compute_relative_error(u, lambda x: jnp.minimum(x[0], 0.5) + jnp.maximum(x[0] - 0.5, 0) / 4 - 13 / 32)
        <= 1e-8
    )


def test_a_stepped_beam():
    beam = fnm.Elliptic(
        LINE,
        order=4,
        diffusion=fnm.Piecewise([(fnm.Interval(0, 0.5), 8)], 1),
        boundary=[fnm.Clamped(where="x0-"), fnm.Neumann(1, where="x0+")],
    )
    u = fnm.solve(beam, rtol=1e-8)
    assert u(1.0) == pytest.approx(7 / 24 / 8 + 1 / 24, rel=1e-7)
    assert u.flux("x0-") == pytest.approx(-1, rel=1e-6)


def test_a_very_thin_boundary_layer():
    problem = fnm.Elliptic(LINE, 1, diffusion=1e-5, advection=1, boundary=ZERO_DIRICHLET)
    u = fnm.solve(problem, rtol=1e-6)
    assert compute_relative_error(u, lambda x: x[0] - jnp.exp((x[0] - 1) / 1e-5)) <= 1e-6
    assert u(1 - 1e-5) == pytest.approx(1 - 1e-5 - np.exp(-1), rel=1e-5)


def test_a_boundary_layer_on_a_curved_boundary():
    u = fnm.solve(fnm.Elliptic(fnm.Ball([0, 0], 1), reaction=200**2, boundary=fnm.Dirichlet(1)), rtol=1e-4)
    radii = 1 - np.array([0.002, 0.005, 0.02, 0.5])
    exact = special.i0e(200 * radii) / special.i0e(200) * np.exp(200 * (radii - 1))
    np.testing.assert_allclose(u(np.outer(radii, [0.6, 0.8])), exact, atol=1e-4)
    assert u.flux() == pytest.approx(400 * np.pi * special.i1e(200) / special.i0e(200), rel=1e-4)


def test_radiation_at_the_boundary():
    radiation = fnm.BoundaryEnergy(lambda x, u: jnp.abs(u) ** 5 / 5, where="x0+")
    u = fnm.solve(fnm.Elliptic(LINE, boundary=[fnm.Dirichlet(18, where="x0-"), radiation]), rtol=1e-8)
    assert u(1.0) == pytest.approx(2, rel=1e-7)
    assert u.flux("x0+") == pytest.approx(-16, rel=1e-6)


def test_data_from_numpy_and_scipy():
    knots = np.linspace(0, 1, 200)
    source = interpolate.CubicSpline(knots, -2 * np.exp(2 * knots))
    problem = fnm.Elliptic(LINE, source, diffusion=lambda x: np.exp(x[0]), boundary=fnm.Dirichlet(np.exp))
    assert compute_relative_error(fnm.solve(problem, rtol=1e-7), lambda x: jnp.exp(x[0])) <= 1e-7


@pytest.mark.parametrize("seed", range(3))
def test_invariance_under_translation_rotation_and_scaling(seed):
    rng, vertices = np.random.default_rng(seed), np.array([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]])
    length, modulus, angle = 10 ** rng.uniform(-9, 6), 10 ** rng.uniform(-9, 9), rng.uniform(0, 7)
    transform = length * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    shift, points = length * rng.uniform(-2000, 2000, 2), rng.uniform(0, 1, (20, 2)) * [2, 1]
    reference_solution = fnm.solve(fnm.Elliptic(fnm.Polygon(vertices), 1, boundary=ZERO_DIRICHLET), rtol=1e-6)
    transformed_problem = fnm.Elliptic(
        fnm.Polygon(vertices @ transform + shift),
        modulus / length**2,
        diffusion=modulus,
        boundary=ZERO_DIRICHLET,
    )
    np.testing.assert_allclose(
        fnm.solve(transformed_problem, rtol=1e-6)(points @ transform + shift),
        reference_solution(points),
        atol=2e-7,
    )


def test_an_aspect_ratio_of_a_hundred():
    u = fnm.solve(fnm.Elliptic(fnm.Box([0, 0], [100, 1]), 1, boundary=ZERO_DIRICHLET), rtol=1e-6)
    wavenumbers = np.arange(1, 40, 2) * np.pi
    end_effect = np.sum(4 / wavenumbers**3 * np.sin(wavenumbers / 2) * np.exp(-wavenumbers / 2))
    np.testing.assert_allclose(u([[50, 0.5], [0.5, 0.5]]), [1 / 8, 1 / 8 - end_effect], atol=1e-6)


def test_integrals_and_fluxes_on_a_ring():
    u, total_flux = fnm.solve(PRACTICAL_CASES["U10"].build_problem(), rtol=1e-7), 2 * np.pi / np.log(10)
    assert u.integrate(lambda x, u, du: du @ du) == pytest.approx(total_flux, rel=1e-7)
    assert u.integrate(lambda x, u: u, "inner") == pytest.approx(0.2 * np.pi, rel=1e-7)
    assert u.flux(lambda x: x[0] > 0.5) == pytest.approx(-total_flux / 3, rel=1e-6)
    assert u.flux() == pytest.approx(0, abs=1e-9)
    with pytest.raises(ValueError, match="'inner'"):
        u.flux("hole")
    with pytest.raises(TypeError, match="`density` must take"):
        u.integrate(lambda u: u)
    with pytest.raises(TypeError, match="Only a Plate"):
        u.moments([0.5, 0])


@pytest.mark.parametrize(
    ("pieces", "error", "message"),
    [
        ([(1, SQUARE)], TypeError, "pair of a domain and a value"),
        ([(SQUARE, 1), (LINE, 2)], ValueError, "same dimension"),
        ([(LINE, 2)], ValueError, "regions of `diffusion` have 1"),
        ([(fnm.Ball([0, 0], 0.5), -1)], ValueError, "`diffusion` must be positive"),
    ],
)
def test_invalid_piecewise_data_is_rejected(pieces, error, message):
    with pytest.raises(error, match=message):
        fnm.solve(fnm.Elliptic(SQUARE, diffusion=fnm.Piecewise(pieces, 1), boundary=ZERO_DIRICHLET))


def test_point_loads_at_the_free_and_the_clamped_end_of_a_beam():
    loads = [fnm.PointLoad(1, 3), fnm.PointLoad(0, 7)]
    u = fnm.solve(fnm.Elliptic(LINE, loads, order=4, boundary=fnm.Clamped(where="x0-")), rtol=1e-9)
    assert compute_relative_error(u, lambda x: x[0] ** 2 * (3 - x[0]) / 2) <= 1e-9


def test_a_load_on_the_free_corner_of_a_plate_gives_pure_torsion():
    plate = fnm.Plate(
        SQUARE,
        fnm.PointLoad([1, 1], 3),
        rigidity=2,
        poisson=0.25,
        boundary=fnm.Dirichlet(where=["x0-", "x1-"]),
    )
    assert compute_relative_error(fnm.solve(plate, rtol=1e-7), lambda x: x[0] * x[1]) <= 1e-7


def test_a_load_on_an_insulated_edge():
    exact = lambda x: -jnp.log(x @ x) / (2 * jnp.pi)
    dirichlet = fnm.Dirichlet(exact, where=["x0-", "x0+", "x1+"])
    problem = fnm.Elliptic(fnm.Box([-1, 0], [2, 1]), fnm.PointLoad([0, 0], 1), boundary=dirichlet)
    assert compute_relative_error(fnm.solve(problem, rtol=1e-7), exact) <= 1e-7


def test_a_slit():
    exact = lambda x: jnp.sqrt(-x[0] - 1j * x[1]).real
    problem = fnm.Elliptic(build_cube(2, -1) - fnm.Box([0, -1e-3], [2, 1e-3]), boundary=fnm.Dirichlet(exact))
    assert compute_relative_error(fnm.solve(problem, rtol=1e-4), exact) <= 1e-4


def test_radiation_as_the_only_boundary_condition():
    radiation = fnm.BoundaryEnergy(lambda x, u: 1e-8 * jnp.abs(u) ** 5 / 5)
    u = fnm.solve(fnm.Elliptic(LINE, 162, boundary=radiation), rtol=1e-7)
    np.testing.assert_allclose(u([0, 0.5]), [300, 300 + 162 / 8], rtol=1e-7)


def test_zero_flux_around_a_reentrant_corner():
    l_shape = fnm.Box([0, 0], [2, 2]) - fnm.Box([1, 1], [2, 2])
    u = fnm.solve(fnm.Elliptic(l_shape, lambda x: x[0] - 5 / 6), rtol=1e-6)
    assert u.integrate(lambda x, u: u) == pytest.approx(0, abs=1e-6)
    assert u.integrate(lambda x, u, du: du @ du) == pytest.approx(
        u.integrate(lambda x, u: x[0] * u), rel=1e-6
    )


def test_fit_of_a_discontinuous_target():
    target = fnm.Piecewise([(fnm.Ball([0.5, 0.5], 0.3), lambda x: jnp.sin(3 * x[0]))], 2)
    assert compute_relative_error(fnm.solve(fnm.Fit(SQUARE, target), rtol=1e-8), target) <= 1e-8


def test_a_patch_load_on_a_plate_matches_naviers_series():
    patch = fnm.Piecewise([(fnm.Box([0.2, 0.4], [0.5, 0.6]), 1)], 0)
    u = fnm.solve(fnm.Plate(SQUARE, patch, rigidity=1, poisson=0.3, boundary=ZERO_DIRICHLET), rtol=1e-4)
    k = np.pi * np.arange(1, 200)
    compute_sine_terms = lambda start, stop, x: 2 * (np.cos(k * start) - np.cos(k * stop)) / k * np.sin(k * x)
    series = (
        compute_sine_terms(0.2, 0.5, 0.4) @ np.add.outer(k**2, k**2) ** -2 @ compute_sine_terms(0.4, 0.6, 0.5)
    )
    assert u([0.4, 0.5]) == pytest.approx(series, rel=1e-4)


def test_the_energy_norm_is_rejected_for_a_solution_of_infinite_energy():
    with pytest.raises(ValueError, match="`norm` cannot be 'energy'"):
        fnm.solve(fnm.Elliptic(SQUARE, fnm.PointLoad([0.5, 0.5], 1), boundary=ZERO_DIRICHLET), norm="energy")


def test_diffusion_may_vanish_on_an_axis():
    square, radius = fnm.Box([0, 0], [1, 1]), lambda x: x[0]
    walls = fnm.Dirichlet(0, where=["x0+", "x1-", "x1+"])
    u = fnm.solve(fnm.Elliptic(square, radius, diffusion=radius, boundary=walls))
    assert u([0, 0.5]) == pytest.approx(0.1014524, rel=1e-3)
    with pytest.raises(ValueError, match="`flux` must be zero where `diffusion` is"):
        fnm.solve(fnm.Elliptic(square, diffusion=radius, boundary=[walls, fnm.Neumann(1, where="x0-")]))
