"""This module evaluates a solution's derivatives, and a plate's moments, at the user's points."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.networks.labels import count_components
from fnm_jax.networks.network import Network, Subdomains, has_many_subdomains, sum_labeled_jets
from fnm_jax.problems.systems.partition import combine_components
from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import jit_with_full_precision
from fnm_jax.solution.domain_mask import DomainMask, build_domain_mask

Subnetworks = Sequence[Network | ChunkedNetwork]

MAX_DERIVATIVE_ORDER = 32
# The derivative tensor at one point has at most this many entries.
MAX_TENSOR_ENTRIES = 2**20


def evaluate_derivative(
    subnetworks: Subnetworks,
    subdomains: Subdomains | None,
    domain: Domain,
    x: Any,
    order: int,
    extrapolate: bool,
) -> Array:
    """Validate the arguments, and evaluate `Solution.derivative` for the sum of `subnetworks`."""
    dimension = domain.dimension
    order = arguments.validate_integer("order", order, minimum=0, maximum=MAX_DERIVATIVE_ORDER)
    if dimension**order > MAX_TENSOR_ENTRIES:
        raise ValueError(f"`order` {order} gives {dimension}^{order} entries per point. The limit is 2^20.")
    x = arguments.validate_coordinates("x", x)
    points = arguments.validate_points("x", x, dimension)
    mask, count = build_domain_mask(domain, extrapolate), count_components(subdomains)
    labels = None if subdomains is None else find_subdomain_labels(subdomains, points)

    def evaluate(labels: Array | None) -> Array:
        is_sparse = has_many_subdomains(subdomains) and all(isinstance(part, Network) for part in subnetworks)
        if labels is None or not is_sparse or is_traced(points, subnetworks):
            return _evaluate_derivative(subnetworks, x, labels, mask, order, dimension)
        parts: Any = subnetworks
        inputs = np.vstack([np.reshape(points, (-1, dimension)).T, labels.ravel()])
        known_jets = sum_labeled_jets(parts, subdomains, inputs, order)
        return _evaluate_derivative((), x, None, mask, order, dimension, known_jets)

    if subdomains is None or subdomains.component_count is None:
        return evaluate(labels)
    assert labels is not None
    components = [evaluate(count * labels + component) for component in range(count)]
    return combine_components(subdomains, jnp.stack(components, points.ndim - 1), points.ndim - 1)


def compute_moments(hessians: Array, rigidity: Array, poisson: Array | float) -> Array:
    """Compute the bending moments −D[(1 − ν)D²u + νΔu I].

    Args:
        hessians: D²u, of shape (..., 2, 2).
        rigidity: D, with one entry or one for each Hessian.
        poisson: the Poisson ratio ν.

    Returns:
        An array with the shape of `hessians`.
    """
    curvatures = hessians.reshape(-1, 2, 2)
    isotropic_term = jnp.trace(curvatures, axis1=1, axis2=2)[:, None, None] * jnp.eye(2)[None]
    unscaled_moments = (1 - poisson) * curvatures + poisson * isotropic_term
    return (-jnp.reshape(rigidity, (-1, 1, 1)) * unscaled_moments).reshape(hessians.shape)


def find_subdomain_labels(subdomains: Subdomains, points: Array) -> Array:
    """Return the subdomain index of each point of shape (..., d). Traced points need a host callback."""

    def find_on_host(points: Array) -> np.ndarray:
        flat_points = np.reshape(points, (-1, points.shape[-1]))
        return subdomains.labels(flat_points).reshape(points.shape[:-1]).astype(np.int32)

    if len(subdomains.subdomains) == 1:
        return np.zeros(points.shape[:-1], np.int32)
    if not is_traced(points):
        return find_on_host(np.asarray(points))
    result_shape = jax.ShapeDtypeStruct(points.shape[:-1], np.int32)
    points = jax.lax.stop_gradient(points)
    return jax.pure_callback(find_on_host, result_shape, points, vmap_method="expand_dims")


@jit_with_full_precision
def _evaluate_derivative(
    subnetworks: Subnetworks,
    x: Array,
    labels: Array | None,
    mask: DomainMask | None,
    order: int,
    dimension: int,
    known_jets: Array | None = None,
) -> Array:
    points = arguments.validate_points("x", jnp.asarray(x, float), dimension)
    tensor_shape = (dimension,) * order if points.ndim == x.ndim else ()
    if not points.size:
        return jnp.zeros(points.shape[:-1] + tensor_shape)
    inputs = points.reshape(-1, dimension).T
    if labels is not None:
        inputs = jnp.vstack([inputs, labels.ravel()])
    indices = jets.get_tensor_indices(dimension, order).ravel()
    entries = jnp.zeros((len(indices), inputs.shape[1])) if known_jets is None else known_jets[indices]
    if subnetworks:
        entries = functools.reduce(jnp.add, (subnetwork.jets(inputs, order) for subnetwork in subnetworks))[
            indices
        ]
    # A ReLU would map a NaN coordinate to zero.
    has_nan = jax.lax.stop_gradient(jnp.isnan(points).any(axis=-1))
    entries = jnp.where(has_nan.reshape(1, -1), jnp.nan, entries)
    if mask is not None:
        input_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else points.dtype
        is_outside = mask.is_outside(points.reshape(-1, dimension), float(jnp.finfo(input_dtype).eps))
        # Unlike `where`, a product makes the derivatives NaN too.
        entries = entries * jnp.where(is_outside, jnp.nan, 1.0)[None]
    return entries.T.reshape(points.shape[:-1] + tensor_shape)
