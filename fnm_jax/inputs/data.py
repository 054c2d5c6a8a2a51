"""Sampling of problem data (numbers, arrays or functions of one point) into validated arrays.

Data functions are evaluated here, outside the solver kernels, so that new data never recompiles the solver.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs import arguments
from fnm_jax.inputs.pointwise import DerivedFunction, cache_per_solve, evaluate_at_points, trace_pointwise
from fnm_jax.inputs.programs import UNTRACEABLE
from fnm_jax.jets import compute_jet, get_order_slice
from fnm_jax.runtime.arrays import Array, is_traced, xp
from fnm_jax.runtime.jaxpr import eval_context

Data = Any  # a number, an array, or a function of one point


@runtime_checkable
class JetProvider(Protocol):
    """A function, such as a solution, that computes its jets faster than pointwise autodiff does."""

    def rule(self) -> Any: ...

    def jets(self, points: Array, order: int) -> Any: ...


@runtime_checkable
class CompositeData(Protocol):
    """A data function that delegates to components, each of which is sampled only at its subset of points."""

    def sample_components(
        self, name: str, sampler: Callable[[Data, np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray: ...


def validate_data(name: str, data: Data) -> Data:
    """Return `data` unchanged if it is a function, and otherwise as a validated float array."""
    as_array = functools.partial(
        arguments.validate_real_array, expected="a number or a function of the point"
    )
    return data if callable(data) else arguments.validate_traceable(name, data, as_array)


def validate_complex_data(name: str, data: Data) -> Data:
    """Return `validate_data(name, data)`, but accept complex numbers too."""
    with contextlib.suppress(ValueError, TypeError):
        array = data if callable(data) else jnp.asarray(data) if is_traced(data) else np.asarray(data)
        if not callable(data) and array.dtype.kind == "c":
            return validate_data(name, array.real) + 1j * validate_data(name, array.imag)
    return validate_data(name, data)


def sample(name: str, data: Data, points: np.ndarray, *shapes: tuple[int, ...]) -> np.ndarray:
    """Evaluate `data` at `points`, and validate the values.

    Args:
        name: the argument that `data` came from, for error messages.
        data: a number, an array, or a function of one point.
        points: an array of shape (points, d).
        shapes: the permitted shapes of one value. The default is a scalar.

    Returns:
        A float array of shape (points, *shape). Its values are finite unless they are traced.
    """
    shapes = shapes or ((),)
    if not len(points):
        return np.zeros((0, *shapes[0]))
    if isinstance(data, CompositeData):
        return data.sample_components(
            name, lambda component, subset: sample(name, component, subset, *shapes), points
        )
    if callable(data):
        values = _evaluate_function(name, data, points)
    else:
        values = xp.broadcast_to(data, (len(points), *np.shape(data)))
    if values.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must give real numbers, not values of type {values.dtype}.")
    if values.shape[1:] not in shapes:
        if values.size != len(points) or np.prod(shapes[0]) != 1:
            expected = " or ".join(f"shape {shape}" if shape else "a number" for shape in shapes)
            raise ValueError(f"`{name}` must give {expected} at each point, not shape {values.shape[1:]}.")
        values = values.reshape(len(points), *shapes[0])
    if is_traced(values):
        return values.astype(float)
    finite = np.isfinite(values).reshape(len(points), -1).all(axis=1)
    require_at_points(name, finite, "finite, never NaN or infinite", points)
    return values.astype(float)


def sample_entries(name: str, data: Data, points: np.ndarray) -> np.ndarray:
    """Evaluate `data` of any shape, without validation, as an array of shape (points, entries).

    The components of composite data are summed over their entries, since their shapes may differ.
    """
    if not len(points):
        return np.zeros((0, 1))
    if isinstance(data, CompositeData):
        sum_entries = lambda component, subset: sample_entries(name, component, subset).sum(axis=1)
        return data.sample_components(name, sum_entries, points)[:, None]
    values = _evaluate_function(name, data, points) if callable(data) else np.tile(data, (len(points), 1))
    return np.nan_to_num(values.astype(float)).reshape(len(points), -1)


def require_at_points(name: str, is_valid: np.ndarray, requirement: str, points: np.ndarray) -> None:
    """Raise a ValueError that names the first of `points` where `is_valid` is False."""
    if not is_valid.all():
        point = points[is_valid.argmin()].tolist()
        raise ValueError(f"`{name}` must be {requirement}, but is not at x = {point}.")


def require_or_nan(name: str, values: Any, is_valid: Any, requirement: str, points: np.ndarray) -> Any:
    """Return `values` after `require`. Invalid traced values become NaN, which a traced solve reports."""
    if is_traced(is_valid):
        return jnp.where(is_valid, values, jnp.nan)
    require_at_points(name, is_valid, requirement, points)
    return values


def sample_jets(name: str, data: Data, points: np.ndarray, order: int) -> np.ndarray:
    """Evaluate scalar `data` and its partial derivatives up to `order`.

    Returns:
        An array of shape (jet, points), for `points` of shape (points, d).
    """
    jet_size = get_order_slice(points.shape[1], order).stop
    if not order or not callable(data):
        return xp.pad(sample(name, data, points)[None], [(0, jet_size - 1), (0, 0)])
    if isinstance(data, CompositeData):
        sample_component = lambda component, subset: sample_jets(name, component, subset, order).T
        return data.sample_components(name, sample_component, points).T
    program = None if is_traced(points) else trace_pointwise(data, points.shape[1])
    if program is None or program.out_avals[0].size != 1 or program.out_avals[0].dtype.kind == "c":
        sample(name, data, points[:1])  # raises a specific error if `data` is invalid
    jet_function = DerivedFunction(_compute_data_jet, data, points.shape[1], (name, order))
    return sample(name, jet_function, points, (jet_size,)).T


def _compute_data_jet(function: Callable[[Any], Any], x: Any, name: str, order: int) -> Array:
    try:
        return compute_jet(lambda y: jnp.asarray(function(y), float).reshape(()), order, jnp.asarray(x))
    except UNTRACEABLE as error:
        raise TypeError(f"The derivatives of `{name}` are needed: write it with jax.numpy.") from error


def sample_matrices(name: str, data: Data, points: np.ndarray) -> np.ndarray:
    """Return the rows of a matrix field followed by its divergence, of shape (points, d + 1, d).

    A scalar stands for that multiple of the identity.
    """
    d = points.shape[1]
    if isinstance(data, CompositeData):
        return data.sample_components(name, functools.partial(sample_matrices, name), points)
    if not callable(data):
        matrix = data if np.ndim(data) == 2 else xp.reshape(data, ()) * np.eye(d)
        return xp.broadcast_to(xp.pad(matrix, [(0, 1), (0, 0)]), (len(points), d + 1, d))
    return sample(name, DerivedFunction(_compute_matrix_and_divergence, data, d), points, (d + 1, d))


def _compute_matrix_and_divergence(function: Callable[[Any], Any], x: Any) -> Any:
    def evaluate_matrix(y: Any) -> Any:
        value = jnp.asarray(function(y), float)
        return value if value.ndim == 2 else value.reshape(()) * jnp.eye(len(y))

    return jnp.vstack(
        [evaluate_matrix(x), jnp.trace(jax.jacfwd(evaluate_matrix)(jnp.asarray(x)), axis1=0, axis2=2)]
    )


def evaluate_jets(name: str, function: Data, points: Array, order: int) -> np.ndarray:
    """Evaluate the jets of a solution or of any data, as `sample_jets`, at `points` of shape (d, points)."""
    if isinstance(function, JetProvider):
        return np.asarray(function.jets(points, order))
    return sample_jets(name, validate_data(name, function), np.asarray(points).T, order)


def _evaluate_function(name: str, function: Callable[[Any], Any], points: np.ndarray) -> Any:
    if is_traced(points):
        return jax.vmap(lambda x: jnp.asarray(function(x)))(points)
    # Data that reads no tracer gives concrete arrays, even under a JAX transformation.
    with eval_context():
        return _evaluate_on_host(name, function, points)


def _evaluate_on_host(name: str, function: Callable[[Any], Any], points: np.ndarray) -> np.ndarray:
    require_indices(name, function.function if isinstance(function, DerivedFunction) else function, points[0])
    try:
        return evaluate_at_points(function, points)
    except UNTRACEABLE:
        with np.errstate(all="ignore"):
            return np.array([function(point) for point in points.copy()])
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` failed on a point of shape {points.shape[1:]}: {error}") from error


def require_indices(name: str, function: Callable[[Any], Any], point: np.ndarray) -> None:
    """Raise a ValueError if `function` indexes `point` out of range, which JAX would silently clamp."""
    error = _find_index_error(function, len(point), point)
    if error is not None:
        raise ValueError(f"`{name}` does not take a point of shape {point.shape}: {error}") from error


@cache_per_solve
def _find_index_error(function: Callable[[Any], Any], dimension: int, point: np.ndarray) -> IndexError | None:
    """Call `function` on a NumPy point. Errors other than IndexError are left to the actual evaluation."""

    def call_with_numpy_point() -> None:
        function(point.copy())

    try:
        # Under a trace, the operations of jax.numpy are not compiled and run.
        with (
            contextlib.suppress(*UNTRACEABLE, AttributeError, TypeError, ValueError),
            np.errstate(all="ignore"),
        ):
            jax.make_jaxpr(call_with_numpy_point)()
    except IndexError as error:
        return error
    return None
