"""Classification of point loads by how they enter the strong form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.loads import PointLoad
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.graded import RefinementCenters, Subdivision

# Points within this distance of an edge, relative to the size of the domain, count as on the edge.
POSITION_RTOL = 1e-7
# The number of random directions that test whether the boundary is flat at a point.
FLATNESS_DIRECTION_COUNT = 256


class Loads(NamedTuple):
    """The point loads of a problem, grouped by their treatment."""

    subtracted: list[PointLoad]  # represented by fundamental solutions of these strengths
    nodal: list[PointLoad]  # forces in the equations at 1D subdomain ends or at plate corners

    def get_nodal_forces(self, points: np.ndarray, domain: Domain) -> np.ndarray:
        """Return the nodal force at each of `points`, of shape (points,)."""
        is_at_load = lambda load: (
            np.abs(points - load.position) <= 2 * POSITION_RTOL * domain.half_widths
        ).all(axis=1)
        return sum((load.strength * is_at_load(load) for load in self.nodal), np.zeros(len(points)))


def is_inside(point: np.ndarray, subdomains: Sequence[Domain]) -> bool:
    """Return whether `point` lies strictly inside one of `subdomains`."""
    steps = POSITION_RTOL * np.vstack([np.eye(len(point)), -np.eye(len(point))])
    return any(subdomain.inside(point + steps * subdomain.half_widths).all() for subdomain in subdomains)


def classify_point_loads(problem: Problem, subdomains: list[Domain]) -> Loads | None:
    """Classify the point loads. Return None if one is on an interface, a periodic face or an unsupported
    corner.
    """
    domain = problem.domain
    loads = Loads([], [])
    for load in problem.point_loads:
        if is_inside(load.position, subdomains):
            loads.subtracted.append(load)
        elif problem.periodic_axes or (domain.dimension > 1 and len(subdomains) > 1) or domain.dimension > 3:
            return None
        elif domain.dimension == 1:
            loads.nodal.append(load)
        elif is_dirichlet_point(problem, load.position):
            continue
        elif _is_flat(domain, load.position):
            # Half of a fundamental solution's force falls outside.
            loads.subtracted.append(PointLoad(load.position, 2 * load.strength))
        elif (problem.half_order, domain.dimension) == (2, 2):
            loads.nodal.append(load)
        else:
            return None
    return loads


def _is_flat(domain: Domain, point: np.ndarray) -> bool:
    """Return whether exactly one of any two opposite steps from `point` ends inside `domain`."""
    steps = (
        np.random.default_rng(0).standard_normal((FLATNESS_DIRECTION_COUNT, len(point)))
        * POSITION_RTOL
        * domain.half_widths.min()
    )
    if (
        (np.abs(domain.find_corners().points - point[:2]) <= POSITION_RTOL * domain.half_widths[:2])
        .all(axis=1)
        .any()
    ):
        return False
    return bool((domain.inside(point + steps) != domain.inside(point - steps)).all())


def is_dirichlet_point(problem: Problem, point: np.ndarray) -> bool:
    """Return whether a Dirichlet condition holds at or next to the boundary point `point`."""
    domain = problem.domain
    size = problem.domain.half_diagonal
    charts = domain.boundary_charts()
    centers = RefinementCenters(point[None], np.array([POSITION_RTOL * size]))
    nodes = Subdivision(charts, np.ones(len(charts)), centers, size).build_gauss_nodes(1)
    is_adjacent = np.linalg.norm(nodes.points - point, axis=1) <= 10 * POSITION_RTOL * size
    nodes = nodes.select(is_adjacent)
    return bool(sample_traces(problem.boundary, domain, nodes, problem.half_order).essential[0].any())
