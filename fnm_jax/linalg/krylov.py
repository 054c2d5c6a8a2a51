"""BiCGStab (van der Vorst, 1992) for a batch of square systems, in NumPy or under tracing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.runtime.arrays import Array, get_while_loop, is_traced, xp

# Sleijpen and van der Vorst (1995) recommend this bound for matrices with a complex spectrum.
MIN_COSINE = 0.7


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    alignment: Array  # the inner product of the residual with the initial one
    best_solution: Array
    best_squared_norm: Array  # of the residual of `best_solution`
    step_count: Any


def solve_bicgstab(
    apply_matrix: Callable[[Array, Array], Array],
    operands: Array,
    right_sides: Array,
    tolerances: Array,
    max_steps: int,
) -> Array:
    """Solve each member's system. Its short recurrences keep all the work in `apply_matrix`.

    Args:
        apply_matrix: takes rows of `operands` and as many vectors, and multiplies each vector by its member's
            matrix. Each step calls it twice. In NumPy it gets only the members that have not converged.
        operands: what defines the matrices, with one row for each member.
        right_sides: shape (members, unknowns).
        tolerances: the residual norm at which a member stops, of shape (members,).
        max_steps: the largest number of steps.

    Returns:
        The iterates with the least residual, shaped and typed as `right_sides`. They may miss `tolerances`.
    """
    # Unit right-hand sides keep the inner products within the range of float32.
    norms = xp.compute_row_norms(right_sides)[:, None]
    shadow = _divide(right_sides, norms)
    squared_tolerances = _divide(tolerances[:, None], norms) ** 2

    def apply_to_active(vectors: Array, is_active: Array) -> Array:
        if is_traced(vectors) or is_active.all():
            return apply_matrix(operands, vectors)
        images, members = np.zeros_like(vectors), np.flatnonzero(is_active)
        if len(members):
            images[members] = apply_matrix(operands[members], vectors[members])
        return images

    def take_step(state: _State) -> _State:
        is_active = state.best_squared_norm > squared_tolerances
        image = apply_to_active(state.direction, is_active)
        alpha = is_active * _divide(state.alignment, _dot(shadow, image))
        half_residual = state.residual - alpha * image
        is_active = is_active & (_dot(half_residual, half_residual) > squared_tolerances)
        half_image = apply_to_active(half_residual, is_active)
        omega = is_active * _compute_step_length(half_residual, half_image)
        solution = state.solution + alpha * state.direction + omega * half_residual
        residual = half_residual - omega * half_image
        alignment = _dot(shadow, residual)
        beta = _divide(alignment * alpha, state.alignment * omega)
        direction = residual + beta * (state.direction - omega * image)
        squared_norm = _dot(residual, residual)
        best_solution = xp.where(squared_norm < state.best_squared_norm, solution, state.best_solution)
        best_squared_norm = xp.fmin(squared_norm, state.best_squared_norm)
        return _State(
            solution, residual, direction, alignment, best_solution, best_squared_norm, state.step_count + 1
        )

    squared_norm = _dot(shadow, shadow)
    initial = _State(0 * shadow, shadow, shadow, squared_norm, 0 * shadow, squared_norm, np.int32(0))
    while_loop = get_while_loop(is_traced=is_traced(right_sides))
    is_running = lambda state: (
        (state.best_squared_norm > squared_tolerances).any() & (state.step_count < max_steps)
    )
    return norms * while_loop(is_running, take_step, initial).best_solution


def _compute_step_length(residual: Array, image: Array) -> Array:
    """Return about the length that minimizes the residual, but never one near zero, which would stagnate."""
    residual_norm, image_norm = xp.sqrt(_dot(residual, residual)), xp.sqrt(_dot(image, image))
    cosine = _divide(_dot(image, residual), residual_norm * image_norm)
    return xp.copysign(xp.maximum(abs(cosine), MIN_COSINE), cosine) * _divide(residual_norm, image_norm)


def _dot(left: Array, right: Array) -> Array:
    return (left * right).sum(axis=1, keepdims=True)


def _divide(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or zero at a breakdown."""
    return numerator / xp.where(denominator == 0, np.inf, denominator)
