"""Warm starts from a saved solution, and interruption by SIGINT, for every discretization."""

import functools
import signal
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.discretization.galerkin import relaxed
from fnm_jax.networks.network import Network
from fnm_jax.problems.partition import Partition
from tests.helpers import LINE
from tests.solver_cases import (
    GREEDY_WITHOUT_REFINEMENT,
    SOLVER_CASES,
    TEST_POINTS,
    build_point_load_case,
    build_screened_case,
    solve_initial_case,
)

pytestmark = pytest.mark.slow

parametrize_solver_cases = pytest.mark.parametrize("name", SOLVER_CASES)


@functools.cache
def load_start(name):
    with tempfile.TemporaryDirectory() as directory:
        solve_initial_case(name).save(Path(directory) / "u.npz")
        return fnm.load(Path(directory) / "u.npz")


def resume_solve(name, perturbation=0, **options):
    case = SOLVER_CASES[name].build_case(perturbation)
    u = fnm.solve(case.problem, start=load_start(name), **SOLVER_CASES[name].options, **options)
    return u, case.compute_error(u)


def compute_start_error(name):
    return SOLVER_CASES[name].build_case(0).compute_error(load_start(name))


@parametrize_solver_cases
def test_a_loaded_solution_and_its_history_are_bitwise_equal(name):
    u, loaded_solution = solve_initial_case(name), load_start(name)
    assert (repr(loaded_solution), str(loaded_solution.history)) == (repr(u), str(u.history))
    np.testing.assert_array_equal(loaded_solution(TEST_POINTS), u(TEST_POINTS))
    for loaded_entry, expected_entry in zip(loaded_solution.history.entries, u.history.entries, strict=True):
        np.testing.assert_array_equal(loaded_entry.network.parameters, expected_entry.network.parameters)
        np.testing.assert_array_equal(loaded_entry.network.coefficients, expected_entry.network.coefficients)


@parametrize_solver_cases
def test_a_warm_start_adds_neurons_and_reduces_the_error(name):
    u, error = resume_solve(name, **SOLVER_CASES[name].resume_criteria)
    assert u.neurons > load_start(name).neurons
    assert error < 0.8 * compute_start_error(name)
    assert error / 3 < u.error_estimate
    if name in ("weak", "relaxed"):
        np.testing.assert_array_equal(u.parameters[: load_start(name).neurons], load_start(name).parameters)


@parametrize_solver_cases
def test_a_start_within_the_tolerance_keeps_its_width_and_accuracy(name):
    u, error = resume_solve(name, rtol=20 * load_start(name).error_estimate)
    assert u.neurons == load_start(name).neurons
    assert error <= 1.01 * compute_start_error(name)


@parametrize_solver_cases
def test_the_error_is_reestimated_when_the_data_changes(name):
    u, error = resume_solve(
        name, perturbation=0.5, rtol=max(1e-4, 2 * load_start(name).error_estimate), neurons=128, throw=False
    )
    assert error < 3 * u.error_estimate
    assert error < 0.8 * SOLVER_CASES[name].build_case(0.5).compute_error(load_start(name))


@pytest.mark.parametrize("amplitude", [0, 1e-20])
def test_a_start_far_larger_than_the_solution_causes_no_rounding_error(amplitude):
    problem = fnm.Elliptic(LINE, lambda x: amplitude * (1 + np.pi**2) * jnp.cos(np.pi * x[0]), reaction=1)
    u = fnm.solve(problem, rtol=1e-3, start=load_start("weak"), **SOLVER_CASES["weak"].options)
    assert u.neurons == load_start("weak").neurons
    np.testing.assert_allclose(
        u(TEST_POINTS), amplitude * np.cos(np.pi * TEST_POINTS), rtol=0, atol=1e-3 * amplitude
    )


def test_the_relaxed_algorithm_returns_an_exact_zero_solution():
    u = fnm.solve(fnm.Elliptic(LINE, 0, reaction=1), neurons=16, **SOLVER_CASES["relaxed"].options)
    np.testing.assert_array_equal(u(TEST_POINTS), 0)


def test_a_perturbed_point_load_is_detected_despite_a_zero_residual():
    accurate_start = fnm.solve(build_point_load_case(0).problem, rtol=1e-7)
    assert (
        build_point_load_case(1e-4).compute_error(
            fnm.solve(build_point_load_case(1e-4).problem, rtol=1e-6, start=accurate_start)
        )
        < 1e-6
    )


def test_a_start_with_other_subdomains_is_ignored():
    elements = SubdomainElements.from_elements(fnm.Fourier().build_elements(LINE, 0, bounded=False))
    partition = Partition(LINE, [fnm.Interval(0, 0.5), fnm.Interval(0.5, 1)])
    piecewise_start = fnm.Solution(
        LINE, Network(elements, np.array([[0.0, 1, 0], [0, 1, 1]]), np.array([1.0, 2]), partition), 0.0
    )
    assert (
        build_screened_case(0).compute_error(
            fnm.solve(build_screened_case(0).problem, rtol=1e-6, start=piecewise_start)
        )
        < 1e-6
    )


def test_the_start_sets_the_dictionary_and_a_tolerance_still_selects_collocation():
    case = build_screened_case(0)
    u = fnm.solve(case.problem, neurons=32, method=GREEDY_WITHOUT_REFINEMENT, start=load_start("weak"))
    np.testing.assert_array_equal(u.parameters[:16], load_start("weak").parameters)
    np.testing.assert_array_equal(
        u.history.entries[0].network.coefficients, load_start("weak").history.at(4).coefficients
    )
    assert (
        case.compute_error(
            fnm.solve(case.problem, rtol=1e-10, method=GREEDY_WITHOUT_REFINEMENT, start=load_start("weak"))
        )
        < 1e-10
    )


def build_single_neuron_solution(dictionary, coefficient=1.0):
    elements = dictionary.build_elements(LINE, 0, bounded=False)
    return fnm.Solution(LINE, Network(elements, np.array([[1.0, 0.5]]), np.array([coefficient])), 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"start": fnm.load(Path(__file__).parent / "format_1" / "mesh.npz")}, "has dimension 2"),
        (lambda: {"start": fnm.load(Path(__file__).parent / "format_1" / "line.npz")}, "another domain"),
        (lambda: {"start": load_start("weak"), "neurons": 8}, "more than the 8"),
        (
            lambda: {"start": build_single_neuron_solution(fnm.ReLU(3)), "dictionary": fnm.Tanh()},
            r"Tanh\(\) lacks",
        ),
        (lambda: {"start": build_single_neuron_solution(fnm.ReLU(0))}, "not smooth enough"),
        (lambda: {"start": build_single_neuron_solution(fnm.ReLU(3), np.nan)}, "NaN"),
        (lambda: {"start": build_single_neuron_solution(fnm.Ridge(jnp.arctan))}, "pass their `dictionary`"),
        (
            lambda: {"start": build_single_neuron_solution(fnm.Tanh(), 5.0), "method": fnm.RelaxedGreedy(3)},
            "above `bound`",
        ),
    ],
)
def test_an_invalid_start_raises_an_error_that_names_it(options, message):
    with pytest.raises(ValueError, match=f"`start`.*{message}"):
        fnm.solve(build_screened_case(0).problem, **options())


def interrupt_when(monkeypatch, predicate):
    """Raise SIGINT once, at the first deadline check where `predicate(monitor)` is true."""
    check_deadline = SolveMonitor.check_deadline
    is_sent = False

    def check_and_interrupt(monitor):
        nonlocal is_sent
        if not is_sent and predicate(monitor):
            is_sent = True
            signal.raise_signal(signal.SIGINT)
        check_deadline(monitor)

    monkeypatch.setattr(SolveMonitor, "check_deadline", check_and_interrupt)


@pytest.fixture
def default_sigint_handler():
    """Install the default SIGINT handler, since a shell ignores SIGINT in background jobs."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@parametrize_solver_cases
def test_sigint_raises_interrupted_with_the_best_solution(name, monkeypatch, default_sigint_handler):
    solver_case = SOLVER_CASES[name]
    calls, run_steps = [], relaxed.run_steps
    monkeypatch.setattr(relaxed, "run_steps", lambda *arguments: calls.append(None) or run_steps(*arguments))
    interrupt_when(monkeypatch, lambda monitor: monitor.has_solution or calls)
    criteria = {"weak": {"neurons": 256}, "relaxed": {"neurons": 64}}.get(name, {"rtol": 1e-15})
    with pytest.raises(KeyboardInterrupt, match="sys.last_value.solution") as exception_info:
        fnm.solve(solver_case.build_case(0).problem, **solver_case.options, **criteria, throw=False)
    u = exception_info.value.solution
    assert isinstance(exception_info.value, fnm.Interrupted)
    assert not isinstance(exception_info.value, Exception)
    assert u.result == fnm.Result.interrupted
    assert 0 < u.neurons < criteria.get("neurons", 100)
    assert solver_case.build_case(0).compute_error(u) < 3 * u.error_estimate


def test_sigint_before_the_first_iterate_raises_keyboard_interrupt(monkeypatch, default_sigint_handler):
    interrupt_when(monkeypatch, lambda monitor: True)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        fnm.solve(build_screened_case(0).problem, rtol=1e-6)
    assert type(exception_info.value) is KeyboardInterrupt
