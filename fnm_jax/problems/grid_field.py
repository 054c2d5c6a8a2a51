"""Data on a regular grid, such as an image or a volume."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.splines import build_knots, contract_axes, evaluate_spline, tabulate_basis
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.moving_jumps import get_grid_degree, is_grid_evaluation
from fnm_jax.problems.pytrees import PytreeNode
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.cells import build_tensor_points
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier, is_traced, xp
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype, jit_arrays, with_full_precision
from fnm_jax.runtime.jaxpr import Var, eval_jaxpr, get_open_jaxpr

DEGREES = {"nearest": 0, "linear": 1, "cubic": 3}
# A point counts as inside the box within this fraction of its width, plus this many roundings of a corner.
BOX_RTOL = 1e-6
BOX_ROUNDING_COUNT = 8
# Cubic interpolation multiplies by a dense matrix along each axis, of at most this size.
MAX_CUBIC_NODES = 2**12


class GridField(PytreeNode):
    """Data on a regular grid. It is a function of the point, and a pytree whose one leaf is `values`.

    Args:
        values: an array whose axis k runs along coordinate k, so `values[i, j]` is at (xᵢ, yⱼ). Any further
            axes are those of a vector or a matrix. It may be traced.
        box: the `Box` or `Interval` that the grid covers. It must contain the problem's domain.
        interpolation: with "nearest" the values belong to cells that tile `box`. With "linear" and "cubic"
            they belong to nodes that include its faces. "cubic" is the C² spline with not-a-knot ends.
    """

    _data_fields = ("values",)

    def __init__(self, values: Any, box: Box, interpolation: str = "linear") -> None:
        if isinstance(box, TracedDomain):
            raise TypeError("`box` must be concrete, not of traced size. Only `values` may be traced.")
        arguments.validate_instance("box", box, Box, "a Box or an Interval")
        self.interpolation = arguments.validate_choice("interpolation", interpolation, tuple(DEGREES))
        # Unlike a Box, tuples compare by value, so that fields on equal boxes have one pytree structure.
        self._corners = tuple(box.lower.tolist()), tuple(box.upper.tolist())
        self.values = _validate_values(values)
        shape, d = self.values.shape, box.dimension
        if not d <= len(shape) <= d + 2:
            raise ValueError(
                f"`values` must have one axis for each of the {d} axes of `box`, and at most two more, "
                f"but has shape {shape}."
            )
        min_count = self._degree + 1
        if min(shape[:d]) < min_count or not self.values.size:
            raise ValueError(
                f"`values` needs at least {min_count} entries along each axis for {interpolation!r} "
                f"`interpolation`, but has shape {shape}."
            )
        if interpolation == "cubic" and max(shape[:d]) > MAX_CUBIC_NODES:
            raise ValueError(
                f"`values` may have at most {MAX_CUBIC_NODES} entries along each axis for 'cubic' "
                f"`interpolation`, but has shape {shape}."
            )

    def __repr__(self) -> str:
        return f"GridField(shape {np.shape(self.values)}, {self.box}, {self.interpolation!r})"

    @property
    def box(self) -> Box:
        """The box that the grid covers."""
        return Box(*self._corners)

    def __call__(self, x: Any) -> Array:
        """Evaluate the field at points of shape (..., d). The result is NaN outside `box`."""
        x = arguments.validate_coordinates("x", x)
        points = arguments.validate_points("x", x, len(self._corners[0]))
        kernel = KERNELS_BY_DEGREE[self._degree]
        return kernel(self._compute_coefficients(), points, *self._build_knots())

    def sample_on_axes(self, axes: Sequence[np.ndarray]) -> Array:
        """Evaluate the field on the tensor product of concrete coordinates in `box`, by matrix products."""
        return _interpolate_on_axes(self._degree, self._compute_coefficients(), axes, self._build_knots())

    def require_coverage(self, name: str, domain: Domain) -> None:
        """Raise a ValueError that names the argument `name` if `domain` reaches outside `box`."""
        lower, upper = map(np.array, self._corners)
        if len(lower) != domain.dimension:
            raise ValueError(
                f"The `box` of the GridField in `{name}` has {len(lower)} dimensions, not {domain.dimension}."
            )
        points = np.array([domain.lower, domain.upper])
        if not isinstance(domain, Box | Samples) and _is_outside(points, lower, upper).any():
            # The bounding box of a difference or an intersection may be larger than the shape.
            nodes = PROBE_RULE.boundary(domain, np.random.default_rng(0))
            points = nodes.points[nodes.weights > 0]
        if _is_outside(points, lower, upper).any():
            raise ValueError(
                f"The `box` of the GridField in `{name}`, {self.box}, must contain the `domain`, which "
                f"reaches from {points.min(axis=0).tolist()} to {points.max(axis=0).tolist()}."
            )

    @property
    def _degree(self) -> int:
        return DEGREES[self.interpolation]

    def _build_knots(self) -> list[np.ndarray]:
        counts = np.shape(self.values)
        return [
            lower + (upper - lower) * _build_unit_knots(count, self._degree)
            for lower, upper, count in zip(*self._corners, counts, strict=False)
        ]

    def _compute_coefficients(self) -> Array:
        """Return the coefficients of the B-splines."""
        if self._degree < 2:
            return self.values
        counts = np.shape(self.values)[: len(self._corners[0])]
        return contract_axes([_invert_cubic_collocation(count) for count in counts], self.values)


def sample_function_on_axes(function: Callable[[Any], Any], axes: Sequence[np.ndarray]) -> Array:
    """Stage a traceable `function` on the tensor product of concrete coordinates, in row-major order.

    Each `GridField` that it calls on the point itself is sampled by matrix products, which is many times
    faster than pointwise interpolation, and so is its derivative.
    """
    point = np.array([coordinates[0] for coordinates in axes], get_working_dtype())
    program = jax.make_jaxpr(with_full_precision(lambda x: jnp.asarray(function(x))))(point)
    jaxpr = get_open_jaxpr(program)
    dependents = set(jaxpr.invars)
    calls, other_equations = [], []
    for equation in jaxpr.eqns:
        depends = [isinstance(atom, Var) and atom in dependents for atom in equation.invars]
        is_call = is_grid_evaluation(equation) and equation.invars[1] is jaxpr.invars[0] and sum(depends) == 1
        (calls if is_call else other_equations).append(equation)
        if any(depends):
            dependents.update(equation.outvars)
    samples = []
    for call in calls:
        coefficients, _, *knots = eval_jaxpr(jaxpr.replace(outvars=call.invars), program.consts, point)
        degree = get_grid_degree(call) or 0
        values = _interpolate_on_axes(degree, apply_optimization_barrier(coefficients), axes, knots)
        samples.append(values.reshape(-1, *values.shape[len(axes) :]))
    inputs = [*jaxpr.invars, *(call.outvars[0] for call in calls)]
    remainder = jaxpr.replace(invars=inputs, eqns=other_equations)
    points = build_tensor_points(apply_optimization_barrier(list(axes)))
    return jax.vmap(lambda *values: eval_jaxpr(remainder, program.consts, *values)[0])(points, *samples)


def _interpolate_on_axes(
    degree: int, coefficients: Array, axes: Sequence[np.ndarray], knots: Sequence[Array]
) -> Array:
    pairs = [(np.asarray(axis_knots), x) for axis_knots, x in zip(knots, axes, strict=True)]
    values = contract_axes([tabulate_basis(axis_knots, degree, x) for axis_knots, x in pairs], coefficients)
    for axis, (axis_knots, x) in enumerate(pairs):
        is_outside = _is_outside(x[:, None], axis_knots[:1], axis_knots[-1:])
        if is_outside.any():
            shape = [-1 if other == axis else 1 for other in range(values.ndim)]
            values = xp.where(is_outside.reshape(shape), np.nan, values)
    return values


def _validate_values(values: Any) -> Array:
    """Return `values` as a float array. The entries of a large array stay out of the error messages."""
    try:
        array: Any = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    except ValueError as error:
        raise ValueError("`values` must be an array of numbers, with rows of one length.") from error
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise TypeError(f"`values` must be an array of real numbers, not of type {array.dtype}.")
    array = array.astype(float)
    if not is_traced(array) and not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"`values` must be finite, but the entry at {index} is {array[tuple(index)]}.")
    return array


def _build_unit_knots(value_count: int, degree: int) -> np.ndarray:
    """Return the knots on (0, 1) of the spline that interpolates `value_count` values."""
    breakpoints = np.linspace(0, 1, value_count + (degree == 0))
    return build_knots(np.delete(breakpoints, [1, -2] if degree == 3 else []), degree, degree - 1)


@functools.lru_cache(8)
def _invert_cubic_collocation(node_count: int) -> np.ndarray:
    """Return the matrix that maps the values at the nodes to the coefficients of the cubic B-splines."""
    nodes = np.linspace(0, 1, node_count)
    inverse = np.linalg.inv(tabulate_basis(_build_unit_knots(node_count, 3), 3, nodes))
    # The entries decay geometrically, and subnormal numbers would slow the products down.
    return np.where(abs(inverse) < np.finfo(float).eps ** 1.25, 0, inverse)


def _is_outside(points: Array, lower: Array, upper: Array) -> Array:
    """Return which `points`, of shape (points, d), lie outside the box or are NaN."""
    rounding_error = BOX_ROUNDING_COUNT * get_machine_epsilon() * (abs(lower) + abs(upper))
    margin = BOX_RTOL * (upper - lower) + rounding_error
    return ~(((lower - margin)[None] <= points) & (points <= (upper + margin)[None])).all(axis=1)


def _interpolate(degree: int, coefficients: Array, x: Array, knots: Sequence[Array]) -> Array:
    points = jnp.asarray(x, float).reshape(-1, len(knots))
    values = evaluate_spline(knots, degree, lambda indices: coefficients[indices], points.T, 0)[0]
    lower, upper = (jnp.stack([axis_knots[end] for axis_knots in knots]) for end in (0, -1))
    is_outside = _is_outside(points, lower, upper).reshape(-1, *(1,) * (values.ndim - 1))
    return jnp.where(is_outside, jnp.nan, values).reshape(x.shape[:-1] + values.shape[1:])


# The analysis of a jaxpr recognizes these three by their names and the order of their operands.
@jit_arrays
def interpolate_nearest_grid(coefficients: Array, x: Array, *knots: Array) -> Array:
    """Evaluate a piecewise constant field at `x` of shape (..., d)."""
    return _interpolate(0, coefficients, x, knots)


@jit_arrays
def interpolate_linear_grid(coefficients: Array, x: Array, *knots: Array) -> Array:
    """Evaluate a multilinear field at `x` of shape (..., d)."""
    return _interpolate(1, coefficients, x, knots)


@jit_arrays
def interpolate_cubic_grid(coefficients: Array, x: Array, *knots: Array) -> Array:
    """Evaluate a cubic spline at `x` of shape (..., d)."""
    return _interpolate(3, coefficients, x, knots)


KERNELS_BY_DEGREE = {0: interpolate_nearest_grid, 1: interpolate_linear_grid, 3: interpolate_cubic_grid}
