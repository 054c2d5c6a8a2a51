"""The stage of a batch that runs a traced solve under `jax.vmap`, one chunk of members at a time."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.batches.job import OUTPUT_TRACING_ERRORS, BatchJob
from fnm_jax.solvers.parametric.family import select_members
from fnm_jax.solvers.parametric.sharding import map_shards, shard_members


@dataclasses.dataclass
class VectorizedStage:
    """Maps `solve_member`, a pure function of one row of parameters, over chunks of members.

    Attributes:
        member_bytes: about the memory that each member of a chunk needs.
        cpu_chunk_bytes: the memory for one chunk, on each CPU device.
        accelerator_memory_fraction: the same, as a fraction of an accelerator's memory.
        max_chunk_size: the largest default number of members per device in one chunk.
        first_chunk_size: with a time limit, the time per member is measured on so many members per device.
        chunk_size_ratio: the other sizes are that times a power of this, since each size is compiled.
        chunk_time_fraction: a chunk is predicted to take at most this fraction of the time limit.
    """

    job: BatchJob
    solve_member: Callable[[Any], TracedSolution]
    member_bytes: int
    cpu_chunk_bytes: int = 2**31
    accelerator_memory_fraction: float = 0.25
    max_chunk_size: int = 4096
    first_chunk_size: int = 4
    chunk_size_ratio: int = 8
    chunk_time_fraction: float = 0.25

    def run(self, members: np.ndarray) -> Iterator[np.ndarray]:
        """Solve and record `members`, and yield each chunk of them when it is done."""
        job = self.job
        solve_vectorized = self._vectorize_solve(job.output)
        for positions, size in self._iterate_chunks(
            len(members), job.max_chunk_size or self._choose_chunk_size()
        ):
            chunk = members[positions]
            parameters = select_members(job.parameters, np.pad(chunk, (0, size - len(chunk)), mode="edge"))
            try:
                job.batch.record(chunk, *solve_vectorized(parameters), is_output=job.output is not None)
            except OUTPUT_TRACING_ERRORS:
                # An error with another cause than `output` is raised again here.
                job.record_concretely(chunk, self._vectorize_solve(None)(parameters)[1])
            yield chunk

    @property
    def _device_count(self) -> int:
        return 1 if self.job.mesh is None else self.job.mesh.size

    def _choose_chunk_size(self) -> int:
        device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        budget = self.accelerator_memory_fraction * device_bytes if device_bytes else self.cpu_chunk_bytes
        return self._device_count * int(np.clip(budget // self.member_bytes, 1, self.max_chunk_size))

    def _iterate_chunks(self, member_count: int, max_size: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the positions of each chunk and its padded size, until all are solved or the deadline passes.

        Each chunk must be solved before the next is requested, because its time determines the next size.
        """
        even_size = math.ceil(member_count / math.ceil(member_count / max_size))
        full_size = even_size + -even_size % self._device_count
        size = full_size
        if self.job.time_limit < np.inf:
            size = min(full_size, self.first_chunk_size * self._device_count)
        smallest_size, start = size, 0
        while start < member_count and self.job.remaining_seconds > 0:
            start_time = time.monotonic()
            yield np.arange(start, min(start + size, member_count)), size
            start += size
            # This includes any compilation, so it errs on the side of small chunks.
            seconds_per_member = (time.monotonic() - start_time) / size
            budget = min(self.job.remaining_seconds, self.chunk_time_fraction * self.job.time_limit)
            size = smallest_size
            while size < full_size:
                larger_size = min(full_size, self.chunk_size_ratio * size)
                if size >= member_count - start or larger_size * seconds_per_member > budget:
                    break
                size = larger_size

    def _vectorize_solve(self, output: Any) -> Callable[[Any], Any]:
        """Return a function from stacked parameters to the diagnostics and payload of `Batch.record`."""

        def solve_member(parameters: Any) -> Any:
            u = self.solve_member(parameters)
            return (u.error_estimate, u.result, u.neurons), output(u) if output else u

        mesh = self.job.mesh
        if mesh is None:
            return lambda parameters: jax.vmap(solve_member)(jax.tree.map(jax.device_put, parameters))
        solve_and_gather = jax.jit(functools.partial(map_shards, jax.vmap(solve_member), mesh))

        def solve_on_devices(parameters: Any) -> Any:
            outputs = solve_and_gather(shard_members(parameters, mesh))
            return jax.tree.map(lambda leaf: leaf.addressable_data(0), outputs)

        return solve_on_devices
