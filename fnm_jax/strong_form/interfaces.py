"""Collocation points on subdomain interfaces and periodic faces."""

from typing import NamedTuple

import numpy as np

from fnm_jax.domains.slit_mesh import SlitMesh
from fnm_jax.problems.boundary import get_opposite_faces, sample_traces
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.rule import Nodes


class Side(NamedTuple):
    """The boundary nodes as seen from one side, and the subdomain of each."""

    nodes: Nodes
    offset_points: np.ndarray  # the points, moved slightly into their subdomain
    labels: np.ndarray | None


class InterfacePoints(NamedTuple):
    """Boundary and interface points. Each interface is sampled from both sides.

    The points of one side impose continuity of u, and those of the other continuity of the flux.
    """

    near_side: Side
    far_side: Side | None  # equal to `near_side` away from interfaces
    is_interface: np.ndarray
    imposes_continuity: np.ndarray  # True on the side that imposes continuity of u
    has_conditions: np.ndarray  # True on the boundary, and where a slit's condition enters the equation


def build_interface_points(
    problem: Problem, partition: Partition | None, boundary_nodes: Nodes
) -> InterfacePoints:
    """Pair each interface or periodic point with its opposite side.

    In `boundary_nodes`, the charts of the interfaces are numbered after those of the domain.
    """
    domain = problem.domain
    is_internal = boundary_nodes.charts >= len(domain.boundary_charts())
    if isinstance(domain, SlitMesh):
        boundary_nodes, is_internal = _assign_slit_charts(problem, domain, boundary_nodes, is_internal)
    near_side = _build_side(partition, boundary_nodes)
    is_interface = is_internal.copy()
    imposes_continuity = is_internal & False
    points = boundary_nodes.points.copy()
    normals = boundary_nodes.normals
    if partition is None and not problem.periodic_axes:
        return InterfacePoints(near_side, None, is_interface, imposes_continuity, ~is_interface)
    for axis in problem.periodic_axes:
        lower, upper = (boundary_nodes.charts == chart for chart in get_opposite_faces(domain, axis))
        points[lower, axis], points[upper, axis] = domain.upper[axis], domain.lower[axis]
        is_interface = is_interface | lower | upper
        imposes_continuity = imposes_continuity | lower
    far_normals = np.where(is_interface[:, None], -normals, normals)
    far_side = _build_side(
        partition,
        boundary_nodes._replace(points=points, normals=far_normals, curvatures=-boundary_nodes.curvatures),
    )
    if near_side.labels is not None and far_side.labels is not None:
        imposes_continuity |= is_internal & (near_side.labels < far_side.labels)
    has_conditions = ~is_interface | (
        np.isin(boundary_nodes.charts, domain.slit_charts) & ~imposes_continuity
    )
    return InterfacePoints(near_side, far_side, is_interface, imposes_continuity, has_conditions)


def _assign_slit_charts(
    problem: Problem, domain: SlitMesh, nodes: Nodes, is_internal: np.ndarray
) -> tuple[Nodes, np.ndarray]:
    """Give the interface `nodes` that lie on a slit its chart, and update the mask `is_internal`.

    A slit with an essential condition is a boundary of both sides. Any other slit is an interface.
    """
    slit_charts = np.full(len(is_internal), -1)
    slit_charts[is_internal] = domain.find_slit_charts(nodes.points[is_internal])
    nodes = nodes._replace(charts=np.where(slit_charts < 0, nodes.charts, slit_charts))
    is_on_slit = np.isin(nodes.charts, domain.slit_charts)
    is_internal = is_internal.copy()
    is_internal[is_on_slit] = (
        sample_traces(problem.boundary, domain, nodes.select(is_on_slit), 1).essential[0] == 0
    )
    return nodes, is_internal


def _build_side(partition: Partition | None, nodes: Nodes) -> Side:
    if partition is None:
        return Side(nodes, nodes.points, None)
    offset_points = nodes.points - partition.interface_offset * nodes.normals
    return Side(nodes, offset_points, partition.labels(offset_points))
