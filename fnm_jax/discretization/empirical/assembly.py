"""The empirical energy of a ridge network and its derivatives, assembled tile by tile.

The unknowns of a network are ordered as its coefficients, then its parameters, then its frame.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.tiles import SampleSubset, Tile
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_donation, jit_with_full_precision

# The oversampling factor of the CountSketch of the Jacobian.
SKETCH_BUCKETS_PER_UNKNOWN = 8


class PointValues(NamedTuple):
    """A network u at the points of a subset. The last axis of each array runs over the points.

    Attributes:
        values: u.
        gradients: the gradient in the subspace coordinates, of shape (rank, points), also for a fit.
        dirichlet_densities: the density diffusion · |diffusion_root ∇u|² of the Dirichlet energy.
        probed_gradients: a random linear functional of ∇u whose mean square is that density.
        energies: the weighted terms of the energy.
    """

    values: np.ndarray
    gradients: np.ndarray
    dirichlet_densities: np.ndarray
    probed_gradients: np.ndarray
    energies: np.ndarray


class DirectionMoments(NamedTuple):
    """The derivatives of the energy along the test functions zⱼ·h, for two families of factors h.

    Attributes:
        neuron_gradients: with h each padded neuron, of shape (d, padded width).
        neuron_covariance: the sampling covariance of a row of `neuron_gradients`.
        quadratic_gradients: with h each coordinate zₖ, of shape (d, d).
        quadratic_covariance: the sampling covariance of a row of `quadratic_gradients`.
    """

    neuron_gradients: np.ndarray
    neuron_covariance: np.ndarray
    quadratic_gradients: np.ndarray
    quadratic_covariance: np.ndarray


def evaluate_points(network: RidgeNetwork, subset: SampleSubset) -> PointValues:
    """Evaluate `network` and its energy at each point of `subset`."""
    padded = network.pad_for_kernels()
    tile_values = [_evaluate_tile(padded, tile) for tile in subset.tiles]
    fields = [np.concatenate(field, axis=-1, dtype=float) for field in zip(*tile_values, strict=True)]
    point_values = PointValues(*fields)
    return point_values._replace(gradients=point_values.gradients[: network.rank])


def assemble_normal_equations(
    network: RidgeNetwork, subset: SampleSubset
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the energy, and its gradient and Hessian with respect to the coefficients."""
    padded = network.pad_for_kernels()
    energy, gradient, gram = _sum_over_tiles(_compute_tile_normal_equations, padded, subset.tiles)
    return float(energy), gradient[: network.width], gram[: network.width, : network.width]


def assemble_gradient(network: RidgeNetwork, subset: SampleSubset) -> np.ndarray:
    """Return the gradient of the energy with respect to all unknowns."""
    padded = network.pad_for_kernels()
    (gradient,) = _sum_over_tiles(_compute_tile_gradient, padded, subset.tiles)
    return gradient[_get_unknown_indices(network, padded)]


def assemble_gauss_newton_matrix(network: RidgeNetwork, subset: SampleSubset) -> np.ndarray:
    """Return the Gauss–Newton matrix in all unknowns, from a CountSketch that adds whole tiles."""
    padded = network.pad_for_kernels()
    indices = _get_unknown_indices(network, padded)
    padded_count = padded.width + padded.parameters.size + padded.frame.size
    block_count = min(len(subset.tiles), -(-SKETCH_BUCKETS_PER_UNKNOWN * len(indices) // subset.tile_size))
    matrix = 0.0
    for block_index in range(block_count):
        sketch: Array = jnp.zeros((padded_count, subset.tile_size))
        for tile in subset.tiles[block_index::block_count]:
            sketch = _add_tile_jacobian((padded, tile), sketch)
        sketch = np.asarray(sketch)[indices].astype(float)
        matrix = matrix + sketch @ sketch.T
    return np.asarray(matrix)


def assemble_direction_moments(network: RidgeNetwork, subset: SampleSubset) -> DirectionMoments:
    """Return the moments that show in which directions the residual of `network` varies."""
    padded = network.pad_for_kernels()
    return DirectionMoments(*_sum_over_tiles(_compute_tile_direction_moments, padded, subset.tiles))


def compute_quadratic_energy(matrix: np.ndarray, subset: SampleSubset) -> float:
    """Return the squared energy norm of the centered quadratic zᵀ matrix z − trace(matrix)."""
    return float(_sum_over_tiles(_compute_tile_quadratic_energy, matrix, subset.tiles)[0])


def _sum_over_tiles(
    kernel: Callable[[Any, Tile], Any], argument: Any, tiles: Sequence[Tile]
) -> list[np.ndarray]:
    results = [kernel(argument, tile) for tile in tiles]
    return [np.sum(field, axis=0, dtype=float) for field in zip(*results, strict=True)]


def _get_unknown_indices(network: RidgeNetwork, padded: RidgeNetwork) -> np.ndarray:
    """Return the indices of the unknowns of `network` among those of `padded`."""
    neuron_mask = np.arange(padded.width) < network.width
    axis_mask = np.arange(padded.rank) < network.rank
    parameter_mask = np.outer(neuron_mask, np.append(axis_mask, True))
    frame_mask = np.tile(axis_mask, network.dimension)
    return np.flatnonzero(np.concatenate([neuron_mask, parameter_mask, frame_mask], axis=None))


def _evaluate_jets(network: RidgeNetwork, tile: Tile, order: int) -> Array:
    """Return the value and, if `order` is 1, the subspace gradient, of shape (1 + order · rank, points)."""
    points = network.frame.T @ tile.points
    return network.subspace_elements.combine(network.parameters, network.coefficients, points, order)


def _apply_metric(metric: Array, vectors: Array) -> Array:
    return jnp.einsum("ij,...jp->...ip" if metric.ndim == 2 else "pij,...jp->...ip", metric, vectors)


def _compute_fluxes(network: RidgeNetwork, tile: Tile, gradients: Array) -> Array:
    """Apply the diffusion coefficient to subspace gradients of shape (..., rank, points)."""
    metric = network.frame.T @ tile.metric @ network.frame
    return jnp.einsum("...p,p->...p", _apply_metric(metric, gradients), tile.diffusion)


def _compute_dirichlet_densities(network: RidgeNetwork, tile: Tile, jets: Array) -> Array:
    if not tile.derivative_order:
        return 0 * jets[0]
    return (jets[1:] * _compute_fluxes(network, tile, jets[1:])).sum(axis=0)


def _compute_point_energies(network: RidgeNetwork, tile: Tile, jets: Array) -> Array:
    squares = _compute_dirichlet_densities(network, tile, jets) + tile.mass * (jets[0] - tile.target) ** 2
    return tile.weights * (squares / 2 - tile.source * jets[0])


def _compute_tile_energy(network: RidgeNetwork, tile: Tile) -> Array:
    jets = _evaluate_jets(network, tile, tile.derivative_order)
    return _compute_point_energies(network, tile, jets).sum()


@jit_with_full_precision
def _evaluate_tile(network: RidgeNetwork, tile: Tile) -> tuple[Array, ...]:
    jets = _evaluate_jets(network, tile, 1)
    if tile.derivative_order:
        probed_gradients = ((network.frame.T @ tile.gradient_probes) * jets[1:]).sum(axis=0)
    else:
        probed_gradients = 0 * jets[0]
    probed_gradients *= jnp.sqrt(tile.diffusion)
    densities = _compute_dirichlet_densities(network, tile, jets)
    return jets[0], jets[1:], densities, probed_gradients, _compute_point_energies(network, tile, jets)


@jit_with_full_precision
def _compute_tile_normal_equations(network: RidgeNetwork, tile: Tile) -> tuple[Array, Array, Array]:
    def compute_energy(coefficients: Array) -> Array:
        return _compute_tile_energy(network.replace(coefficients=coefficients), tile)

    energy, gradient = jax.value_and_grad(compute_energy)(network.coefficients)
    elements = network.subspace_elements
    points = network.frame.T @ tile.points
    neuron_jets = elements.partials(network.parameters, points, 0)
    weighted_jets = neuron_jets * tile.mass[None, None]
    if tile.derivative_order:
        neuron_gradients = elements.partials(network.parameters, points, 1)
        neuron_jets = jnp.hstack([neuron_jets, neuron_gradients])
        weighted_jets = jnp.hstack([weighted_jets, _compute_fluxes(network, tile, neuron_gradients)])
    weighted_jets *= tile.weights[None, None]
    gram = neuron_jets.reshape(network.width, -1) @ weighted_jets.reshape(network.width, -1).T
    return energy, gradient, gram


@jit_with_full_precision
def _compute_tile_gradient(network: RidgeNetwork, tile: Tile) -> tuple[Array]:
    def compute_energy(coefficients: Array, parameters: Array, frame: Array) -> Array:
        return _compute_tile_energy(RidgeNetwork(network.elements, frame, parameters, coefficients), tile)

    gradients = jax.grad(compute_energy, (0, 1, 2))(network.coefficients, network.parameters, network.frame)
    return (jnp.concatenate([gradient.ravel() for gradient in gradients]),)


@jit_with_donation
def _add_tile_jacobian(operands: tuple[RidgeNetwork, Tile], sketch: Array) -> Array:
    """Add the Jacobian of each point's random probe to `sketch`, of shape (unknowns, points)."""
    network, tile = operands
    order = tile.derivative_order
    value_probes = (tile.value_signs * jnp.sqrt(tile.weights * tile.mass))[None]
    vectors = [tile.points]
    if order:
        vectors.append(tile.gradient_probes * jnp.sqrt(tile.weights * tile.diffusion)[None])
    subspace_vectors = [network.frame.T @ vector for vector in vectors]

    def probe_neurons(parameters: Array, points: Array, *gradient_probes: Array) -> Array:
        probes = jnp.vstack([value_probes, *gradient_probes])
        return network.subspace_elements.contract_jets(parameters, points, probes, order)

    # The Jacobians are block diagonal over neurons and over points, so one pass covers every block.
    def differentiate_along(axis: Array) -> Array:
        tangent = jnp.tile(axis, (network.width, 1))
        function = lambda parameters: probe_neurons(parameters, *subspace_vectors)
        return jax.jvp(function, (network.parameters,), (tangent,))[1]

    def sum_probes(arrays: list[Array]) -> Array:
        return (network.coefficients @ probe_neurons(network.parameters, *arrays)).sum()

    parameter_block = jax.vmap(differentiate_along, out_axes=1)(jnp.eye(network.rank + 1))
    parameter_block = parameter_block * network.coefficients[:, None, None]
    cotangents = jax.grad(sum_probes)(subspace_vectors)
    frame_block = sum(
        vector[:, None] * cotangent[None] for vector, cotangent in zip(vectors, cotangents, strict=True)
    )
    blocks = probe_neurons(network.parameters, *subspace_vectors), parameter_block, frame_block
    return sketch + jnp.vstack([jnp.reshape(block, (-1, len(tile.weights))) for block in blocks])


@jit_with_full_precision
def _compute_tile_quadratic_energy(matrix: Array, tile: Tile) -> tuple[Array]:
    values, pullback = jax.vjp(lambda z: (z * (matrix @ z)).sum(axis=0) - jnp.trace(matrix), tile.points)
    (gradients,) = pullback(jnp.ones_like(values))
    densities = tile.diffusion * (gradients * _apply_metric(tile.metric, gradients)).sum(axis=0)
    return (tile.weights @ (densities + tile.mass * values**2),)


@jit_with_full_precision
def _compute_tile_direction_moments(network: RidgeNetwork, tile: Tile) -> tuple[Array, ...]:
    order = tile.derivative_order
    points = tile.points
    jets = _evaluate_jets(network, tile, order)
    residual = jax.grad(lambda jets: _compute_point_energies(network, tile, jets).sum())(jets)
    if order:
        flux = _apply_metric(tile.metric, network.frame @ jets[1:]) * (tile.weights * tile.diffusion)[None]
    else:
        flux = 0 * points
    elements = network.subspace_elements
    subspace_points = network.frame.T @ points
    neurons = elements.partials(network.parameters, subspace_points, 0)[:, 0]
    neuron_residuals = elements.contract_jets(network.parameters, subspace_points, residual, order)
    coordinate_residuals = residual[:1] * points + flux

    def compute_moments(factors: Array, tested_residuals: Array) -> tuple[Array, Array]:
        return points @ tested_residuals.T + flux @ factors.T, tested_residuals @ tested_residuals.T

    return *compute_moments(neurons, neuron_residuals), *compute_moments(points, coordinate_residuals)
