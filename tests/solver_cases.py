"""One small problem for each discretization. All are in 1D, so they share compiled kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from tests.helpers import LINE

TRAINING_POINTS = np.random.default_rng(0).random((400, 1))
TEST_POINTS = np.linspace(0, 1, 2000)
GREEDY_WITHOUT_REFINEMENT = fnm.OrthogonalGreedy(refine=False)


class Case(NamedTuple):
    problem: Any
    exact: Callable[[np.ndarray], np.ndarray]

    def compute_error(self, u):
        """Return the L² error of `u`, relative to the centered norm of the exact solution."""
        expected = self.exact(TEST_POINTS)
        return float(np.sqrt(np.mean((u(TEST_POINTS) - expected) ** 2)) / expected.std())


def build_screened_case(perturbation):
    """Return −u″ + u = f with zero flux. `perturbation` is the amplitude of a second mode."""
    mode = lambda x, k: jnp.cos(k * np.pi * x)
    source = lambda x: (1 + np.pi**2) * mode(x[0], 1) + perturbation * (1 + 9 * np.pi**2) * mode(x[0], 3)
    return Case(fnm.Elliptic(LINE, source, reaction=1), lambda x: mode(x, 1) + perturbation * mode(x, 3))


def build_oscillatory_case(perturbation):
    """Return −u″ + u = f with a solution that requires many Fourier modes."""
    exact = lambda x: jnp.exp(jnp.cos(6 * np.pi * x)) + perturbation * jnp.cos(3 * np.pi * x)
    source = jax.jit(lambda x: exact(x[0]) - jax.grad(jax.grad(exact))(x[0]))
    return Case(fnm.Elliptic(LINE, source, reaction=1), exact)


def build_point_load_case(perturbation):
    """Return −u″ + u = (1 + `perturbation`) δ(x − 0.3), which requires singular enrichment."""
    problem = fnm.Elliptic(LINE, fnm.PointLoad([0.3], 1 + perturbation), reaction=1)
    green_function = lambda x: np.cosh(np.minimum(x, 0.3)) * np.cosh(1 - np.maximum(x, 0.3)) / np.sinh(1)
    return Case(problem, lambda x: (1 + perturbation) * green_function(x))


def build_regression_case(perturbation):
    exact = lambda x: np.sin(12 * x) + perturbation * np.cos(5 * x)
    return Case(fnm.Fit.samples(TRAINING_POINTS, exact(TRAINING_POINTS)), exact)


class SolverCase(NamedTuple):
    build_case: Callable[[float], Case]
    options: dict
    start_criteria: dict  # the stopping criteria of the warm start
    resume_criteria: dict  # those of the resumed solve


SOLVER_CASES = {
    "weak": SolverCase(
        build_screened_case,
        {"method": GREEDY_WITHOUT_REFINEMENT, "dictionary": fnm.ReLU(3)},
        {"neurons": 16},
        {"neurons": 32},
    ),
    "relaxed": SolverCase(
        build_screened_case,
        {"method": fnm.RelaxedGreedy(3), "dictionary": fnm.Tanh()},
        {"neurons": 64},
        {"neurons": 128},
    ),
    "residual": SolverCase(
        build_oscillatory_case, {"method": GREEDY_WITHOUT_REFINEMENT}, {"rtol": 1e-1}, {"rtol": 1e-10}
    ),
    "singular": SolverCase(build_point_load_case, {}, {"rtol": 1e-2}, {"rtol": 1e-7}),
    "samples": SolverCase(build_regression_case, {}, {"neurons": 4}, {"neurons": 16}),
}


@functools.cache
def solve_initial_case(name):
    solver_case = SOLVER_CASES[name]
    return fnm.solve(solver_case.build_case(0).problem, **solver_case.options, **solver_case.start_criteria)
