"""Jets: a function's distinct partial derivatives up to some order, in one flat array.

A partial is named by its sorted axes, so (0, 0, 2) is ∂₀²∂₂. Orders follow one another from zero.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.arrays import Array, is_traced


@functools.cache
def list_partials(dimension: int, order: int) -> tuple[tuple[int, ...], ...]:
    """Return the sorted axes of each distinct partial of one order."""
    return tuple(itertools.combinations_with_replacement(range(dimension), order))


def get_order_slice(dimension: int, order: int) -> slice:
    """Return the slice of a jet that contains the partials of one order."""
    end = math.comb(dimension + order, order)
    return slice(end - math.comb(dimension + order - 1, order), end)


@functools.cache
def get_multiplicities(dimension: int, order: int) -> np.ndarray:
    """Return the number of occurrences of each partial in the full tensor of derivatives."""
    repeats = (
        math.prod(map(math.factorial, Counter(axes).values())) for axes in list_partials(dimension, order)
    )
    return np.array([math.factorial(order) / repeat for repeat in repeats])


@functools.cache
def get_tensor_indices(dimension: int, order: int) -> np.ndarray:
    """Return the index in a jet of each entry of the full tensor of derivatives, of shape (d,) * order."""
    jet_indices = {
        axes: i
        for i, axes in enumerate(list_partials(dimension, order), get_order_slice(dimension, order).start)
    }
    entries = itertools.product(range(dimension), repeat=order)
    return np.array([jet_indices[tuple(sorted(entry))] for entry in entries]).reshape((dimension,) * order)


def compress_tensor(tensor: Any) -> Any:
    """Sum weights on a full tensor, of shape (d, ..., d, points), into weights of shape (partials,
    points).
    """
    dimension = len(tensor)
    order = tensor.ndim - 1
    order_slice = get_order_slice(dimension, order)
    weights = np.zeros((order_slice.stop - order_slice.start, tensor.shape[-1]))
    indices = get_tensor_indices(dimension, order) - order_slice.start
    if is_traced(tensor):
        return jnp.asarray(weights).at[indices].add(tensor)
    np.add.at(weights, indices, tensor)
    return weights


def compute_monomials(vectors: Any, order: int) -> Any:
    """Return ω^α for each partial α of one order, from shape (count, d) to (count, partials), in NumPy or
    JAX.
    """
    if order == 0:
        return np.ones((len(vectors), 1), vectors.dtype)
    if order == 1:
        return vectors
    first, *others = (vectors[:, axis] for axis in np.array(list_partials(vectors.shape[1], order)).T)
    return math.prod(others, start=first)


def differentiate(function: Callable[[Array], Array], order: int) -> Callable[[Array], Array]:
    """Return `function` with `jax.jacfwd` applied `order` times."""
    for _ in range(order):
        function = jax.jacfwd(function)
    return function


def compute_partials(function: Callable[[Array], Array], order: int, x: Array) -> Array:
    """Return the distinct partials of one order of a scalar function at the point `x`."""
    tensor = differentiate(function, order)(x)
    return tensor[tuple(np.array(list_partials(x.size, order)).T)] if order > 1 else tensor.reshape(-1)


def compute_jet(function: Callable[[Array], Array], order: int, x: Array) -> Array:
    """Return the partials of all orders up to `order` of a scalar function at the point `x`."""
    return jnp.concatenate([compute_partials(function, j, x) for j in range(order + 1)])
