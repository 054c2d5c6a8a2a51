"""These helpers work on NumPy arrays, JAX arrays and tracers alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.jaxpr import Tracer, eval_context, get_opaque_trace_state

# Solvers prepare arrays in NumPy, where a new shape triggers no compilation.
type Array = jax.Array | np.ndarray


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf of the pytrees is a tracer."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_under_jit() -> bool:
    """Return whether every operation is being staged, as under `jax.jit` or `lax.scan`."""
    return is_traced(jax.lax.neg(1.0))


def is_under_transformation() -> bool:
    """Return whether any JAX transformation, including `vmap` and `grad`, is active."""
    current_state = get_opaque_trace_state()
    with eval_context():
        return current_state != get_opaque_trace_state()


def stop_gradient_if_traced(array: Any) -> Any:
    """Apply `lax.stop_gradient` to a tracer, and return a concrete array unchanged."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def apply_optimization_barrier(tree: Any) -> Any:
    """Return the same arrays behind optimization barriers, which prevent XLA's constant folding."""
    # A single barrier around all leaves crashes the compiler of jax 0.11.2 under `shard_map`.
    return jax.tree.map(lambda leaf: jax.lax.optimization_barrier(leaf) if np.size(leaf) else leaf, tree)


def get_while_loop(*, is_traced: bool) -> Callable[..., Any]:
    """Return `lax.while_loop`, or a Python loop with the same signature, which compiles nothing."""
    return jax.lax.while_loop if is_traced else _run_while_loop


def _run_while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    while condition(carry):
        carry = body(carry)
    return carry


class _ArrayNamespace:
    """Dispatch to `jax.numpy` for traced arguments and to NumPy otherwise, so one code samples all data."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(jnp if is_traced(args) else np, name)(*args, **kwargs)

    def compute_row_norms(self, vectors: Any) -> Any:
        """Return the Euclidean norms along the last axis."""
        return (jnp if is_traced(vectors) else np).linalg.norm(vectors, axis=-1)

    def scatter_values(self, mask: Any, values: Any, base: Any) -> Any:
        """Return a copy of `base` with `values` at the indices of the last axis where `mask` is True."""
        if is_traced(values, base):
            return jnp.asarray(base).at[..., np.flatnonzero(mask)].set(values)
        result = np.array(base)
        result[..., mask] = values
        return result


xp = _ArrayNamespace()
