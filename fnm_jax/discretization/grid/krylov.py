"""Preconditioned conjugate gradients for the Galerkin equations on a grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnm_jax.discretization.grid.system import GridSystem, Space, apply_operator, build_preconditioner
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon

MAX_ITERATIONS = 1000
# With advection or a negative reaction, the error is assumed to be this multiple of what the residual shows.
NONCONVEX_AMPLIFICATION = 1e3


class KrylovTolerance(NamedTuple):
    """The iteration ends once both the L² error and the error in energy are small.

    Attributes:
        atol: the L² error allowed.
        rtol: the L² error allowed in addition, relative to the iterate without its mean.
        energy_rtol: the error allowed in the energy norm, relative to the iterate.
    """

    atol: Array | float
    rtol: Array | float
    energy_rtol: Array | float


class KrylovSolution(NamedTuple):
    """The amplitudes of the modes, with estimates of their error in L² and in the energy norm."""

    amplitudes: Array
    error: Array
    energy_error: Array
    has_converged: Array


class _State(NamedTuple):
    iterate: Any
    residual: Array
    direction: Array
    squared_energy_error: Array
    error: Array
    energy: Array
    iteration: Array


def compute_norm(tensor: Array) -> Array:
    """Return the Euclidean norm, without overflow or underflow of the squares."""
    scale = _get_scale(tensor)
    return scale * jnp.sqrt(((tensor / scale) ** 2).sum())


def _get_scale(tensor: Array) -> Array:
    magnitude = abs(tensor).max()
    return jnp.where(magnitude > 0, magnitude, 1)


def solve_modes(
    space: Space, system: GridSystem, load: Array, tolerance: KrylovTolerance, *, transpose: bool = False
) -> KrylovSolution:
    """Solve the equations of the modes, or their `transpose`, for the right-hand side `load`."""
    precondition = build_preconditioner(space, system)
    apply = lambda amplitudes: apply_operator(space, system, amplitudes)
    scale = _get_scale(load)
    load = load / scale
    is_convex = jnp.asarray([(values >= 0).all() for values in system.coefficients.values()]).all()
    if system.velocities:
        # Unlike short recurrences for nonsymmetric matrices, the normal equations cannot break down.
        apply_forward = apply
        apply_backward = lambda residual: jax.linear_transpose(apply_forward, load)(residual)[0]
        first, second = (apply_backward, apply_forward) if transpose else (apply_forward, apply_backward)
        apply = lambda amplitudes: second(precondition(first(amplitudes)))
        load = second(precondition(load))
        is_convex = False
    amplification = jnp.where(is_convex, 1, NONCONVEX_AMPLIFICATION)

    def is_unconverged(state: _State) -> Array:
        variation = state.iterate.at[(0,) * len(space)].set(0) if system.is_floating else state.iterate
        allowed_error = tolerance.atol / scale + tolerance.rtol * compute_norm(variation)
        allowed_error = jnp.maximum(allowed_error, get_machine_epsilon() * compute_norm(state.iterate))
        is_rough = state.squared_energy_error > tolerance.energy_rtol**2 * state.energy
        return (amplification * state.error > allowed_error) | is_rough

    state = _iterate(apply, precondition, load, is_unconverged)
    factor = scale * amplification
    energy_error = factor * jnp.sqrt(abs(state.squared_energy_error))
    has_converged = jnp.isfinite(state.error) & ~is_unconverged(state)
    return KrylovSolution(scale * state.iterate, factor * state.error, energy_error, has_converged)


def _iterate(
    apply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    load: Array,
    is_unconverged: Callable[[_State], Array],
) -> _State:
    """Run conjugate gradients from zero. The preconditioned residual serves as the estimate of the error."""

    def build_state(iterate: Array, residual: Array, previous: _State | None, energy: Array) -> _State:
        correction = precondition(residual)
        product = (correction * residual).sum()
        if previous is None:
            return _State(
                iterate, residual, correction, product, compute_norm(correction), energy, jnp.array(0)
            )
        direction = correction + product / previous.squared_energy_error * previous.direction
        return _State(
            iterate, residual, direction, product, compute_norm(correction), energy, previous.iteration + 1
        )

    def take_step(state: _State) -> _State:
        image = apply(state.direction)
        length = state.squared_energy_error / (state.direction * image).sum()
        energy = state.energy + abs(length) * state.squared_energy_error
        return build_state(
            state.iterate + length * state.direction, state.residual - length * image, state, energy
        )

    initial = build_state(jnp.zeros_like(load), load, None, jnp.zeros(()))
    should_continue = lambda state: is_unconverged(state) & (state.iteration < MAX_ITERATIONS)
    return jax.lax.while_loop(should_continue, take_step, initial)
