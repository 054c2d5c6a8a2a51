"""Batched evaluation of a function of one point.

A function is traced once per solve, and its kernel is cached by the structure of its jaxpr. A new lambda, or
the same formula with other constants, therefore triggers no compilation.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.fingerprint import has_custom_derivatives
from fnm_jax.inputs.programs import UNTRACEABLE, Program, hoist_constants
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_working_dtype, jit_arrays, with_full_precision
from fnm_jax.runtime.jaxpr import get_open_jaxpr

Function = Callable[[Any], Any]
TraceCache = dict[Hashable, Any]

# Points per kernel call. Each batch size is compiled separately.
SMALL_BATCH_SIZE = 2**10
LARGE_BATCH_SIZE = 2**15
# The large batch size is used for inputs of more than this many small batches.
MAX_SMALL_BATCHES = 256
# A jaxpr with more equations is faster to interpret than to compile.
MAX_COMPILED_EQUATIONS = 1000
KERNEL_CACHE_SIZE = 128

_trace_cache = contextvars.ContextVar[TraceCache | None]("trace_cache", default=None)


@dataclasses.dataclass(frozen=True)
class DerivedFunction:
    """The function `point -> transform(function, point, *static_arguments)`, such as a jet.

    `function` takes a point of `dimension` coordinates.
    """

    transform: Callable[..., Any]
    function: Function
    dimension: int
    static_arguments: tuple[Hashable, ...] = ()

    def __call__(self, point: Any) -> Any:
        return self.transform(self.function, point, *self.static_arguments)


@contextlib.contextmanager
def cache_traces(cache: TraceCache | None = None) -> Generator[TraceCache]:
    """Cache traces within this context, in a new cache unless the one of an earlier context is given.

    Between solves, a function may read new values, and is retraced.
    """
    cache = {} if cache is None else cache
    token = _trace_cache.set(cache)
    try:
        yield cache
    finally:
        _trace_cache.reset(token)


def cache_per_solve(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Memoize `compute(function, dimension, ...)` on its first two arguments, within `cache_traces`."""

    @functools.wraps(compute)
    def compute_cached(function: Function, dimension: int, *arguments: Any) -> Any:
        cache = _trace_cache.get()
        if cache is None:
            return compute(function, dimension, *arguments)
        key = (compute, _get_cache_key(function), dimension)
        if key not in cache:
            # The reference to `function` prevents the reuse of its id.
            cache[key] = compute(function, dimension, *arguments), function
        return cache[key][0]

    return compute_cached


def _get_cache_key(function: Function) -> Hashable:
    if isinstance(function, DerivedFunction):
        return function.transform, id(function.function), function.static_arguments
    return id(function)


@cache_per_solve
def trace_pointwise(function: Function, dimension: int) -> Any:
    """Return the closed jaxpr of `function`, or None if JAX cannot trace it."""
    try:
        point = np.zeros(dimension, get_working_dtype())
        return jax.make_jaxpr(with_full_precision(lambda x: jnp.asarray(function(x))))(point)
    except (*UNTRACEABLE, TypeError, ValueError):
        return None


def evaluate_at_points(function: Function, points: np.ndarray) -> np.ndarray:
    """Evaluate `function` at `points` of shape (points, d). Raises `UNTRACEABLE` if `jax.vmap` does."""
    point_count, dimension = points.shape
    is_small = point_count <= MAX_SMALL_BATCHES * SMALL_BATCH_SIZE
    batch_size = SMALL_BATCH_SIZE if is_small else LARGE_BATCH_SIZE
    padded = np.pad(points.astype(get_working_dtype()), [(0, -point_count % batch_size), (0, 0)], mode="edge")
    evaluate_batch = _build_batch_evaluator(function, dimension)
    batches = padded.reshape(-1, batch_size, dimension)
    return np.concatenate([evaluate_batch(batch) for batch in batches])[:point_count]


@cache_per_solve
def _build_batch_evaluator(function: Function, dimension: int) -> Function:
    program: Any = None
    derivation: tuple[Any, ...] = ()
    if isinstance(function, DerivedFunction):
        program = trace_pointwise(function.function, function.dimension)
        derivation = (function.transform, function.static_arguments)
    # Tracing the derived function itself inlines the custom derivative rules that it applies.
    if not derivation or (program is not None and has_custom_derivatives(get_open_jaxpr(program))):
        program = trace_pointwise(function, dimension)
        derivation = ()
    if program is None or len(program.eqns) > MAX_COMPILED_EQUATIONS or is_traced(program.consts):
        evaluate_eagerly = with_full_precision(jax.vmap(lambda x: jnp.asarray(function(x))))
        return lambda batch: evaluate_eagerly(jax.device_put(batch))
    generic_program, constants = hoist_constants(program)
    constants = [jax.device_put(value) if np.size(value) > SMALL_BATCH_SIZE else value for value in constants]
    return functools.partial(_build_kernel(Program(generic_program), *derivation), constants)


@functools.lru_cache(KERNEL_CACHE_SIZE)
def _build_kernel(
    program: Program, transform: Any = None, static_arguments: tuple[Hashable, ...] = ()
) -> Callable[..., Any]:
    def evaluate_data(constants: list[Any], points: Any) -> Any:
        function = lambda x: program.evaluate(*constants, x)[0]
        if transform is None:
            return jax.vmap(function)(points)
        return jax.vmap(lambda x: transform(function, x, *static_arguments))(points)

    return jit_arrays(evaluate_data)
