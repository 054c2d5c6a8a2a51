"""These batching rules skip the inactive members of a `jax.vmap`, and bound the memory of the active ones."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from fnm_jax.runtime.arrays import Array, is_traced, is_under_jit
from fnm_jax.runtime.compiled import with_full_precision
from fnm_jax.runtime.jaxpr import eval_jaxpr, get_open_jaxpr

# These bound the total number of entries of the matrices that are factorized simultaneously.
MAX_CPU_ENTRIES = 2**22
MAX_ACCELERATOR_ENTRIES = 2**27


class BatchMode(enum.IntEnum):
    """The mode says whether a solve is batched, and whether the members share one matrix."""

    UNBATCHED = 0
    SHARED_MATRIX = 1
    BATCHED_MATRIX = 2


@custom_vmap
def reduce_any_over_batch(flag: Array) -> Array:
    """Return the logical OR of `flag` over all `vmap` axes.

    The result is unbatched, so a `lax.cond` on it remains a branch instead of becoming a `select`.
    """
    return flag


@reduce_any_over_batch.def_vmap
def _reduce_batched_flags(axis_size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return reduce_any_over_batch(flags.any(axis=0) if in_batched[0] else flags), False


def read_concrete_batch(values: list[Array]) -> tuple[Array, list[np.ndarray]] | None:
    """Look through one `vmap` that is not staged, and through any differentiation.

    Returns:
        The index of this member, and the values of all members along a first axis. None if there is no such
        `vmap`, or if the values are traced by anything else.
    """
    stacks = list[list[np.ndarray]]()

    @custom_vmap
    def get_member_index(*values: Array) -> Array:
        return jnp.zeros((), int)

    @get_member_index.def_vmap
    def read_members(axis_size: int, in_batched: list[bool], *values: Array) -> tuple[Array, bool]:
        if not is_traced(values):
            pairs = zip(map(np.asarray, values), in_batched, strict=True)
            stacks.append(
                [value if is_batched else np.repeat(value[None], axis_size, 0) for value, is_batched in pairs]
            )
        return jnp.arange(axis_size), True

    index = None if is_under_jit() else get_member_index(*jax.lax.stop_gradient(values))
    return (index, stacks[0]) if stacks and index is not None else None


def run_if_any_active(active: Array, function: Callable[[], Any]) -> Any:
    """Return `function()`, or zeros of the same shapes if `active` is False for every batch member."""
    program, output_shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs = jax.lax.cond(
        # The cached jaxpr holds one rule object, so that `run_staged` recognizes the program again.
        jax.jit(reduce_any_over_batch)(active),
        lambda: eval_jaxpr(get_open_jaxpr(program), program.consts),
        lambda: [jnp.zeros_like(aval) for aval in program.out_avals],
    )
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def map_active_members(function: Callable[..., Any], entry_count: int) -> Callable[[Array, Any, Any], Any]:
    """Give a linear solve a batching rule that skips inactive members and bounds its memory.

    Under `jax.vmap`, an unbatched `operator` is factorized once for all members. A batched `operator` is
    processed in chunks of at most `max_entries // entry_count` members.

    Args:
        function: `function(operator, loads, batch_mode)` solves for one member.
        entry_count: the number of matrix entries that one member needs.

    Returns:
        A function of `(active, operator, loads)`. Its outputs are unspecified where `active` is False.
    """

    @custom_vmap
    def solve_member(active: Array, operator: Any, loads: Any) -> Any:
        return run_if_any_active(active, lambda: function(operator, loads, BatchMode.UNBATCHED))

    @solve_member.def_vmap
    @with_full_precision
    def solve_members(axis_size: int, in_batched: list[Any], active: Array, *inputs: Any) -> tuple[Any, Any]:
        active = jnp.broadcast_to(active, axis_size)
        inputs_batched = tuple(in_batched[1:])
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, inputs_batched)
        shares_operator = not any(jax.tree.leaves(inputs_batched[0]))
        max_entries = MAX_CPU_ENTRIES if jax.default_backend() == "cpu" else MAX_ACCELERATOR_ENTRIES
        chunk_count = 1 if shares_operator else -(-axis_size // max(1, max_entries // entry_count))
        chunk_size = -(-axis_size // chunk_count)

        def solve_chunk(operator: Any, loads: Any, batch_mode: BatchMode) -> Any:
            if shares_operator:
                batch_mode = max(batch_mode, BatchMode.SHARED_MATRIX)
            elif chunk_size > 1:
                batch_mode = BatchMode.BATCHED_MATRIX
            solve_in_mode = lambda operator, loads: function(operator, loads, batch_mode)
            return jax.vmap(solve_in_mode, in_axes, axis_size=chunk_size)(operator, loads)

        # The recursion applies this rule to an outer `vmap` too.
        solve_if_active = map_active_members(
            solve_chunk, entry_count * (1 if shares_operator else chunk_size)
        )
        if chunk_count == 1:
            outputs = solve_if_active(active.any(), *inputs)
        else:
            outputs = _map_chunks(solve_if_active, active, inputs, inputs_batched, chunk_count)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return solve_member


def _map_chunks(
    solve_if_active: Callable[..., Any], active: Array, inputs: Any, inputs_batched: Any, chunk_count: int
) -> Any:
    """Solve chunk by chunk, with the active members sorted first so that later chunks are skipped."""
    permutation = jnp.argsort(~active)

    def solve_chunk(member_indices: Array) -> Any:
        select_members = lambda leaf, is_batched: leaf[member_indices] if is_batched else leaf
        chunk_inputs = jax.tree.map(select_members, inputs, inputs_batched)
        return solve_if_active(active[member_indices].any(), *chunk_inputs)

    padded_permutation = jnp.pad(permutation, (0, -len(permutation) % chunk_count), mode="edge")
    outputs = jax.lax.map(solve_chunk, padded_permutation.reshape(chunk_count, -1))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[jnp.argsort(permutation)], outputs)
