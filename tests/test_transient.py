"""`solve_transient` against closed forms: both orders in time, rough data, derivatives and files."""

from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import meshio
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.transient_cases import build_listed_cases, generate_transient_case
from fnm_jax.discretization.transient.pulses import PulseSearch

pytestmark = pytest.mark.slow

FORMAT_2_DIRECTORY = Path(__file__).parent / "format_2"
INTERVAL = fnm.Interval(0, 1)
BAR = fnm.Elliptic(INTERVAL, boundary=fnm.Dirichlet())
RATE = np.pi**2


def sine(x):
    return jnp.sin(np.pi * x[0])


@pytest.fixture(scope="module")
def cooling():
    return fnm.solve_transient(BAR, sine, [0, 0.1, 0.2], rtol=1e-7)


@pytest.mark.parametrize("name", ["D1", "D3"])
def test_listed_cases_meet_their_tolerance_with_a_true_estimate(name):
    case, _ = build_listed_cases()[name]
    u = case.solve()
    assert case.measure_error(u) / 2 < u.error_estimate <= case.rtol


@pytest.mark.parametrize("index", [1, 10], ids=["discontinuous initial value", "wave in 2D"])
def test_generated_problems_meet_their_tolerance(index):
    case = generate_transient_case(0, index)
    u = case.solve()
    assert u.error_estimate / 5 < case.measure_error(u) <= case.rtol


def test_estimate_that_a_later_pass_contradicts_is_withdrawn():
    case = generate_transient_case(71, 19)
    u = case.solve()
    assert case.measure_error(u) <= u.error_estimate <= case.rtol


def test_nonlinear_equation_follows_its_closed_form():
    burgers = fnm.Equation(
        INTERVAL, lambda x, u, du, d2u: u * du[0] - 0.1 * d2u[0, 0], boundary=fnm.Dirichlet()
    )
    exact = lambda t, x: (
        0.2 * np.pi * jnp.sin(np.pi * x) / (1.5 * np.exp(0.1 * RATE * t) + jnp.cos(np.pi * x))
    )
    u, x = fnm.solve_transient(burgers, lambda x: exact(0, x[0]), [0, 1], rtol=1e-6), np.linspace(0, 1, 9)
    np.testing.assert_allclose(u(1, x), exact(1, x), atol=1e-7)


@pytest.mark.parametrize(
    ("amplitude", "expected"),
    [
        (lambda t: float(0.031 < t < 0.032), (np.exp(-RATE * 0.068) - np.exp(-RATE * 0.069)) / RATE),
        (lambda t: max(0.0, t - 0.0501), (0.0499 + np.expm1(-RATE * 0.0499) / RATE) / RATE),
        (lambda t: jnp.where(abs(t - 0.0313) < 5e-8, 1e7, 0), np.exp(-RATE * 0.0687)),
        (
            lambda t: jnp.interp(t, 0.0313 + np.array([-1e-6, 0, 1e-6]), np.array([0, 1e6, 0])),
            np.exp(-RATE * 0.0687),
        ),
    ],
    ids=[
        "short pulse",
        "kink before the first stage of a step",
        "pulse between all samples",
        "spike in a table",
    ],
)
def test_source_that_is_not_smooth_in_time(amplitude, expected):
    problem = lambda t: fnm.Elliptic(INTERVAL, amplitude(t), reaction=RATE)
    u = fnm.solve_transient(problem, 0, [0, 0.1], atol=1e-7 * expected)
    np.testing.assert_allclose(u(0.1, 0.5), expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("amplitude", "width"),
    [
        (lambda t: jnp.exp(-(((t - 0.313) / 1e-7) ** 2)), 1e-7),
        (lambda t: 1 / (1 + ((t - 0.313) / 1e-7) ** 2), 1e-7),
        (lambda t: np.exp(-(((t - 0.313) / 3e-4) ** 2)), 3e-4),
    ],
    ids=["Gaussian", "Lorentzian", "NumPy"],
)
def test_pulse_search_resolves_a_weak_pulse_and_nothing_else(amplitude, width):
    sample = lambda t, _: [1e-3 * amplitude(t) + t**2]
    ends = PulseSearch().find_cells(sample, ["source"], np.array([0.0, 1.0]))
    assert 0.313 - 4 * width < ends[ends < 0.313].max() < ends[ends >= 0.313].min() < 0.313 + 4 * width
    assert abs(ends - 0.313).max() < 0.02


def test_trajectory_is_defined_between_the_output_times(cooling):
    np.testing.assert_allclose([cooling(t, 0.5) for t in (0, 0.05)], np.exp([0, -0.05 * RATE]), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(cooling)(0.13, 0.5), -RATE * np.exp(-0.13 * RATE), rtol=1e-4)
    assert np.isnan(jax.jit(cooling)(0.3, 0.5))
    with pytest.raises(ValueError, match="`t` must lie between 0 and 0.2"):
        cooling.at(0.3)


def test_derivatives_in_a_coefficient_and_the_initial_value():
    def compute_center(parameters):
        problem = fnm.Elliptic(INTERVAL, diffusion=parameters[0], boundary=fnm.Dirichlet())
        return fnm.solve_transient(problem, lambda x: parameters[1] * sine(x), [0, 0.1], rtol=1e-7)(0.1, 0.5)

    gradient = jax.grad(compute_center)(jnp.array([2.0, 3.0]))
    np.testing.assert_allclose(gradient, np.exp(-0.2 * RATE) * np.array([-0.3 * RATE, 1]), rtol=1e-6)


def test_derivative_that_the_neurons_do_not_resolve_raises():
    initial = lambda amplitude: lambda x: sine(x) + amplitude * jnp.sin(200 * np.pi * x[0])
    solve = lambda amplitude: fnm.solve_transient(BAR, initial(amplitude), [0, 0.1], initial_velocity=0)
    with pytest.raises(fnm.ConvergenceError, match="do not resolve its derivative"):
        jax.grad(lambda amplitude: solve(amplitude)(0.1, 0.5))(0.0)


def test_blow_up_raises_and_names_its_time():
    problem = fnm.Equation(INTERVAL, lambda x, u, du, d2u: -d2u[0, 0] - u * u, boundary=fnm.Dirichlet())
    with pytest.raises(fnm.ConvergenceError, match=r"did not get beyond t = 0\.02"):
        fnm.solve_transient(problem, lambda x: 50 * sine(x), [0, 1], neurons=128)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0]}, "`times` must increase"),
        ({"times": [0, 1, 1]}, "`times` must increase"),
        ({"initial": lambda x: jnp.ones(2)}, "`initial` must give a number"),
        ({"initial_velocity": np.nan}, "`initial_velocity` must be finite"),
        ({"mass": 0}, "`mass` must be positive"),
        ({"problem": lambda t: 1}, "`problem` must be"),
        ({"problem": lambda t: fnm.Elliptic(fnm.Interval(0, 1 + t))}, "`problem` must keep"),
        ({"quadrature": fnm.Sobol(64)}, "`quadrature` must be None"),
    ],
)
def test_invalid_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fnm.solve_transient(**{"problem": BAR, "initial": 1, "times": [0, 1]} | arguments)


def test_saved_trajectory_loads_with_its_dense_output(cooling, tmp_path):
    cooling.save(tmp_path / "u.npz")
    loaded = fnm.load(tmp_path / "u.npz")
    assert [loaded(t, 0.3) for t in (0.05, 0.2)] == [cooling(t, 0.3) for t in (0.05, 0.2)]
    assert loaded.error_estimate == cooling.error_estimate


def test_frozen_file_holds_a_cooling_bar():
    loaded = fnm.load(FORMAT_2_DIRECTORY / "trajectory.npz")
    np.testing.assert_allclose(
        [loaded(t, 0.5) for t in (0.04, 0.1)], np.exp([-0.04 * RATE, -0.1 * RATE]), rtol=1e-5
    )


def test_export_lists_one_file_for_each_time(cooling, tmp_path):
    cooling.export(tmp_path / "u.pvd")
    entries = ElementTree.parse(tmp_path / "u.pvd").findall(".//DataSet")
    assert [float(entry.get("timestep")) for entry in entries] == [0, 0.1, 0.2]
    mesh = meshio.read(tmp_path / entries[-1].get("file"))
    np.testing.assert_allclose(
        mesh.point_data["u"], np.exp(-0.2 * RATE) * np.sin(np.pi * mesh.points[:, 0]), atol=1e-7
    )


def test_plot_labels_each_snapshot(cooling):
    from matplotlib.figure import Figure

    legend = cooling.plot(Figure().subplots()).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["t = 0", "t = 0.1", "t = 0.2"]


def test_a_constant_initial_value_hides_no_later_snapshot():
    from matplotlib.figure import Figure

    bar = fnm.Elliptic(fnm.Interval(0, 1), boundary=fnm.Dirichlet())
    lower, upper = fnm.solve_transient(bar, 100, [0, 0.2], rtol=1e-2).plot(Figure().subplots()).get_ylim()
    assert lower <= 0
    assert upper >= 100
