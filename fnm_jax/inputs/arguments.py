"""Validation of arguments. Each function takes the argument's `name`, which its error messages quote."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnm_jax.runtime.arrays import is_traced


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int. It must lie within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"`{name}` must be at most {maximum}, not {value}.")
    return int(value)


def validate_real_array(name: str, value: Any, expected: str) -> np.ndarray:
    """Return `value` as a finite float array. `expected` describes a valid value in error messages."""
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(f"`{name}` must be concrete, not traced by `jax.jit` or `grad`.") from error
    except ValueError as error:
        raise ValueError(f"`{name}` must be {expected}, not {value!r}.") from error
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` must be real, but has the complex value {value!r}.")
    if array.dtype.kind not in "iuf":
        raise TypeError(f"`{name}` must be {expected}, not {value!r}.")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, not {value!r}.")
    return array.astype(float)


def validate_traceable(name: str, value: Any, validate: Callable[[str, Any], Any]) -> Any:
    """Return `validate(name, value)`. Of a traced value, only the shape and dtype are validated."""
    if not is_traced(value):
        return validate(name, value)
    array = jax.numpy.asarray(value)
    if jax.numpy.iscomplexobj(array):
        raise TypeError(f"`{name}` must be real, but has a traced complex value of dtype {array.dtype}.")
    try:
        shape = np.shape(validate(name, np.ones(array.shape, array.dtype)))
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` cannot be a traced {array.dtype} array of shape {array.shape}.") from None
    return array.astype(float).reshape(shape)


def validate_number(name: str, value: Any, minimum: float = -math.inf) -> float:
    """Return `value` as a finite float. The lower bound is inclusive."""
    array = validate_real_array(name, value, "a number")
    if array.ndim:
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if array < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}.")
    return float(array)


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a finite, positive float."""
    number = validate_number(name, value)
    if number <= 0:
        raise ValueError(f"`{name}` must be positive, not {value}.")
    return number


def validate_vector(name: str, value: Any) -> np.ndarray:
    """Return `value` as a float array of shape (d,). A number gives d = 1."""
    array = np.atleast_1d(validate_real_array(name, value, "a list of coordinates"))
    if array.ndim != 1 or not array.size:
        raise ValueError(f"`{name}` must be a flat list of at least one coordinate, not {value!r}.")
    return array


def validate_choice(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Return `value`, which must be one of `options`."""
    if value not in options:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def validate_instance[Instance](
    name: str, value: Any, expected_type: type[Instance] | Any, expected: str
) -> Instance:
    """Return `value`, which must be an instance of `expected_type`. `expected` describes it in errors."""
    if not isinstance(value, expected_type):
        raise TypeError(f"`{name}` must be {expected}, not {value!r}.")
    return value


def build_generator(name: str, key: Any) -> np.random.Generator:
    """Build a NumPy random generator from a JAX key or an integer seed."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim:
        key = jax.random.key_data(key)
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1:
        return np.random.default_rng(int.from_bytes(np.asarray(key).astype(">u4").tobytes()))
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise TypeError(f"`{name}` must be one JAX key or an integer, not {key!r}.")
    return np.random.default_rng(validate_integer(name, key, minimum=0))


def validate_function(name: str, value: Any) -> Any:
    """Return `value`, which must be callable."""
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {value!r}.")
    return value


def validate_coordinates(name: str, value: Any) -> Any:
    """Return `value` as a real array. A traced value stays traced."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        array = jax.numpy.asarray(value)
    except ValueError as error:
        raise ValueError(f"`{name}` must be an array of coordinates, with rows of one length.") from error
    if not jax.numpy.issubdtype(array.dtype, jax.numpy.floating) and array.dtype.kind not in "iu":
        raise TypeError(f"`{name}` must hold real coordinates, not values of type {array.dtype}.")
    return array


def validate_points(name: str, x: Any, dimension: int) -> Any:
    """Return `x` with shape (..., dimension). In 1D, a number or a flat array is also accepted."""
    if dimension == 1 and (x.ndim == 0 or (x.ndim == 1 and x.size != 1)):
        return x[..., None]
    if x.ndim == 0 or x.shape[-1] != dimension:
        raise ValueError(f"`{name}` must have shape (..., {dimension}), not {x.shape}.")
    return x
