"""Detection of complex data, and its splitting into real and imaginary parts."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.runtime.arrays import xp


def is_data_function(node: Any) -> bool:
    return callable(node) and not isinstance(node, Piecewise)


def has_complex_values(tree: Any, point: np.ndarray) -> bool:
    """Return whether any data in the pytree `tree` is complex. Functions are examined at `point`."""
    return any(_is_complex(leaf, point) for leaf in jax.tree.leaves(tree, is_data_function))


def _is_complex(leaf: Any, point: np.ndarray) -> bool:
    """Return whether `leaf` has complex values. A function that fails is left to the later validation."""
    if not callable(leaf):
        return jnp.iscomplexobj(leaf)
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError), np.errstate(all="ignore"):
        program = trace_pointwise(leaf, len(point))
        output = np.asarray(leaf(point.copy())) if program is None else program.out_avals[0]
        return output.dtype.kind == "c"
    return False


def split_complex_data(tree: Any) -> tuple[Any, Any]:
    """Return two copies of `tree`, with the real and the imaginary parts of its data. Predicates are kept."""

    def take_part(name: str, path: tuple[Any, ...], leaf: Any) -> Any:
        if jax.tree_util.GetAttrKey("where") in path:
            return leaf
        return functools.partial(_evaluate_part, name, leaf) if callable(leaf) else getattr(leaf, name)

    real, imaginary = (
        jax.tree.map_with_path(functools.partial(take_part, name), tree, is_leaf=is_data_function)
        for name in ("real", "imag")
    )
    return real, imaginary


def _evaluate_part(name: str, function: Any, x: Any) -> Any:
    return getattr(xp.asarray(function(x)) * (1 + 0j), name)
