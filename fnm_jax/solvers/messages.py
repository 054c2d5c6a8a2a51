"""The exceptions for a solve that was interrupted or missed its tolerance."""

from collections.abc import Sequence

import numpy as np

from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.solution.failure import ENABLE_X64_STATEMENT, ConvergenceError, Interrupted
from fnm_jax.solution.solution import Result, Solution
from fnm_jax.solvers.options import SolveOptions


def build_interruption(u: Solution) -> Interrupted:
    return Interrupted(
        f"The solve was interrupted at a relative error of about {u.error_estimate:.1e}, "
        f"with {u.neurons} neurons.\n"
        "That solution is this exception's `.solution`. In a terminal or a notebook: "
        "`import sys; u = sys.last_value.solution`. Then `solve(problem, start=u)` resumes it.",
        u,
    )


def build_convergence_error(
    options: SolveOptions, u: Solution, cause: str | None = None, features: Sequence[SmallFeature] = ()
) -> ConvergenceError:
    """Return the error for a solve that missed its tolerance or a feature of the data.

    Args:
        options: those of the solve.
        u: the best solution.
        cause: replaces the default explanation for `u.result`.
        features: the small features of the data. The message names the first.
    """
    criteria = options.criteria
    chosen = options.chosen
    is_float32 = get_working_dtype() == np.float32
    tolerances = " and ".join(
        f"{name} = {value:g}" for name, value in (("rtol", criteria.rtol), ("atol", criteria.atol)) if value
    )
    default_advice = (
        f", or leave {' and '.join(f'`{name}`' for name in chosen)} to the library" if chosen else ""
    )
    causes = {
        Result.time_reached: "`time_limit` was reached. Raise it, or loosen the tolerance.",
        Result.rounding_reached: (
            "Rounding in float32 is the likely cause. Enable float64 at the start of the program: "
            f"{ENABLE_X64_STATEMENT}"
            if is_float32
            else "Rounding in float64 is the likely cause. Loosen the tolerance, or subtract an offset."
        ),
        Result.width_reached: (
            "The error was still decreasing at the maximum neuron count. Raise `neurons`, or loosen the "
            f"tolerance{default_advice}."
        ),
        Result.stagnated: (
            "The convergence rate is too low for more neurons to reach the tolerance. The likely cause is a "
            "singular or multiscale solution, nonsmooth data, or too many dimensions that interact. "
            f"Loosen the tolerance{default_advice}."
        ),
    }
    if is_float32:
        causes[Result.stagnated] += f" Float32 may also be a cause; to rule it out: {ENABLE_X64_STATEMENT}"
    note = f" {features[0]}." if features else ""
    return ConvergenceError(
        f"The solve missed {tolerances or 'a feature'}: its relative error in the {criteria.norm} norm is "
        f"about {u.error_estimate:.1e}, with {u.neurons} neurons. {cause or causes[u.result]}{note}\n"
        "The best solution is this error's `.solution`; `throw=False` returns it instead.",
        u,
    )
