"""Bounds on the rounding error of a solution. They take numbers or traced arrays."""

from typing import Any

from fnm_jax.runtime.compiled import get_machine_epsilon

# A function counts as constant if its centered norm is below this multiple of the rounding floor.
CONSTANT_FLOOR_RATIO = 100.0
# An error below this multiple of the rounding floor is attributed to rounding.
ROUNDING_MARGIN = 100.0
# The same multiple for a solve whose error has stopped falling.
STAGNATED_ROUNDING_MARGIN = 1e4


def compute_rounding_floor(norm: Any) -> Any:
    """Return the error that rounding causes in a function of this `norm`."""
    return 4 * get_machine_epsilon() * norm


def is_numerically_constant(centered_norm: Any, error: Any, rounding_floor: Any) -> Any:
    """Return whether both ‖u − mean u‖ and the absolute `error` are only rounding error."""
    bound = CONSTANT_FLOOR_RATIO * rounding_floor
    return (centered_norm <= bound) & (error <= bound)


def compute_cancellation_error(coefficient_norm: Any) -> Any:
    """Return the rounding error in the values of a sum of neurons whose coefficients cancel."""
    return get_machine_epsilon() * coefficient_norm / 2


def compute_residual_floor(target_norm: Any) -> Any:
    """Return the least residual norm that a fit can reach, given the norm of the right-hand side."""
    return 10 * get_machine_epsilon() * target_norm


def is_balanced(residual: Any, load: Any) -> Any:
    """Return whether each entry of `residual` is only the rounding error of that entry of `load`."""
    return (abs(residual) <= STAGNATED_ROUNDING_MARGIN * get_machine_epsilon() * abs(load)).all()
