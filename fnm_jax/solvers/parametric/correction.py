"""Defect correction: Newton's method in the working precision, around a Krylov iteration in float32."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from fnm_jax.linalg.krylov import solve_bicgstab
from fnm_jax.linalg.newton import Newton
from fnm_jax.runtime.arrays import Array, is_traced, xp


@dataclasses.dataclass(frozen=True)
class IterationSettings:
    """The tuning values of the members' solves and estimates.

    Attributes:
        max_krylov_steps: the limit for one correction.
        min_krylov_reduction: float32 cannot lower the defect by a smaller factor in one correction.
        newton_forcing: the factor by which one correction of a nonlinear problem lowers the defect.
        krylov_margin: a correction aims at this fraction of the defect that is allowed.
        max_corrections, max_newton_steps: the limits for one linear and one nonlinear solve.
        max_backtracking_steps: how often a Newton step may be halved.
        algebraic_fraction: the iteration may leave about this fraction of the tolerance.
        min_relative_defect: rounding leaves about so many machine epsilons of the defect.
        truncation_fractions: a solution is compared with its parts on these leading fractions of the basis.
        smooth_mode_count: the residual equation is solved on so many leading functions,
        smooth_mode_fraction: or on this fraction of them if that is more. A member of high contrast has
            smooth modes that the first few do not resolve.
        smooth_rtol: the relative tolerance of that solve. A loose one misses a nearly singular mode.
        smooth_safety_factor: multiplies its result, which the sampling noise of the residual may halve.
        cancellation_safety_factor: allows for the rounding of the basis, the coefficients and the values.
    """

    max_krylov_steps: int = 50
    min_krylov_reduction: float = 2e-6
    newton_forcing: float = 1e-3
    krylov_margin: float = 0.3
    max_corrections: int = 6
    max_newton_steps: int = 20
    max_backtracking_steps: int = 6
    algebraic_fraction: float = 0.1
    min_relative_defect: float = 100.0
    truncation_fractions: tuple[float, ...] = 0.85, 0.7, 0.5
    smooth_mode_count: int = 48
    smooth_mode_fraction: float = 0.4
    smooth_rtol: float = 0.005
    smooth_safety_factor: float = 2.0
    cancellation_safety_factor: float = 3.0


class Iterate(NamedTuple):
    """One iterate of the defect correction. The first axis of each array runs over members."""

    coordinates: Array
    defect: Array
    defect_norm: Array
    max_defect_norm: Array  # at which the iteration has converged
    residual_norm: Array | None = None
    deviations: Array | None = None  # those of a nonlinear problem's linearization


def correct_defects(
    settings: IterationSettings,
    evaluate: Callable[[Array], Iterate],
    apply_matrix: Callable[[Array, Array], Array],
    initial: Iterate,
    fixed_deviations: Array | None,
) -> tuple[Iterate, Array]:
    """Run Newton's method from `initial`, with each correction by BiCGStab in float32.

    Args:
        settings: the limits of the iteration.
        evaluate: computes the defect at some coordinates, in the working precision.
        apply_matrix: takes deviations and vectors, and multiplies by the approximate Jacobians in float32.
        initial: the first iterate.
        fixed_deviations: those of a linear problem, whose corrections are solved as far as they can be. For
            None, each iterate has its own.

    Returns:
        The last iterates, and which of them have converged.
    """
    is_linear = fixed_deviations is not None

    def compute_correction(iterate: Iterate) -> Array:
        reduction = settings.min_krylov_reduction if is_linear else settings.newton_forcing
        scales = xp.where(iterate.defect_norm > 0, iterate.defect_norm, 1.0)
        correction = solve_bicgstab(
            apply_matrix,
            cast(Array, fixed_deviations if is_linear else iterate.deviations),
            (iterate.defect / scales[:, None]).astype(np.float32),
            xp.maximum(reduction, settings.krylov_margin * iterate.max_defect_norm / scales).astype(
                np.float32
            ),
            settings.max_krylov_steps,
        )
        return scales[:, None] * correction

    newton = Newton(
        settings.max_corrections if is_linear else settings.max_newton_steps,
        0 if is_linear else settings.max_backtracking_steps,
        is_traced=is_traced(initial),
        batch_shape=initial.defect_norm.shape,
    )
    return newton.solve(
        initial,
        compute_step=compute_correction,
        apply_step=lambda iterate, step, length: evaluate(iterate.coordinates + length * step),
        is_improvement=lambda current, trial: trial.defect_norm < current.defect_norm,
        is_converged=lambda _, trial: trial.defect_norm <= trial.max_defect_norm,
    )
