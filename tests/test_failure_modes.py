"""Problems on which a small residual, or a failed iteration, could pass for an accurate solution."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import trust
from benchmarks.manufactured_hazards import generate_hazard_case
from fnm_jax.context.criteria import TimeLimitError
from fnm_jax.estimators.residual import ResidualErrorEstimator
from tests.helpers import (
    LINE,
    SQUARE,
    build_screened_problem,
    compute_relative_error,
    evaluate_smooth_solution,
)

pytestmark = pytest.mark.slow

ZERO = fnm.Dirichlet(0)


def build_resonant_problem(mode, relative_gap):
    """Return −Δu + cu = φ₁₁ + 1e-5 φ with −c near the eigenvalue of `mode`, and its two-term series."""
    modes = np.array([[1, 1], mode])
    eigenvalues = np.pi**2 * (modes**2).sum(axis=1)
    reaction = -eigenvalues[1] * (1 + relative_gap)
    compute_terms = lambda x: np.array([1, 1e-5]) * jnp.sin(np.pi * modes * x[None]).prod(axis=1)
    problem = fnm.Elliptic(SQUARE, lambda x: compute_terms(x).sum(), reaction=reaction, boundary=ZERO)
    return problem, lambda x: (compute_terms(x) / (eigenvalues + reaction)).sum()


@pytest.mark.parametrize(("mode", "relative_gap"), [((14, 15), 1e-4), ((3, 4), 1e-4)])
def test_a_weakly_excited_mode_near_resonance_is_found(mode, relative_gap):
    problem, exact = build_resonant_problem(mode, relative_gap)
    assert compute_relative_error(fnm.solve(problem), exact) <= 1e-4


def test_an_exact_resonance_of_short_waves_is_an_error():
    problem, _ = build_resonant_problem((14, 15), 0)
    with pytest.raises(fnm.ConvergenceError, match="near an eigenvalue"):
        fnm.solve(problem, neurons=768, rtol=1e-4)


@pytest.mark.parametrize("p", [1.5, 8.0])
def test_the_p_laplacian_with_a_vanishing_gradient_has_a_true_estimate(p):
    q = p / (p - 1)
    exact = lambda x: (0.5**q - abs(x[0] - 0.5) ** q) / q
    u = fnm.solve(fnm.Energy(LINE, lambda x, u, du: (du @ du) ** (p / 2) / p - u, boundary=ZERO), rtol=1e-3)
    error = compute_relative_error(u, exact)
    assert error <= 1e-3
    assert error <= 5 * u.error_estimate


def test_a_residual_that_falls_only_with_its_weights_is_no_success():
    problem = fnm.Energy(LINE, lambda x, u, du: (du @ du) ** 4 / 8 - u, boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-3, method=fnm.OrthogonalGreedy(form="residual"), throw=False)
    assert u.result != fnm.Result.successful
    assert u.error_estimate > 1e-3


def test_a_density_with_a_kink_at_zero_is_refused():
    with pytest.raises(ValueError, match="differentiable at u = 0"):
        fnm.solve(fnm.Energy(LINE, lambda x, u, du: jnp.sqrt(du @ du) + u**2 - u))


def test_a_problem_without_a_solution_reports_that_newton_diverged():
    problem = fnm.Energy(LINE, lambda x, u, du: du @ du / 2 - 4 * jnp.exp(u), boundary=ZERO)
    with pytest.raises(fnm.ConvergenceError, match="Newton's method diverged"):
        fnm.solve(problem)


@pytest.mark.usefixtures("float32")
def test_a_solution_lost_to_rounding_has_an_estimate_near_its_error():
    u = fnm.solve(fnm.Elliptic(LINE, 1e-3, boundary=fnm.Dirichlet(293.15)), throw=False)
    x = np.linspace(0, 1, 1001)
    expected = 5e-4 * x * (1 - x)
    error = np.sqrt(np.mean((np.asarray(u(x), float) - 293.15 - expected) ** 2)) / expected.std()
    assert u.result == fnm.Result.rounding_reached
    assert error / 5 < u.error_estimate < 5 * error


def test_an_analytic_dictionary_on_a_given_rule_meets_a_tight_tolerance():
    exact = lambda x: (1 - jnp.cosh(np.sqrt(30) * (x[0] - 0.5)) / np.cosh(np.sqrt(30) / 2)) / 30
    problem = fnm.Elliptic(LINE, 1, reaction=30, boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-7, neurons=48, dictionary=fnm.Tanh(), quadrature=fnm.Gauss(16, 8))
    assert compute_relative_error(u, exact) <= 1e-7


@pytest.mark.parametrize("index", [1, 3, 7, 9])
def test_generated_hazards_are_no_false_success(index):
    case = generate_hazard_case(0, index)
    assert not trust.run_trial(case, "L2", case.rtol, time_limit=10).is_false_success


def test_a_timeout_during_the_confirmation_leaves_no_mean_in_a_neumann_solution(monkeypatch):
    def time_out_once(estimator):
        monkeypatch.undo()
        raise TimeLimitError

    monkeypatch.setattr(ResidualErrorEstimator, "_estimate_smooth_error", time_out_once)
    u = fnm.solve(fnm.Elliptic(LINE, lambda x: jnp.cos(jnp.pi * x[0])), rtol=1e-6)
    assert u(0.5) == pytest.approx(0, abs=1e-7)


def test_collocation_needs_a_neuron_for_each_subdomain():
    problem = fnm.Elliptic(LINE, 1, diffusion=fnm.Piecewise([(fnm.Interval(0, 0.5), 1)], 2), boundary=ZERO)
    with pytest.raises(ValueError, match="needs one of the `neurons`"):
        fnm.solve(problem, neurons=1, method=fnm.OrthogonalGreedy(form="residual"))


def test_an_analytic_dictionary_at_a_set_width_gains_digits_with_each_doubling():
    problem = build_screened_problem(SQUARE, fnm.Dirichlet(evaluate_smooth_solution))
    errors = [
        compute_relative_error(fnm.solve(problem, neurons=n, dictionary=fnm.Tanh())) for n in (128, 256)
    ]
    assert errors[1] < errors[0] / 10 < 1e-6
