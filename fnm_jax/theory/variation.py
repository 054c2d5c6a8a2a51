"""The variation norm, estimated from the interpolating network of minimum ℓ¹ norm."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.domains.domain import Domain
from fnm_jax.enrichment.ascent import ascend
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import evaluate_jets
from fnm_jax.networks.network import Functional, Network
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision
from fnm_jax.theory.networks import get_input_network, resolve_elements, resolve_region
from fnm_jax.theory.representation import Representation
from fnm_jax.theory.suprema import sample_candidates
from fnm_jax.theory.target import Target, evaluate_elements

MAX_POINTS = 2**11
MAX_EXCHANGE_ITERATIONS = 48
# Each iteration samples CANDIDATE_COUNT elements, and runs projected ascent from ASCENT_START_COUNT starts.
CANDIDATE_COUNT = 1024
ASCENT_START_COUNT = 128
ASCENT_STEP_COUNT = 12
# The number of elements with zero coefficient that are retained for the next iteration.
RETAINED_INACTIVE_COUNT = 96
# The weight of the ℓ¹ norm relative to the residual norm. Gradual reduction preserves sparsity.
INITIAL_REGULARIZATION = 0.03
FINAL_REGULARIZATION = 1e-5
REGULARIZATION_REDUCTION_FACTOR = 2.5
# The gap is the relative excess of the largest correlation with the residual over that of the active
# elements. The regularization is reduced below the first tolerance, and the iteration stops below the second.
CONTINUATION_GAP_TOLERANCE = 0.1
FINAL_GAP_TOLERANCE = 0.01
# The distance from a boundary point to its paired interior point, in normalized coordinates.
BOUNDARY_PAIR_DISTANCE = 0.005


class VariationNorm(Representation):
    """The interpolating network of minimum ℓ¹ norm.

    Attributes:
        norm: the estimate of the variation norm.
        lower: a lower bound on the variation norm by duality, valid if the search attained its supremum.
    """

    _repr_attributes = ("norm", "lower")

    def __init__(self, target: Target, network: Network, lower: float) -> None:
        super().__init__(target, network)
        self.lower = lower


def variation_norm(
    f: Any, domain: Domain | None = None, dictionary: Any = None, *, points: int = 256, key: Any = 0
) -> VariationNorm:
    """Estimate ‖f‖ in 𝒦₁(𝔻) as the minimum Σ|aᵢ| of a network that interpolates f.

    As `points` grows, the estimate increases to the norm, or diverges if f is not in the space.

    Args:
        f: a function or a network.
        domain: a region. It is required for a function, and defaults to the domain of a network.
        dictionary: 𝔻. The default is the dictionary of a network, and ReLU(1) for a function.
        points: the number of interpolation points.
        key: the random seed, as in `solve`.

    Returns:
        The network, with the estimate as `norm`. The estimate is reliable only if `error` is small.
    """
    input_network = get_input_network(f, domain, dictionary)
    region = resolve_region(f, domain)
    elements = resolve_elements(input_network, dictionary, region)
    rng = arguments.build_generator("key", key)
    point_count = arguments.validate_integer("points", points, 8, MAX_POINTS)
    interpolation_points = _sample_interpolation_points(region, point_count, rng)
    target = Target(f, region)
    values = evaluate_jets("f", target.function, interpolation_points, 0)[0]
    initial_parameters = sample_candidates(elements, interpolation_points, rng, CANDIDATE_COUNT // 2)
    if input_network is not None:
        largest_indices = np.argsort(-np.abs(input_network.coefficients))[:MAX_POINTS]
        initial_parameters = np.vstack([initial_parameters, input_network.parameters[largest_indices]])
    if not values.any():
        return VariationNorm(target, Network(elements, initial_parameters[:1], np.zeros(1)), 0.0)
    with threads.limit_blas_threads():
        network, lower_bound = _minimize_l1_norm(
            elements, initial_parameters, interpolation_points, values, rng
        )
        return VariationNorm(target, network, lower_bound)


def _sample_interpolation_points(domain: Domain, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample at most `count` points, in an array of shape (d, points).

    Up to half of them form pairs that fix the normal derivative at the boundary. Without that constraint,
    the interpolant's norm would be much smaller than that of f.
    """
    boundary_nodes = AutomaticRule(count, nodes=2).boundary(domain, rng)
    boundary_nodes = boundary_nodes.select(
        rng.permutation(np.flatnonzero(boundary_nodes.weights))[: count // 4]
    )
    offset_points = boundary_nodes.points - BOUNDARY_PAIR_DISTANCE * domain.scale * boundary_nodes.normals
    paired_points = np.vstack([boundary_nodes.points, offset_points[domain.inside(offset_points)]])
    interior_nodes = AutomaticRule(count - len(paired_points), nodes=2).interior(domain, rng)
    interior_points = rng.permutation(interior_nodes.points[interior_nodes.weights > 0])
    return np.vstack([paired_points, interior_points])[:count].T


def _minimize_l1_norm(
    elements: Elements,
    parameters: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Network, float]:
    """Find the interpolant of minimum ℓ¹ norm by an exchange method.

    Each iteration solves the regularized problem on a working set of elements, and then adds the elements
    that are most correlated with the residual.

    Args:
        elements: the family of elements.
        parameters: the initial working set, of shape (neurons, parameters per neuron).
        points: the interpolation points, of shape (d, points).
        values: the values to interpolate, of shape (points,).
        rng: the source of the random candidates.

    Returns:
        The network, and the dual lower bound on the variation norm.
    """
    from scipy.optimize import nnls  # Imported lazily, because scipy.optimize is slow to import.

    value_scale = np.abs(values).max()
    values = values / value_scale
    features = evaluate_elements(elements, parameters, points)
    step_scales = elements.manifold.get_step_scales(CANDIDATE_COUNT)
    mean_feature_norm = np.linalg.norm(features, axis=1).mean()
    parameters = np.vstack([parameters, parameters])
    signs = np.repeat([1.0, -1.0], len(features))
    features = np.vstack([features, -features])
    lower_bound = 0.0
    regularization = INITIAL_REGULARIZATION
    final_regularization = max(FINAL_REGULARIZATION, np.sqrt(get_machine_epsilon()))
    for _ in range(MAX_EXCHANGE_ITERATIONS):
        # With signed elements the ℓ¹ norm is linear, so its square is one more row of least squares.
        matrix = np.vstack([features.T, np.full(len(features), regularization * mean_feature_norm)])
        magnitudes = nnls(matrix, np.append(values, 0), maxiter=30 * len(features))[0]
        is_active = magnitudes > 0
        residual = values - magnitudes @ features
        if not is_active.any():
            raise ValueError("`dictionary` has no element that correlates with `f` on `domain`.")
        network = Network(elements, parameters[is_active], (value_scale * signs * magnitudes)[is_active])
        residual /= np.linalg.norm(residual)

        candidates = sample_candidates(elements, points, rng, CANDIDATE_COUNT)
        candidate_correlations = evaluate_elements(elements, candidates, points) @ residual
        candidates = candidates[np.argsort(-np.abs(candidate_correlations))]
        active_starts = rng.permutation(parameters[is_active])[: ASCENT_START_COUNT // 2]
        starts = np.vstack([active_starts, candidates])[:ASCENT_START_COUNT]
        functional = Functional(points, residual[None], 0)
        maximizers = np.asarray(_find_local_maximizers(functional, elements, starts, step_scales), float)
        maximizer_features = evaluate_elements(elements, maximizers, points)
        maximizer_correlations = maximizer_features @ residual
        correlations = features @ residual
        supremum = max(np.abs(maximizer_correlations).max(), np.abs(correlations).max())
        gap = supremum / abs(correlations.max()) - 1
        # For any functional λ, |λ(f)| ≤ ‖f‖ · sup |λ(g)|.
        lower_bound = max(lower_bound, value_scale * abs(residual @ values / correlations.max()) / (1 + gap))
        if regularization == final_regularization and gap <= FINAL_GAP_TOLERANCE:
            break
        if gap <= CONTINUATION_GAP_TOLERANCE:
            regularization = max(final_regularization, regularization / REGULARIZATION_REDUCTION_FACTOR)

        retained_count = is_active.sum() + RETAINED_INACTIVE_COUNT
        retained_indices = np.argsort(np.where(is_active, -np.inf, -correlations))[:retained_count]
        is_added = abs(maximizer_correlations) > correlations.max()
        added_signs = np.sign(maximizer_correlations[is_added])
        parameters = np.vstack([parameters[retained_indices], maximizers[is_added]])
        signs = np.append(signs[retained_indices], added_signs)
        features = np.vstack(
            [features[retained_indices], added_signs[:, None] * maximizer_features[is_added]]
        )
    return network, float(lower_bound)


@jit_with_full_precision
def _find_local_maximizers(
    functional: Functional, elements: Elements, starts: Array, step_scales: Array
) -> Array:
    smoothed_elements = elements.smooth_parameter_gradient(step_scales[-1] / 2)
    compute_correlations = lambda parameters: (jnp.abs(functional(smoothed_elements, parameters)), None)
    return ascend(compute_correlations, starts, elements.manifold, step_scales, ASCENT_STEP_COUNT)[0]
