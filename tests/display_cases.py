"""Solutions with closed forms, for the tests of plots, summaries and export."""

import functools

import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.networks.network import Network
from fnm_jax.solution.solution import HistoryEntry

L_SHAPE = fnm.Polygon([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]], name="rim")
BRACKET = L_SHAPE - fnm.Ball([1.5, 0.5], 0.25, name="bolt")
BRACKET_AREA = 3 - np.pi / 16
# A name with characters that are special in legends, HTML and mathtext.
MARKUP_NAME = r"_<b>&$\bad{$"


def build_solution(problem_or_domain, elements, parameters, coefficients, error_estimate=1e-5):
    """Build a successful solution from the given neurons, without solving."""
    problem = problem_or_domain if hasattr(problem_or_domain, "domain") else fnm.Fit(problem_or_domain, 0)
    network = Network(elements, np.array(parameters, float), np.array(coefficients, float))
    history = fnm.History(problem, [HistoryEntry(network, 0.0, error_estimate)], fnm.Result.successful)
    return fnm.Solution(problem, network, error_estimate, fnm.Result.successful, history)


def build_plane_wave(problem_or_domain, wave_vector, phase=0.0, offset=0.0, amplitude=1.0):
    """Build the solution offset + amplitude · cos(wave_vector·x + phase)."""
    domain = getattr(problem_or_domain, "domain", problem_or_domain)
    k = np.array(wave_vector, float)
    parameters = [[*k * domain.scale, k @ domain.center + phase], [0] * (len(k) + 1)]
    elements = fnm.Fourier().build_elements(domain, 0, bounded=False)
    return build_solution(problem_or_domain, elements, parameters, [amplitude, offset])


def build_fundamental_solution(ball):
    """Build the solution 1 / 4πr about the center of `ball`, with negligible regularization."""
    elements = FundamentalSolutions.from_domain(ball, anisotropic=False)
    parameters = elements.build_parameters(ball.center[None], np.array([1e-15]), np.zeros(1), None)
    return build_solution(ball, elements, parameters, [elements.unit_strength(1)])


@functools.cache
def solve_layered_wall():
    """Solve with diffusion 1 for x₀ < 0.3 and 4 elsewhere, which gives the slopes 1 and 1/4."""
    diffusion = fnm.Piecewise([(fnm.Box([-1, -1], [0.3, 2]), 1)], 4)
    conditions = [fnm.Dirichlet(0, where="x0-"), fnm.Neumann(1, where="x0+")]
    return fnm.solve(
        fnm.Elliptic(fnm.Box([0, 0], [1, 1]), diffusion=diffusion, boundary=conditions), rtol=1e-4
    )


def fail_on_call(*arguments):
    raise AssertionError("a user-supplied function was called")


def evaluate_gaussian(theta, x):
    return jnp.exp(-((x[0] - theta[0]) ** 2) * theta[1])
