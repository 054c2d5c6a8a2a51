"""`integrate` and `flux` meet their tolerance, raise `ConvergenceError`, or are NaN when traced."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.networks.network import Network
from fnm_jax.solution import refinement
from fnm_jax.solution.solution import HistoryEntry
from fnm_jax.solution.statistics import SolveStatistics
from fnm_jax.solution.traced import TracedSolution
from tests.helpers import LINE, SQUARE

pytestmark = pytest.mark.slow

CUBE = fnm.Box([0, 0, 0], [1, 1, 1])


def build_constant_solution(domain, solve_rtol=None):
    """Return u ≡ 1, as if a solve with `solve_rtol` had found it."""
    elements = fnm.ReLU(1).build_elements(domain, 1, bounded=False)
    network = Network(elements, np.eye(domain.dimension + 1)[-1:], np.ones(1))
    statistics = SolveStatistics(rtol=solve_rtol)
    entries = [HistoryEntry(network, 0.0, 0.0)]
    return fnm.History(domain, entries, fnm.Result.successful, statistics=statistics).solution(0)


def disk_indicator(x, u):
    return u * (x @ x < 0.5)


@pytest.mark.parametrize(("dimension", "solve_rtol"), [(4, 1e-8), (6, 1e-4), (10, 1e-4)])
def test_a_gaussian_in_many_dimensions(dimension, solve_rtol):
    u = build_constant_solution(fnm.Box([-4] * dimension, [4] * dimension), solve_rtol)
    expected = (math.sqrt(math.pi) * math.erf(4)) ** dimension
    assert u.integrate(lambda x, u: u * jnp.exp(-x @ x)) == pytest.approx(expected, rel=solve_rtol)


ROUGH_INTEGRALS = {
    "jump": (LINE, lambda x, u: u * (x[0] < 0.3123), None, 1e-8, 0.3123),
    "jump near a box face": (LINE, lambda x, u: u * (x[0] < 0.500001), None, 1e-8, 0.500001),
    "logarithm": (LINE, lambda x, u: jnp.log(x[0]), None, 1e-8, -1),
    "kink": (SQUARE, lambda x, u: jnp.abs(x[0] - 0.7 * x[1]), None, 1e-8, 0.15 + 0.49 / 3),
    "peak": (SQUARE, lambda x, u: jnp.exp(-1e6 * ((x - 0.37) ** 2).sum()), None, 1e-8, np.pi * 1e-6),
    "pole": (SQUARE, lambda x, u: 1 / jnp.linalg.norm(x), None, 1e-8, 2 * np.arcsinh(1)),
    "disk": (SQUARE, disk_indicator, None, 1e-5, np.pi / 8),
    "ball": (CUBE, disk_indicator, None, 1e-3, np.pi / 6 * 0.5**1.5),
    "patch": (CUBE, lambda x, u: u, lambda x: (x[2] == 0) & (x[0] < 0.3123), 1e-8, 0.3123),
}


@pytest.mark.parametrize("name", ROUGH_INTEGRALS)
def test_rough_densities_meet_rtol(name):
    domain, density, where, rtol, expected = ROUGH_INTEGRALS[name]
    actual = build_constant_solution(domain).integrate(density, where, rtol=rtol)
    assert actual == pytest.approx(expected, rel=rtol, abs=0)


def test_an_unreachable_rtol_raises(monkeypatch):
    monkeypatch.setattr(refinement, "MAX_POINT_LIMIT", 2**18)
    u = build_constant_solution(SQUARE)
    with pytest.raises(
        fnm.ConvergenceError, match=r"`integrate` did not converge to `rtol` = 1.0e-08.*0\.392"
    ):
        u.integrate(disk_indicator)
    with pytest.raises(ValueError, match="`rtol` must be positive"):
        u.integrate(disk_indicator, rtol=0)


def test_a_masked_shape_has_a_looser_default():
    u = build_constant_solution(fnm.Ball([0, 0, 0], 1) & fnm.Ball([1, 0, 0], 1))
    assert u.integrate(lambda x, u: u) == pytest.approx(5 * np.pi / 12, rel=1e-2)


def test_samples_give_a_weighted_sum():
    u = build_constant_solution(fnm.Samples([0.0, 1.0, 3.0], [1, 1, 2]))
    assert u.integrate(lambda x, u: u * x[0]) == pytest.approx(7 / 4, rel=1e-14)


def test_the_default_tolerates_rounding_noise():
    u = fnm.solve(fnm.Fit(LINE, lambda x: jnp.sin(x[0])), rtol=1e-12)
    squared_error = lambda x, u: (u - jnp.sin(x[0])) ** 2
    assert u.integrate(squared_error) < 1e-24
    assert TracedSolution.from_solution(u, u.problem, throw=True).integrate(squared_error) < 1e-24


def test_flux_meets_rtol_or_raises():
    source = lambda x: 1.0 * (x @ x < 0.5)
    problem = fnm.Elliptic(SQUARE, source, boundary=fnm.Dirichlet(1))
    # The total flux balances the source, whatever u is.
    u = fnm.Solution(problem, build_constant_solution(SQUARE).network, 1e-3)
    assert u.flux(rtol=1e-3) == pytest.approx(-np.pi / 8, rel=1e-3)
    with pytest.raises(fnm.ConvergenceError, match="`flux` did not converge"):
        u.flux(rtol=1e-10)


def test_a_traced_integral_is_refined_and_else_nan():
    u = TracedSolution.from_solution(build_constant_solution(SQUARE, 1e-8), None, throw=True)

    def integrate_gaussian(sharpness):
        return u.integrate(lambda x, u: u * jnp.exp(-sharpness * ((x - 0.5) ** 2).sum()))

    sharpness = np.array([1.0, 1e3, 1e6])
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(integrate_gaussian)))(sharpness)
    np.testing.assert_allclose(values, [np.pi * math.erf(0.5) ** 2, np.pi * 1e-3, np.nan], rtol=1e-8)
    np.testing.assert_allclose(derivatives[1:], [-np.pi * 1e-6, np.nan], rtol=1e-6)
    assert np.isfinite(derivatives[0])


def evaluate_unit_peak(x, width):
    return jnp.exp(-np.pi * jnp.sum((x - 0.37) ** 2) / width**2) / width ** len(x)


SMALL_FEATURE_INTEGRALS = {
    "peak": (SQUARE, lambda x, u: u + evaluate_unit_peak(x, 1e-5), None),
    "film": (SQUARE, lambda x, u: u + 1e6 * (jnp.abs(x[0] - 0.37) < 5e-7), None),
    "peak on a face": (CUBE, lambda x, u: u + evaluate_unit_peak(x[:2], 1e-4), "x2+"),
}


@pytest.mark.parametrize("name", SMALL_FEATURE_INTEGRALS)
def test_a_feature_between_the_points_is_integrated(name):
    domain, density, where = SMALL_FEATURE_INTEGRALS[name]
    assert build_constant_solution(domain).integrate(density, where, rtol=1e-5) == pytest.approx(2, rel=2e-5)


def test_a_peak_in_four_dimensions_is_named():
    u = build_constant_solution(fnm.Box([0] * 4, [1] * 4))
    with pytest.raises(fnm.ConvergenceError, match="`density` has a feature of width"):
        u.integrate(lambda x, u: u + evaluate_unit_peak(x, 1e-3))


def test_a_narrow_peak_in_the_value_of_u_is_an_error():
    u = fnm.solve(fnm.Fit(LINE, lambda x: x[0]))
    assert u.integrate(lambda x, u: evaluate_unit_peak(u[None], 1e-2)) == pytest.approx(1, rel=1e-3)
    with pytest.raises(fnm.ConvergenceError, match="`density` has a feature of width"):
        u.integrate(lambda x, u: evaluate_unit_peak(u[None], 1e-8))
