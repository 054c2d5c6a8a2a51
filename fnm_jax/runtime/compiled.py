"""This module holds what compiled kernels share: jit decorators, device transfers and tiling over points."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.arrays import Array

# A tile has about this many entries (neurons times points), so that it fits a CPU's cache.
TILE_ENTRIES = 2**17
MIN_TILE_POINTS = 64

# The decorators below register each `jax.jit` function that they create, for `evict_kernels`.
_kernels = weakref.WeakSet[Any]()


def with_full_precision[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` at the highest matmul precision. Accelerators default to 10 mantissa bits or fewer."""

    @functools.wraps(function)
    def call_with_full_precision(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call_with_full_precision


def jit_with_full_precision[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile `function` at the highest matmul precision. Leaves that are not arrays are static."""
    return _build_filtered_kernel(function, donate="none")


def jit_with_donation[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile as `jit_with_full_precision` does, and donate the buffers of all arguments but the first."""
    return _build_filtered_kernel(function, donate="all-except-first")


@overload
def jit_arrays[**Arguments, Result](
    function: Callable[Arguments, Result],
    *,
    static_argnames: str | Sequence[str] | None = None,
) -> Callable[Arguments, Result]: ...


@overload
def jit_arrays(
    *, static_argnames: str | Sequence[str] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...


def jit_arrays(
    function: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Sequence[str] | None = None,
) -> Callable[..., Any]:
    """Compile a function of arrays, at a quarter of `jit_with_full_precision`'s dispatch overhead.

    Args:
        function: the function to compile at the highest matmul precision. Without it, the result is a
            decorator: `@jit_arrays(static_argnames="order")`.
        static_argnames: as for `jax.jit`.
    """
    if function is None:
        return functools.partial(jit_arrays, static_argnames=static_argnames)
    return _build_kernel(function, static_argnames=static_argnames)


def jit_linear_algebra[**Arguments, Result](
    function: Callable[Arguments, Result], static_argnames: str | None = None
) -> Callable[Arguments, Result]:
    """Compile as `jit_arrays` does, with less optimization. The function cannot be called under `jax.jit`.

    A kernel whose time goes to matrix products and factorizations runs no slower for it.
    """
    options = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 1}
    return _build_kernel(function, static_argnames=static_argnames, compiler_options=options)


def _build_kernel[**Arguments, Result](
    function: Callable[Arguments, Result], **options: Any
) -> Callable[Arguments, Result]:
    kernel = jax.jit(with_full_precision(function), **options)
    _kernels.add(kernel)
    return kernel


def _build_filtered_kernel[**Arguments, Result](
    function: Callable[Arguments, Result], donate: Literal["none", "all-except-first"]
) -> Callable[Arguments, Result]:
    precise_function: Any = with_full_precision(function)
    # Equinox shares one `jax.jit` function among all functions of the same qualified name. The prefix
    # separates the library's from the user's.
    precise_function.__qualname__ = f"fnm_jax.{precise_function.__qualname__}"
    kernel: Any = eqx.filter_jit(precise_function, donate=donate)
    # Equinox has no public method that clears the cache of one function.
    _kernels.add(kernel._cached)
    return kernel


def evict_kernels() -> None:
    """Free the executables of all kernels of this module's decorators. Each recompiles on its next call."""
    for kernel in list(_kernels):
        kernel.clear_cache()


def get_working_dtype() -> np.dtype:
    """Return float64 if `jax_enable_x64` is set, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def get_machine_epsilon() -> float:
    """Return the machine epsilon of the working dtype."""
    return float(np.finfo(get_working_dtype()).eps)


def put_on_device[Tree](tree: Tree) -> Tree:
    """Transfer a pytree's NumPy arrays once, so that each kernel call does not copy them again."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def put_on_accelerator[Tree](tree: Tree) -> Tree:
    """Transfer small arrays to an accelerator. On a CPU they stay in NumPy, which has less overhead."""
    if jax.default_backend() == "cpu":
        return jax.tree.map(np.ascontiguousarray, tree)
    return jax.device_put(tree)


def _split_into_tiles(array: Array, entries_per_point: int, pad_mode: str) -> Array:
    """Pad and reshape an array of shape (..., points) to (tiles, ..., points per tile)."""
    point_count = array.shape[-1]
    tile_count = max(1, -(-point_count // max(MIN_TILE_POINTS, TILE_ENTRIES // entries_per_point)))
    tile_size = -(-point_count // tile_count)
    pad_widths = [(0, 0)] * (array.ndim - 1) + [(0, tile_count * tile_size - point_count)]
    padded = jnp.pad(array, pad_widths, mode=pad_mode)
    return jnp.moveaxis(padded.reshape(*array.shape[:-1], tile_count, tile_size), -2, 0)


def map_tiles(function: Callable[[Array], Array], points: Array, entries_per_point: int) -> Array:
    """Evaluate `function(points)` tile by tile.

    Args:
        function: a pointwise map. The last axis of its argument and of its result indexes the points.
        points: shape (..., points).
        entries_per_point: the number of intermediate entries that `function` creates for each point.
    """
    tile_outputs = jax.lax.map(function, _split_into_tiles(points, entries_per_point, "edge"))
    tile_outputs = jnp.moveaxis(tile_outputs, 0, -2)
    return tile_outputs.reshape(*tile_outputs.shape[:-2], -1)[..., : points.shape[-1]]


def sum_tiles(
    function: Callable[[Array, Array], Any], points: Array, weights: Array, entries_per_point: int
) -> Any:
    """Evaluate `function(points, weights)` as a sum over tiles.

    Args:
        function: a sum over points that is linear in `weights`. It may return a pytree.
        points, weights: shape (..., points).
        entries_per_point: the number of intermediate entries that `function` creates for each point.
    """
    point_tiles = _split_into_tiles(points, entries_per_point, "edge")
    weight_tiles = _split_into_tiles(weights, entries_per_point, "constant")
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, point_tiles[0], weight_tiles[0]))
    add_tile = lambda total, tile: (jax.tree.map(jnp.add, total, function(*tile)), None)
    return jax.lax.scan(add_tile, zeros, (point_tiles, weight_tiles))[0]
