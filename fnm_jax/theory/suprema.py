"""Suprema over a dictionary, computed by the solver's search. Each result is a lower bound."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.domains.domain import Domain, validate_domain
from fnm_jax.domains.samples import Samples
from fnm_jax.enrichment.ascent import ascend
from fnm_jax.enrichment.correlation import ASCENT_STEP_COUNT, POOL_SIZE, START_COUNT, maximize_correlation
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Functional
from fnm_jax.problems.problem import MAX_PARTIALS
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision
from fnm_jax.theory.networks import build_bounded_elements

NORM_RULE = AutomaticRule(2**10)

_maximize_correlation_jit = jit_with_full_precision(maximize_correlation)


def sample_candidates(
    elements: Elements, points: Array, rng: np.random.Generator, size: int = POOL_SIZE
) -> np.ndarray:
    """Sample the parameters of `size` elements located near `points`, which has shape (d, points)."""
    return elements.manifold.sample_globally(
        rng, np.asarray(points).T[rng.integers(points.shape[1], size=size)]
    )


def find_best_element(
    functional: Functional, elements: Elements, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Maximize |functional| over the elements, and return the maximizer's parameters and signed value."""
    candidates = sample_candidates(elements, functional.points, rng)
    step_scales = elements.manifold.get_step_scales(POOL_SIZE)
    parameters, value = _maximize_correlation_jit(functional, None, elements, candidates, step_scales)
    return np.asarray(parameters, float), float(value)


def dictionary_norm(dictionary: Any, domain: Domain, m: int = 0, p: float = 2) -> float:
    """Compute |𝔻|, the largest norm of an element.

    Args:
        dictionary: 𝔻.
        domain: where the norm is taken.
        m: the highest derivative order, at most 8.
        p: 2 for Hᵐ, as `Solution.error` defines it, or inf for W^(m,∞).

    Returns:
        The largest norm that the dictionary search finds.
    """
    d = validate_domain(domain).dimension
    m = arguments.validate_integer("m", m, minimum=0, maximum=8)
    validate_partial_count("m", d, m)
    elements = build_bounded_elements(dictionary, domain, m)
    p = arguments.validate_choice("p", p, (2, math.inf))
    return compute_max_element_norm(elements, domain, m, p)


def validate_partial_count(name: str, dimension: int, order: int) -> None:
    """Raise `ValueError`, naming the parameter `name`, if there are too many partials up to `order`."""
    partial_count = jets.get_order_slice(dimension, order).stop
    if partial_count > MAX_PARTIALS // 8:
        raise ValueError(
            f"`{name}` requires {partial_count:,} derivatives per point; the limit is {MAX_PARTIALS // 8:,}."
        )


def compute_max_element_norm(elements: Elements, domain: Domain, m: int = 0, p: float = 2) -> float:
    """Compute the largest norm of an element: in Hᵐ if `p` is 2, and in W^(m,∞) otherwise."""
    rng = np.random.default_rng(0)
    nodes = NORM_RULE.interior(domain, rng)
    nodes = nodes.select(nodes.weights > 0)  # Nodes of zero weight lie outside the domain.
    multiplicities = np.concatenate([jets.get_multiplicities(domain.dimension, j) for j in range(m + 1)])
    points = nodes.points
    weights = np.outer(multiplicities, nodes.weights) if p == 2 else None
    if weights is None and not isinstance(domain, Samples):
        boundary_nodes = NORM_RULE.boundary(domain, rng)
        points = np.vstack([points, boundary_nodes.points[boundary_nodes.weights > 0]])
    candidates = sample_candidates(elements, points.T, rng)
    step_scales = elements.manifold.get_step_scales(1)
    return float(_maximize_squared_norm(elements, candidates, step_scales, points.T, weights, m)) ** 0.5


@jit_with_full_precision
def _maximize_squared_norm(
    elements: Elements,
    candidates: Array,
    step_scales: Array,
    points: Array,
    weights: Array | None,
    order: int,
) -> Array:
    """Run multistart projected ascent on the squared norm, which is the maximum norm if `weights` is None."""

    def compute_squared_norms(parameters: Array) -> tuple[Array, None]:
        squares = jnp.hstack([elements.partials(parameters, points, j) for j in range(order + 1)]) ** 2
        return squares.max(axis=(1, 2)) if weights is None else jnp.tensordot(squares, weights), None

    starts = candidates[jax.lax.top_k(compute_squared_norms(candidates)[0], START_COUNT)[1]]
    return ascend(compute_squared_norms, starts, elements.manifold, step_scales, 4 * ASCENT_STEP_COUNT)[
        1
    ].max()
