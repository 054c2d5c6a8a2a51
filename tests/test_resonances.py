"""Nearly resonant modes that the data barely excites, so that no difference of iterates shows them."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from tests.helpers import LINE, compute_relative_error

pytestmark = pytest.mark.slow

ZERO = fnm.Dirichlet(0)


def build_rod_data(mode, relative_gap, amplitude):
    """Return the reaction, the source and the solution of a rod whose `mode` is close to resonance."""
    wavenumbers = np.pi * np.array([1, mode])
    reaction = -(wavenumbers[1] ** 2) * (1 + relative_gap)
    compute_terms = lambda x: np.array([1, amplitude]) * jnp.sin(wavenumbers * x[0])
    exact = lambda x: (compute_terms(x) / (wavenumbers**2 + reaction)).sum()
    return reaction, lambda x: compute_terms(x).sum(), exact


@pytest.mark.parametrize(("amplitude", "is_solvable"), [(1e-7, False), (0.0, True)])
def test_the_weak_form_has_a_true_estimate_near_a_resonance(amplitude, is_solvable):
    reaction, source, exact = build_rod_data(40, 1e-6, amplitude)
    problem = fnm.Elliptic(LINE, source, reaction=reaction, boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-2, neurons=8, method=fnm.OrthogonalGreedy(form="weak"), throw=False)
    assert (u.result == fnm.Result.successful) == is_solvable
    assert u.error_estimate == pytest.approx(compute_relative_error(u, exact), rel=0.5)


@pytest.mark.parametrize("problem_type", ["real", "complex", "equation"])
def test_a_mode_that_polynomials_do_not_resolve_is_probed(problem_type):
    """The mode is 1% of the solution, and 1e-11 of the source."""
    reaction, source, _ = build_rod_data(150 if problem_type == "real" else 40, 1e-9, 1e-11)
    problem = fnm.Elliptic(LINE, source, reaction=reaction, boundary=ZERO)
    if problem_type == "complex":
        problem = fnm.Elliptic(LINE, source, reaction=reaction, boundary=fnm.Dirichlet(0j))
    if problem_type == "equation":
        residual = lambda x, u, du, d2u: d2u[0, 0] - reaction * u + source(x)
        problem = fnm.Equation(LINE, residual, boundary=ZERO)
    u = fnm.solve(problem, rtol=1e-3, neurons=64, throw=False)
    assert u.result != fnm.Result.successful
    assert u.error_estimate > 5e-3
