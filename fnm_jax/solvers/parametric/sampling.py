"""The collocation equations of many members, at the same points."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative, Equations, Tile, slice_equations
from fnm_jax.forms.residuals import apply_to_constant
from fnm_jax.inputs.programs import MemberKernel
from fnm_jax.runtime.arrays import Array, is_traced, xp
from fnm_jax.solvers.traced.features import detect_steep_data, detect_traced_features
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.sampling import detect_rough_diffusion, insert_traced_problem
from fnm_jax.solvers.traced.stability import may_be_singular
from fnm_jax.strong_form.sampling import TILES_PER_BATCH
from fnm_jax.strong_form.system import CollocationSystem


class JetRequest(NamedTuple):
    """The points, of shape (d, points), at which a nonlinear problem reads jets of this order."""

    points: np.ndarray
    order: int


class MemberBatch(NamedTuple):
    """One batch of tiles for each member.

    Attributes:
        tile: the leaves that depend on the member have an additional first axis.
        constant_norm: the residual norm of u = 1 for zero data. It is zero if constants are a null space.
        is_indefinite: whether the reaction is negative anywhere.
    """

    tile: Tile
    constant_norm: Array
    is_indefinite: Array


def trace_sampler(
    partition_member: Callable[[Any], PartitionedProblem],
    example: Any,
    system: CollocationSystem,
    seed: int,
) -> tuple[MemberKernel, list[JetRequest]]:
    """Trace the sampling of `system` for any member.

    Args:
        partition_member: maps one member's traced parameters to its problem.
        example: one member's parameters.
        system: the rule and the row weights, with a concrete member's problem.
        seed: that of the points.

    Returns:
        A kernel from the members' parameters and their jets to a `MemberBatch`, and which jets it needs.
    """
    requests = list[JetRequest]()

    def sample(system: CollocationSystem, get_jets: Callable[[np.ndarray, int], Any]) -> Tile:
        system = dataclasses.replace(system, linearization_jets=get_jets)
        return system.sample(np.random.default_rng(seed), TILES_PER_BATCH)

    def record_request(points: np.ndarray, order: int) -> np.ndarray:
        requests.append(JetRequest(points, order))
        return system.linearization_jets(points, order)

    def sample_member(parameters: Any, member_jets: list[Array]) -> MemberBatch:
        partitioned, remaining_jets = partition_member(parameters), iter(member_jets)
        analysis = insert_traced_problem(system.analysis, partitioned)
        tile = sample(dataclasses.replace(system, analysis=analysis), lambda *_: next(remaining_jets))
        reactions = [term.weights for term in tile[0].terms if not term.order + term.laplacians]
        is_indefinite = jnp.any(sum(reactions) < 0) & may_be_singular(analysis.problem)
        constant_norm = jnp.linalg.norm(apply_to_constant(tile)) / np.sqrt(TILES_PER_BATCH)
        return MemberBatch(tile, jax.lax.stop_gradient(constant_norm), is_indefinite)

    if not system.analysis.linear:
        sample(system, record_request)
    shapes = [(jets.get_order_slice(len(points), order).stop, points.shape[1]) for points, order in requests]
    return MemberKernel.trace(sample_member, example, [*map(np.zeros, shapes)]), requests


class DataTest(NamedTuple):
    """Finds the members with a rough diffusion or with a feature between the points.

    Attributes:
        screen: gives `detect_rough_diffusion` and `detect_steep_data`, in an array of two.
        detect_features: the kernel of `detect_traced_features`. None if no member's data can be steep.
    """

    screen: MemberKernel
    detect_features: MemberKernel | None

    def __call__(self, parameters: Any) -> Array:
        is_rough, is_steep = self.screen(parameters).T
        if self.detect_features is None or not (is_traced(is_steep) or is_steep.any()):
            return is_rough
        return is_rough | self.detect_features(parameters)


def trace_data_test(
    partition_member: Callable[[Any], PartitionedProblem], example: Any, max_roughness: float
) -> DataTest | None:
    """Trace the test, or return None if no member can fail it."""
    may_be_true = list[bool]()

    def screen_member(parameters: Any) -> Array:
        partitioned = partition_member(parameters)
        flags = (
            detect_rough_diffusion(partitioned, max_roughness),
            detect_steep_data(partitioned.traced_problem),
        )
        may_be_true.extend(flag is not False for flag in flags)
        return jnp.stack(flags)

    screen = MemberKernel.trace(screen_member, example)
    may_be_rough, may_be_steep = may_be_true
    if not may_be_steep:
        return DataTest(screen, None) if may_be_rough else None
    detect_features = lambda parameters: detect_traced_features(partition_member(parameters).traced_problem)
    return DataTest(screen, MemberKernel.trace(detect_features, example))


def select_tiles(batches: Sequence[MemberBatch], start: int, stop: int) -> list[Tile]:
    """Return the members' tiles from index `start` to `stop`, in the order of `EquationStream`."""
    positions = (divmod(index, TILES_PER_BATCH) for index in range(start, stop))
    return [
        slice_equations(batches[batch].tile, part / TILES_PER_BATCH, (part + 1) / TILES_PER_BATCH)
        for batch, part in positions
    ]


def iterate_member_terms(equations: Equations | None) -> Iterator[tuple[Any, Derivative]]:
    """Yield the points and the terms of `equations` whose weights depend on the member."""
    while equations is not None:
        yield from ((equations.points, term) for term in equations.terms if term.weights.ndim == 3)
        equations = equations.coupled_equations


def average_members(tile: Tile, is_valid: np.ndarray) -> Tile:
    """Return the equations whose weights and targets are the means over the valid members."""

    def average(array: Array, shared_ndim: int) -> Array:
        return array[is_valid].mean(axis=0) if array.ndim > shared_ndim else array

    def average_equations(equations: Equations) -> Equations:
        terms = jax.tree.map(lambda weights: average(weights, 2), equations.terms)
        coupled = equations.coupled_equations
        coupled = None if coupled is None else average_equations(coupled)
        return Equations(equations.points, terms, average(equations.target, 1), coupled)

    return [*map(average_equations, tile)]


def stack_targets(tiles: Sequence[Tile], member_count: int) -> Array:
    """Return the members' right-hand sides, of shape (members, equations)."""
    targets = [equations.target for tile in tiles for equations in tile]
    return xp.hstack([xp.broadcast_to(target, (member_count, target.shape[-1])) for target in targets])
