"""Corner conditions at order 4: the jump in the twisting moment is a force, which is zero where u is free."""

from typing import NamedTuple

import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.rule import Nodes

POINTS_PER_CORNER_POINT = 8
# Boundary conditions are sampled at this distance from a corner, relative to the size of the domain.
CORNER_OFFSET = 1e-7
QUARTER_TURN = np.array([[0, 1], [-1, 0]])


class FreeCorners(NamedTuple):
    """Points on corners or edges, the jump in the twist there, and a mask of those where u is free."""

    points: np.ndarray
    twist: Derivative
    is_free: np.ndarray


def sample_free_corners(
    problem: Problem,
    boundary_nodes: Nodes,
    is_constrained: np.ndarray,
    balanced_tips: np.ndarray,
    rng: np.random.Generator,
) -> FreeCorners | None:
    """Sample points on corners and edges, or return None if none is free.

    Args:
        problem: The fourth-order problem.
        boundary_nodes: The boundary points, whose number sets the number of corner points.
        is_constrained: Whether each boundary point is Dirichlet or periodic.
        balanced_tips: The corners that already have a force balance.
        rng: The random generator.
    """
    domain = problem.domain
    count = len(boundary_nodes.points) // POINTS_PER_CORNER_POINT
    if domain.dimension == 2:
        return _sample_planar_corners(problem, balanced_tips, count)
    indices = rng.integers(len(boundary_nodes.points), size=count)
    edges = domain.project_to_edges(boundary_nodes.points[indices], boundary_nodes.charts[indices], rng)
    if edges is None:
        return None
    constrained_charts = np.unique(boundary_nodes.charts[is_constrained])
    is_free = ~(
        np.isin(boundary_nodes.charts[indices], constrained_charts)
        | np.isin(edges.charts, constrained_charts)
    )
    twist = Derivative(
        jets.compress_tensor(boundary_nodes.normals[indices].T[:, None] * edges.normals.T[None]), 2
    )
    return FreeCorners(edges.points, twist, is_free) if is_free.any() else None


def find_free_planar_corners(problem: Problem) -> np.ndarray:
    """Return, for each corner of a 2D domain, whether u is free on both adjacent edges."""
    domain = problem.domain
    corners = problem.domain.find_corners()
    offsets = CORNER_OFFSET * domain.half_widths.min() * corners.normals @ QUARTER_TURN * [[-1], [1]]
    edge_points = corners.points[:, None] + offsets
    zero = np.zeros(corners.charts.size)
    nodes = Nodes(
        edge_points.reshape(-1, 2), zero, corners.normals.reshape(-1, 2), corners.charts.ravel(), zero
    )
    is_constrained = (
        sample_traces(problem.boundary, domain, nodes, 2).essential[0] > 0
    ) | problem.is_periodic(nodes)
    return ~is_constrained.reshape(-1, 2).any(axis=1)


def _sample_planar_corners(problem: Problem, balanced_tips: np.ndarray, count: int) -> FreeCorners | None:
    points, normals, _ = problem.domain.find_corners()
    needs_equation = find_free_planar_corners(problem) & ~(points[:, None] == balanced_tips).all(axis=2).any(
        axis=1
    )
    if not needs_equation.any():
        return None
    indices = np.resize(np.flatnonzero(needs_equation), count)
    return FreeCorners(
        points[indices], Derivative(compute_twist_jump_weights(normals[indices]), 2), np.ones(count, bool)
    )


def compute_twist_jump_weights(normals: np.ndarray) -> np.ndarray:
    """Return the weights on second partials of half the jump in n·D²u t, for `normals` of shape (corners,
    2, 2).
    """
    return jets.compress_tensor(np.einsum("s,psi,psj->ijp", [-0.5, 0.5], normals, normals @ QUARTER_TURN))
