"""The stability estimate, the resonance bound and the stability margin, on operators with known spectra."""

import jax
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import build_context
from fnm_jax.estimators.residual import ResidualErrorEstimator, StabilityEstimate
from fnm_jax.estimators.resonance import ResonanceBound
from fnm_jax.forms.polynomials import build_polynomials
from fnm_jax.forms.stability import Stability, estimate_stability, sample_wavenumbers
from fnm_jax.networks.network import Network
from fnm_jax.strong_form.analysis import analyze_strong_form
from fnm_jax.strong_form.sampling import EquationStream, build_clustered_rule
from fnm_jax.strong_form.system import CollocationSystem
from tests.helpers import LINE

FORMULA = StabilityEstimate()
# The second difference matrix, with the eigenvalues 2 − 2 cos(jπ/9) and the eigenvectors sin(ijπ/9).
MATRIX = 2 * np.eye(8) - np.eye(8, k=1) - np.eye(8, k=-1)
SOLUTION = np.linspace(1, 2, 8)


@pytest.fixture(params=["numpy", "traced"])
def estimate_error(request):
    return jax.jit(FORMULA.estimate_error) if request.param == "traced" else FORMULA.estimate_error


def measure_iterates(iterates):
    """Return the arguments of `estimate_error` for the last of `iterates`, of shape (iterates, 8)."""
    residual_norms = np.linalg.norm(iterates @ MATRIX - MATRIX @ SOLUTION, axis=1)
    distances = np.linalg.norm(iterates - iterates[-1], axis=1)
    return residual_norms[-1], residual_norms, distances, np.linalg.norm(iterates[-1])


@pytest.mark.parametrize("mode_index", [1, 4, 8])
def test_estimate_is_exact_for_errors_along_one_eigenvector(estimate_error, mode_index):
    errors = np.outer([1, 1e-1, 1e-2, 1e-3], np.sin(np.arange(1, 9) * mode_index * np.pi / 9))
    estimate = estimate_error(*measure_iterates(SOLUTION + errors))
    assert estimate == pytest.approx(FORMULA.safety_factor * np.linalg.norm(errors[-1]), rel=1e-9)


@pytest.mark.parametrize("step_count", [60, 150, 400])
def test_estimate_bounds_the_error_of_the_damped_jacobi_iteration(estimate_error, step_count):
    iterates = [np.zeros(8)]
    for _ in range(step_count):
        iterates.append(iterates[-1] + MATRIX @ (SOLUTION - iterates[-1]) / 3)
    error = np.linalg.norm(iterates[-1] - SOLUTION)
    assert error < estimate_error(*measure_iterates(np.array(iterates[::10]))) < 1.25 * error


def test_estimate_uses_the_largest_constant_of_the_two_nearest_worse_iterates(estimate_error):
    other_norms = np.array([9, 2, np.inf, 5, 3, np.nan])
    distances = np.array([1e3, 1e3, 1e3, 12, 4, np.nan])
    np.testing.assert_array_equal(np.flatnonzero(FORMULA.select_comparisons(1.0, other_norms)), [3, 4])
    assert estimate_error(1.0, other_norms, distances, 50.0) == pytest.approx(FORMULA.safety_factor * 12 / 4)


@pytest.mark.parametrize(("residual_norm", "expected"), [(1.0, 5.0), (7.0, 7.0), (np.inf, np.inf)])
def test_without_a_worse_iterate_the_error_is_as_large_as_the_solution(
    estimate_error, residual_norm, expected
):
    assert estimate_error(residual_norm, np.array([1.5, np.inf]), np.array([1e-9, 0.0]), 5.0) == expected


def test_a_zero_residual_gives_a_zero_error(estimate_error):
    assert estimate_error(0.0, np.zeros(2), np.zeros(2), 5.0) == 0


def sample_helmholtz_form(wavenumber, boundary):
    """Return the form of −u″ − k²u on the unit interval."""
    problem = fnm.Elliptic(LINE, 1, reaction=-(wavenumber**2), boundary=boundary)
    return problem.sample(fnm.Gauss(16, 16), np.random.default_rng(0))


def estimate_helmholtz_stability(wavenumber, boundary, basis_size=64):
    form = sample_helmholtz_form(wavenumber, boundary)
    basis = build_polynomials(LINE.center, LINE.half_widths, basis_size, basis_size)
    return estimate_stability(form, form.nonconvex_terms, basis)


@pytest.mark.parametrize("wavenumber", [2.0, 4.0, 10.0, 30.0])
@pytest.mark.parametrize(
    ("boundary", "first_index"),
    [(fnm.Dirichlet(0), 1), (fnm.Neumann(0), 0), (fnm.Dirichlet(0, where="x0-"), 0.5)],
    ids=["Dirichlet", "Neumann", "mixed"],
)
def test_mode_count_and_margin_match_the_spectrum(wavenumber, boundary, first_index):
    eigenvalues = (np.pi * (first_index + np.arange(100))) ** 2
    stability = estimate_helmholtz_stability(wavenumber, boundary)
    assert stability.mode_count == stability.coarse_mode_count == (eigenvalues < wavenumber**2).sum()
    expected_margin = (abs(eigenvalues - wavenumber**2) / (eigenvalues + wavenumber**2)).min()
    assert stability.margin == pytest.approx(expected_margin, rel=1e-6)
    assert stability.lower_bound == pytest.approx(expected_margin, rel=1e-3)
    assert stability.has_converged
    assert not stability.singular


@pytest.mark.parametrize(("offset", "is_singular"), [(0, True), (1e-4, False)])
def test_only_an_eigenvalue_is_singular(offset, is_singular):
    stability = estimate_helmholtz_stability(3 * np.pi * (1 + offset), fnm.Dirichlet(0))
    assert stability.singular == is_singular


def test_a_basis_that_does_not_resolve_the_wavelength_gives_no_lower_bound():
    stability = estimate_helmholtz_stability(50.0, fnm.Dirichlet(0), basis_size=16)
    assert stability.coarse_mode_count < stability.mode_count < 50 // np.pi
    assert stability.lower_bound == 0
    assert not stability.has_converged


def test_sampled_wavenumbers_equal_k():
    np.testing.assert_allclose(sample_wavenumbers(sample_helmholtz_form(7.0, fnm.Dirichlet(0))), 7)


@pytest.mark.parametrize("offset", [-1e-3, 1e-3, 1e-5])
def test_resonance_bound_matches_the_resolvent_near_an_eigenvalue(offset):
    # The residual of the error sin 2πx, divided by k², is (4π² − k²) / k² times that error.
    wavenumber = 2 * np.pi * (1 + offset)
    bound = ResonanceBound()
    stability = estimate_helmholtz_stability(wavenumber, fnm.Dirichlet(0))
    amplification = bound.compute_amplification(stability, 1.0, 1.0, 0.0) + bound.sampled_amplification
    assert amplification == pytest.approx(wavenumber**2 / abs(4 * np.pi**2 - wavenumber**2), rel=2e-3)


def test_resonance_bound_is_zero_far_from_an_eigenvalue():
    stability = estimate_helmholtz_stability(1.5 * np.pi, fnm.Dirichlet(0))
    assert ResonanceBound().compute_amplification(stability, 1.0, 1.0, 0.0) == 0


@pytest.mark.parametrize(
    ("margin", "source_norm", "sampled_constant", "expected_margin"),
    [(0.1, 1.0, 1.0, 1e-6), (0.1, 0.01, 1.0, 1e-3), (0.1, 1.0, 100.0, 1e-3), (1e-4, 0.01, 1.0, 1e-4)],
    ids=["waves not excited", "small source", "large sampled constant", "margin below the spacing"],
)
def test_assumed_margin_without_a_lower_bound(margin, source_norm, sampled_constant, expected_margin):
    unresolved = Stability(margin, margin, mode_count=100, coarse_mode_count=60)
    amplification = ResonanceBound().compute_amplification(unresolved, source_norm, 1.0, sampled_constant)
    assert amplification == pytest.approx(1 / (2 * expected_margin) - 25)


def test_iterates_with_equal_residuals_bound_the_error_by_their_distance():
    problem, rng = fnm.Elliptic(LINE, 1, boundary=fnm.Dirichlet(0)), np.random.default_rng(0)
    context = build_context(problem, StoppingCriteria(1e-12, 0.0, "L2", None), SolveMonitor(None), rng)
    system = CollocationSystem(analyze_strong_form(problem, 0.0, False, 1e-12), build_clustered_rule(problem))
    cosines = fnm.Fourier().build_elements(LINE, 2, bounded=False)
    build_wave = lambda amplitude: Network(cosines, np.array([[2.0, 0.3]]), np.array([amplitude]))
    zero = Network(cosines, np.zeros((0, 2)), np.zeros(0))
    estimator = ResidualErrorEstimator(context, EquationStream(system, rng, lambda: None), zero)
    estimator.restart((zero,), [])
    best = estimator.record((build_wave(1.0),), 1e-9, 0)
    assert estimator.estimate().error < 1e-6
    other = estimator.record((build_wave(1.001),), 1.5e-9, 0)
    distance = best.norm.compute_distance(other.jets, best.jets)
    assert distance / 3 < estimator.estimate().error < distance
