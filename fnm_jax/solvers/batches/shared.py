"""The stage of a batch that solves its members on a shared basis."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.inputs.programs import MemberKernel
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import apply_optimization_barrier
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.batches.job import OUTPUT_TRACING_ERRORS, BatchJob
from fnm_jax.solvers.parametric.family import select_members, standardize_members
from fnm_jax.solvers.parametric.growth import FamilyTraits
from fnm_jax.solvers.parametric.pilot import PilotFailedError
from fnm_jax.solvers.parametric.rounds import SharedRounds
from fnm_jax.solvers.parametric.trial_space import SharedTrialSpace
from fnm_jax.strong_form.analysis import CollocationUnavailableError

log = logging.getLogger(__name__)


@dataclasses.dataclass
class SharedStage:
    """Solves rounds of members. Those that miss the tolerance go on together, on a wider basis.

    Attributes:
        anisotropic: whether a traced diffusion is a matrix.
        quantile: the first round grows the basis for this fraction of a sample of the members. The others
            are left to a later round, so that the many do not pay for the few.
        accepted_quantile: it takes no further step once this fraction is served.
        min_quantile: a later round may leave a few members to eager solves, but at most 1 minus this.
        min_member_count: fewer members are quicker to solve one by one than on a new basis,
        narrow_neurons: or on the extension of one that has more neurons than this.
        growth_time_fraction: a basis may take this fraction of the remaining time to grow.
        max_record_size: the solutions of so many members are stored, or passed to `output`, together.
        is_unsupported: for each member, whether it needs a solver that tests for singular operators.
    """

    job: BatchJob
    anisotropic: bool | None
    quantile: float = 0.9
    accepted_quantile: float = 0.6
    min_quantile: float = 0.75
    min_member_count: int = 4
    narrow_neurons: int = 256
    growth_time_fraction: float = 0.6
    max_record_size: int = 2**9

    def __post_init__(self) -> None:
        self.is_unsupported = np.zeros(len(self.job.batch), bool)
        # Members whose operator is too far from the reference for the Krylov iteration.
        self._is_distant = np.zeros(len(self.job.batch), bool)
        self._output_kernel: tuple[Any, Callable[..., Any] | None] = None, None

    def run(self, members: np.ndarray) -> Iterator[np.ndarray]:
        """Solve and record `members`, and yield each group of them when it is done."""
        groups = [members]
        while groups and self.job.remaining_seconds > 0:
            group = groups.pop()
            if len(group) < self.min_member_count and self.job.mesh is None:
                continue
            try:
                with _enter_solve_scope():
                    yield from self._run_rounds(group)
            except CollocationUnavailableError as error:
                log.info("The members share no basis: %s", error)
                self.is_unsupported[self.job.list_unfinished(group)] = not isinstance(error, PilotFailedError)
                continue
            distant = self.job.list_unfinished(group[self._is_distant[group]])
            if len(distant) >= 2 * self.min_member_count:
                groups += self._bisect(distant)

    def _bisect(self, members: np.ndarray) -> list[np.ndarray]:
        """Split `members` along the principal direction of their parameters, for two closer references."""
        columns = standardize_members(select_members(self.job.parameters, members))
        direction = np.linalg.svd(columns[: self.max_record_size], full_matrices=False)[2][0]
        return [np.sort(half) for half in np.array_split(members[np.argsort(columns @ direction)], 2)]

    def _run_rounds(self, members: np.ndarray) -> Iterator[np.ndarray]:
        job = self.job
        seconds = self.growth_time_fraction * job.remaining_seconds
        monitor = SolveMonitor(seconds if seconds < math.inf else None)
        options = dataclasses.replace(job.options, mesh=job.mesh)
        rounds = SharedRounds(
            job.family, job.parameters, options, monitor, FamilyTraits(self.anisotropic), job.max_chunk_size
        )
        rounds.start(members)
        rounds.grow(self.quantile, self.accepted_quantile if len(members) > rounds.block_size else None)
        while True:
            is_open = np.zeros(len(job.batch), bool)
            yield from self._solve_round(rounds, members, is_open)
            members = job.list_unfinished(np.flatnonzero(is_open))
            min_count = self.min_member_count if rounds.trial_space.neuron_count > self.narrow_neurons else 1
            if len(members) < min_count or rounds.is_exhausted or job.remaining_seconds <= 0:
                return
            rounds.replace_block(members[np.argsort(-job.batch.error_estimate[members])])
            spared_fraction = self.min_member_count / 2 / min(len(members), rounds.block_size)
            if not rounds.grow(max(self.min_quantile, 1 - spared_fraction)):
                return

    def _solve_round(
        self, rounds: SharedRounds, members: np.ndarray, is_open: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Solve `members` on the latest basis, and mark in `is_open` those that more neurons would help."""
        record_size = min(
            self.max_record_size, self.job.max_chunk_size or math.inf, 2 ** (len(members) - 1).bit_length()
        )
        pending = list[tuple[np.ndarray, ...]]()
        for chunk, padded in rounds.solve(members):
            solutions = select_members(padded, slice(len(chunk)))
            is_valid = solutions.result != Result.invalid_data
            is_open[chunk] = solutions.target_norm > 0
            self.is_unsupported[chunk] = is_valid & ~solutions.is_supported
            self._is_distant[chunk] = is_valid & solutions.is_supported & ~solutions.has_converged
            pending.append((chunk, solutions.coefficients, solutions.error_estimate, solutions.result))
            is_last = chunk[-1] == members[-1] or self.job.remaining_seconds <= 0
            if is_last or sum(len(part[0]) for part in pending) >= record_size:
                finished, *arrays = map(np.concatenate, zip(*pending, strict=True))
                pending.clear()
                self._record(rounds.trial_space, finished, arrays, max(int(record_size), len(finished)))
                yield finished
            if is_last:
                return

    def _record(
        self, space: SharedTrialSpace, members: np.ndarray, arrays: list[np.ndarray], size: int
    ) -> None:
        """Store the coefficients, estimates and results in `arrays`, padded to `size` members."""
        job, positions = self.job, np.minimum(np.arange(size), len(members) - 1)
        arrays = select_members(arrays, positions)
        diagnostics = arrays[1], arrays[2], np.full(size, space.neuron_count)
        if job.output is None:
            job.batch.record(members, diagnostics, space.build_solution(*arrays), is_output=False)
            return
        inputs = select_members(job.parameters, members[positions]), *arrays
        if self._output_kernel[0] is not space:
            self._output_kernel = space, self._trace_output(space, select_members(inputs, 0))
        compute_outputs = self._output_kernel[1]
        if compute_outputs is None:
            job.record_concretely(members, space.build_solution(*arrays))
        else:
            job.batch.record(members, diagnostics, compute_outputs(*inputs), is_output=True)

    def _trace_output(self, space: SharedTrialSpace, example: Any) -> Callable[..., Any] | None:
        """Return `output` as a function of stacked parameters and arrays, or None if it cannot be traced."""
        job = self.job

        def compute_output(parameters: Any, *arrays: Any) -> Any:
            assert job.output is not None
            u = space.build_solution(*arrays, job.family.partition(parameters).traced_problem)
            # The barrier makes a constant output traced too, so that it gets an axis of members.
            return apply_optimization_barrier(jax.tree.map(jax.numpy.asarray, job.output(u)))

        try:
            return MemberKernel.trace(compute_output, *example)
        except OUTPUT_TRACING_ERRORS:
            return None


@contextlib.contextmanager
def _enter_solve_scope() -> Generator[None]:
    """Compute in float64 wherever the backend has it, even if `jax_enable_x64` is off."""
    has_float64 = jax.config.jax_enable_x64 or jax.default_backend() in ("cpu", "gpu")
    with jax.enable_x64(has_float64), threads.limit_blas_threads(), cache_traces():
        yield
