"""The relaxed greedy algorithm: its rate, its ℓ¹ bound, and the search for a bound."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks import published
from tests.helpers import LINE, assert_solved, build_neumann_problem, fit_convergence_order

pytestmark = pytest.mark.slow


def test_poisson_boltzmann_reaches_the_published_energy_within_its_bound():
    problem, exact = published.build_poisson_boltzmann_problem()
    u = fnm.solve(problem, **published.get_relaxed_options(512))
    assert published.compute_relative_energy_gap(problem, u, exact) <= published.RELAXED_ENERGY_GAPS[512]
    assert np.abs(u.coefficients).sum() <= 20 * (1 + 1e-12)
    assert np.abs(u.parameters).max() <= 20
    assert_solved(u, exact, below=0.3)


def test_energy_falls_as_one_over_n_above_its_minimum_on_the_l1_ball():
    # The target is a sum of two elements with an ℓ¹ norm of 1, so the minimum is zero.
    target = lambda x: 0.6 * jnp.maximum(x[0] - 0.3, 0) ** 2 - 0.4 * jnp.maximum(-x[0], 0) ** 2
    problem = fnm.Fit(fnm.Interval(-1, 1), target)
    u = fnm.solve(problem, neurons=512, dictionary=fnm.ReLU(2), method=fnm.RelaxedGreedy(1), keep="last")
    assert fit_convergence_order(u.history.neurons[8:], u.history.energy[8:]) > 0.85


def test_a_bound_that_is_too_small_is_respected_and_its_error_reported():
    exact = lambda x: 10 + jnp.cos(jnp.pi * x[0])
    u = fnm.solve(
        build_neumann_problem(LINE, exact), neurons=64, dictionary=fnm.ReLU(2), method=fnm.RelaxedGreedy(0.1)
    )
    assert np.abs(u.coefficients).sum() <= 0.1 * (1 + 1e-12)
    assert u.error_estimate > 5
    assert_solved(u, exact, below=20)


def test_the_bound_is_chosen_automatically():
    exact = lambda x: 50 * jnp.cos(jnp.pi * x[0])
    u = fnm.solve(
        build_neumann_problem(LINE, exact), neurons=512, dictionary=fnm.ReLU(2), method=fnm.RelaxedGreedy()
    )
    assert_solved(u, exact, below=0.1)
