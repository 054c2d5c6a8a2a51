"""The dictionary of products, against closed forms, finite elements and its own refusals."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import fnm_jax as fnm
from benchmarks import products
from benchmarks.products import build_exit_time_problem, compute_exit_time, compute_sampled_error
from benchmarks.published import build_cosine_problem, build_cube
from fnm_jax import jets
from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.separable.discretization import SeparableDiscretization
from fnm_jax.discretization.separable.options import FORMULATION, SeparableOptions
from fnm_jax.linalg.trains.networks import extract_function
from fnm_jax.solvers.adaptive import Phase
from fnm_jax.solvers.options import validate_options
from fnm_jax.solvers.products import add_product_phase

pytestmark = pytest.mark.slow

CUBE = build_cube(4)
PRODUCT = fnm.Product()
ZERO = fnm.Dirichlet(0)
FROZEN_FILE = Path(__file__).parent / "format_2" / "products.npz"


def assert_accurate(u, reference, rtol, max_overestimate=np.inf):
    """Check the error and its estimate. The train is evaluated on the host, so that nothing compiles."""
    points = np.random.default_rng(5).uniform(u.domain.lower, u.domain.upper, (1000, u.domain.dimension))
    expected = np.asarray(reference(points))
    error = np.sqrt(np.mean((extract_function(u.network).evaluate(points) - expected) ** 2)) / expected.std()
    assert u.stats["formulation"] == FORMULATION
    assert error <= rtol
    assert error / 1.3 <= u.error_estimate + 1e-13
    assert u.error_estimate / max_overestimate <= error


def evaluate_coupled(x):
    return jnp.exp(x[0] * x[1]) * jnp.cos(x[2] + 2 * x[3])


def build_manufactured_problem(exact, diffusion=1.0, reaction=0.0, advection=None, is_neumann=False):
    evaluate = lambda field, x: field(x) if callable(field) else jnp.asarray(field)
    flux = lambda x: jnp.dot(evaluate(diffusion, x), jax.grad(exact)(x))
    transport = lambda x: 0 if advection is None else evaluate(advection, x) @ jax.grad(exact)(x)
    source = lambda x: evaluate(reaction, x) * exact(x) + transport(x) - jnp.trace(jax.jacfwd(flux)(x))
    boundary = fnm.Neumann(field=flux) if is_neumann else fnm.Dirichlet(exact)
    coefficients = {"diffusion": diffusion, "reaction": reaction, "advection": advection}
    return fnm.Elliptic(CUBE, source, boundary=boundary, **coefficients)


@pytest.fixture(scope="module")
def exit_time():
    return fnm.solve(build_exit_time_problem(6))


@pytest.mark.parametrize(("dimension", "rtol"), [(3, 1e-6), (6, 1e-4), (20, 1e-4), (50, 1e-3)])
def test_exit_times_have_a_true_estimate_and_an_accurate_center(dimension, rtol):
    u = fnm.solve(build_exit_time_problem(dimension), rtol=rtol)
    assert_accurate(u, compute_exit_time, rtol, max_overestimate=3)
    points = np.array([[0], [0.3], [0.8]]) * np.random.default_rng(3).uniform(-1, 1, (3, dimension))
    np.testing.assert_allclose(
        extract_function(u.network).evaluate(points), compute_exit_time(points), rtol=10 * rtol
    )


def test_an_inaccurate_center_is_no_success():
    problem = fnm.Elliptic(build_cube(32, -1), 1, reaction=-1, boundary=ZERO)
    with pytest.raises(fnm.ConvergenceError, match="not by the values near the center"):
        fnm.solve(problem, rtol=2e-2, neurons=4, dictionary=PRODUCT)


def test_data_with_no_weight_in_the_norm_is_kept_at_the_center():
    u = fnm.solve(fnm.Fit(build_cube(40, -1), lambda x: x[0] + jnp.exp(-2 * x @ x)), rtol=1e-3)
    assert extract_function(u.network).evaluate(np.zeros((1, 40))) == pytest.approx(1, rel=1e-2)


def test_feynman_kac_sampling_agrees_with_products():
    points = np.array([[0.5] * 4, [0.1, 0.9] * 2])
    u = fnm.solve(products.build_chain_problem(4), rtol=1e-3)
    means, standard_errors = products.sample_chain_by_feynman_kac(points, 2**11, 4e-3)
    assert (standard_errors < 0.02 * means).all()
    assert (abs(extract_function(u.network).evaluate(points) - means) < 3 * standard_errors).all()


@pytest.mark.parametrize(
    ("build", "rtol"),
    [(lambda: build_cosine_problem(20, 1), 1e-8), (lambda: products.build_sine_sum_problem(20), 1e-6)],
)
def test_oscillating_products_in_20d(build, rtol):
    problem, exact = build()
    assert_accurate(fnm.solve(problem, rtol=rtol), jax.jit(jax.vmap(exact)), rtol)


def test_a_coupled_source_with_robin_conditions_agrees_with_finite_elements():
    u = fnm.solve(products.build_chain_problem(3), rtol=1e-4)
    assert u.stats["formulation"] == FORMULATION
    assert (
        compute_sampled_error(
            u, functools.partial(products.solve_chain_by_finite_elements, cell_count=6), 200
        )
        < 2e-3
    )


@pytest.mark.parametrize(
    "coefficients",
    [
        {
            "diffusion": np.eye(4) + 0.4 * (np.eye(4, k=1) + np.eye(4, k=-1)),
            "reaction": 1.0,
            "is_neumann": True,
        },
        {"diffusion": lambda x: jnp.exp(5 * x[0] * x[2]), "reaction": lambda x: x[1] * x[3]},
        {"advection": lambda x: jnp.array([5 * x[1], -5 * x[0], 1, 0]), "reaction": -45.0},
    ],
    ids=["matrix", "contrast", "advection and a negative reaction"],
)
def test_coefficients(coefficients):
    u = fnm.solve(build_manufactured_problem(evaluate_coupled, **coefficients), rtol=1e-5)
    assert_accurate(u, jax.jit(jax.vmap(evaluate_coupled)), 1e-5)


def test_a_source_that_is_only_rounding_error():
    exact = lambda x: jnp.exp(0.6 * x[0] + 0.8 * x[1]) * jnp.sin(x[2]) / 3
    assert_accurate(fnm.solve(build_manufactured_problem(exact), rtol=1e-8), jax.jit(jax.vmap(exact)), 1e-8)


def test_the_estimate_near_a_resonance():
    reaction = -4.0004 * np.pi**2
    problem = fnm.Elliptic(CUBE, lambda x: jnp.prod(jnp.sin(np.pi * x)), reaction=reaction, boundary=ZERO)
    assert_accurate(
        fnm.solve(problem), lambda x: np.sin(np.pi * x).prod(axis=1) / (4 * np.pi**2 + reaction), 1e-4
    )


def test_periodic_and_natural_conditions_give_the_solution_of_zero_mean():
    exact = lambda x: np.sin(2 * np.pi * x[:, 0] + 1) * np.cos(np.pi * x[:, 3])
    source = lambda x: 5 * np.pi**2 * jnp.sin(2 * np.pi * x[0] + 1) * jnp.cos(np.pi * x[3])
    assert_accurate(fnm.solve(fnm.Elliptic(CUBE, source, boundary=fnm.Periodic(0)), rtol=1e-8), exact, 1e-8)


def test_conditions_on_single_faces_and_a_jump_in_the_diffusion():
    boundary = [fnm.Dirichlet(3, where=lambda x: x[0] == 0, penalty=0.5), fnm.Neumann(1, where="x0+")]
    layers = fnm.Piecewise([(fnm.Box([0] * 4, [0.4, 1, 1, 1]), 1.0)], 100.0)
    u = fnm.solve(fnm.Elliptic(CUBE, diffusion=layers, boundary=boundary), rtol=1e-8)
    assert_accurate(u, lambda x: 3.5 + np.minimum(x[:, 0], 0.4) + np.maximum(x[:, 0] - 0.4, 0) / 100, 1e-8)


def test_boundary_data_that_is_undefined_inside_the_box():
    value = lambda x: jnp.where(jnp.max(abs(x - 0.5)) < 0.5, jnp.nan, x[0] * x[1] - x[3])
    u = fnm.solve(fnm.Elliptic(CUBE, boundary=fnm.Dirichlet(value)), rtol=1e-7, dictionary=PRODUCT)
    assert_accurate(u, lambda x: x[:, 0] * x[:, 1] - x[:, 3], 1e-7)


@pytest.mark.parametrize(("length", "offset", "amplitude"), [(1, 0, 1), (1e-6, 1e-3, 1e9)])
def test_boundary_layers_in_any_units(length, offset, amplitude):
    box, width = fnm.Box([offset] * 4, [offset + length] * 4), 1e-3 * length
    problem = fnm.Elliptic(box, amplitude, diffusion=width**2, reaction=1, boundary=ZERO)
    u = extract_function(fnm.solve(problem, rtol=1e-5).network)
    distances = width * np.linspace(0, 8, 17)
    points = np.column_stack([offset + distances, np.full((17, 3), offset + length / 2)])
    np.testing.assert_allclose(u.evaluate(points) / amplitude, 1 - np.exp(-distances / width), atol=1e-4)


def test_a_small_source_is_not_lost():
    source = lambda x: 1 + jnp.where(jnp.max(abs(x - 0.37)) < 0.005, 1e8, 0.0)
    u = fnm.solve(fnm.Elliptic(CUBE, source, reaction=1), rtol=1e-2)
    assert u.stats["formulation"] == FORMULATION
    assert u.integrate(lambda x, u: u) == pytest.approx(2, rel=1e-3)


def test_a_peak_whose_norm_no_uniform_point_sees():
    center, width = np.linspace(0.2, 0.8, 12), 0.03
    peak = lambda x: jnp.exp(-jnp.sum((x - center) ** 2) / (2 * width**2)) / (np.sqrt(np.pi) * width) ** 6
    u = fnm.solve(fnm.Fit(build_cube(12), lambda x: x[0] + peak(x)))
    assert u.integrate(lambda x, u: (u - x[0]) ** 2) == pytest.approx(1, rel=1e-3)


def test_data_that_does_not_compress_is_named():
    problem = fnm.Elliptic(build_cube(2), lambda x: jnp.where(x.sum() < 0.7, 1.0, 0.0), boundary=ZERO)
    with pytest.raises(fnm.ConvergenceError, match="`source` does not compress"):
        fnm.solve(problem, dictionary=PRODUCT)


def test_the_automatic_choice_leaves_such_data_to_collocation():
    options = validate_options()
    problem = fnm.Fit(CUBE, lambda x: jnp.abs(x[0] + x[1] - x[2] - 0.1 * x[3]))
    context = SolveContext(
        problem, options.criteria, SolveMonitor(None), np.random.default_rng(0), None, 0.0, False
    )
    first, fallback = add_product_phase(context, options, lambda *_: [Phase(lambda _: "collocation")])
    assert first.build(None) is None
    assert fallback.trial.build() is None
    assert fallback.build(None) == "collocation"


def test_products_take_over_from_a_slow_collocation_and_resume():
    def compute_layers(x):
        return jnp.prod(x - jnp.exp(150 * (x - 1))) * jnp.exp(x[0] * x[1])

    source = lambda x: jax.grad(compute_layers)(x).sum() - jnp.trace(jax.hessian(compute_layers)(x)) / 150
    problem = fnm.Elliptic(build_cube(2), source, diffusion=1 / 150, advection=[1, 1], boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-6)
    assert_accurate(u, jax.vmap(compute_layers), 1e-6)
    assert_accurate(fnm.solve(problem, rtol=1e-8, start=u), jax.vmap(compute_layers), 1e-8)


@pytest.mark.parametrize("is_neumann", [False, True])
def test_the_estimate_is_sharp_where_the_compression_limits_the_error(is_neumann):
    exact = lambda x: 1 / (1 + 3 * (x[:2] - 0.4) @ (x[:2] - 0.4) + x[2] * x[3])
    problem = build_manufactured_problem(exact, reaction=1.0, is_neumann=is_neumann)
    assert_accurate(fnm.solve(problem, rtol=1e-2), jax.vmap(exact), 1e-2, max_overestimate=5)


def test_a_report_precedes_a_second_compression(monkeypatch):
    """Otherwise the time limit, which needs a report to return, would not apply to it."""
    monkeypatch.setattr(
        SeparableDiscretization, "_compress_again", lambda *_: pytest.fail("compressed again")
    )
    monkeypatch.setattr(SeparableOptions, "get_data_rtol", lambda *_: 1e-2)
    problem = fnm.Elliptic(build_cube(2), 1, diffusion=lambda x: 2 + jnp.sin(9 * x[0] * x[1]), boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-8, dictionary=PRODUCT, time_limit=1e-6, throw=False)
    assert u.result == fnm.Result.time_reached


def test_neurons_limits_the_rank():
    problem = build_exit_time_problem(5)
    u = fnm.solve(problem, neurons=3, dictionary=PRODUCT)
    assert u.neurons == 3
    assert_accurate(u, compute_exit_time, 1e-2, max_overestimate=3)
    assert (
        fnm.solve(problem, rtol=1e-6, neurons=3, dictionary=PRODUCT, throw=False).result
        == fnm.Result.width_reached
    )


def test_the_energy_estimate_is_true(exit_time):
    u = fnm.solve(exit_time.problem, rtol=1e-2, norm="energy")
    # The energy exceeds its minimum by half the squared error.
    minimum = fnm.solve(exit_time.problem, rtol=1e-5, norm="energy").history.energy[-1]
    assert 0.5 <= np.sqrt(1 - u.history.energy[-1] / minimum) / u.error_estimate <= 1


@pytest.mark.parametrize("value", [0, 300])
def test_a_constant_solution_succeeds(value):
    u = fnm.solve(fnm.Elliptic(CUBE, boundary=fnm.Dirichlet(value)), dictionary=PRODUCT)
    assert extract_function(u.network).evaluate(np.full((1, 4), 0.3)) == pytest.approx(value, abs=1e-9)


def test_float32(float32):
    u = fnm.solve(products.build_chain_problem(4), rtol=1e-3)
    assert u(np.full(4, 0.5)).dtype == np.float32
    jax.config.update("jax_enable_x64", True)
    assert_accurate(
        u, extract_function(fnm.solve(products.build_chain_problem(4), rtol=1e-6).network).evaluate, 1e-3
    )


def test_jets_equal_autodiff_of_the_element(exit_time):
    network, point = exit_time.network, np.array([0.3, -1, 0.9, 0, 0.7, -0.5])
    function = functools.partial(network.elements.element, network.coefficients @ network.parameters)
    expected = jax.jit(lambda x: jets.compute_jet(function, 1, x))(point)
    np.testing.assert_allclose(exit_time.jets(point[:, None], 1)[:, 0], expected, atol=1e-12)
    assert jnp.trace(exit_time.derivative(np.full(6, 0.2), 2)) == pytest.approx(-1, rel=1e-2)


def test_integrals_are_exact_where_sampling_fails():
    u = fnm.solve(build_cosine_problem(20, 1)[0], rtol=1e-8)
    assert u.integrate(lambda x, u: (x[0] * u) ** 2) == pytest.approx(
        (1 / 6 + 1 / (4 * np.pi**2)) / 2**19, rel=1e-8
    )
    assert u.integrate(lambda x, u, du: du @ du) == pytest.approx(20 * np.pi**2 / 2**20, rel=1e-8)


def test_other_densities_are_sampled():
    u = fnm.solve(fnm.Fit(build_cube(2), lambda x: x[0] * x[1]), dictionary=PRODUCT)
    assert u.integrate(lambda x, u: u**3) == pytest.approx(1 / 16)


def test_a_loaded_solution_is_equal_and_resumes(exit_time, tmp_path):
    exit_time.save(tmp_path / "u.npz")
    loaded, point = fnm.load(tmp_path / "u.npz"), np.full(6, 0.3)
    assert loaded(point) == exit_time(point)
    resumed = fnm.solve(exit_time.problem, rtol=1e-5, start=loaded)
    assert_accurate(resumed, compute_exit_time, 1e-5)
    assert resumed.stats["steps"] < exit_time.stats["steps"]


def test_the_frozen_file_matches_its_closed_form():
    points = np.random.default_rng(0).random((5, 3))
    expected = np.where(points[:, 0] < 0.4, points[:, 0], 0.4) * points[:, 2] + points[:, 1] ** 2
    np.testing.assert_allclose(fnm.load(FROZEN_FILE)(points), expected, atol=1e-8)


@pytest.mark.parametrize("change", [{"weighted_axis": 3}, {"breakpoints": [[0, 1]] * 3}, {"cores": [[1.0]]}])
def test_a_damaged_record_is_rejected(change, tmp_path):
    arrays = dict(np.load(FROZEN_FILE))
    header = json.loads(arrays["header"].tobytes())
    assert header["version"] == 2
    header["elements"][0] |= change
    np.savez(tmp_path / "u.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(ValueError, match="is damaged"):
        fnm.load(tmp_path / "u.npz")


def test_the_leading_factor_is_plotted(exit_time):
    lines = fnm.plots.neurons(exit_time, Figure().subplots(), axes=[2]).get_lines()
    values = abs(lines[0].get_ydata())
    assert values[0] < 1e-3 < 1 < values.max()


def build_parametrized_problem(p):
    """Return −∇·(p₀∇u) + p₁u = p₂ cos πx₀ cos πx₃ + 1 with zero flux."""
    source = lambda x: p[2] * jnp.cos(np.pi * x[0]) * jnp.cos(np.pi * x[3]) + 1
    return fnm.Elliptic(CUBE, source, diffusion=lambda x: p[0], reaction=p[1])


def compute_corner_value(p):
    return p[2] / (2 * np.pi**2 * p[0] + p[1]) + 1 / p[1]


def test_gradients_match_the_closed_form():
    solve = lambda p: fnm.solve(build_parametrized_problem(p), rtol=1e-7)(np.zeros(4))
    parameters = jnp.array([0.3, 2.0, 5.0])
    np.testing.assert_allclose(
        jax.grad(solve)(parameters), jax.grad(compute_corner_value)(parameters), rtol=1e-6
    )


def test_the_derivative_in_a_robin_coefficient_and_a_dirichlet_value():
    def solve(p):
        boundary = [fnm.Dirichlet(p**2, where="x0-"), fnm.Robin(3 - p, where="x0+")]
        return fnm.solve(fnm.Elliptic(CUBE, boundary=boundary), dictionary=PRODUCT)(np.ones(4))

    expected = jax.jvp(lambda p: p**2 / (4 - p), (2.0,), (1.0,))
    np.testing.assert_allclose(jax.jvp(solve, (2.0,), (1.0,)), expected, rtol=1e-6)


def test_a_batch():
    parameters = np.array([[0.3, 2, 5], [1, 1, -4]])
    batch = fnm.solve_batch(build_parametrized_problem, parameters, dictionary=PRODUCT, rtol=1e-7)
    np.testing.assert_allclose(batch(np.zeros(4)), compute_corner_value(parameters.T), rtol=1e-6)


def solve_scaled_source(scale):
    return fnm.solve(fnm.Elliptic(CUBE, scale, boundary=ZERO), dictionary=PRODUCT)(np.zeros(4))


@pytest.mark.parametrize(
    ("message", "problem", "options"),
    [
        ("not a Box", lambda: fnm.Elliptic(fnm.Ball([0] * 2, 1), 1, boundary=ZERO), {}),
        ("order 2", lambda: fnm.Elliptic(build_cube(1), 1, order=4, reaction=1), {}),
        (
            "part of a face",
            lambda: fnm.Elliptic(CUBE, 1, boundary=fnm.Dirichlet(0, where=lambda x: x[0] < 0.5)),
            {},
        ),
        ("`quadrature`", lambda: fnm.Fit(CUBE, 1), {"quadrature": fnm.Sobol(64)}),
        ("`method`", lambda: fnm.Fit(CUBE, 1), {"method": fnm.RelaxedGreedy()}),
        ("unions", lambda: fnm.Fit(CUBE, 1), {"dictionary": PRODUCT | fnm.Tanh()}),
    ],
)
def test_unsupported_input_is_refused(message, problem, options):
    with pytest.raises(ValueError, match=message):
        fnm.solve(problem(), **{"dictionary": PRODUCT} | options)


@pytest.mark.parametrize(
    ("message", "transform"), [("`jax.jit`", jax.jit), ("first derivatives", lambda f: jax.grad(jax.grad(f)))]
)
def test_unsupported_transformations_are_refused(message, transform):
    with pytest.raises(ValueError, match=message):
        transform(solve_scaled_source)(1.0)
