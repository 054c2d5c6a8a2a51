"""Rounds of growth and solves on a shared basis, until every member that it can serve is served."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fnm_jax.context.criteria import SolveMonitor, TimeLimitError
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import jit_arrays
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.basis import MemberSolutions, SharedBasis
from fnm_jax.solvers.parametric.family import ProblemFamily, select_members, standardize_members
from fnm_jax.solvers.parametric.growth import BasisGrowth, FamilyTraits
from fnm_jax.solvers.parametric.sharding import map_shards, shard_members
from fnm_jax.solvers.traced import limits, systems
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.strong_form.analysis import CollocationUnavailableError, StrongFormAnalysis


class FamilyAnalysis(NamedTuple):
    """Whether the members can share a basis, and whether a traced diffusion is a matrix."""

    can_share_basis: bool
    anisotropic: bool | None
    is_system: bool = False


def analyze_family(family: ProblemFamily, parameters: Any, options: SolveOptions) -> FamilyAnalysis:
    """Analyze a traced member. If it cannot be solved, raise a TypeError or ValueError that says why."""

    def analyze_member(problem: Problem) -> tuple[StrongFormAnalysis, bool]:
        limits.validate_traced_options(options)
        partitioned = PartitionedProblem(problem)
        with jax.core.eval_context():
            analysis = limits.analyze_placeholder(
                partitioned, options.criteria.rtol, np.random.default_rng(0)
            )
        has_own_geometry = partitioned.traced_domain is not None or "where" in partitioned.traced
        is_excluded = bool(partitioned.problem.point_loads) or not systems.can_share_basis(analysis)
        return analysis, has_own_geometry or is_excluded

    analysis, is_excluded = family.inspect(select_members(parameters, 0), analyze_member)
    if family.count_hidden_features(parameters) > len(analysis.features):
        raise ValueError(
            "The data of some `parameters` has small features, which fall between shared points."
        )
    has_own_method = options.method is not None or options.quadrature is not None or options.keep != "best"
    is_analytic = options.dictionary is None or options.dictionary.analytic
    can_share_basis = options.criteria.has_tolerance and is_analytic and not (has_own_method or is_excluded)
    return FamilyAnalysis(can_share_basis, analysis.anisotropic, analysis.structure is not None)


@dataclasses.dataclass
class SharedRounds:
    """Grows one basis for rows of `parameters`.

    Attributes:
        monitor: its deadline ends the growth.
        max_chunk_size: the user's limit on the members that are solved at once.
        block_size: the number of members that the greedy step sees.
        min_block_size: fewer members are repeated up to this count, so that few sizes are compiled.
        host_chunk_size: the members of a large batch that each CPU core solves at once.
        max_pilot_count: so many members are tried as the pilot, until one has valid data.
        basis, trial_space: the latest.
    """

    family: ProblemFamily
    parameters: Any
    options: SolveOptions
    monitor: SolveMonitor
    traits: FamilyTraits
    max_chunk_size: int | None = None
    block_size: int = 32
    min_block_size: int = 8
    host_chunk_size: int = 128
    max_pilot_count: int = 4

    def start(self, members: np.ndarray) -> None:
        """Solve a typical one of `members`, and a sample of them on its neurons.

        Raises:
            CollocationUnavailableError: the members cannot share a basis.
        """
        self._size = self.block_size if len(members) > self.min_block_size else self.min_block_size
        self._size = min(self._size, self.max_chunk_size or self._size)
        self._growth = self._start_growth(members)
        self._select_block(np.random.default_rng(0).permutation(members))
        with self.monitor.suspend_deadline():
            self.basis, self.block_solutions = self._growth.fit_block(self._block)
        self.trial_space = self._growth.trial_space

    def grow(self, quantile: float, accepted_quantile: float | None = None) -> bool:
        """Extend the basis to serve this `quantile` of the block, and return whether it has changed.

        Each step aims at `quantile`. The last is the first to reach `accepted_quantile`, if that is given.
        """
        first_basis = self.basis
        self.monitor.has_solution = True
        while self._measure_served_fraction() < (accepted_quantile or quantile):
            try:
                extension = self._growth.extend(self._block, self.block_solutions, quantile)
            except TimeLimitError:
                extension = None
            if extension is None:
                self.is_exhausted = True
                break
            self.basis, self.block_solutions = extension
            self.trial_space = self._growth.trial_space
        return self.basis is not first_basis

    def replace_block(self, members: np.ndarray) -> None:
        """Make the first of `members` the block that the next growth is for."""
        self._select_block(members)
        self.block_solutions = self.basis.solve(self._block)

    def solve(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, MemberSolutions]]:
        """Yield chunks of `members` with their solutions on the latest basis, which may include padding."""
        if np.array_equal(np.sort(members), np.unique(self._block_members)) and self.options.mesh is None:
            order = np.argsort(self._block_members[: len(members)])
            yield members, select_members(self.block_solutions, order)
        elif self.options.mesh is None and jax.default_backend() == "cpu":
            yield from self._solve_on_host(members)
        else:
            yield from self._solve_on_devices(members)

    def _solve_on_host(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, MemberSolutions]]:
        """Solve chunks that fit the cache on all cores. NumPy compiles nothing for a new width."""
        thread_count = threads.count_cores()
        is_large = len(members) >= thread_count * self.host_chunk_size <= (self.max_chunk_size or np.inf)
        size = self.host_chunk_size if is_large else self._size
        has_x64 = jax.config.jax_enable_x64

        def solve_chunk(chunk: np.ndarray) -> tuple[np.ndarray, MemberSolutions]:
            with jax.enable_x64(has_x64):  # a thread does not inherit this context
                return chunk, self.basis.solve(select_members(self.parameters, np.resize(chunk, size)))

        with concurrent.futures.ThreadPoolExecutor(thread_count) as executor:
            futures = collections.deque[concurrent.futures.Future[Any]]()
            for start in range(0, len(members), size):
                futures.append(executor.submit(solve_chunk, members[start : start + size]))
                if len(futures) > thread_count:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)

    def _solve_on_devices(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, MemberSolutions]]:
        mesh = self.options.mesh
        device_count = 1 if mesh is None else mesh.size
        member_entries = self.basis.training.partials.shape[1] + self.basis.training.reference.shape[1]
        capacity = max(self.min_block_size, int(get_device_profile().max_chunk_entries / member_entries))
        size = min(capacity, -(-len(members) // device_count), self.max_chunk_size or capacity)
        size = device_count * 2 ** max(size - 1, 1).bit_length()
        basis = jax.device_put(self.basis) if mesh is None else _replicate(self.basis, mesh)
        for start in range(0, len(members), size):
            chunk = members[start : start + size]
            parameters = select_members(self.parameters, np.resize(chunk, size))
            if mesh is not None:
                parameters = shard_members(parameters, mesh)
            solutions = _solve_compiled(basis, parameters, mesh)
            yield chunk, jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), solutions)

    def _select_block(self, members: np.ndarray) -> None:
        self._block_members = np.resize(members, self._size)
        self._block = select_members(self.parameters, self._block_members)
        self.is_exhausted = False

    def _measure_served_fraction(self) -> float:
        """Return the fraction of the block that meets the tolerance, among those that more neurons help."""
        solutions = self.block_solutions
        served_count = np.sum(solutions.result == Result.successful)
        open_count = np.sum((solutions.result != Result.successful) & (solutions.target_norm > 0))
        return served_count / (served_count + open_count) if open_count else 1.0

    def _start_growth(self, members: np.ndarray) -> BasisGrowth:
        columns = standardize_members(select_members(self.parameters, members[: 2**10]))
        distances = np.linalg.norm(columns, axis=1)
        errors = list[ValueError]()
        for pilot in members[np.argsort(abs(distances - np.median(distances)))[: self.max_pilot_count]]:
            try:
                return BasisGrowth(
                    self.family,
                    select_members(self.parameters, pilot),
                    self.options,
                    self.monitor,
                    self.traits,
                )
            except CollocationUnavailableError:
                raise
            except ValueError as error:
                errors.append(error)
        raise CollocationUnavailableError(str(errors[0])) from errors[0]


def _replicate(basis: SharedBasis, mesh: Mesh) -> SharedBasis:
    sharding = jax.NamedSharding(mesh, PartitionSpec())
    # This raises unless every host has grown the same basis. It would reject the NaNs among the other leaves.
    jax.device_put(basis.coefficients, sharding)
    replicate_leaf = lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
    return jax.tree.map(lambda leaf: replicate_leaf(np.asarray(leaf)), basis)


@jit_arrays(static_argnames="mesh")
def _solve_compiled(basis: SharedBasis, parameters: Any, mesh: Mesh | None) -> MemberSolutions:
    solve = lambda parameters, basis: basis.solve(parameters)._replace(residual=None)
    return solve(parameters, basis) if mesh is None else map_shards(solve, mesh, parameters, basis)
