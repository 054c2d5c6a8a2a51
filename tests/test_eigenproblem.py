"""`solve_eigenproblem` against closed forms: values, multiplicities, estimates, derivatives and files."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.eigenvalue_cases import generate_eigen_case, list_disc_eigenvalues
from fnm_jax.discretization.spectral.reduced import compute_invariant_subspace

pytestmark = pytest.mark.slow

FORMAT_2_DIRECTORY = Path(__file__).parent / "format_2"
INTERVAL = fnm.Interval(0, 1)
STRING = fnm.Elliptic(INTERVAL, boundary=fnm.Dirichlet())
DISC = fnm.Elliptic(fnm.Ball([0, 0], 1), boundary=fnm.Dirichlet())


@pytest.fixture(scope="module")
def string_modes():
    return fnm.solve_eigenproblem(STRING, 3, mass=2, rtol=1e-8)


@pytest.fixture(scope="module")
def disc_modes():
    return fnm.solve_eigenproblem(DISC, 6, rtol=1e-6)


def test_double_eigenvalues_occur_twice_with_a_true_estimate(disc_modes):
    error = np.abs(disc_modes.values / np.sort(list_disc_eigenvalues())[:6] - 1).max()
    assert error / 2 < disc_modes.error_estimate < min(1e-6, 5 * error)


def test_functions_of_a_double_eigenvalue_are_orthonormal(disc_modes):
    points, weights = fnm.Gauss(6, 8).interior(DISC.domain, np.random.default_rng(0))[:2]
    values = np.array([function.jets(points.T, 0)[0] for function in disc_modes.functions])
    np.testing.assert_allclose(values * weights @ values.T, np.eye(6), atol=1e-5)


def test_functions_are_normalized_in_the_mass(string_modes):
    x = np.linspace(0, 1, 9)
    np.testing.assert_allclose(string_modes.values, (np.pi * np.arange(1, 4)) ** 2 / 2, rtol=1e-8)
    np.testing.assert_allclose(string_modes.functions[0](x), np.sin(np.pi * x), atol=1e-6)


@pytest.mark.parametrize("shift", [(30 * np.pi) ** 2, 9000.0])
def test_shift_selects_the_nearest_even_if_it_is_an_eigenvalue(shift):
    values = fnm.solve_eigenproblem(STRING, 3, shift=shift, rtol=1e-7).values
    np.testing.assert_allclose(values, (np.pi * np.arange(29, 32)) ** 2, rtol=1e-7)


def test_rounding_errors_give_no_spurious_mode_among_many():
    values = fnm.solve_eigenproblem(STRING, 60, rtol=1e-6).values
    np.testing.assert_allclose(values, (np.pi * np.arange(1, 61)) ** 2, rtol=1e-6)


def test_zero_eigenvalue_is_measured_against_the_smallest_other():
    values = fnm.solve_eigenproblem(fnm.Elliptic(INTERVAL), 2, rtol=1e-8).values
    np.testing.assert_allclose(values, [0, np.pi**2], atol=1e-8 * np.pi**2)


@pytest.mark.parametrize("index", [3, 5, 9], ids=["materials", "beam", "variable mass"])
def test_generated_problems_meet_their_tolerance(index):
    case = generate_eigen_case(0, index)
    assert case.measure_error(case.solve()) <= case.rtol


def test_elastic_modes_include_the_density():
    square = fnm.Box([0, 0], [1, 1])
    sliding = [fnm.Dirichlet(component=i, where=lambda x, i=i: abs(x[i] - 0.5) > 0.5 - 1e-9) for i in (0, 1)]
    problem = fnm.Elasticity(square, young=1, poisson=0.3, density=2, boundary=sliding)
    shear_mode, pressure_mode = 2 / 2.6, 1 / (1 - 0.3**2)
    expected = np.pi**2 * np.array([shear_mode, pressure_mode, pressure_mode]) / 2
    np.testing.assert_allclose(fnm.solve_eigenproblem(problem, 3).values, expected, rtol=1e-4)


def test_arnoldi_finds_both_copies_of_an_interior_double_eigenvalue():
    values = np.repeat(np.arange(1.0, 201), 2)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((400, 400)))[0]
    found, _ = compute_invariant_subspace(rotation / values @ rotation.T, 4, 50.4)
    np.testing.assert_allclose(np.sort(found), [50, 50, 51, 51])


def test_derivatives_in_coefficients_mass_and_length():
    def compute_eigenvalue(parameters):
        diffusion, slope, mass, length = parameters
        options = {"diffusion": diffusion, "reaction": lambda x: slope * x[0], "boundary": fnm.Dirichlet()}
        problem = fnm.Elliptic(fnm.Interval(0, length), **options)
        return fnm.solve_eigenproblem(problem, 1, mass=mass, rtol=1e-8).values[0]

    eigenvalue = 3 * np.pi**2 / (5 * 2**2)
    gradient = jax.grad(compute_eigenvalue)(jnp.array([3.0, 0.0, 5.0, 2.0]))
    np.testing.assert_allclose(gradient, [eigenvalue / 3, 1 / 5, -eigenvalue / 5, -eigenvalue], rtol=1e-6)


def test_gradient_in_thousands_of_parameters():
    wavenumbers = np.pi * np.arange(1100)

    def compute_eigenvalue(amplitudes, diffusion, mass):
        reaction = lambda x: amplitudes @ jnp.cos(wavenumbers * x[0])
        problem = fnm.Elliptic(INTERVAL, diffusion=diffusion, reaction=reaction, boundary=fnm.Dirichlet())
        return fnm.solve_eigenproblem(problem, 1, mass=mass, rtol=1e-8).values[0]

    gradient, *others = jax.grad(compute_eigenvalue, (0, 1, 2))(jnp.zeros(1100), 3.0, 2.0)
    np.testing.assert_allclose(gradient, np.pad([1 / 2, 0, -1 / 4], (0, 1097)), atol=1e-6)
    np.testing.assert_allclose(others, [np.pi**2 / 2, -3 * np.pi**2 / 4], rtol=1e-6)


def test_transformations_that_would_be_wrong_are_refused():
    solve = lambda mass: fnm.solve_eigenproblem(STRING, 1, mass=mass)
    with pytest.raises(TypeError, match="needs concrete data"):
        jax.jit(lambda mass: solve(mass).values)(1.0)
    with pytest.raises(TypeError, match="no second derivative"):
        jax.grad(jax.grad(lambda mass: solve(mass).values[0]))(1.0)
    with pytest.raises(TypeError, match="Only the `values`"):
        jax.grad(lambda mass: solve(mass).functions[0](0.5))(1.0)
    with pytest.raises(ValueError, match="moves a jump in `mass`"):
        jax.grad(lambda cut: solve(lambda x: jnp.where(x[0] < cut, 1.0, 2.0)).values[0])(0.5)


@pytest.mark.parametrize(
    ("limit", "result"),
    [({"neurons": 64}, fnm.Result.width_reached), ({"time_limit": 1e-3}, fnm.Result.time_reached)],
)
def test_missed_tolerance_raises_with_the_best_eigenpairs(limit, result):
    with pytest.raises(fnm.ConvergenceError, match="rtol = 1e-10") as caught:
        fnm.solve_eigenproblem(DISC, rtol=1e-10, **limit)
    assert caught.value.solution.result == result
    assert caught.value.solution.error_estimate > 1e-10


def test_start_resumes_from_earlier_eigenpairs(disc_modes):
    resumed = fnm.solve_eigenproblem(DISC, 6, rtol=1e-9, start=disc_modes)
    np.testing.assert_allclose(resumed.values, np.sort(list_disc_eigenvalues())[:6], rtol=1e-9)
    np.testing.assert_array_equal(
        resumed.functions[0].parameters[:64], disc_modes.functions[0].parameters[:64]
    )


@pytest.mark.parametrize(
    ("problem", "arguments", "message"),
    [
        (fnm.Elliptic(INTERVAL, 1), {}, "`source` must be zero"),
        (fnm.Elliptic(INTERVAL, boundary=fnm.Dirichlet(1)), {}, "`boundary` must be zero"),
        (fnm.Elliptic(INTERVAL, advection=[1.0]), {}, "`advection` must be None"),
        (fnm.Elliptic(INTERVAL, fnm.PointLoad(0.5, 1)), {}, "PointLoad"),
        (fnm.Fit(INTERVAL, 1), {}, "`problem` must be"),
        (STRING, {"count": 0}, "`count` must be at least 1"),
        (STRING, {"count": 40, "neurons": 64}, "`count` = 40 needs"),
        (STRING, {"mass": lambda x: x[0] - 0.5}, "`mass` must be positive"),
        (STRING, {"norm": "energy"}, "`norm` must be 'L2'"),
        (STRING, {"tolerance": 1}, "no option `tolerance`"),
    ],
)
def test_invalid_input_is_named(problem, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fnm.solve_eigenproblem(problem, **arguments)


def test_saved_eigenpairs_load_unchanged(string_modes, tmp_path):
    string_modes.save(tmp_path / "modes.npz")
    loaded = fnm.load(tmp_path / "modes.npz")
    np.testing.assert_array_equal(loaded.values, string_modes.values)
    assert loaded.functions[2](0.3) == string_modes.functions[2](0.3)
    assert (loaded.error_estimate, loaded.result) == (string_modes.error_estimate, string_modes.result)


def test_frozen_file_holds_the_modes_of_a_string():
    loaded = fnm.load(FORMAT_2_DIRECTORY / "eigenpairs.npz")
    np.testing.assert_allclose(loaded.values, [np.pi**2, 4 * np.pi**2], rtol=1e-8)
    np.testing.assert_allclose(loaded.functions[0](0.5), np.sqrt(2), rtol=1e-6)


def test_file_with_fewer_functions_than_values_is_damaged(tmp_path):
    with np.load(FORMAT_2_DIRECTORY / "eigenpairs.npz") as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].tobytes())
    assert header["version"] == 2
    header["solutions"].pop()
    np.savez(
        tmp_path / "modes.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    )
    with pytest.raises(ValueError, match="is damaged"):
        fnm.load(tmp_path / "modes.npz")


def test_plot_titles_each_mode_with_its_eigenvalue(string_modes):
    from matplotlib.figure import Figure

    axs = string_modes.plot(Figure().subplots(3))
    assert [ax.get_title() for ax in axs] == ["λ = 4.9348", "λ = 19.7392", "λ = 44.4132"]
