"""The lecture's relaxed and orthogonal greedy algorithms: one neuron per step, with no refinement."""

from typing import Any

import numpy as np
import scipy.linalg

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Functional, Network
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.theory.approximation import Approximation, get_approximation_order
from fnm_jax.theory.networks import coefficient_norm, get_input_network, resolve_elements, resolve_region
from fnm_jax.theory.rates import SAMPLING_ORDER
from fnm_jax.theory.study import parse_sizes
from fnm_jax.theory.suprema import compute_max_element_norm, find_best_element
from fnm_jax.theory.target import Target, evaluate_elements
from fnm_jax.theory.variation import variation_norm

MAX_RELAXED_NEURONS = 2**13
MAX_ORTHOGONAL_NEURONS = 2**10
MIN_POINTS = 2**11
POINTS_PER_NEURON = 16
# The default `bound` of `jones` is a coarse `variation_norm`, which is an underestimate, times this factor.
BOUND_SAFETY_FACTOR = 1.25
BOUND_POINT_COUNT = 64


class _GreedyFit:
    """The data of a greedy fit. Values are scaled by `sqrt_weights`, so dot products approximate L²."""

    def __init__(self, f: Any, domain: Any, dictionary: Any, point_count: int, key: Any) -> None:
        self.input_network = get_input_network(f, domain, dictionary)
        self.domain = resolve_region(f, domain)
        self.elements = resolve_elements(self.input_network, dictionary, self.domain)
        self.rng = arguments.build_generator("key", key)
        self.validation_target = Target(f, self.domain, point_count=2 * point_count)
        training_target = Target(f, self.domain, self.rng, point_count)
        self.points = training_target.points
        self.sqrt_weights = np.sqrt(training_target.weights)
        self.values = self.sqrt_weights * training_target.values

    def select_element(self, residual: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the parameters, sign and scaled values of the element most correlated with `residual`."""
        weights = self.sqrt_weights * residual / (np.abs(residual).max() or 1.0)
        functional = Functional(self.points, weights[None], 0)
        parameters, correlation = find_best_element(functional, self.elements, self.rng)
        (values,) = evaluate_elements(self.elements, parameters[None], self.points)
        return parameters, -1.0 if correlation < 0 else 1.0, self.sqrt_weights * values


def jones(
    f: Any,
    domain: Domain | None = None,
    dictionary: Any = None,
    *,
    bound: float | None = None,
    neurons: Any = 512,
    key: Any = 0,
) -> Approximation:
    """Fit f by Jones's relaxed greedy algorithm (25).

    The iteration is fₙ = (1 − 1/n) fₙ₋₁ + M hₙ / n, where hₙ is the element most correlated with f − fₙ₋₁.
    If M is at least the variation norm of f, the error is at most 2 M |𝔻| / √n.

    Args:
        f, domain, dictionary, key: as in `variation_norm`.
        bound: M. The default is Σ|aᵢ| if f is a network and `dictionary` is None, and otherwise 1.25 times a
            coarse `variation_norm`.
        neurons: the values of n, or one integer that expands to itself and four halvings.

    Returns:
        The networks, their L² errors and the bound.
    """
    sizes = parse_sizes("neurons", neurons, MAX_RELAXED_NEURONS)
    bound = None if bound is None else arguments.validate_positive("bound", bound)
    fit = _GreedyFit(f, domain, dictionary, MIN_POINTS, key)
    if bound is None and fit.input_network is not None:
        bound = coefficient_norm(f)
    elif bound is None:
        estimate = variation_norm(f, domain, dictionary, points=BOUND_POINT_COUNT, key=key)
        bound = BOUND_SAFETY_FACTOR * estimate.norm
    iterate = np.zeros(len(fit.values))
    selected_parameters = []
    signs = []
    for n in range(1, sizes[-1] + 1):
        parameters, sign, values = fit.select_element(fit.values - iterate)
        iterate += (bound * sign * values - iterate) / n
        selected_parameters.append(parameters)
        signs.append(sign)
    networks = [
        Network(fit.elements, np.array(selected_parameters[:n]), bound / n * np.array(signs[:n]))
        for n in sizes
    ]
    max_element_norm = compute_max_element_norm(fit.elements, fit.domain)
    bounds = {"Jones's bound": 2 * bound * max_element_norm / np.sqrt(sizes)}
    return Approximation(fit.validation_target.build_history(networks), SAMPLING_ORDER, bounds)


def orthogonal_greedy(
    f: Any, domain: Domain | None = None, dictionary: Any = None, *, neurons: Any = 64, key: Any = 0
) -> Approximation:
    """Fit f by the orthogonal greedy algorithm (40), stopping early if the residual is at rounding level.

    Args:
        f, domain, dictionary, key: as in `variation_norm`.
        neurons: the neuron counts, or one integer that expands to itself and four halvings.

    Returns:
        The networks and their L² errors. Σ|aᵢ| is not bounded: see `norms` and `plot_norms`.
    """
    sizes = parse_sizes("neurons", neurons, MAX_ORTHOGONAL_NEURONS)
    fit = _GreedyFit(f, domain, dictionary, max(MIN_POINTS, POINTS_PER_NEURON * sizes[-1]), key)
    basis = np.zeros((sizes[-1], len(fit.values)))
    r_factor = np.zeros((sizes[-1], sizes[-1]))
    residual = fit.values.copy()
    selected_parameters: list[np.ndarray] = []
    with threads.limit_blas_threads():
        for n in range(sizes[-1]):
            parameters, _, values = fit.select_element(residual)
            element_norm = np.linalg.norm(values)
            for _ in range(2):  # Classical Gram–Schmidt with one reorthogonalization.
                projections = basis[:n] @ values
                r_factor[:n, n] += projections
                values = values - projections @ basis[:n]
            r_factor[n, n] = np.linalg.norm(values)
            if r_factor[n, n] <= 10 * get_machine_epsilon() * element_norm:
                break
            basis[n] = values / r_factor[n, n]
            residual -= (basis[: n + 1] @ residual) @ basis[: n + 1]
            selected_parameters.append(parameters)
            if np.linalg.norm(residual) <= 10 * get_machine_epsilon() * np.linalg.norm(fit.values):
                break
    if not selected_parameters:
        raise ValueError("`dictionary` has no element that is nonzero on `domain`.")

    def build_network(n: int) -> Network:
        coefficients = scipy.linalg.solve_triangular(r_factor[:n, :n], basis[:n] @ fit.values)
        return Network(fit.elements, np.array(selected_parameters[:n]), coefficients)

    neuron_counts = sorted({min(n, len(selected_parameters)) for n in sizes})
    history = fit.validation_target.build_history([build_network(n) for n in neuron_counts])
    return Approximation(history, get_approximation_order(fit.elements, fit.domain.dimension))
