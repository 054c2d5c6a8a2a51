"""Tikhonov-regularized least squares by a tall-skinny QR factorization (TSQR), on one device or many.

Tiles of equations are merged one at a time into a triangular factor with one row per neuron. So the memory
is that of one tile, and devices exchange only their triangular factors.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.sharding import Mesh, PartitionSpec

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.forms.equations import Tile, pad_equations
from fnm_jax.linalg.householder import triangularize
from fnm_jax.linalg.incremental_qr import MIN_REGULARIZATION
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.batching import BatchMode
from fnm_jax.runtime.compiled import TILE_ENTRIES, get_machine_epsilon, map_tiles
from fnm_jax.runtime.devices import DEVICE_AXIS_NAME, build_partition_spec
from fnm_jax.strong_form.sampling import assemble_rows_compiled

# A transposed matrix of shape (neurons, equations), and a right-hand side of shape (equations,).
type LinearSystem = tuple[Array, Array]

# A tile has about this many matrix entries, but at least MIN_EQUATIONS_PER_NEURON equations per neuron.
ENTRIES_PER_TILE = 2**20
MIN_EQUATIONS_PER_NEURON = 6
# The partials of the elements are tabulated only for points of at most this many coordinates.
MAX_TABULATED_COORDINATES = 4


def get_equations_per_tile(width: int) -> int:
    """Return how many equations are factorized at a time for `width` neurons."""
    return max(MIN_EQUATIONS_PER_NEURON * width, ENTRIES_PER_TILE // width)


def factorize_equations(
    neurons: Sequence[NeuronSet],
    tile: Tile,
    constraints: Tile,
    min_row_norm: Array,
    mesh: Mesh | None,
    batch_mode: BatchMode,
) -> LinearSystem:
    """Reduce the regularized least-squares problem for the coefficients of `neurons` to a triangular one.

    Args:
        neurons: the trial space.
        tile: any number of equations.
        constraints: a few more equations, which are not distributed over the devices.
        min_row_norm: each neuron is regularized as if its row had at least this norm.
        mesh: the devices that `tile` is distributed over, if any.
        batch_mode: in a batched mode, the right-hand side enters only through matrix products. That takes
            twice as long, but JAX can transpose it, and a `vmap` over targets shares the factorization.

    Returns:
        Rᵀ, of shape (neurons, neurons), and Qᵀ times the right-hand side, of shape (neurons,).
    """
    reduce_tile = _reduce_tile if mesh is None else functools.partial(_reduce_sharded_tile, mesh)
    systems = [reduce_tile(neurons, tile, batch_mode)]
    if constraints:
        systems.append(_assemble_system(neurons, constraints))
    rows, target = _concatenate_systems(systems)
    row_norms = jnp.maximum(min_row_norm, jnp.linalg.norm(rows, axis=1))
    regularization = MIN_REGULARIZATION * get_machine_epsilon() * row_norms
    return _merge_systems([(rows, target), (jnp.diag(regularization), jnp.zeros(len(rows)))], batch_mode)


def back_substitute(system: LinearSystem) -> Array:
    """Return the solution of a system that `factorize_equations` has made triangular."""
    rows, target = system
    return solve_triangular(rows.T, target)


class _TabulatedElements(NamedTuple):
    """Elements whose partials are materialized first. XLA would otherwise recompute them for each member."""

    elements: Elements

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int
    ) -> Array:
        evaluate_partials = lambda chunk: self.elements.partials(parameters, chunk, order, laplacians)
        # XLA does not fuse a loop of two or more iterations with its consumer.
        cost_per_point = max(len(parameters), 2 * TILE_ENTRIES // points.shape[1] + 1)
        table = map_tiles(evaluate_partials, points, cost_per_point)
        return (table * weights[None]).sum(axis=1)


def _assemble_system(
    neurons: Sequence[NeuronSet], tile: Tile, batch_mode: BatchMode = BatchMode.UNBATCHED
) -> LinearSystem:
    is_tabulated = batch_mode == BatchMode.BATCHED_MATRIX and len(tile[0].points) <= MAX_TABULATED_COORDINATES
    families: list[Any] = [
        (_TabulatedElements(elements) if is_tabulated else elements, parameters)
        for elements, parameters in neurons
    ]
    # With the compiled function, a fit, its transpose and their batched forms share one trace.
    rows = jnp.vstack([assemble_rows_compiled(tile, *family) for family in families])
    return rows, jnp.concatenate([equations.target for equations in tile])


def _concatenate_systems(systems: Sequence[LinearSystem]) -> LinearSystem:
    return jnp.hstack([rows for rows, _ in systems]), jnp.concatenate([target for _, target in systems])


def _merge_systems(systems: Sequence[LinearSystem], batch_mode: BatchMode) -> LinearSystem:
    """Return the triangular system that has the same least-squares solution as all `systems` together."""
    rows, target = _concatenate_systems(systems)
    if batch_mode == BatchMode.BATCHED_MATRIX:
        return triangularize(rows, target)
    if batch_mode == BatchMode.SHARED_MATRIX:
        orthogonal, triangle = jnp.linalg.qr(rows.T)
        return triangle.T, target @ orthogonal
    triangle = jnp.linalg.qr(jnp.vstack([rows, target]).T, mode="r")[: len(rows)]
    return triangle[:, :-1].T, triangle[:, -1]


def _reduce_tile(neurons: Sequence[NeuronSet], tile: Tile, batch_mode: BatchMode) -> LinearSystem:
    """Return a system equivalent to `tile` that fits in memory. It is triangular if `tile` does not."""
    width = sum(len(family.parameters) for family in neurons)
    tile_count = -(-sum(len(equations.target) for equations in tile) // get_equations_per_tile(width))
    if tile_count == 1:
        return _assemble_system(neurons, tile, batch_mode)

    def merge_tile(system: LinearSystem, subtile: Tile) -> tuple[LinearSystem, None]:
        return _merge_systems([system, _assemble_system(neurons, subtile, batch_mode)], batch_mode), None

    split_array = lambda array: jnp.moveaxis(array.reshape(*array.shape[:-1], tile_count, -1), -2, 0)
    subtiles = jax.tree.map(split_array, [pad_equations(equations, tile_count) for equations in tile])
    rows, target = jax.eval_shape(_assemble_system, neurons, jax.tree.map(lambda array: array[0], subtiles))
    empty_system = jnp.zeros_like(rows, shape=(width, width)), jnp.zeros_like(target, shape=width)
    return jax.lax.scan(jax.checkpoint(merge_tile), empty_system, subtiles)[0]


def _reduce_sharded_tile(
    mesh: Mesh, neurons: Sequence[NeuronSet], tile: Tile, batch_mode: BatchMode
) -> LinearSystem:
    """Reduce each device's part of `tile`, and gather the results on all devices."""

    def reduce_shard(neurons: Sequence[NeuronSet], shard: Tile) -> LinearSystem:
        rows, target = _reduce_tile(neurons, shard, batch_mode)
        return _merge_systems([(rows, target)], batch_mode) if len(target) > len(rows) else (rows, target)

    tile = [pad_equations(equations, mesh.size) for equations in tile]
    in_specs = PartitionSpec(), jax.tree.map(lambda array: build_partition_spec(array, -1), tile)
    out_specs = PartitionSpec(None, DEVICE_AXIS_NAME), PartitionSpec(DEVICE_AXIS_NAME)
    reduce_shards = jax.shard_map(
        reduce_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    system = reduce_shards(neurons, tile)
    return jax.lax.with_sharding_constraint(system, jax.NamedSharding(mesh, PartitionSpec()))
