"""Tensor-product splines, as functions and as neurons.

A B-spline of degree k is a combination of k + 2 neurons ReLUᵏ(x − knot) that vanishes outside their knots.
The functions here compute in NumPy, or in JAX if an argument is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.runtime.arrays import Array, is_traced, xp


def build_knots(breakpoints: np.ndarray, degree: int, continuity: int) -> np.ndarray:
    """Return the knots of the splines with `continuity` continuous derivatives. −1 allows jumps."""
    multiplicities = np.full(len(breakpoints), degree - continuity)
    multiplicities[[0, -1]] = degree + 1
    return np.repeat(breakpoints, multiplicities)


def evaluate_local_basis(knots: Array, degree: int, x: Array, derivative: int = 0) -> tuple[Array, Array]:
    """Evaluate the B-splines that are nonzero at each coordinate. The outermost polynomials extrapolate.

    Args:
        knots: nondecreasing, with `degree` + 1 copies of each end.
        degree: that of the polynomials.
        x: coordinates of shape (points,).
        derivative: the order of the derivative.

    Returns:
        The indices of those B-splines and their derivatives, both of shape (degree + 1, points).
    """
    spans = xp.clip(xp.searchsorted(knots, x, side="right") - 1, degree, len(knots) - degree - 2)[None]
    offsets = np.arange(degree + 1)[:, None]
    right = xp.take(knots, spans + offsets + 1)

    def raise_degree(step: Any, values: Array) -> Array:
        """Take one step of de Boor's recurrence. The rows of `values` from `step` on are zero."""
        left = xp.take(knots, spans + offsets + 1 - step)
        ratios = values / xp.where(right > left, right - left, 1)
        is_derivative = step > degree - derivative
        rising = xp.where(is_derivative, step, x[None] - left) * ratios
        falling = xp.where(is_derivative, -step, right - x[None]) * ratios
        return xp.roll(rising, 1, axis=0) + falling

    values = xp.zeros_like(right) + ((offsets == 0) & (derivative <= degree))
    if is_traced(values):
        values = jax.lax.fori_loop(1, degree + 1, raise_degree, values)
    else:
        for step in range(1, degree + 1):
            values = raise_degree(step, values)
    return spans + offsets - degree, values


def tabulate_basis(knots: np.ndarray, degree: int, x: np.ndarray, derivative: int = 0) -> np.ndarray:
    """Return the derivatives of all B-splines at concrete `x`, of shape (points, B-splines)."""
    indices, values = evaluate_local_basis(knots, degree, x, derivative)
    table = np.zeros((len(x), len(knots) - degree - 1))
    table[np.arange(len(x)), indices] = values
    return table


def contract_axes(matrices: Sequence[Array], tensor: Array) -> Any:
    """Multiply axis k of `tensor` by `matrices[k]`, of shape (new length, old length)."""
    precision = {"precision": "highest"} if is_traced(matrices, tensor) else {}
    # The axes that shrink most go first, which minimizes the work.
    for axis in np.argsort([matrix.shape[0] / matrix.shape[1] for matrix in matrices], kind="stable"):
        if axis == 0:
            tensor = xp.tensordot(matrices[0], tensor, 1, **precision)
        else:
            tensor = xp.moveaxis(xp.tensordot(tensor, matrices[axis], ((axis,), (1,)), **precision), -1, axis)
    return tensor


def evaluate_spline(
    knots: Sequence[Array],
    degree: int,
    gather: Callable[[tuple[Array, ...]], Array],
    points: Array,
    order: int,
) -> Array:
    """Evaluate the jets of a tensor-product spline.

    Args:
        knots: those of each axis.
        degree: that of the polynomials along each axis.
        gather: maps d index arrays, which broadcast against each other, to the coefficients at them.
        points: shape (d, points).
        order: the highest order of the derivatives.

    Returns:
        An array of shape (jet, points), followed by the shape of one coefficient.
    """
    d = len(knots)
    bases = [
        [evaluate_local_basis(axis_knots, degree, x, derivative) for derivative in range(order + 1)]
        for axis_knots, x in zip(knots, points, strict=True)
    ]
    get_other_axes = lambda axis: tuple(other for other in range(d) if other != axis)
    block = gather(tuple(xp.expand_dims(bases[axis][0][0], get_other_axes(axis)) for axis in range(d)))
    coefficient_axes = (1,) * (block.ndim - d - 1)
    partials = []
    for axes in (axes for j in range(order + 1) for axes in jets.list_partials(d, j)):
        partial = block
        for axis in range(d):
            values = bases[axis][axes.count(axis)][1]
            shape = degree + 1, *(1,) * (d - axis - 1), points.shape[1], *coefficient_axes
            partial = (values.reshape(shape) * partial).sum(axis=0)
        partials.append(partial)
    return xp.stack(partials)


class SplineElements(Elements):
    """The products of one B-spline in x₀ and a tensor-product spline in the other coordinates.

    The parameters are the index of that B-spline, and then the flattened coefficients of the other factor.
    Within one network, neurons with the same index must have the same parameters.

    Attributes:
        knots: those of each axis, in the user's coordinates.
        degree: that of the polynomials along each axis.
    """

    knots: tuple[Array, ...]
    degree: int = eqx.field(static=True)

    @classmethod
    def from_knots(cls, knots: Sequence[np.ndarray], degree: int) -> Self:
        """Return the family with these `knots` on each axis."""
        row_length = int(np.prod([len(axis_knots) - degree - 1 for axis_knots in knots[1:]]))
        return cls(build_fixed_manifold(1 + row_length), tuple(knots), degree)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of B-splines along each axis."""
        return tuple(len(axis_knots) - self.degree - 1 for axis_knots in self.knots)

    def build_parameters(self, coefficients: Array) -> Array:
        """Return the neurons whose plain sum is the spline with `coefficients` of shape `shape`."""
        indices = np.arange(len(coefficients), dtype=coefficients.dtype)[:, None]
        return xp.concatenate([indices, coefficients.reshape(len(coefficients), -1)], axis=1)

    def element(self, theta: Array, x: Array) -> Array:
        return self.combine(theta[None], jnp.ones(1), x[:, None], 0).reshape(())

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        parameters = jnp.asarray(parameters)
        row_count, *row_shape = self.shape
        rows = parameters[:, 0].astype(np.int32)
        weights = jnp.zeros(row_count).at[rows].add(coefficients)
        neurons = jnp.zeros(row_count, np.int32).at[rows].set(jnp.arange(len(rows), dtype=np.int32))
        strides = [int(np.prod(row_shape[axis + 1 :])) for axis in range(len(row_shape))]

        def gather(indices: tuple[Array, ...]) -> Array:
            columns = 1 + sum(stride * index for stride, index in zip(strides, indices[1:], strict=True))
            return weights[indices[0]] * parameters[neurons[indices[0]], columns]

        return evaluate_spline(self.knots, self.degree, gather, jnp.asarray(points), order)
