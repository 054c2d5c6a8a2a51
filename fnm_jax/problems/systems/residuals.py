"""Validation and linearization of the pointwise residuals that users write."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from fnm_jax import jets
from fnm_jax.inputs.pointwise import DerivedFunction, cache_per_solve, evaluate_at_points, trace_pointwise
from fnm_jax.inputs.programs import UNTRACEABLE
from fnm_jax.problems.systems.problem import LinearRows
from fnm_jax.runtime.arrays import is_traced, xp
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import eval_context, get_open_jaxpr

# The entries of a generic state are uniform in this range, on which common nonlinearities are finite.
GENERIC_STATE_RANGE = 0.2, 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class PointwiseResidual:
    """A user's residual, as a function of one vector that concatenates x, any normal, and the jets of u.

    Attributes:
        function: takes (x, u, du, d2u) if `order` is 2, and (x, normal, u, du) if it is 1.
        value_shape: the shape of u.
    """

    function: Callable[..., Any]
    dimension: int
    order: int
    value_shape: tuple[int, ...]

    @property
    def geometry_size(self) -> int:
        return self.dimension * (1 if self.order == 2 else 2)

    @property
    def state_shape(self) -> tuple[int, int]:
        return math.prod(self.value_shape), jets.get_order_slice(self.dimension, self.order).stop

    @property
    def input_size(self) -> int:
        return self.geometry_size + math.prod(self.state_shape)

    def __call__(self, inputs: Any) -> Any:
        return self._evaluate(inputs).reshape(-1)

    def compute_output_shape(self, name: str) -> tuple[int, ...]:
        """Trace the function, and return the shape of its result. Errors quote the argument `name`."""
        try:
            output = jax.eval_shape(lambda inputs: self._evaluate(inputs), self._build_zero_inputs())
            self._require_indices()
        except UNTRACEABLE as error:
            raise TypeError(
                f"{name} must be written with jax.numpy, with `jnp.where` in place of `if`."
            ) from error
        except (TypeError, ValueError, IndexError) as error:
            signature = "(x, u, du, d2u)" if self.order == 2 else "(x, normal, u, du)"
            shapes = ", ".join(str(array.shape) for array in self._unpack(self._build_zero_inputs()))
            raise TypeError(
                f"{name} must take {signature}, of shapes {shapes}, but failed: {error}"
            ) from error
        if output.dtype.kind != "f":
            raise TypeError(f"{name} must give real numbers, not values of type {output.dtype}.")
        return output.shape

    def is_affine(self) -> bool:
        """Return whether the Jacobian in the jets of u is computed without reading them."""
        geometry, state = np.split(self._build_zero_inputs(), [self.geometry_size])
        evaluate = lambda *parts: jnp.asarray(self.function(*self._unpack_parts(*parts))) * 1.0
        program = jax.make_jaxpr(jax.jacfwd(evaluate, 1))(geometry, state)
        return not dce_jaxpr(get_open_jaxpr(program), [True])[1][-1]

    def fix_generic_state(self) -> Callable[[Any], Any]:
        """Return the residual as a function of x alone, at generic values of the other arguments."""
        others = np.random.default_rng(0).uniform(*GENERIC_STATE_RANGE, self.input_size - self.dimension)
        return lambda x: jnp.asarray(self.function(x, *self._unpack(jnp.concatenate([x, others]))[1:])) * 1.0

    def compute_values(self, geometry: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return the residual for concrete arguments of `linearize`, with shape (points, rows)."""
        with eval_context():
            return evaluate_at_points(self, _pack_inputs(geometry, state)).astype(float)

    def linearize(self, geometry: np.ndarray, state: Any) -> LinearRows:
        """Return the rows of a Newton step.

        Args:
            geometry: the points and any normals, of shape (points, `geometry_size`).
            state: the jets of u there, of shape (components, jet, points).
        """
        inputs = _pack_inputs(geometry, state)
        derived = DerivedFunction(_compute_value_and_jacobian, self, self.input_size, (self.geometry_size,))
        if is_traced(inputs, trace_pointwise(self, self.input_size).consts):
            outputs = jax.vmap(derived)(inputs)
        else:
            with eval_context():
                outputs = evaluate_at_points(derived, inputs).astype(float)
        outputs = xp.moveaxis(outputs, 0, -1)
        weights = outputs[:, 1:].reshape(len(outputs), *state.shape)
        return LinearRows(weights, (weights * state[None]).sum(axis=(1, 2)) - outputs[:, 0])

    def _build_zero_inputs(self) -> np.ndarray:
        return np.zeros(self.input_size, get_working_dtype())

    def _unpack(self, inputs: Any) -> list[Any]:
        return self._unpack_parts(inputs[: self.geometry_size], inputs[self.geometry_size :])

    def _unpack_parts(self, geometry: Any, state: Any) -> list[Any]:
        d = self.dimension
        state = state.reshape(*self.value_shape, -1)
        tensors = (state[..., jets.get_tensor_indices(d, order)] for order in range(self.order + 1))
        return [*geometry.reshape(-1, d), *tensors]

    def _evaluate(self, inputs: Any) -> Any:
        return jnp.asarray(self.function(*self._unpack(jnp.asarray(inputs)))) * 1.0

    def _require_indices(self) -> None:
        """Raise an IndexError for an index that is out of range, which JAX would silently clamp."""

        def call_with_numpy_arrays() -> None:
            self.function(*self._unpack(self._build_zero_inputs()))

        try:
            with np.errstate(all="ignore"):
                jax.make_jaxpr(call_with_numpy_arrays)()
        except (*UNTRACEABLE, AttributeError, TypeError, ValueError):
            return  # the function uses methods that only JAX arrays have


def _pack_inputs(geometry: np.ndarray, state: Any) -> Any:
    """Return the argument of a `PointwiseResidual` at each point, of shape (points, `input_size`)."""
    return xp.hstack([geometry, state.reshape(-1, len(geometry)).T])


def get_residual(
    function: Callable[..., Any], dimension: int, order: int, value_shape: tuple[int, ...]
) -> PointwiseResidual:
    """Return the `PointwiseResidual`. Within one solve it is the same object, so that it is traced once."""
    return _get_residual_builder(function, dimension)(order, value_shape)


@cache_per_solve
def _get_residual_builder(function: Callable[..., Any], dimension: int) -> Callable[..., PointwiseResidual]:
    return functools.cache(functools.partial(PointwiseResidual, function, dimension))


def _compute_value_and_jacobian(function: Callable[[Any], Any], inputs: Any, geometry_size: int) -> Any:
    evaluate = lambda state: function(jnp.concatenate([inputs[:geometry_size], state]))
    state = inputs[geometry_size:]
    return jnp.column_stack([evaluate(state), jax.jacrev(evaluate)(state)])


def list_residual_shapes(problem: Any, *, is_interior: bool) -> list[tuple[int, ...]]:
    """Return the shapes of the arguments of an interior or a boundary `residual` of `problem`."""
    d, shape = problem.domain.dimension, getattr(problem, "value_shape", ())
    return [(d,), shape, (*shape, d), (*shape, d, d)] if is_interior else [(d,), (d,), shape, (*shape, d)]
