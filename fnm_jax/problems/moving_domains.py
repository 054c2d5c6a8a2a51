"""Quadrature nodes on a domain of traced size, and the jumps of a function that move across it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs.interval_rules import UnsupportedProgramError
from fnm_jax.inputs.intervals import IntervalEvaluation
from fnm_jax.inputs.moving_jumps import find_jump_in_point, forbid_derivative
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.problems.features.search import MIN_EDGE_STRIP_WIDTH
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import stop_gradient_if_traced, xp


def map_nodes(domain: Domain | None, nodes: Nodes, *, is_interior: bool) -> Nodes:
    """Map the points and weights of reference `nodes` to `domain`, if that is a `TracedDomain`."""
    if not isinstance(domain, TracedDomain):
        return nodes
    jacobian = domain.half_widths.prod()
    if not is_interior:
        jacobian = jacobian * xp.compute_row_norms(nodes.normals / domain.half_widths[None])
    return nodes._replace(points=domain.map_points(nodes.points), weights=nodes.weights * jacobian)


def guard_domain_size(
    name: str,
    function: Callable[[Any], Any],
    domain: TracedDomain,
    boundary_charts: Sequence[int] | None = None,
) -> TracedDomain:
    """Return `domain`, with a derivative in its size forbidden if `function` jumps.

    Args:
        name: the argument that `function` came from, for the error message.
        function: a function of the point.
        domain: the domain whose points it is evaluated at.
        boundary_charts: None for the interior. Otherwise the faces, or all of them if it is empty. A
            comparison that only selects whole faces is allowed there, since it moves with them.
    """
    operation = find_jump_in_point(function, domain.dimension)
    if operation is None:
        return domain
    has_jump = boundary_charts is None or detect_jump_within_faces(function, domain, boundary_charts)
    message = (
        f"Cannot differentiate with respect to the size or position of `domain`, because `{name}` has a "
        f"jump: x reaches {operation}, and autodiff would omit the jump's contribution. Smooth the jump "
        "(for example with `jax.nn.sigmoid`), or write a continuous kink with `jnp.maximum`."
    )
    lower, upper = (forbid_derivative(corner, message, has_jump) for corner in (domain.lower, domain.upper))
    return TracedDomain(domain.reference, lower, upper, is_isotropic=domain.is_isotropic)


def detect_jump_within_faces(
    function: Callable[[Any], Any], domain: TracedDomain, charts: Sequence[int]
) -> Any:
    """Return whether a comparison changes its value within a face. It is traced if the size is unknown."""
    d, reference = domain.dimension, domain.reference
    if d == 1:
        return False
    centers, half_sides = np.zeros((1, d)), np.ones((1, d))
    if isinstance(reference, Box):
        faces = reference.boundary_charts()
        midpoint = np.full((1, d - 1), 0.5), np.zeros(1, int)
        centers = np.vstack([faces[index].map_cells(*midpoint).points for index in charts or range(2 * d)])
        half_sides = (1 - 2 * MIN_EDGE_STRIP_WIDTH) * (abs(centers) < 0.5)
    lower, upper = (
        xp.asarray(stop_gradient_if_traced(corner))[:, None] for corner in (domain.lower, domain.upper)
    )
    map_corners = lambda corners: ((1 - corners.T) * lower + (1 + corners.T) * upper) / 2
    program = trace_pointwise(function, d)
    program = program.replace(consts=[*map(stop_gradient_if_traced, program.consts)])
    try:
        bounds = IntervalEvaluation(
            program, map_corners(centers - half_sides), map_corners(centers + half_sides), np.inf
        )
    except UnsupportedProgramError:
        return True
    return bounds.may_jump.any() | bounds.is_approximate
