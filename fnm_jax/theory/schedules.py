"""The point counts and penalties that balance the terms of the paper's error bounds."""

import math
from typing import NamedTuple

from fnm_jax.inputs import arguments


class Schedule(NamedTuple):
    """The discretization parameters for n neurons.

    Attributes:
        points: N, the number of interior points.
        boundary_points: N₀, the number of boundary points, or None for natural conditions.
        penalty: δ, or None for natural conditions.
        order: with this schedule, the error in Hᵐ decays as n^−order.
    """

    points: int
    boundary_points: int | None
    penalty: float | None
    order: float


def monte_carlo_schedule(neurons: int, *, dirichlet: bool = False, constant: float = 1) -> Schedule:
    """Compute the schedule for Monte Carlo quadrature (Theorems 5 and 7).

    Args:
        neurons: n.
        dirichlet: whether the problem has Dirichlet conditions.
        constant: the factor of the point counts.

    Returns:
        N = constant · n². With Dirichlet conditions, also N₀ = N and δ = 1/√n.
    """
    point_count = _compute_point_count(neurons, 2, constant)
    if not arguments.validate_choice("dirichlet", dirichlet, (False, True)):
        return Schedule(point_count, None, None, 1 / 2)
    return Schedule(point_count, point_count, neurons**-0.5, 1 / 4)


def quadrature_schedule(
    neurons: int, d: int, degree: int, *, dirichlet: bool = False, constant: float = 1
) -> Schedule:
    """Compute the schedule for a composite quadrature rule (Theorems 8 and 10).

    Args:
        neurons: n.
        d: the dimension.
        degree: r, the polynomial degree to which the rule is exact on each cell.
        dirichlet: whether the problem has Dirichlet conditions.
        constant: the factor of the point counts.

    Returns:
        N = constant · n^(d/(r+1)). With Dirichlet conditions, N = constant · n^(d/(2r+2)),
        N₀ = constant · n^((d−1)/(r+1)) and δ = 1/√n.
    """
    d = arguments.validate_integer("d", d)
    rule_order = arguments.validate_integer("degree", degree, minimum=0) + 1
    if not arguments.validate_choice("dirichlet", dirichlet, (False, True)):
        return Schedule(_compute_point_count(neurons, d / rule_order, constant), None, None, 1 / 2)
    interior_count = _compute_point_count(neurons, d / rule_order / 2, constant)
    boundary_count = _compute_point_count(neurons, (d - 1) / rule_order, constant)
    return Schedule(interior_count, boundary_count, neurons**-0.5, 1 / 4)


def _compute_point_count(neurons: int, exponent: float, constant: float) -> int:
    """Compute ⌈constant · neurons^exponent⌉, and at least 1."""
    try:
        constant = arguments.validate_positive("constant", constant)
        point_count = constant * float(arguments.validate_integer("neurons", neurons)) ** exponent
        return max(1, math.ceil(round(point_count, 6)))  # A rounding error must not add a point.
    except OverflowError as error:
        raise ValueError(f"`neurons` = {neurons} would require more than 1e308 points.") from error
