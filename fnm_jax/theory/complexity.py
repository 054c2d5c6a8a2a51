"""The Rademacher complexity of a dictionary and of its derivatives."""

from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain, validate_domain
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Functional
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.theory.networks import build_bounded_elements
from fnm_jax.theory.rates import SAMPLING_ORDER
from fnm_jax.theory.study import Study, parse_sizes
from fnm_jax.theory.suprema import find_best_element, validate_partial_count

MAX_POINTS = 2**16
MAX_REPEATS = 2**14
MAX_DERIVATIVE_ORDER = 8
# Drawing this rule's points with probability proportional to their weights is uniform on any domain.
SAMPLING_RULE = AutomaticRule(2**17)


def rademacher(
    dictionary: Any,
    domain: Domain,
    points: Any = (16, 64, 256, 1024),
    *,
    derivative: Any = None,
    boundary: bool = False,
    repeats: int = 48,
    key: Any = 0,
) -> Study:
    """Estimate R_N(∂^α 𝔻) = E sup |Σ ξᵢ ∂^α g(xᵢ)| / N, for random signs ξ and N uniform points.

    The supremum over the elements g uses the solver's dictionary search, which can only underestimate it.

    Args:
        dictionary: 𝔻.
        domain: where the points are drawn. For `Samples`, they are drawn from the samples.
        points: the values of N, or one integer that expands to itself and four halvings.
        derivative: the multi-index α, with one order per axis in physical coordinates.
        boundary: whether to draw the points on the boundary.
        repeats: the number of independent draws of points and signs for each N.
        key: the random seed, as in `solve`.

    Returns:
        A study of the mean against N, with a column "standard error".
    """
    d = validate_domain(domain).dimension
    sizes = parse_sizes("points", points, MAX_POINTS)
    derivative_axes = _parse_multi_index(derivative, d)
    rng = arguments.build_generator("key", key)
    repeats = arguments.validate_integer("repeats", repeats, 2, MAX_REPEATS)
    order = len(derivative_axes)
    validate_partial_count("derivative", d, order)
    elements = build_bounded_elements(dictionary, domain, order)
    jet_index = jets.get_order_slice(d, order).start + jets.list_partials(d, order).index(derivative_axes)
    on_boundary = arguments.validate_choice("boundary", boundary, (False, True))
    nodes = SAMPLING_RULE.boundary(domain, rng) if on_boundary else SAMPLING_RULE.interior(domain, rng)
    cumulative_weights = np.cumsum(nodes.weights)

    def sample_supremum(point_count: int) -> float:
        indices = np.searchsorted(cumulative_weights, cumulative_weights[-1] * rng.random(point_count))
        # Every size is padded to the largest, so that the search is compiled once.
        weights = np.zeros((jets.get_order_slice(d, order).stop, sizes[-1]))
        weights[jet_index, :point_count] = rng.choice([-1.0, 1.0], point_count) / point_count
        functional = Functional(np.resize(nodes.points[indices], (sizes[-1], d)).T, weights, order)
        return abs(find_best_element(functional, elements, rng)[1])

    suprema = np.array([[sample_supremum(size) for _ in range(repeats)] for size in sizes])
    columns = {"standard error": suprema.std(axis=1, ddof=1) / np.sqrt(repeats)}
    means = suprema.mean(axis=1)
    return Study("points", sizes, "Rademacher complexity", means, SAMPLING_ORDER, columns=columns)


def _parse_multi_index(derivative: Any, dimension: int) -> tuple[int, ...]:
    """Convert a multi-index to the tuple of axes that `jets` uses: (2, 1) becomes (0, 0, 1)."""
    if derivative is None:
        return ()
    orders = derivative if isinstance(derivative, list | tuple | np.ndarray) else [derivative]
    if len(orders) != dimension:
        raise ValueError(f"`derivative` must have an order for each of {dimension} axes, not {derivative!r}.")
    orders = [
        arguments.validate_integer("derivative", order, minimum=0, maximum=MAX_DERIVATIVE_ORDER)
        for order in orders
    ]
    return tuple(np.repeat(np.arange(dimension), orders).tolist())
