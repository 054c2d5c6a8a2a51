"""The solve on one level, its error estimate and its derivative. All of it works under tracing."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnm_jax.context.rounding_error import CONSTANT_FLOOR_RATIO, compute_rounding_floor, is_balanced
from fnm_jax.dictionaries.splines import contract_axes
from fnm_jax.discretization.grid.krylov import KrylovTolerance, compute_norm, solve_modes
from fnm_jax.discretization.grid.system import (
    GridSystem,
    Space,
    apply_operator,
    compute_energy_norm,
    compute_mean,
    compute_residual,
    impose_boundary_values,
    integrate_trace,
)
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR
from fnm_jax.runtime.arrays import Array, xp
from fnm_jax.runtime.batching import map_active_members
from fnm_jax.runtime.compiled import jit_arrays

# The iteration may use up this fraction of the tolerance.
ALGEBRAIC_FRACTION = 0.05
# It leaves at most this fraction of its correction as an error in the energy norm.
ALGEBRAIC_ENERGY_RTOL = 0.1
# A singular system whose loads cancel less well than this has no solution.
MAX_IMBALANCE = 0.1
# A solve holds about this many arrays with an entry for each quadrature node. It sets the chunks of a `vmap`.
ARRAYS_PER_SOLVE = 16


class GridTolerance(NamedTuple):
    """The error allowed on the unit cube, and the ratio of a level's error to its change from the last."""

    rtol: Array | float
    atol: Array | float
    error_ratio: Array | float


class GridIterate(NamedTuple):
    """The solution on one level. Norms refer to the unit cube.

    Attributes:
        coefficients: those of the B-splines.
        error: the absolute error estimate. It is meaningless on the coarsest level.
        centered_norm: ‖u − mean u‖.
        rounding_floor: the absolute error that rounding alone causes.
        is_valid: whether the data is finite, has the required signs and admits a solution.
        balances_load: whether the mean of u solves the problem.
    """

    coefficients: Array
    error: Array
    centered_norm: Array
    rounding_floor: Array
    is_valid: Array
    balances_load: Array


def compute_relative_error(iterate: GridIterate) -> Array:
    """Return the error over ‖u − mean u‖, or over ‖u‖ if u is constant. It is infinite after an overflow."""
    is_constant = iterate.centered_norm <= CONSTANT_FLOOR_RATIO * iterate.rounding_floor
    scale = xp.where(is_constant, iterate.rounding_floor / compute_rounding_floor(1), iterate.centered_norm)
    estimate = iterate.error / xp.where(scale > 0, scale, 1)
    return xp.where(xp.isfinite(estimate), xp.minimum(estimate, MAX_RELATIVE_ERROR), jnp.inf)


def _count_entries(space: Space) -> int:
    return ARRAYS_PER_SOLVE * math.prod(len(axis.weights) for axis in space)


@jit_arrays(static_argnames="norm")
def solve_level(
    space: Space,
    system: GridSystem,
    coarse: GridIterate | None,
    tolerance: GridTolerance,
    is_active: Array | bool = True,
    norm: str = "L2",
) -> GridIterate:
    """Solve on one level, starting from the `coarse` solution. The result has no derivative.

    Args:
        space, system: the level.
        coarse: the solution on the previous level, if there is one.
        tolerance: what the solve as a whole must meet.
        is_active: whether this member of a `vmap` needs the level. Otherwise the result is unspecified.
        norm: "L2" or "energy".
    """
    solve_member = lambda inputs, *_: _solve_level(*inputs, norm)
    inputs = jax.lax.stop_gradient((space, system, coarse, tolerance))
    return map_active_members(solve_member, _count_entries(space))(jnp.asarray(is_active), inputs, ())


def _solve_level(
    space: Space, system: GridSystem, coarse: GridIterate | None, tolerance: GridTolerance, norm: str
) -> GridIterate:
    def compute_l2_norm(coefficients: Array) -> Array:
        return compute_norm(contract_axes([axis.mass_factor for axis in space], coefficients))

    def measure(coefficients: Array) -> Array:
        return (
            compute_l2_norm(coefficients)
            if norm == "L2"
            else compute_energy_norm(space, system, coefficients)
        )

    if coarse is None:
        offset = sum(values.mean() for values in system.boundary_values.values())
        offset /= max(1, len(system.boundary_values))
        previous = jnp.full([len(axis.synthesis) for axis in space], offset, float)
    else:
        offset = coarse.coefficients.mean()
        previous = offset + contract_axes(
            [jnp.asarray(axis.prolongation) for axis in space], coarse.coefficients - offset
        )
    guess = impose_boundary_values(space, system, previous)
    fraction = ALGEBRAIC_FRACTION / tolerance.error_ratio
    atol = tolerance.atol + (0 if coarse is None else tolerance.rtol * coarse.centered_norm)
    krylov_tolerance = KrylovTolerance(fraction * atol, fraction * tolerance.rtol, ALGEBRAIC_ENERGY_RTOL)
    if norm == "energy":
        energy_rtol = jnp.clip(fraction * tolerance.rtol, 1e-6, fraction)
        krylov_tolerance = KrylovTolerance(jnp.inf, 0.0, energy_rtol)
    solution = solve_modes(space, system, compute_residual(space, system, guess), krylov_tolerance)
    coefficients = guess + contract_axes([axis.synthesis for axis in space], solution.amplitudes)
    mean = compute_mean(space, coefficients)
    centered_norm = measure(coefficients - mean)
    rounding_floor = compute_rounding_floor(centered_norm + abs(mean))
    algebraic_error = solution.error if norm == "L2" else solution.energy_error
    imbalance = _measure_imbalance(space, system)
    error = tolerance.error_ratio * (measure(coefficients - previous) + algebraic_error)
    error = jnp.maximum(error + imbalance * centered_norm, rounding_floor)
    is_finite = jnp.asarray([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(system)]).all()
    is_valid = is_finite & (imbalance < MAX_IMBALANCE)
    balances_load = jnp.asarray(
        [
            is_balanced(load - mean * system.coefficients.get(trace, 0), load)
            for trace, load in system.loads.items()
        ]
    ).all()
    return GridIterate(coefficients, error, centered_norm, rounding_floor, is_valid, balances_load)


def _measure_imbalance(space: Space, system: GridSystem) -> Array:
    """Return |∫f + ∮g| / (∫|f| + ∮|g|) for a singular system, and 0 for any other."""
    if not system.is_floating:
        return jnp.zeros(())
    total = sum(integrate_trace(space, trace, load) for trace, load in system.loads.items())
    magnitude = sum(integrate_trace(space, trace, abs(load)) for trace, load in system.loads.items())
    # With advection, neither the condition on the loads nor the choice of the constant is known.
    has_advection = jnp.asarray([velocity.any() for velocity in system.velocities.values()], bool).any()
    imbalance = jnp.where(has_advection, 1, abs(total) / jnp.where(magnitude > 0, magnitude, 1))
    return jnp.where(system.is_singular, imbalance, 0)


@jax.custom_jvp
def attach_derivative(space: Space, system: GridSystem, coefficients: Array, rtol: Array) -> Array:
    """Return the solution's `coefficients`, as a differentiable function of `system`.

    A tangent or an adjoint costs one solve to the relative tolerance `rtol`, and is NaN if that fails.
    """
    return coefficients


@attach_derivative.defjvp
def _differentiate_solution(primals: Any, tangents: Any) -> tuple[Array, Array]:
    space, system, _, rtol = primals
    coefficients = attach_derivative(*primals)
    return coefficients, _compute_tangent(space, system, coefficients, rtol, tangents[1])


@jit_arrays
def _compute_tangent(
    space: Space, system: GridSystem, coefficients: Array, rtol: Array, system_tangent: GridSystem
) -> Array:
    def compute_equations(system: GridSystem) -> tuple[Array, Array]:
        lifted = impose_boundary_values(space, system, coefficients)
        return lifted, compute_residual(space, system, lifted)

    def solve(load: Array, *, transpose: bool) -> Array:
        def solve_member(inputs: Any, *_: Any) -> Array:
            *equations, rtol = inputs
            solution = solve_modes(*equations, KrylovTolerance(0.0, rtol, rtol), transpose=transpose)
            return jnp.where(solution.has_converged, solution.amplitudes, jnp.nan)

        is_active = jnp.any(load != 0)
        solve_members = map_active_members(solve_member, _count_entries(space))
        return jnp.where(is_active, solve_members(is_active, (space, system, load, rtol), ()), 0)

    lifting, load = jax.jvp(compute_equations, (system,), (system_tangent,))[1]
    amplitudes = jax.lax.custom_linear_solve(
        lambda amplitudes: apply_operator(space, system, amplitudes),
        load,
        solve=lambda _, load: solve(load, transpose=False),
        transpose_solve=lambda _, load: solve(load, transpose=True),
        symmetric=not system.velocities,
    )
    return lifting + contract_axes([axis.synthesis for axis in space], amplitudes)
